{{/* A CronJob's name has at most 52 characters, and the pipeline's number is added to this. */}}
{{- define "waldelta.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "waldelta" $name) }}{{ $name = printf "waldelta-%s" $name }}{{ end -}}
{{- if gt (len $name) 48 }}{{ $name = printf "%s-%s" (trunc 39 $name) (sha256sum $name | trunc 8) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "waldelta.selector" -}}
app.kubernetes.io/name: waldelta
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "waldelta.labels" -}}
{{ include "waldelta.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes `root`, and the pipeline's `number`, or with `refreshes` the refresher's. */}}
{{- define "waldelta.pipelineSelector" -}}
{{ include "waldelta.selector" .root }}
app.kubernetes.io/component: {{ if .refreshes }}refresher{{ else }}pipeline{{ end }}-{{ .number }}
{{- end }}

{{/*
The `name` of one of several pipelines. It has their count in it, so that pipelines of another count are
strangers to the lake, and refuse to start on it.
*/}}
{{- define "waldelta.shardName" -}}
{{- $base := (fromToml .root.Values.config).name | default "waldelta" -}}
{{- $name := printf "%s_%d_of_%d" $base .number (int .root.Values.pipelines) -}}
{{- if gt (len $name) 55 }}{{ fail (printf "config: shorten `name`, since %s has over 55 characters" $name) }}{{ end -}}
{{- $name -}}
{{- end }}
