global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ticktrace
    dns_sd_configs: # Every replica, after `docker compose up --scale convert=2`.
      - names: [convert, pair, summarize, trace-sink, prometheus-sink]
        type: A
        port: 9464
        refresh_interval: 5s
