apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: { app.kubernetes.io/name: prometheus }
    includeSelectors: true
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: prometheus
    files: [prometheus.yml, rules.yml]
