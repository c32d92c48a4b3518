{{/* These take a dict of `root` and `component`, which is gateway, keeper or worker-POOL. */}}

{{- define "reach.selector" -}}
app.kubernetes.io/name: reach-workers
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "reach.name" -}}
{{ .root.Release.Name }}-{{ .component }}
{{- end }}

{{- define "reach.metadata" -}}
name: {{ include "reach.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "reach.selector" . | nindent 2 }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* A Deployment's spec, up to its container's own fields. Also takes `own`, the component's values. */}}
{{- define "reach.deployment" -}}
{{- $values := .root.Values -}}
selector:
  matchLabels: {{- include "reach.selector" . | nindent 4 }}
strategy:
  rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
template:
  metadata:
    {{- $team := empty $values.team | ternary (dict) (dict "team" $values.team) }}
    labels: {{ merge (include "reach.selector" . | fromYaml) $team (.own.podLabels | default dict) $values.podLabels | toJson }}
    annotations: {{ merge (dict) (.own.podAnnotations | default dict) $values.podAnnotations | toJson }}
  spec:
    # A worker exits as soon as its calls have ended. After `drainSeconds` it stops them, and reports that.
    terminationGracePeriodSeconds: {{ add (.own.drainSeconds | default 25) 10 }}
    {{- $account := .own.serviceAccountName | default $values.serviceAccountName }}
    {{- with $account }}
    serviceAccountName: {{ quote . }}
    {{- end }}
    automountServiceAccountToken: {{ not (empty $account) }}
    enableServiceLinks: false
    imagePullSecrets: {{ toJson $values.imagePullSecrets }}
    nodeSelector: {{ toJson (.own.nodeSelector | default dict) }}
    tolerations: {{ toJson (.own.tolerations | default list) }}
    securityContext:
      runAsNonRoot: true
      seccompProfile: {type: RuntimeDefault}
    volumes:
      # Each sandbox makes its private folder here.
      - {name: tmp, emptyDir: {}}
      {{- range concat $values.volumes (.own.volumes | default list) }}
      - {{ toJson . }}
      {{- end }}
    containers:
      - name: reach
        image: {{ required "Set `image` to one built from deploy/Dockerfile." $values.image | quote }}
        securityContext:
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        resources: {{ toJson .own.resources }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          {{- range concat $values.volumeMounts (.own.volumeMounts | default list) }}
          - {{ toJson . }}
          {{- end }}
        env:
          - name: REACH_PUBLIC_URL
            value: {{ required "Set `publicUrl` to the address at which people reach the gateway." $values.publicUrl | quote }}
          {{- range $name, $value := merge (dict) (.own.env | default dict) $values.env }}
          - {name: {{ quote $name }}, value: {{ quote $value }}}
          {{- end }}
          {{- if hasPrefix "worker-" .component }}
          {{- with $values.team }}
          - {name: REACH_TEAM, value: {{ quote . }}}
          {{- end }}
          - name: REACH_REDIS_URL
            valueFrom:
              secretKeyRef: {name: {{ quote $values.secret }}, key: REACH_REDIS_URL}
          {{- if or .own.database .own.connections }}
          - name: REACH_DATABASE_URL
            valueFrom:
              secretKeyRef: {name: {{ quote $values.secret }}, key: REACH_DATABASE_URL}
          {{- end }}
          {{- if .own.files }}
          - name: REACH_FILES_URL
            valueFrom:
              secretKeyRef: {name: {{ quote $values.secret }}, key: REACH_FILES_URL}
          {{- end }}
          {{- if .own.connections }}
          - name: REACH_SECRET_KEY
            valueFrom:
              secretKeyRef: {name: {{ quote $values.secret }}, key: REACH_SECRET_KEY}
          - name: REACH_OLD_SECRET_KEYS
            valueFrom:
              secretKeyRef: {name: {{ quote $values.secret }}, key: REACH_OLD_SECRET_KEYS, optional: true}
          {{- end }}
          {{- range .own.secrets }}
          - name: {{ quote . }}
            valueFrom:
              secretKeyRef: {name: {{ quote $values.toolSecret }}, key: {{ quote . }}}
          {{- end }}
          {{- else }}
        envFrom:
          - secretRef: {name: {{ quote $values.secret }}}
          {{- end }}
{{- end }}

{{/* A Service for the container's `http` port. Also takes `port`. */}}
{{- define "reach.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "reach.metadata" . | nindent 2 }}
spec:
  selector: {{- include "reach.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .port }}, targetPort: http}
{{- end }}

{{/* A node is drained one of the component's pods at a time. */}}
{{- define "reach.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "reach.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "reach.selector" . | nindent 6 }}
{{- end }}
