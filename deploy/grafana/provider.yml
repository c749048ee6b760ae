apiVersion: 1
providers:
  - name: casi
    type: file
    options:
      path: /etc/grafana/dashboards
