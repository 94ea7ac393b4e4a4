# OpenAI's API in front of Triton. From the root of a clone, with the models in ./models:
#   TRITONBATCH_API_KEYS=first-key,second-key docker compose -f configs/deploy/compose.yaml up
services:
  triton:
    # It publishes no port, since only the front end checks the keys.
    build: &image {context: ../.., dockerfile: configs/deploy/Dockerfile}
    volumes: ["../../models:/models"]
    shm_size: 1gb
    gpus: all  # Remove this on a machine that has none.
    stop_grace_period: 45s
  openai:
    build: *image
    command: [tritonbatch, openai, "--url=grpc://triton:8001", --openai-address=0.0.0.0]
    environment:
      TRITONBATCH_API_KEYS: ${TRITONBATCH_API_KEYS:?}
    ports: ["8080:8080"]
    depends_on: [triton]
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, curl, --fail, "127.0.0.1:8080/health"]
      start_period: 10m
