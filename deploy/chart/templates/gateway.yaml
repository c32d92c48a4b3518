{{- if not .Values.team }}
{{- $gateway := dict "root" $ "component" "gateway" "own" .Values.gateway "port" 8000 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "reach.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  {{- include "reach.deployment" $gateway | nindent 2 }}
          args: [gateway, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
---
{{ include "reach.service" $gateway }}
---
{{ include "reach.disruptionBudget" $gateway }}
{{- with .Values.gateway.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "reach.metadata" $gateway | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "reach.name" $gateway }}
                port: {name: http}
{{- end }}
{{- end }}
{{- end }}
