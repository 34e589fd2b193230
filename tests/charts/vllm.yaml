# A user's own Deployment, before the sidecar patch.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
  labels: {warmpod/sidecar: "true"}
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations: {team: search}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: fetch-model
          image: busybox
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: server
          image: vllm/vllm-openai
          command: [vllm, serve]
          args: [demo, --host=0.0.0.0]
          securityContext: *restricted
          readinessProbe:
            httpGet: {path: /health, port: 8000}
      volumes:
        - name: models
          emptyDir: {}
