apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: { app.kubernetes.io/name: grafana }
    includeSelectors: true
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: grafana-settings
    envs: [grafana.env]
  - name: grafana-datasources
    files: [datasource.yml]
  - name: grafana-providers
    files: [provider.yml]
  - name: grafana-dashboards
    files: [casi.json]
