{{- if (.Values.kubeProxy).enabled }}
{{- if not .Values.kubelet.enabled }}{{ fail "kubeProxy.enabled needs kubelet.enabled: it runs on the nodes of edges" }}{{ end }}
{{- $name := "holdfast-kube-proxy" }}
{{- $kind := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
apiVersion: v1
kind: ServiceAccount
{{ include "holdfast.addon.metadata" (list $ $name "kube-system") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "holdfast.addon.metadata" (list $ $name "") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.addon.metadata" (list $ $name "kube-system") }}
data:
  config.json: {{ merge $kind (.Values.kubeProxy.config | default dict) | toJson | quote }}
  daemonset.json: {{ include "holdfast.kubeProxy.daemonSet" $ | fromYaml | toJson | quote }}
---
{{ include "holdfast.addon.rights" (list $ $name "holdfast-cloud-kube-proxy") }}
{{- end }}
