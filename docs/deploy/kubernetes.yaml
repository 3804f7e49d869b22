apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notes
spec:
  serviceName: notes
  replicas: 1
  selector:
    matchLabels: {app: notes}
  template:
    metadata:
      labels: {app: notes}
    spec:
      # More than stop.timeout (25 s), which includes the drain delay.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: notes
          image: registry.example.com/notes:1.0.0
          env:
            # The kubelet and the Service come to the pod's address, not to loopback.
            - {name: NOTES_HTTP_LISTEN, value: ":8080"}
            - {name: NOTES_OPS_LISTEN, value: ":8081"}
            - {name: NOTES_DB_STORE_DIR, value: /data}
            # A little below the container's limit. It also bounds the connections.
            - {name: GOMEMLIMIT, value: 224MiB}
          ports:
            - {name: http, containerPort: 8080}
            - {name: ops, containerPort: 8081}
          # Fails in 4 s, which is within stop.drain-delay (5 s).
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 2
            failureThreshold: 2
          # Passes through the start and the stop, so there is no startup probe.
          livenessProbe:
            httpGet: {path: /livez, port: ops}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: notes
spec:
  selector: {app: notes}
  ports:
    - {name: http, port: 80, targetPort: http}
