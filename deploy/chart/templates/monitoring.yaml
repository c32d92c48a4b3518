{{- if not .Values.team }}
{{- $job := include "reach.job" $ }}
{{- if .Values.monitoring.operator }}
{{- $monitoring := dict "root" $ "component" "monitoring" "labels" .Values.monitoring.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "reach.metadata" $monitoring | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "reach.selector" (dict "root" $ "component" "keeper") | nindent 6 }}
  endpoints:
    - port: http
      interval: 10s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "reach.metadata" $monitoring | nindent 2 }}
spec:
  {{- .Files.Get "files/rules.yaml" | replace "job=\"reach\"" (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "reach.metadata" (dict "root" $ "component" "dashboard" "labels" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  reach-workers.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
