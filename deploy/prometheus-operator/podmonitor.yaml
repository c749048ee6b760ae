apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: casi
spec:
  # The rules and the dashboard expect job="casi".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: casi }
  podMetricsEndpoints:
    - { port: metrics, interval: 5s }
