# Two pools of vLLM: four pods that answer, and two that prefill long prompts for them, over NIXL. It needs the Secret:
#   kubectl create secret generic hub --from-literal=token=hf_...
# Without RDMA between the nodes, transfers are slow. The router then learns that, and splits fewer requests.
serving:
  enabled: true
  model: meta-llama/Llama-3.1-8B-Instruct
  replicas: 4
  args: [--max-model-len=32768]
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  prefill:
    enabled: true
    replicas: 2
    args: [--max-num-batched-tokens=16384]
secrets:
  hubToken: {name: hub}
