# For pods from llm-d's guides, which bind their events. The label's value is the guide's name.
pods:
  selector:
    matchLabels:
      llm-d.ai/guide: precise-prefix-cache-routing
  eventsPort: 5556
  replayPort: 5559
