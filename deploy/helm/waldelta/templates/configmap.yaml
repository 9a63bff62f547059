apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "waldelta.name" . }}
  labels: {{- include "waldelta.labels" . | nindent 4 }}
  annotations:
    waldelta/pipelines: {{ .Values.pipelines | quote }}
data:
  waldelta.toml: {{ .Values.config | quote }}
