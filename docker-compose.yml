# A team's server on one machine. It needs a .env with three secrets: see docs/how-to/deploy.md.

x-settings: &settings
  TUNERY_DATABASE_URL: postgresql://tunery:${POSTGRES_PASSWORD:?run deploy/make-env first}@postgres:5432/tunery
  TUNERY_REDIS_URL: redis://:${REDIS_PASSWORD:?run deploy/make-env first}@redis:6379/0
  TUNERY_LOG_FORMAT: json

x-unprivileged: &unprivileged
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-tunery: &tunery
  <<: *unprivileged
  # Reaps the compilers of a child that was killed.
  init: true
  read_only: true
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *tunery
  build: {context: ., dockerfile: deploy/Dockerfile, target: worker}
  # Workers take turns to time, and pick their cards, by lock files in /tmp, so they share it.
  # A tmpfs wouldn't do in any case: Docker mounts it noexec, and the emulator loads what it compiles.
  volumes: ["scratch:/tmp"]
  networks: [backend]
  # SIGTERM lets a worker finish the task in hand.
  stop_grace_period: 5m
  healthcheck:
    test: [CMD, tunery, workers, --here]
    # Seldom, since it runs on the cores that are being timed.
    interval: 2m
    timeout: 30s
    start_period: 1m
    retries: 2

services:
  postgres:
    <<: *unprivileged
    # From 18 on, the image keeps its data at another path.
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: tunery
      POSTGRES_DB: tunery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env first}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [backend]
    shm_size: 256m
    stop_grace_period: 1m
    healthcheck:
      # By TCP: while it sets up, the image runs a passing server that answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tunery, --dbname, tunery]
      interval: 5s
      timeout: 5s
      retries: 12

  redis:
    <<: *unprivileged
    image: redis:7
    user: redis
    # It only delivers notices, so it saves nothing. Every account can read a command line, so the
    # password comes by standard input.
    command:
      - sh
      - -c
      - |
        exec redis-server - --save "" "$$@" <<END
        requirepass $$REDISCLI_AUTH
        END
      - sh
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/make-env first}
    read_only: true
    networks: [backend]
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
      timeout: 5s
      retries: 12

  api:
    <<: *tunery
    build: {context: ., dockerfile: deploy/Dockerfile, target: api}
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      TUNERY_ADMIN_TOKEN: ${TUNERY_ADMIN_TOKEN:?run deploy/make-env first}
    # Plain HTTP, so it is published on loopback unless TUNERY_PUBLISH says otherwise.
    ports: ["${TUNERY_PUBLISH:-127.0.0.1:8000}:8000"]
    tmpfs: [/tmp]
    networks: [default, backend]
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          from http.client import HTTPConnection
          api = HTTPConnection("127.0.0.1", 8000)
          api.request("GET", "/readyz")
          raise SystemExit(api.getresponse().status != 200)
      interval: 15s
      timeout: 10s
      start_period: 1m
      retries: 3

  worker-cpu:
    <<: *worker
    command: [worker, --target, cpu]
    environment:
      <<: *settings
      # Part of the device's name. Empty means a thread for each physical core.
      TVM_NUM_THREADS: ${TVM_NUM_THREADS:-}

  # Each replica takes one card: --scale worker-gpu=N.
  worker-gpu:
    <<: *worker
    profiles: [gpu]
    command: [worker, --target, cuda]
    environment: *settings
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

networks:
  default: {}
  # No route out, and no port of it is published.
  backend:
    internal: true

volumes:
  database: {}
  scratch: {}
