# A whole fleet on one host. Run ./make-passwords, then: docker compose up --build --detach
name: reach

x-addresses: &addresses
  REACH_REDIS_URL: redis://:${REDIS_PASSWORD:?run ./make-passwords}@redis:6379/0
  REACH_DATABASE_URL: postgresql://reach:${POSTGRES_PASSWORD:?run ./make-passwords}@postgres:5432/reach
  REACH_FLEET: ${REACH_FLEET:-}
  REACH_FILES_URL: ${REACH_FILES_URL:-/files}
  REACH_PUBLIC_URL: ${REACH_PUBLIC_URL:-http://127.0.0.1:${GATEWAY_PORT:-8000}}

x-reach: &reach
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:mode=1777,exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}

x-with-key: &with-key
  <<: *reach
  env_file: [{path: settings.env, required: false}]
  environment:
    <<: *addresses
    REACH_SECRET_KEY: ${REACH_SECRET_KEY:?run ./make-passwords}
    REACH_OLD_SECRET_KEYS: ${REACH_OLD_SECRET_KEYS:-}

services:
  redis:
    image: redis:7.4
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?run ./make-passwords}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - ${REDIS_MEMORY:-1gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run ./make-passwords}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 5m # it loads the append-only file first
    restart: unless-stopped
    volumes: ["redis:/data"]

  postgres:
    image: pgvector/pgvector:pg17
    environment:
      POSTGRES_USER: reach
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-passwords}
    healthcheck:
      # Over TCP: while it sets itself up, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, reach]
      interval: 5s
      start_period: 1m
    restart: unless-stopped
    volumes: ["postgres:/var/lib/postgresql/data"]

  gateway:
    <<: *with-key
    command: [gateway, --host, 0.0.0.0]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 1m
    volumes: ["files:/files"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]

  keeper:
    <<: *with-key
    command: [keeper, --host, 0.0.0.0]
    networks: [default, monitoring]

  worker:
    <<: *reach
    command: [worker, --drain-seconds, "3600"]
    stop_grace_period: 3610s # it exits as soon as its running calls have ended
    env_file: [{path: tools.env, required: false}]
    environment: *addresses
    volumes: ["files:/files"]
    healthcheck:
      test: [CMD, reach, health]
      interval: 30s
      timeout: 15s
      start_period: 1m
    deploy: {replicas: "${WORKERS:-2}"}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    networks: [monitoring]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-passwords}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/reach.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    restart: unless-stopped
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/reach.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/reach.yaml:ro
      - ../chart/files/dashboard.json:/etc/grafana/dashboards/reach.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    networks: [monitoring]

# Prometheus asks for no password, so it is on another network than the tools.
networks:
  monitoring:

volumes:
  files:
  redis:
  postgres:
  prometheus:
  grafana:
