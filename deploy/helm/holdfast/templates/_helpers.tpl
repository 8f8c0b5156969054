{{- define "holdfast.selector" -}}
app.kubernetes.io/name: holdfast-cloud
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "holdfast.labels" -}}
{{ include "holdfast.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A name, a namespace if one is given, and the labels. Takes (list $ name namespace). */}}
{{- define "holdfast.metadata" -}}
metadata:
  name: {{ index . 1 | quote }}
  {{- with index . 2 }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "holdfast.labels" (index . 0) | nindent 4 }}
{{- end }}

{{/* Binds the Role or ClusterRole holdfast-cloud to the cloud's account. Takes (list $ namespace). */}}
{{- define "holdfast.binding" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty (index . 1)) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "holdfast.metadata" (list (index . 0) "holdfast-cloud" (index . 1)) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: holdfast-cloud}
subjects:
  - {kind: ServiceAccount, name: holdfast-cloud, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{/* That of the objects of CoreDNS or of kube-proxy. Takes (list $ name namespace). */}}
{{- define "holdfast.addon.metadata" -}}
{{ include "holdfast.metadata" . | replace "name: holdfast-cloud" (print "name: " (index . 1)) }}
{{- end }}

{{/* Lets the hub write one DaemonSet of kube-system. Takes (list $ daemonSet role). */}}
{{- define "holdfast.addon.rights" -}}
{{- $metadata := include "holdfast.metadata" (list (index . 0) (index . 2) "kube-system") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $metadata }}
rules:
  # With a name, `create` allows only a server-side apply of that name.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ index . 1 }}], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: holdfast-cloud, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{/* "true" if a part is on, and else empty. With `auto` it follows kubelet.enabled. Takes (list $ name). */}}
{{- define "holdfast.isOn" -}}
{{- $setting := dig (index . 1) "enabled" "auto" (index . 0).Values.AsMap | toString -}}
{{- if or (eq $setting "true") (and (eq $setting "auto") (index . 0).Values.kubelet.enabled) }}true{{ end -}}
{{- end }}

{{/* The hub's name as a user. */}}
{{- define "holdfast.user" -}}
system:serviceaccount:{{ .Release.Namespace }}:holdfast-cloud
{{- end }}

{{/* An admission policy's binding, and the policy up to its `spec:`. Takes (list $ name paramRef). */}}
{{- define "holdfast.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "holdfast.metadata" (list (index . 0) (index . 1) "") }}
spec:
  policyName: {{ index . 1 }}
  validationActions: [Deny]
  {{- with index . 2 }}
  paramRef: {{ . }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "holdfast.metadata" (list (index . 0) (index . 1) "") }}
spec:
{{- end }}

{{/* A policy's condition that the hub's own account is asking. */}}
{{- define "holdfast.isHub" -}}
{name: is-the-hub, expression: "request.userInfo.username == '{{ include "holdfast.user" . }}'"}
{{- end }}

{{/* CEL that is true if two maps differ in none but the given keys. Takes (list new old keys). */}}
{{- define "holdfast.sameBut" -}}
{{- $new := printf "dyn(%s)" (index . 0) }}{{ $old := printf "dyn(%s)" (index . 1) }}{{ $keys := toJson (index . 2) -}}
{{ $new }}.all(key, key in {{ $keys }} || key in {{ $old }} && {{ $new }}[key] == {{ $old }}[key]) && {{ $old }}.all(key, key in {{ $keys }} || key in {{ $new }})
{{- end }}

{{/* A value as a CEL literal. The members of a literal must have one type, so each is made dynamic. */}}
{{- define "holdfast.literal" -}}
{{- $members := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . }}{{ $members = append $members (printf "%q: %s" $key (include "holdfast.literal" $value)) }}{{ end -}}
dyn({ {{- join ", " $members -}} })
{{- else if kindIs "slice" . -}}
{{- range . }}{{ $members = append $members (include "holdfast.literal" .) }}{{ end -}}
dyn([{{ join ", " $members }}])
{{- else -}}
dyn({{ toJson . }})
{{- end -}}
{{- end }}

{{/* CEL that is true if a role has a rule that names a user. Takes (list role user). */}}
{{- define "holdfast.roleHas" -}}
{{- $rules := printf "%s.rules" (index . 0) -}}
has({{ $rules }}) && dyn({{ $rules }}) != null && {{ $rules }}.exists(rule, {{ index . 1 }} in rule.?resourceNames.orValue([]))
{{- end }}
