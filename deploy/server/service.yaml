# Headless: the name resolves to every ready replica. Clients spread their groups over those, and
# Prometheus scrapes each. A cluster IP would pin a client to one replica.
apiVersion: v1
kind: Service
metadata:
  name: casi
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 50051, appProtocol: grpc }
    - { name: metrics, port: 9464 }
