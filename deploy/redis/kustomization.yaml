apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: { app.kubernetes.io/name: redis }
    includeSelectors: true
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: redis
    files: [redis.conf]
