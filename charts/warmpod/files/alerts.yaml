# Prometheus loads this file as it is. The chart narrows each job=~".*warmpod.*" to its own release.
groups:
  - name: warmpod
    rules:
      - alert: WarmpodDown
        expr: up{job=~".*warmpod.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The router or indexer at {{ $labels.instance }} cannot be scraped."

      - alert: WarmpodNoServingPods
        expr: >-
          max by (namespace, job) (up{job=~".*warmpod.*"}) == 1
          unless on (namespace, job) warmpod_pod_healthy{job=~".*warmpod.*"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No healthy serving pod is known.
          description: Check that the selector matches ready pods, and that their port is right.

      - alert: WarmpodModelHasNoPods
        expr: max by (namespace, job, model) (warmpod_router_model_pods{job=~".*warmpod.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No pod can serve {{ $labels.model }}, so its requests get 503."
          description: Check why its pods are not ready. For a model that was removed on purpose, this ends in an hour.

      - alert: WarmpodPodUnhealthy
        expr: max by (namespace, job, pod) (warmpod_pod_healthy{job=~".*warmpod.*"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The serving pod {{ $labels.pod }} fails its health checks, and gets no requests."

      - alert: WarmpodRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(warmpod_router_requests_total{job=~".*warmpod.*", status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(warmpod_router_requests_total{job=~".*warmpod.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: WarmpodSheddingLoad
        expr: >-
          sum by (namespace, job) (rate(warmpod_router_requests_total{job=~".*warmpod.*", status="429"}[5m]))
          / sum by (namespace, job) (rate(warmpod_router_requests_total{job=~".*warmpod.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused with 429."
          description: Add serving pods, or routers if they are at max-in-flight.

      - alert: WarmpodBusy
        expr: rate(process_cpu_seconds_total{job=~".*warmpod.*"}[5m]) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The router or indexer at {{ $labels.instance }} uses nearly a whole core."
          description: Its event loop runs on one core. Add routers, or split the fleet between releases.

      - alert: WarmpodIndexerUnavailable
        expr: >-
          sum by (namespace, job)
          (rate(warmpod_router_unscored_requests_total{job=~".*warmpod.*", reason="indexer_unavailable"}[5m]))
          / sum by (namespace, job) (rate(warmpod_router_requests_total{job=~".*warmpod.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed without a score: no indexer answers in time."

      - alert: WarmpodEventsMissing
        expr: max by (namespace, job) (warmpod_publishers{job=~".*warmpod.*", state="estimated"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The caches of {{ $value }} pods are guessed, since no KV events arrive from them."
          description: warmpod doctor names the cause.

      - alert: WarmpodIndexIncomplete
        expr: >-
          sum by (namespace, job) (warmpod_publishers{job=~".*warmpod.*", state=~"partial|recovering"})
          / sum by (namespace, job) (warmpod_publishers{job=~".*warmpod.*"}) > 0.25
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of pods may hold blocks that the index does not know."
          description: With the sidecar, a pod becomes exact again by itself.

      - alert: WarmpodPredictionsTooHigh
        expr: >-
          sum by (namespace, job) (rate(warmpod_router_predictions_total{job=~".*warmpod.*", result="too_high"}[10m]))
          / sum by (namespace, job) (rate(warmpod_router_predictions_total{job=~".*warmpod.*"}[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests hit less of the cache than predicted."
          description: The dashboard shows on which pods, and warmpod doctor names the cause.

      - alert: WarmpodTokenizerMismatch
        expr: max by (namespace, job, model) (warmpod_tokenizer_mismatch{job=~".*warmpod.*"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Prompts for {{ $labels.model }} are tokenized by its engines, since ours differ."
          description: This adds a call to every request. Give warmpod the engine's tokenizer and chat template.

      - alert: WarmpodIndexNearlyFull
        expr: warmpod_index_blocks{job=~".*warmpod.*"} / warmpod_index_max_blocks{job=~".*warmpod.*"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The index at {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          description: Raise max-blocks, and the memory with it.

      - alert: WarmpodCheckpointsFailing
        expr: >-
          sum by (namespace, job) (rate(warmpod_checkpoints_total{job=~".*warmpod.*", result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Checkpoints do not reach Redis, so a new indexer would start without them.
