{{- range $name, $own := include "reach.pools" $ | fromJson }}
{{- $pool := dict "root" $ "component" (printf "worker-%s" $name) "own" $own }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "reach.metadata" $pool | nindent 2 }}
spec:
  {{- if not $.Values.keda.prometheusUrl }}
  replicas: {{ max 1 $own.minReplicas }}
  {{- end }}
  {{- include "reach.deployment" $pool | nindent 2 }}
          args:
            - worker
            - --name={{ $name }}
            - --drain-seconds={{ int $own.drainSeconds }}
            {{- range $own.tools }}
            - "--tools={{ . }}"
            {{- end }}
            {{- range $own.exclude }}
            - "--exclude={{ . }}"
            {{- end }}
          # A rollout stops an old pod only when a new one has proved that it consumes.
          startupProbe:
            exec: {command: [reach, health, --worker-only]}
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 60
          # Patient, since it also fails while Redis is away, and workers outlast that unaided.
          livenessProbe:
            exec: {command: [reach, health, --worker-only]}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 10
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "reach.metadata" $pool | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "reach.selector" $pool | nindent 6 }}
  # With no ingress rule, nothing connects to a worker.
  policyTypes: [Ingress, Egress]
  egress:
    {{- with $.Values.networkPolicy }}
    {{- concat (list .dns .redis) (ternary (list .database) (list) (or $own.database $own.connections)) $own.egress | toYaml | nindent 4 }}
    {{- end }}
---
{{ include "reach.disruptionBudget" $pool }}
{{- end }}
