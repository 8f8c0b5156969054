{{- range $path, $spec := .Files.Glob "crd-specs/*.yaml" }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "holdfast.metadata" (list $ (base $path | trimSuffix ".yaml") "") }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  {{- $spec | toString | nindent 2 }}
{{- end }}
