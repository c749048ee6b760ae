apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: { app.kubernetes.io/name: casi }
    includeSelectors: true
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
configMapGenerator:
  # The server's flags, as CASI_* variables. A change rolls the pods.
  - name: casi
    literals:
      - CASI_GRACE=25
      - CASI_TEAMS=/etc/casi/teams/teams.json
      - CASI_TLS_CERT=/etc/casi/tls/tls.crt
      - CASI_TLS_KEY=/etc/casi/tls/tls.key
