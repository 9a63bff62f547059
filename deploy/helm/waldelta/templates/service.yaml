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
{{- range $number := untilStep 1 (int (add1 .Values.pipelines)) 1 }}
{{- if $.Values.ingestPort }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "waldelta.name" $ }}-{{ $number }}-ingest
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  # A standby answers 503, and the client's retry may reach the writer.
  selector: {{- include "waldelta.pipelineSelector" (dict "root" $ "number" $number) | nindent 4 }}
  ports:
    - {name: ingest, port: {{ $.Values.ingestPort }}, targetPort: ingest}
{{- end }}
{{- end }}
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
