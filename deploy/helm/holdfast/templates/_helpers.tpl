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

{{/* That of CoreDNS's objects. Takes (list $ namespace). */}}
{{- define "holdfast.dns.metadata" -}}
{{ include "holdfast.metadata" (list (index . 0) "holdfast-dns" (index . 1)) | replace "name: holdfast-cloud" "name: holdfast-dns" }}
{{- end }}
