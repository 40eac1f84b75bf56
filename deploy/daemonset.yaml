# The node agent on every GPU node, read-only until --active is uncommented.
#
# Each node needs ca.crt, and its own certificate and key as agent.crt and agent.key, in
# /etc/coldaisle/tls. A Secret would hand every node's key to all of them.
apiVersion: v1
kind: Namespace
metadata:
  name: coldaisle
  labels:
    # For hostPath, hostPort and SYS_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: coldaisle-agent
  namespace: coldaisle
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: coldaisle-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: coldaisle-agent
    spec:
      # It sees every GPU through the runtime, and requests none, so none is taken from jobs.
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # Time to hand back, even behind a slow driver.
      terminationGracePeriodSeconds: 90
      containers:
        - name: agent
          image: coldaisle-agent:0.1.0  # Built from deploy/Containerfile; name your own copy.
          args:
            # - --active
            - --listen=0.0.0.0:9477
            - --state-dir=/var/lib/coldaisle-agent
            - --ca-file=/etc/coldaisle/tls/ca.crt
            - --cert-file=/etc/coldaisle/tls/agent.crt
            - --key-file=/etc/coldaisle/tls/agent.key
            - --json-logs
          ports:
            - name: agent
              containerPort: 9477
              hostPort: 9477
          readinessProbe:
            tcpSocket:
              port: agent
          resources:
            requests:
              cpu: 20m
              memory: 96Mi
            limits:
              memory: 256Mi
          securityContext:
            # The driver takes caps and clocks only from root with SYS_ADMIN.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN]
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: state
              mountPath: /var/lib/coldaisle-agent
            - name: tls
              mountPath: /etc/coldaisle/tls
              readOnly: true
      volumes:
        # On the node, since caps outlive the pod and the next one must know what was found.
        - name: state
          hostPath:
            path: /var/lib/coldaisle-agent
            type: DirectoryOrCreate
        - name: tls
          hostPath:
            path: /etc/coldaisle/tls
            type: Directory
