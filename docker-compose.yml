# FLOWER_PASSWORD=... docker compose --profile gpu up     (or --profile cpu; see docs/deploying.md)

x-app: &app
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis:
      condition: service_healthy

x-environment: &environment
  CELERY_BROKER_URL: redis://redis:6379/0
  CELERY_RESULT_BACKEND: redis://redis:6379/0

x-worker: &worker
  <<: *app
  environment:
    <<: *environment
    CELERY_GPU_LEDGER_DIR: /var/lib/celery-gpu/ledger
  volumes:
    - ledger:/var/lib/celery-gpu/ledger
    - models:/var/cache/huggingface
  # PyTorch's data loaders and NCCL need more than Docker's 64 MB. Only what is used takes RAM.
  shm_size: ${SHM_SIZE:-8gb}
  # A warm shutdown waits for running tasks.
  stop_grace_period: 5m

services:
  redis:
    image: redis:8-alpine
    command: redis-server --appendonly yes --maxmemory-policy noeviction
    restart: unless-stopped
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  worker:
    <<: *worker
    profiles: [gpu]
    command: celery -A examples.text worker -Q realtime,interactive,batch --task-events --loglevel INFO
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    command: >-
      celery -A examples.text worker -Q realtime,interactive,batch --task-events --loglevel INFO
      --gpu-devices cpu

  flower:
    <<: *app
    command: celery -A examples.text flower --address=0.0.0.0 --port=5555
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_USER:-admin}:${FLOWER_PASSWORD:?choose a password for Flower and put FLOWER_PASSWORD=... in .env}
    ports:
      - 127.0.0.1:${FLOWER_PORT:-5555}:5555

volumes:
  redis:
  models:
  # Named, so that the workers of other Compose projects on this host can share each card's budget.
  ledger:
    name: celery-gpu-ledger
