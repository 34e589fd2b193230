# Routes to vLLM pods that already run, and that bind their events on port 5557 and their replay on 5657.
pods:
  selector:
    matchLabels:
      app: vllm
  eventsPort: 5557
  replayPort: 5657
