# docker compose -f deploy/compose.yaml up --build --wait
#
# Every port is published on this machine's loopback alone, and nothing has a password.
# compose.network.yaml opens the server to other machines.
name: casi

services:
  casi:
    build: ..
    # Any other CASI_* variable goes in this file.
    env_file: [{ path: casi.env, required: false }]
    environment:
      CASI_REDIS_URL: redis://redis:6379
      CASI_INSECURE: "true"
    ports: ["127.0.0.1:50051:50051"]
    networks:
      default: { aliases: [casi-metrics] }
      store:
    depends_on:
      redis: { condition: service_healthy }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the server's grace of 25 s and its wait for Prometheus's last scrape.
    stop_grace_period: 50s
    restart: unless-stopped

  redis:
    image: docker.io/library/redis:7.4-alpine
    # Only the server shares its network.
    command: [redis-server, /etc/redis/redis.conf, --protected-mode, "no"]
    networks: [store]
    volumes:
      - ./redis/redis.conf:/etc/redis/redis.conf:ro
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 2m
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.1
    env_file: [grafana/grafana.env]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/casi.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/casi.yml:ro
      - ./grafana/casi.json:/etc/grafana/dashboards/casi.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

networks:
  store: { internal: true }

volumes:
  redis:
  prometheus:
