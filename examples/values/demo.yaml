# A whole fleet without GPUs or downloads. Its workers only keep time, and answer with filler.
serving:
  enabled: true
  engine: worker
  model: demo
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
