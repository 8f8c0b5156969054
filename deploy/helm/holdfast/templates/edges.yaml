{{- $edges := printf "%s-edges" .Release.Namespace -}}
# Edges act as service accounts of this namespace. It must stay empty: the cloud may impersonate anything in it.
apiVersion: v1
kind: Namespace
{{ include "holdfast.metadata" (list $ $edges "") }}
  annotations:
    helm.sh/resource-policy: keep
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list $ "holdfast-cloud" $edges) }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [impersonate]}
---
{{ include "holdfast.binding" (list $ $edges) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "holdfast.metadata" (list $ "holdfast-edges" "") }}
{{- $rules := .Values.edgeAccess.rules | default list }}
{{- if .Values.kubelet.enabled }}
{{- /* The local view is made of these. */}}
{{- $rules = append $rules (fromYaml "{apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}") }}
{{- /* A kube-proxy that acts as the edge needs this beside the default rules. */}}
{{- $rules = append $rules (fromYaml "{apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}") }}
{{- end }}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "holdfast.metadata" (list $ "holdfast-edges" "") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-edges}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "holdfast:edges"}
{{- if .Values.kubelet.enabled }}
---
# For a kube-proxy that acts as the edge. Its Events are about its Node, so they live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list $ "holdfast-edges-events" "default") }}
rules:
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "holdfast.metadata" (list $ "holdfast-edges-events" "default") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-edges-events}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "holdfast:edges"}
{{- end }}
