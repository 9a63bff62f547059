{{- /* Refuses what values.schema.json cannot, and renders nothing. */ -}}
{{- if not .Values.image.repository }}
{{- fail "image.repository: build deploy/docker/Dockerfile, push it, and name it here" }}
{{- end }}

{{- if and .Values.standby (ne .Values.mode "service") }}
{{- fail "standby: it needs mode=service" }}
{{- end }}

{{- if and .Values.refreshers (or (ne .Values.mode "service") (gt (int .Values.pipelines) 1)) }}
{{- fail "refreshers: they need mode=service and one pipeline. Several pipelines share the refreshes by themselves" }}
{{- end }}

{{- $config := fromToml .Values.config }}
{{- with $config.Error }}
{{- fail (printf "config: it is not TOML: %s" .) }}
{{- end }}
{{- if and (hasKey $config "shard") (gt (int .Values.pipelines) 1) }}
{{- fail "config: leave `shard` out, since `pipelines` sets it" }}
{{- end }}
{{- if and (hasKey $config "shard") (gt (int .Values.refreshers) 1) }}
{{- fail "config: leave `shard` out, since `refreshers` sets it" }}
{{- end }}

{{- range $config.pipes }}
{{- if and (hasKey . "http") (or (not $.Values.ingestPort) (ne $.Values.mode "service")) }}
{{- fail (printf "ingestPort: the pipe %s takes requests, which needs this and mode=service" .name) }}
{{- end }}
{{- end }}

{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "waldelta.name" .) }}
{{- $before := dig "metadata" "annotations" "waldelta/pipelines" .Values.pipelines $installed | int }}
{{- if ne $before (int .Values.pipelines) }}
{{- fail (printf "pipelines: the lake belongs to %d. For another count, install a new release with a new lake" $before) }}
{{- end }}
