# One container: the API, the dashboard and a worker, on SQLite and a volume.
#   export HALFCHECK_TOKEN=$(openssl rand -hex 24)
#   docker compose -f docker/compose.yaml up --build
name: halfcheck

services:
  halfcheck:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      HALFCHECK_TOKENS: ${HALFCHECK_TOKEN:?set HALFCHECK_TOKEN to a secret of your own}
    ports:
      - ${HALFCHECK_PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - data:/data

volumes:
  data:
