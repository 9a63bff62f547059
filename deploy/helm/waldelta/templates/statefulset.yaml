{{- if eq .Values.mode "service" }}
{{- $name := include "waldelta.name" . }}
{{- range $index := until (int .Values.pipelines) }}
{{- $pipeline := dict "root" $ "number" (add1 $index) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $pipeline.number }}
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $name }}
  # The slot is the lock: whichever pod gets it is the writer.
  replicas: {{ ternary 2 1 $.Values.standby }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "waldelta.pipelineSelector" $pipeline | nindent 6 }}
  template: {{- include "waldelta.pod" $pipeline | nindent 4 }}
  {{- if $.Values.cache.persistent }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec: {{- include "waldelta.cacheClaim" $ | nindent 8 }}
  {{- end }}
{{- if $.Values.standby }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $pipeline.number }}
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # While the source is down no pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "waldelta.pipelineSelector" $pipeline | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
