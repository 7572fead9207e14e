# It needs the image of the Dockerfile, and a secret:
#   kubectl create secret generic lockstep --from-literal=cluster-secret=... --from-literal=admin-password=...
# The first three pods found the cluster, and further ones join it. To scale down, first `lockstep cluster remove` the
# last pod, and afterwards delete its volume.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-peers
spec:
  clusterIP: None
  # No pod is ready until a majority have found each other.
  publishNotReadyAddresses: true
  selector: { app: lockstep }
  ports:
    - { name: peers, port: 7672 }
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: { app: lockstep }
  ports:
    - { name: amqp, port: 5672 }
    - { name: http, port: 15672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: lockstep }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep
spec:
  serviceName: lockstep-peers
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: lockstep }
  template:
    metadata:
      labels: { app: lockstep }
    spec:
      # Their variables would begin with LOCKSTEP_ too.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: lockstep }
      containers:
        - name: lockstep
          image: lockstep
          imagePullPolicy: IfNotPresent
          env:
            - name: LOCKSTEP_NODE
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: LOCKSTEP_PEER_ADDR
              value: 0.0.0.0:7672
            - name: LOCKSTEP_ADVERTISED_ADDR
              value: $(LOCKSTEP_NODE).lockstep-peers:7672
            - name: LOCKSTEP_PEERS
              value: lockstep-0=lockstep-0.lockstep-peers:7672,lockstep-1=lockstep-1.lockstep-peers:7672,lockstep-2=lockstep-2.lockstep-peers:7672
            - name: LOCKSTEP_JOIN
              value: lockstep-0.lockstep-peers:7672,lockstep-1.lockstep-peers:7672,lockstep-2.lockstep-peers:7672
            - name: LOCKSTEP_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: { name: lockstep, key: cluster-secret }
            - name: LOCKSTEP_ADMIN_USER
              value: admin
            - name: LOCKSTEP_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: { name: lockstep, key: admin-password }
          resources:
            # A node blocks its publishers at 60% of this.
            limits: { memory: 2Gi }
          # A node answers only once it has checked its directory, which takes longest after an upgrade.
          startupProbe:
            httpGet: { path: /health/live, port: 15672 }
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: { path: /health/live, port: 15672 }
          readinessProbe:
            httpGet: { path: /health/ready, port: 15672 }
            periodSeconds: 2
          volumeMounts:
            - { name: data, mountPath: /var/lib/lockstep }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
