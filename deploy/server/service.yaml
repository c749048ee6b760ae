# Headless: the name resolves to every ready replica, and clients spread their groups over those.
# A cluster IP would pin a client to one replica.
apiVersion: v1
kind: Service
metadata:
  name: casi
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 50051, appProtocol: grpc }
---
# This name also resolves to a replica that is stopping, so that Prometheus counts its last calls.
apiVersion: v1
kind: Service
metadata:
  name: casi-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - { name: metrics, port: 9464 }
