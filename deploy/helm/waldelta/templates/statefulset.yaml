{{- if eq .Values.mode "service" }}
{{- $name := include "waldelta.name" . }}
{{- $sets := list }}
{{- range $index := until (int .Values.pipelines) }}
{{- $sets = append $sets (dict "root" $ "number" (add1 $index) "refreshes" false "prefix" "") }}
{{- end }}
{{- range $index := until (int .Values.refreshers) }}
{{- $sets = append $sets (dict "root" $ "number" (add1 $index) "refreshes" true "prefix" "r") }}
{{- end }}
{{- range $set := $sets }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $set.prefix }}{{ $set.number }}
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  serviceName: {{ $name }}
  # Whichever pod gets the slot, or for refreshers the lease, is the writer.
  replicas: {{ ternary 2 1 $.Values.standby }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "waldelta.pipelineSelector" $set | nindent 6 }}
  template: {{- include "waldelta.pod" $set | nindent 4 }}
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
  name: {{ $name }}-{{ $set.prefix }}{{ $set.number }}
  labels: {{- include "waldelta.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # While the source is down no pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "waldelta.pipelineSelector" $set | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
