{{- if not .Values.team }}
{{- $keeper := dict "root" $ "component" "keeper" "own" .Values.keeper "port" 9464 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "reach.metadata" $keeper | nindent 2 }}
spec:
  replicas: {{ .Values.keeper.replicas }}
  {{- include "reach.deployment" $keeper | nindent 2 }}
          args: [keeper, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 9464}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
---
{{ include "reach.service" $keeper }}
{{- end }}
