{{- if eq .Values.mode "service" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "waldelta.name" . }}
  labels: {{- include "waldelta.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Metrics matter most when a pod is not ready.
  publishNotReadyAddresses: true
  selector: {{- include "waldelta.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "waldelta.name" . }}
  labels:
    {{- include "waldelta.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "waldelta.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- end }}
