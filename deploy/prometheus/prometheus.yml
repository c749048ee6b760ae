global:
  # A replica that stops waits for one more scrape, and one that is killed loses what came after.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # Under Compose and Kubernetes alike, this name has one address for each replica. Scraping
  # through a load balancer instead would mix the replicas' counters.
  - job_name: casi
    dns_sd_configs:
      - { names: [casi-metrics], type: A, port: 9464, refresh_interval: 10s }
