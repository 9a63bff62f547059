{{- if eq .Values.mode "cronjob" }}
{{- $name := include "waldelta.name" . }}
{{- range $index := until (int .Values.pipelines) }}
{{- $pipeline := dict "root" $ "number" (add1 $index) "refreshes" false }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}-{{ $pipeline.number }}
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  schedule: {{ $.Values.cronjob.schedule | quote }}
  suspend: {{ $.Values.cronjob.suspend }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:
        rules:
          # 2 is a wrong configuration, and 3 needs an operator.
          - action: FailJob
            onExitCodes: {containerName: waldelta, operator: In, values: [2, 3]}
      template: {{- include "waldelta.pod" $pipeline | nindent 8 }}
{{- if $.Values.cache.persistent }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache-{{ $name }}-{{ $pipeline.number }}-once
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec: {{- include "waldelta.cacheClaim" $ | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
