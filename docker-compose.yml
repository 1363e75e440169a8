# docker compose up --wait                                    on the CPU
# docker compose --profile gpu up --wait --scale worker=0     on NVIDIA GPUs, with a driver of 580 or later; GPUS=N for several
# docker compose --profile retrieval up --wait                with an embedding and a reranking model
# docker compose --profile tasks up --wait                    with your own tasks; see docs/custom-tasks.md
# docker compose --profile monitoring up --wait               with Prometheus and Grafana
#
# Any HEADRACE_* setting can go in an optional .env file. See docs/operating.md.
name: headrace

x-service: &service
  build:
    context: .
    dockerfile: ops/Dockerfile
  env_file:
    - path: .env
      required: false
  environment: &environment
    HEADRACE_REDIS_URL: ${HEADRACE_REDIS_URL:-redis://redis:6379}
    HEADRACE_FILES_URL: ${HEADRACE_FILES_URL:-/home/headrace/files}
  depends_on:
    redis:
      condition: service_healthy
  init: true
  restart: unless-stopped
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:8001/ready')"]
    interval: 5s
    timeout: 5s
    retries: 3
    start_period: 30s

x-model-worker: &model-worker
  <<: *service
  volumes:
    - models:/home/headrace/.cache
    - files:/home/headrace/files
  healthcheck:
    <<: *healthcheck
    start_period: 30m # the first start downloads the model

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    volumes:
      - redis:/data
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 2s
      timeout: 5s
      retries: 3
      start_period: 1m

  gateway:
    <<: *service
    # Anonymous only because the port is published on loopback. Before you publish it wider, set
    # HEADRACE_API_KEYS and take --allow-anonymous away.
    command: [gateway, --host, 0.0.0.0, --port, "8000", --allow-anonymous]
    ports:
      - 127.0.0.1:${HEADRACE_PORT:-8000}:8000
    volumes:
      - files:/home/headrace/files
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:8000/health')"]

  aggregator:
    <<: *service
    command: [aggregator, --health-port, "8001"]
    volumes:
      - files:/home/headrace/files

  graph-worker:
    <<: *service
    command: [worker, --tasks, graph, --health-port, "8001"]

  task-worker:
    <<: *service
    profiles: [tasks]
    command: [worker, --tasks, custom, --health-port, "8001"]
    environment:
      <<: *environment
      PYTHONPATH: /home/headrace/tasks
      HEADRACE_TASK_MODULES: ${HEADRACE_TASK_MODULES:-summarise}
    volumes:
      - ${TASKS_FOLDER:-./examples/summarise}:/home/headrace/tasks:ro
      - files:/home/headrace/files

  worker:
    <<: *model-worker
    build:
      context: .
      dockerfile: ops/Dockerfile
      args:
        EXTRAS: worker,media
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [worker, --tasks, "mmlu,infobench,chat,completion", --health-port, "8001"]

  gpu-worker:
    <<: *model-worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: ops/Dockerfile
      args:
        EXTRAS: worker,media
        SYSTEM_PACKAGES: gcc libc6-dev
        TORCH_INDEX_URL: ${GPU_TORCH_INDEX_URL:-}
    command: [worker, --tasks, "mmlu,infobench,chat,completion", --device, cuda, --health-port, "8001"]
    environment:
      <<: *environment
      HEADRACE_MODEL: ${HEADRACE_MODEL:-Qwen/Qwen3-8B}
    deploy:
      replicas: ${GPUS:-1} # each sees every GPU, and takes the one with the fewest workers
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  retrieval-worker:
    <<: *model-worker
    profiles: [retrieval]
    build:
      context: .
      dockerfile: ops/Dockerfile
      args:
        EXTRAS: worker,media
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [worker, --tasks, "embedding,rerank", --health-port, "8001"]
    environment:
      <<: *environment
      HEADRACE_EMBEDDING_MODEL: ${HEADRACE_EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
      HEADRACE_RERANK_MODEL: ${HEADRACE_RERANK_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    configs:
      - source: prometheus-key
        target: /etc/prometheus/headrace-key
    volumes:
      - ./ops/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    environment: # Whoever reaches the port may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/headrace.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./ops/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./ops/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    depends_on: [prometheus]
    restart: unless-stopped

configs:
  prometheus-key: # where the gateway has keys, set it to one of HEADRACE_OPERATOR_KEYS, without the tenant's name
    content: ${PROMETHEUS_KEY:-none}

volumes:
  redis:
  models:
  files:
  prometheus:
