apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "waldelta.name" . }}
  labels: {{- include "waldelta.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
