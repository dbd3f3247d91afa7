# `docker compose up --build`: Grafana is at http://localhost:3000, and the demo trains for some minutes.
# The log of `web` has the token for http://localhost:9465.
name: ticktrace

x-ticktrace: &ticktrace
  image: ticktrace:0.1.0
  pull_policy: never
  environment:
    TICKTRACE_BROKERS: kafka:9092
    TICKTRACE_STORE: /var/lib/ticktrace/store
    TICKTRACE_METRICS_HOST: 0.0.0.0
    TICKTRACE_METRICS_PORT: "9464"
  volumes:
    - store:/var/lib/ticktrace
  depends_on:
    topics:
      condition: service_completed_successfully
  stop_grace_period: 2m

services:
  kafka:
    image: apache/kafka:4.1.2
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:9092 --list
      interval: 10s
      retries: 12

  topics:
    <<: *ticktrace
    build: .
    pull_policy: build
    command: [topics, create, --partitions=4]
    depends_on:
      kafka:
        condition: service_healthy
  convert:
    <<: *ticktrace
    command: [process, convert]
  pair:
    <<: *ticktrace
    command: [process, pair]
  summarize:
    <<: *ticktrace
    command: [process, summarize]
  trace-sink:
    <<: *ticktrace
    command: [sink, traces, --retention=1d]
  prometheus-sink:
    <<: *ticktrace
    command: [sink, prometheus]
  web:
    <<: *ticktrace
    entrypoint: [/bin/sh, -ec]
    command:
      - |
        [ -s token ] || python -c 'import secrets; print(secrets.token_urlsafe())' > token
        echo "The token is $$(cat token)"
        exec ticktrace web --host=0.0.0.0 --token-file=token
    ports:
      - 127.0.0.1:9465:9465
  demo:
    <<: *ticktrace
    command: [demo, --steps=12000]
    shm_size: 1gb

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/ticktrace/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports:
      - 127.0.0.1:9090:9090
  grafana:
    image: grafana/grafana:12.1.1
    env_file: deploy/helm/ticktrace/files/grafana/settings.env
    environment:
      PROMETHEUS_URL: http://prometheus:9090
    volumes:
      - ./deploy/helm/ticktrace/files/dashboards:/etc/dashboards:ro
      - ./deploy/helm/ticktrace/files/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/ticktrace.yaml:ro
      - ./deploy/helm/ticktrace/files/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/ticktrace.yaml:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  kafka:
  store:
