# A strategic merge patch that adds the sidecar, and the label that the chart looks for by default.
# It expects the engine on port 8000, with one rank. For N ranks, add --ranks=N and the annotation warmpod/ranks.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  template:
    metadata:
      labels:
        warmpod/serving: "true"
      annotations:
        warmpod/events-port: "5757"
        warmpod/replay-port: "5857"
    spec:
      initContainers:
        - name: warmpod-sidecar
          image: warmpod:0.1.0
          restartPolicy: Always
          command:
            - warmpod
            - sidecar
            - --engine=http://127.0.0.1:8000
            - --engine-events=tcp://127.0.0.1:5557
            - --engine-replay=tcp://127.0.0.1:5657
            - --events=tcp://0.0.0.0:5757
            - --replay=tcp://0.0.0.0:5857
            - --state-dir=/state
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: warmpod-state, mountPath: /state}
      volumes:
        - name: warmpod-state
          emptyDir: {}
