# kubectl apply -k deploy
#
# Each folder stands alone: leave out the ones that your cluster already has.
# docs/guides/operate.md says how to make the Secrets that the server and Redis wait for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: casi
resources:
  - namespace.yaml
  - server
  - redis
  - prometheus
  - grafana
images:
  - name: casi
    newName: casi # your registry's name for the image
    newTag: 0.3.0
