# For two replicas on this machine. prometheus.yml is for Compose and Kubernetes.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: casi
    static_configs:
      - targets: ["127.0.0.1:9464", "127.0.0.1:9465"]
