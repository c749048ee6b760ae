# For a cluster that runs the Prometheus Operator: list this folder in place of prometheus.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
