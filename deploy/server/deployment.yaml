apiVersion: apps/v1
kind: Deployment
metadata:
  name: casi
spec:
  # No replica count: the autoscaler owns it.
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # A Service named casi with a cluster IP would set CASI_PORT=tcp://..., which is our flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than CASI_GRACE and the wait for Prometheus's last scrape.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # so that the server can read its key
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: casi }
      containers:
        - name: casi
          image: casi
          envFrom:
            - configMapRef: { name: casi }
          env:
            - name: CASI_BUDGET_TOKEN
              valueFrom:
                secretKeyRef: { name: casi, key: budget-token, optional: true }
            # For callers that belong to no team.
            - name: CASI_TOKEN
              valueFrom:
                secretKeyRef: { name: casi, key: token, optional: true }
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: casi, key: redis-password }
            - name: CASI_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          # The kubelet's gRPC probes speak no TLS, so they ask the health port.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            failureThreshold: 150 # five minutes to load a model
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 50052 }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # No CPU limit: a throttled replica would hold the trainer up.
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            # As whole folders: a file that is mounted by subPath never sees its Secret change.
            - { name: tls, mountPath: /etc/casi/tls, readOnly: true }
            - { name: teams, mountPath: /etc/casi/teams, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - name: tls
          secret: { secretName: casi-tls, defaultMode: 0440 }
        - name: teams
          secret: { secretName: casi-teams, defaultMode: 0440 }
