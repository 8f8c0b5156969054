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
{{- /* kube-proxy acts as the edge, and needs this beside the default rules. */}}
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
