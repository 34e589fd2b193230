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
          summary: "A process of the router or indexer at {{ $labels.instance }} uses nearly a whole core."
          description: A process runs on one core. Add front ends or routers. If it is a scheduler or an indexer, split the fleet between releases.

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

      - alert: WarmpodHitRateFalling
        expr: >-
          sum by (namespace, job) (rate(warmpod_router_prompt_tokens_total{job=~".*warmpod.*", outcome="cached"}[6h]))
          / sum by (namespace, job) (rate(warmpod_router_prompt_tokens_total{job=~".*warmpod.*"}[6h]))
          - sum by (namespace, job) (rate(warmpod_router_prompt_tokens_total{job=~".*warmpod.*", outcome="cached"}[10m]))
          / sum by (namespace, job) (rate(warmpod_router_prompt_tokens_total{job=~".*warmpod.*"}[10m])) > 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate is {{ $value | humanizePercentage }} of prompt tokens below that of the last 6 hours."
          description: >-
            See on the status page where prompt tokens went. If they were evicted, add cache or pods.
            If they were never seen, look for a client that changed the start of its prompts.

      - alert: WarmpodFirstTokensSlow
        expr: >-
          histogram_quantile(0.9,
          sum by (namespace, job, le) (rate(warmpod_router_first_byte_seconds_bucket{job=~".*warmpod.*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of streams wait over {{ $value | humanizeDuration }} for their first token."
          description: Open one of the status page's slowest requests. If it was held, add pods; if it missed, see where.

      - alert: WarmpodQueueGrowing
        expr: >-
          sum by (namespace, job) (avg_over_time(warmpod_router_held{job=~".*warmpod.*"}[5m]))
          > 10 + sum by (namespace, job) (avg_over_time(warmpod_router_held{job=~".*warmpod.*"}[5m] offset 15m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests wait in the routers, and their number keeps growing."
          description: The pods cannot keep up. Add some, or limit the tenant whose traffic has grown.

      - alert: WarmpodTenantAtItsLimit
        expr: >-
          sum by (namespace, job, tenant)
          (rate(warmpod_router_tenant_refusals_total{job=~".*warmpod.*", code=~"tenant_.*"}[5m]))
          / sum by (namespace, job, tenant) (rate(warmpod_router_tenant_requests_total{job=~".*warmpod.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} are over its limits."
          description: Raise its max-in-flight or tokens-per-minute, or ask its owners to send less.

      - alert: WarmpodReloadFailed
        expr: max by (namespace, job, source) (warmpod_reload_failed{job=~".*warmpod.*"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.source }} is not in effect, and a restart may fail on it."
          description: Mend the file. The server's log and the status page name the cause.
