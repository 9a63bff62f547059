# A Postgres to try things on, replicated into the volume `lake`:
#   export POSTGRES_PASSWORD=...
#   docker compose -f deploy/docker/compose.yaml up --build
name: waldelta

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the server that sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      start_period: 1m

  waldelta:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    environment:
      WALDELTA_SOURCE__URL: postgres://postgres@postgres/shop
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password}
      WALDELTA_LAKE__URL: /var/lib/waldelta/lake
      WALDELTA_HTTP__LISTEN: 0.0.0.0:9464
    ports:
      - 127.0.0.1:9464:9464
    volumes:
      - lake:/var/lib/waldelta
      - cache:/var/cache/waldelta
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      # The image has no curl.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/9464
          && printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3
          && read -r _ status _ <&3
          && [ "$$status" = 200 ]
    restart: unless-stopped
    stop_grace_period: 1m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  cache:
  lake:
  postgres:
