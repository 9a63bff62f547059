{{/* The pod template of both modes. Takes `root`, and the pipeline's `number`, or with `refreshes` the refresher's. */}}
{{- define "waldelta.pod" -}}
{{- $values := .root.Values -}}
{{- $name := include "waldelta.name" .root -}}
{{- $streams := eq $values.mode "service" -}}
{{- $only := "" -}}
{{- if $values.refreshers }}{{ $only = ternary "dynamic_tables" "replication,pipes" (eq .refreshes true) }}{{ end -}}
metadata:
  labels:
    {{- include "waldelta.pipelineSelector" . | nindent 4 }}
    {{- with $values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    checksum/config: {{ sha256sum $values.config | quote }}
    {{- if and $streams (not $values.podMonitor.enabled) }}
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ $values.port | quote }}
    {{- end }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  restartPolicy: {{ ternary "Always" "Never" $streams }}
  serviceAccountName: {{ $name }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: waldelta
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: [run, {{ if not $streams }}--once, {{ end }}{{ with $only }}--only, {{ quote . }}, {{ end }}--config, /etc/waldelta/waldelta.toml]
      env:
        - name: WALDELTA_CACHE_DIR
          value: /var/cache/waldelta
        {{- if $streams }}
        - name: WALDELTA_HTTP__LISTEN
          value: {{ printf "%s:%d" $values.address (int $values.port) | quote }}
        {{- end }}
        {{- if $values.ingestPort }}
        - name: WALDELTA_INGEST__LISTEN
          value: {{ printf "%s:%d" $values.address (int $values.ingestPort) | quote }}
        {{- end }}
        {{- if gt (int $values.pipelines) 1 }}
        - name: WALDELTA_NAME
          value: {{ include "waldelta.shardName" . | quote }}
        - name: WALDELTA_SHARD
          value: {{ .number }}/{{ $values.pipelines }}
        {{- end }}
        {{- if and .refreshes (gt (int $values.refreshers) 1) }}
        - name: WALDELTA_SHARD
          value: {{ .number }}/{{ $values.refreshers }}
        {{- end }}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $values.secrets.env }}
      envFrom:
        {{- range . }}
        - secretRef:
            name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- if $streams }}
      ports:
        - name: http
          containerPort: {{ $values.port }}
        {{- if and $values.ingestPort (not .refreshes) }}
        - name: ingest
          containerPort: {{ $values.ingestPort }}
        {{- end }}
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 20
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{- toYaml $values.resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: config, mountPath: /etc/waldelta, readOnly: true}
        - {name: cache, mountPath: /var/cache/waldelta}
        - {name: tmp, mountPath: /tmp}
        {{- if $values.secrets.files }}
        - {name: secrets, mountPath: /run/secrets/waldelta, readOnly: true}
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: config
      configMap:
        name: {{ $name }}
    - name: tmp
      emptyDir: {}
    {{- if not $values.cache.persistent }}
    - name: cache
      emptyDir:
        sizeLimit: {{ $values.cache.size }}
    {{- else if not $streams }}
    - name: cache
      persistentVolumeClaim:
        claimName: cache-{{ $name }}-{{ .number }}-once
    {{- end }}
    {{- with $values.secrets.files }}
    - name: secrets
      secret:
        secretName: {{ quote . }}
        defaultMode: 0440
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $values.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $values.tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- if $values.affinity }}
  affinity: {{- toYaml $values.affinity | nindent 4 }}
  {{- else if $values.standby }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {{- include "waldelta.pipelineSelector" . | nindent 16 }}
  {{- end }}
{{- end }}

{{- define "waldelta.cacheClaim" -}}
accessModes: [ReadWriteOnce]
{{- with .Values.cache.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ .Values.cache.size }}
{{- end }}
