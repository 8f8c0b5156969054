{{- if (.Values.tunnel).enabled }}
{{- if not .Values.kubelet.enabled }}{{ fail "tunnel.enabled needs kubelet.enabled: it leads to the kubelets of edges" }}{{ end }}
apiVersion: v1
kind: Service
{{ include "holdfast.metadata" (list $ "holdfast-tunnel" .Release.Namespace) }}
  annotations: {{ toJson (.Values.tunnel.serviceAnnotations | default dict) }}
spec:
  type: {{ .Values.tunnel.serviceType | default "ClusterIP" }}
  selector:
    {{- include "holdfast.selector" . | nindent 4 }}
  ports:
    - {name: tunnel, port: {{ .Values.tunnel.port | default 10250 }}, targetPort: tunnel}
{{- end }}
