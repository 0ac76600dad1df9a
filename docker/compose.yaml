# docker compose -f docker/compose.yaml up finetune                   one machine
# docker compose -f docker/compose.yaml up finetune-cuda              with an NVIDIA GPU
# docker compose -f docker/compose.yaml up api worker                 PostgreSQL, an API and two workers
name: finetune

x-common: &common
  build: &build
    context: ..
    dockerfile: docker/Dockerfile
  environment: &environment
    FINETUNE_API_KEY:  # left unset, the first start writes a key to /data/first-api-key
    HF_TOKEN:
  volumes:
    - data:/data
  read_only: true
  tmpfs: [/tmp]
  shm_size: 1gb  # NCCL, in a job on several GPUs, needs more than Docker's 64 MB
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

x-cluster: &cluster
  <<: *common
  profiles: [cluster]
  environment:
    <<: *environment
    FINETUNE_DATABASE_URL: postgresql://finetune@/finetune?host=/run/postgresql
  volumes:
    - cluster-data:/data
    - socket:/run/postgresql
  depends_on:
    postgres:
      condition: service_healthy

services:
  finetune:
    <<: *common
    ports: &ports ["127.0.0.1:8000:8000"]

  finetune-cuda:
    <<: *common
    profiles: [cuda]
    ports: *ports
    build:
      <<: *build
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  api:
    <<: *cluster
    command: [serve, --no-worker]
    ports: *ports

  worker:
    <<: *cluster
    command: [worker]
    healthcheck:
      disable: true
    deploy:
      replicas: 2

  # It has no network, and is reached only through the socket in a volume, so it needs no password.
  postgres:
    image: postgres:17
    profiles: [cluster]
    network_mode: none
    environment:
      POSTGRES_USER: finetune
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - database:/var/lib/postgresql/data
      - socket:/var/run/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=finetune]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  data:
  cluster-data:
  database:
  socket:
