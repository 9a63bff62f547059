image:
  # No image is published: build deploy/docker/Dockerfile, and push it to your own registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of waldelta.toml, as from --set-file config=waldelta.toml. It goes into a ConfigMap, so keep
# passwords out of it. The chart overrides cache_dir and http.listen. A change restarts the pods.
config: ""

# Secrets that you have made.
secrets:
  # The keys of these become variables, such as PGPASSWORD or AWS_SECRET_ACCESS_KEY.
  env: []
  # The keys of this one become files in /run/secrets/waldelta, for password_file, mask_key_file and
  # certificates.
  files: ""

# `service` streams. `cronjob` starts `run --once` on a schedule.
mode: service

# A second pod for each pipeline and each refresher, which takes over when the first is gone. Only for `service`.
standby: false

# Spreads the tables over this many pipelines, each with its own slot. Cuts then hold within each.
# It cannot be changed for an existing lake.
pipelines: 1

# Refreshes dynamic tables in this many pods of their own, and not in the pipeline's. Tables that read each
# other stay together. It needs `service` and one pipeline.
refreshers: 0

cronjob:
  # The source keeps all WAL from one run to the next.
  schedule: "*/15 * * * *"
  suspend: false

# Each pod's index, spools, row cache and column cache. Losing them costs time, never data.
cache:
  # false is an emptyDir of the same size.
  persistent: true
  # copy.max_spool, batch.cache, and 24 bytes for each row. A large transaction during a copy can take
  # copy.max_spool once more. Add sql.cache if there are dynamic tables.
  size: 30Gi
  storageClass: ""

# Of /metrics, /healthz, /readyz and /status. An IPv6 cluster needs "[::]".
address: 0.0.0.0
port: 9464

# Where HTTP pipes take requests, such as 9465. It sets ingest.listen, and gives each pipeline a Service
# waldelta-<release>-<number>-ingest. 0 opens no such port.
ingestPort: 0

# For the Prometheus Operator. Without it, pods have the prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

serviceAccount:
  # Such as those of a cloud's workload identity.
  annotations: {}

resources:
  requests:
    cpu: 500m
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# These go into the pod as they are. A lake on a file system needs a volume that all pods share.
env: []
volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
# The default prefers to keep a writer and its standby on different nodes.
affinity: {}
