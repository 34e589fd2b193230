# A JSON patch that turns on KV events. vLLM must be the pod's first container, with its flags in `args`.
# vLLM binds an endpoint that has a *, and connects to any other. Its replay socket always binds.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://127.0.0.1:5657"}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --enable-prompt-tokens-details
