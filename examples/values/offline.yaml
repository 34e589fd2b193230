# A cluster without the Hub: tokenizers come from a volume. Checkpoints go to a Redis that already runs.
pods:
  selector:
    matchExpressions:
      - {key: app, operator: In, values: [vllm, sglang]}
      - {key: canary, operator: DoesNotExist}
tokenizers:
  offline: true
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  models:
    Qwen/Qwen3-8B: /tokenizers/qwen3-8b
redis:
  url: redis://redis.data.svc:6379
