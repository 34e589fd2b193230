# A small real model on the CPU, from warmpod's worker image, behind one router with its own index.
serving:
  enabled: true
  engine: worker
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  args: [--threads=2]
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 3Gi}
router:
  replicas: 1
indexer:
  enabled: false
