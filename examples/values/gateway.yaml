# warmpod picks the pod, and a gateway with the Gateway API Inference Extension carries the traffic.
# Gateways expect TLS on the picker's port, and most accept a self-signed certificate. For the namespace llm:
#   openssl req -x509 -newkey rsa:2048 -nodes -days 365 -keyout tls.key -out tls.crt \
#     -subj /CN=warmpod -addext 'subjectAltName=DNS:*.llm.svc'
#   kubectl create secret generic warmpod-tls --from-file=tls.crt --from-file=tls.key --from-file=ca.crt=tls.crt
secrets:
  tls: {name: warmpod-tls}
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
