# warmpod picks the pod, and a gateway with the Gateway API Inference Extension carries the traffic.
pods:
  selector:
    matchLabels:
      app: vllm
picker:
  enabled: true
  inferencePool:
    enabled: true
# So that the routers see each other's load.
valkey:
  enabled: true
networkPolicy:
  enabled: true
  pickerFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway-system}
