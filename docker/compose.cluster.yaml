# The API, PostgreSQL, S3 and any number of workers. docs/docker.md shows how to set the secrets.
#   docker compose -f docker/compose.cluster.yaml up --build --scale worker=3
# Add --profile gpu for a worker on an NVIDIA GPU.
name: halfcheck-cluster

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: halfcheck
  AWS_SECRET_ACCESS_KEY: ${HALFCHECK_S3_SECRET:?set HALFCHECK_S3_SECRET to a secret of your own}

x-backend: &backend
  <<: *s3-keys
  HALFCHECK_DATABASE_URL: postgresql://halfcheck@postgres:5432/halfcheck
  PGPASSWORD: &database-password ${HALFCHECK_DATABASE_PASSWORD:?set HALFCHECK_DATABASE_PASSWORD to a secret of your own}
  HALFCHECK_STORAGE_URL: s3://halfcheck
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1

x-halfcheck: &halfcheck
  build: &build
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres:
      condition: service_healthy
    bucket:
      condition: service_completed_successfully

x-worker: &worker
  <<: *halfcheck
  environment: *backend
  # The image's check asks the API, which a worker does not run.
  healthcheck:
    disable: true

services:
  api:
    <<: *halfcheck
    command: [serve, --no-worker]
    environment:
      <<: *backend
      HALFCHECK_TOKENS: ${HALFCHECK_TOKEN:?set HALFCHECK_TOKEN to a secret of your own}
    ports:
      - ${HALFCHECK_PUBLISH:-127.0.0.1:8000}:8000

  worker:
    <<: *worker
    command: [worker, --queue, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker, --queue, gpu]
    build:
      <<: *build
      args:
        VARIANT: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  postgres:
    image: docker.io/library/postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: halfcheck
      POSTGRES_PASSWORD: *database-password
    healthcheck:
      # Over TCP, since the server that initializes the database answers on the socket too.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=halfcheck]
      interval: 3s
      retries: 40
    volumes:
      - database:/var/lib/postgresql/data

  s3:
    image: &seaweedfs docker.io/chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=s3
      - -ip.bind=0.0.0.0
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.telemetry=false
    environment: *s3-keys
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 40
    volumes:
      - files:/data

  bucket:
    image: *seaweedfs
    entrypoint: [sh, -c]
    command:
      - |
        run() { echo "$$1" | weed shell -master=s3:9333; }
        for attempt in $$(seq 30); do
          run s3.bucket.list | grep -qw halfcheck && exit 0
          run "s3.bucket.create -name halfcheck"
          sleep 2
        done
        exit 1
    depends_on:
      s3:
        condition: service_healthy

volumes:
  database:
  files:
