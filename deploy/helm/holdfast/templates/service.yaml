apiVersion: v1
kind: Service
{{ include "holdfast.metadata" (list $ "holdfast-cloud" .Release.Namespace) }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "holdfast.selector" . | nindent 4 }}
  ports:
    - name: hub
      port: {{ .Values.service.port }}
      targetPort: hub
      {{- if and .Values.service.nodePort (ne .Values.service.type "ClusterIP") }}
      nodePort: {{ .Values.service.nodePort }}
      {{- end }}
