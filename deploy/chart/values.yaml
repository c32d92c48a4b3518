# Makes this release a team's: it has only that team's workers, and joins the fleet that the platform's release runs.
team: ""

# Built from deploy/Dockerfile, with your registry in it. Required.
image: ""
imagePullSecrets: []

# The address at which people reach the gateway; approval links start with it. Required.
publicUrl: ""

# A Secret of yours with REACH_REDIS_URL, REACH_DATABASE_URL and REACH_SECRET_KEY. The gateway and the keeper get
# every key in it, such as REACH_FILES_URL. Workers get only what their pool needs.
secret: reach
# A Secret of yours with the tools' secrets. A pool gets only the keys that it lists.
toolSecret: reach-tools

# For every pod. Each ${NAME} of the registry belongs here, so that all pools publish the same catalog.
# So does REACH_FLEET, which keeps staging off production's Redis.
env: {}
# For every pod, such as the certificate authority of Redis.
volumes: []
volumeMounts: []
# For every pod, such as for Vault or a cloud's workload identity. The gateway, the keeper and a pool can each have
# their own. A pod gets its service account's token only if it names an account, which you create.
serviceAccountName: ""
podAnnotations: {}
podLabels: {}

gateway:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  ingress:
    host: "" # none without it
    className: ""
    tlsSecret: ""
    annotations: {}

keeper:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# Each pool is a Deployment. `default` runs the built-in tools and whatever no other pool names. It never scales to
# zero, because it publishes the catalog. Every other pool has `tools`, a list of names or globs.
pools:
  default:
    database: true

# What a pool has unless it says otherwise.
poolDefaults:
  secrets: [] # keys of toolSecret
  database: false # whether it gets the database, which only the memory.* tools need
  connections: false # whether it gets the database and the secret key, for upstreams whose `auth` is per user
  files: false # whether it gets REACH_FILES_URL from `secret`, for tools that take or make files; add the bucket to `egress`
  egress: [] # NetworkPolicy rules, besides those for DNS and Redis
  env: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  # Without KEDA, the number of pods, and then at least 1. With 0, callers need a max_wait that outlasts a pod's start.
  minReplicas: 1
  maxReplicas: 10
  # One pod for this many released and running calls. 4 suits a plain `def` tool; others can take far more.
  callsPerWorker: 4
  # How long a pool goes unused before its last pod stops.
  idleSeconds: 300
  # How long a stopping pod may wait for its running writes. Keep it above the longest timeout_seconds of its tools.
  drainSeconds: 3600
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# What pools may reach besides their own `egress`.
networkPolicy:
  dns:
    to:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: kube-system}
    ports:
      - {port: 53, protocol: UDP}
      - {port: 53, protocol: TCP}
  # Redis and Sentinel, at any address. Add `to` to narrow it.
  redis:
    ports:
      - {port: 6379}
      - {port: 26379}
  # Only for a pool with `database` or `connections`.
  database:
    ports:
      - {port: 5432}

keda:
  # The Prometheus that scrapes the keeper. With it, pools scale; needs KEDA 2.17 or later.
  prometheusUrl: ""

monitoring:
  # The `job` label of the keeper's metrics. By default NAMESPACE/RELEASE, which the ServiceMonitor sets.
  job: ""
  # A ServiceMonitor and a PrometheusRule, for the Prometheus Operator, with the labels that it selects on.
  operator: false
  labels: {}
  # A ConfigMap with the dashboard, labelled for Grafana's sidecar.
  dashboard: true
