# Sandmeter on one host. Copy .env.example to .env first; see docs/deployment.md.

x-service: &service
  build: .
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

services:
  nats:
    image: nats:2.15-alpine
    command: ["nats-server", "--config", "/etc/nats/nats.conf"]
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      # NATS parses these as configuration. The inner quotes keep one that starts with a digit a string.
      NATS_AGENT_PASSWORD: '"${NATS_AGENT_PASSWORD:?set it in .env}"'
      NATS_CONSUMER_PASSWORD: '"${NATS_CONSUMER_PASSWORD:?set it in .env}"'
      NATS_SETTLER_PASSWORD: '"${NATS_SETTLER_PASSWORD:?set it in .env}"'
      NATS_FINANCE_PASSWORD: '"${NATS_FINANCE_PASSWORD:?set it in .env}"'
      NATS_IMPORTER_PASSWORD: '"${NATS_IMPORTER_PASSWORD:?set it in .env}"'
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]
    volumes:
      - ./deploy/nats.conf:/etc/nats/nats.conf:ro
      - ./deploy/nats-access.conf:/etc/nats/nats-access.conf:ro
      - nats:/data
    healthcheck:
      <<: *health
      test: ["CMD", "wget", "-qO-", "http://127.0.0.1:8222/healthz"]

  postgres:
    image: postgres:17-alpine
    # Room for the index pages of 10,000 running sandboxes; see docs/performance.md.
    command: ["postgres", "-c", "shared_buffers=512MB", "-c", "max_wal_size=4GB"]
    restart: unless-stopped
    stop_grace_period: 30s
    shm_size: 256mb
    environment:
      POSTGRES_USER: sandmeter
      POSTGRES_DB: sandmeter
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      # Over TCP, because the image's first-run server answers on the socket and then restarts.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "sandmeter"]

  consumer:
    <<: *service
    command: ["consumer"]
    # It waits up to 75 s for a pause that it has sent. Cutting one short can lose the sandbox.
    stop_grace_period: 90s
    # Each setting is named, so the other roles' passwords stay out of this container.
    environment:
      NATS_URL: nats://consumer:${NATS_CONSUMER_PASSWORD}@nats:4222
      HTTP_ADDR: 0.0.0.0:9464
      E2B_API_KEY: ${E2B_API_KEY:-}
      E2B_TEMPLATE: ${E2B_TEMPLATE:-}
      E2B_DOMAIN: ${E2B_DOMAIN:-}
      E2B_PUBLIC_PORTS: ${E2B_PUBLIC_PORTS:-}
      E2B_API_URL: ${E2B_API_URL:-}
      E2B_SANDBOX_URL: ${E2B_SANDBOX_URL:-}
      E2B_RATE_LIMIT: ${E2B_RATE_LIMIT:-}
      MIOSA_API_KEY: ${MIOSA_API_KEY:-}
      MIOSA_BASE_URL: ${MIOSA_BASE_URL:-}
      MIOSA_TEMPLATE_ID: ${MIOSA_TEMPLATE_ID:-}
      MIOSA_SIZE: ${MIOSA_SIZE:-}
      MIOSA_RATE_LIMIT: ${MIOSA_RATE_LIMIT:-}
      CLOUD_SANDBOX_PROVIDER: ${CLOUD_SANDBOX_PROVIDER:-}
      FALLBACKS: ${FALLBACKS:-}
      POSTHOG_API_KEY: ${POSTHOG_API_KEY:-}
      POSTHOG_HOST: ${POSTHOG_HOST:-}
      POSTHOG_SECRET_KEY: ${POSTHOG_SECRET_KEY:-}
      ROLLOUT_FLAG: ${ROLLOUT_FLAG:-}
      ENVIRONMENT: ${ENVIRONMENT:-}
      DEPLOYMENT: ${DEPLOYMENT:-}
      RATES_FILE: ${RATES_FILE:-}
      MAX_RUNNING: ${MAX_RUNNING:-}
      COMMAND_STORE_BYTES: ${COMMAND_STORE_BYTES:-}
      WORKSPACE_STORE: ${WORKSPACE_STORE:-nats}
      CHECKPOINT_INTERVAL: ${CHECKPOINT_INTERVAL:-}
      WORKSPACE_MAX_BYTES: ${WORKSPACE_MAX_BYTES:-}
      WORKSPACE_NATS_BYTES: ${WORKSPACE_NATS_BYTES:-}
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:-}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:-}
      AWS_SESSION_TOKEN: ${AWS_SESSION_TOKEN:-}
      AWS_REGION: ${AWS_REGION:-}
      AWS_ENDPOINT_URL: ${AWS_ENDPOINT_URL:-}
      METER_INTERVAL: ${METER_INTERVAL:-}
      IDLE_PAUSE_AFTER: ${IDLE_PAUSE_AFTER:-}
      USER_MONTHLY_LIMIT_USD: ${USER_MONTHLY_LIMIT_USD:-}
      SESSION_LEASE: ${SESSION_LEASE:-}
      ACQUIRE_TIMEOUT: ${ACQUIRE_TIMEOUT:-}
      ACK_WAIT: ${ACK_WAIT:-}
      LOG_LEVEL: ${LOG_LEVEL:-}
      LOG_FORMAT: ${LOG_FORMAT:-}
    ports: ["127.0.0.1:${CONSUMER_PORT:-9464}:9464"]
    depends_on:
      nats: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: ["CMD", "wget", "-qO-", "http://127.0.0.1:9464/readyz"]

  settler:
    <<: *service
    command: ["settler"]
    environment:
      NATS_URL: nats://settler:${NATS_SETTLER_PASSWORD}@nats:4222
      DATABASE_URL: postgres://sandmeter:${POSTGRES_PASSWORD}@postgres:5432/sandmeter?sslmode=disable
      HTTP_ADDR: 0.0.0.0:9465
      LOG_LEVEL: ${LOG_LEVEL:-}
      LOG_FORMAT: ${LOG_FORMAT:-}
    ports: ["127.0.0.1:${SETTLER_PORT:-9465}:9465"]
    depends_on:
      nats: {condition: service_healthy}
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: ["CMD", "wget", "-qO-", "http://127.0.0.1:9465/readyz"]

volumes:
  nats:
  postgres:
