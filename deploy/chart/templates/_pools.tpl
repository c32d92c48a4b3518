{{/* The `job` label of this release's metrics. Takes the root. */}}
{{- define "reach.job" -}}
{{- if and .Values.team (not .Values.monitoring.job) }}{{ fail "Set monitoring.job to that of the platform's release, whose keeper has the metrics." }}{{ end -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{/* A list of globs as one regular expression. */}}
{{- define "reach.pattern" -}}
{{ join "|" . | replace "." "[.]" | replace "*" ".*" | replace "?" "." }}
{{- end }}

{{/* Every pool, as JSON: its values over the defaults, and the globs to `exclude`. Takes the root. */}}
{{- define "reach.pools" -}}
{{- $pools := dict }}
{{- $named := list }}
{{- range $name, $given := .Values.pools }}
  {{- /* Not `merge`, which takes a 0 or an empty list for a missing value. */}}
  {{- $pool := deepCopy $.Values.poolDefaults }}
  {{- range $key, $value := $given }}{{ $_ := set $pool $key $value }}{{ end }}
  {{- /* The platform's workers run the memory tools for every team. */}}
  {{- if $.Values.team }}{{ $_ := set $pool "database" false }}{{ end }}
  {{- if eq $name "default" }}
    {{- if $pool.tools }}{{ fail "pools.default takes no `tools`: it runs whatever no other pool names." }}{{ end }}
    {{- if lt (int $pool.minReplicas) 1 }}
      {{- fail "pools.default.minReplicas must be at least 1: it publishes the catalog and runs the built-in tools." }}
    {{- end }}
  {{- else }}
    {{- if not $pool.tools }}{{ fail (printf "pools.%s needs `tools`, a list of names or globs." $name) }}{{ end }}
    {{- $named = concat $named $pool.tools }}
    {{- $_ := set $pool "exclude" (list "reach.*") }}
    {{- /* A glob such as *search* may take a built-in tool from the default pool, and somebody has to run it. */}}
    {{- range $pool.tools }}
      {{- if or (hasPrefix (regexFind "^[^*?]*" .) "reach.") (hasPrefix "reach." .) }}{{ $_ := unset $pool "exclude" }}{{ end }}
    {{- end }}
  {{- end }}
  {{- if and $.Values.keda.prometheusUrl (gt (int $pool.minReplicas) (int $pool.maxReplicas)) }}
    {{- fail (printf "pools.%s has more minReplicas than maxReplicas." $name) }}
  {{- end }}
  {{- $_ := set $pools $name $pool }}
{{- end }}
{{- $_ := set $pools.default "exclude" $named }}
{{- toJson $pools }}
{{- end }}

{{/* The label matchers for a pool's tools. Takes `root` and `own`. */}}
{{- define "reach.matchers" -}}
job="{{ include "reach.job" .root }}", team="{{ .root.Values.team }}"
{{- with .own.tools }}, tool=~"{{ include "reach.pattern" . }}"{{ end }}
{{- with .own.exclude }}, tool!~"{{ include "reach.pattern" . }}"{{ end }}
{{- end }}
