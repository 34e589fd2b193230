# For pods that llm-d set up to connect to one indexer, with the topic kv@<pod IP>@<model>.
# Point their events at the Service <name>-events. For pods that bind their events, see llm-d-guide.yaml.
pods:
  selector:
    matchLabels:
      llm-d.ai/inference-serving: "true"
events:
  mode: central
indexer:
  replicas: 1
# So that only these pods can send events.
networkPolicy:
  enabled: true
