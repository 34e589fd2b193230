# vLLM on GPUs, each pod with a sidecar. It needs the Secret:
#   kubectl create secret generic hub --from-literal=token=hf_...
serving:
  enabled: true
  model: meta-llama/Llama-3.1-8B-Instruct
  replicas: 4
  args: [--max-model-len=32768]
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
secrets:
  hubToken: {name: hub}
