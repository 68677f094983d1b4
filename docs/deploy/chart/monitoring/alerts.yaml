# Prometheus alert rules for Warmlane. They watch the jobs that have "warmlane" in their name, each on
# its own. The thresholds are starting points: set them from what you have promised your users.
groups:
  - name: warmlane-routers
    rules:
      - alert: WarmlaneNotScraped
        expr: absent(up{job=~".*warmlane.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus knows no router, so no other alert can fire.
          description: Check that the routers run, and that their job's name matches these rules.

      - alert: WarmlaneRouterDown
        expr: up{job=~".*warmlane.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router {{ $labels.instance }} cannot be scraped.
          description: It is down or frozen, or it refuses the metrics token. Prometheus's list of targets says which.

      - alert: WarmlaneReplicaCutOff
        expr: warmlane_replica_connected{job=~".*warmlane.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} has no connection to NATS.
          description: It routes without the other routers' load, so workers can be overfilled. Its log gives the cause.

      - alert: WarmlaneStateNotSaved
        expr: warmlane_state_writable{job=~".*warmlane.*"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} cannot write to its state folder.
          description: After a restart it would not know what the workers have cached. Its log gives the cause.

  - name: warmlane-requests
    rules:
      # This also covers a model whose workers have all been removed, and so have no series.
      - alert: WarmlaneModelUnavailable
        expr: |
          sum by (job, model) (rate(warmlane_model_rejections_total{job=~".*warmlane.*", reason="no_worker"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ or $labels.model "an unknown model" }} get 503, as it has no worker.
          description: The admin page shows which workers are down, and why.

      - alert: WarmlaneRequestsFailing
        expr: |
          sum by (job, model) (rate(warmlane_model_requests_total{job=~".*warmlane.*", outcome="failed"}[5m]))
            / sum by (job, model) (rate(warmlane_model_requests_total{job=~".*warmlane.*", outcome=~"completed|failed"}[5m]))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail.'
          description: Every attempt failed, or the stream broke. `warmlane explain` names the workers and the causes.

      # Clients that give up before the queue's bound get no 429, and have no time to a first token.
      - alert: WarmlaneClientsLeaving
        expr: |
          sum by (job, model) (rate(warmlane_model_requests_total{job=~".*warmlane.*", outcome="cancelled"}[5m]))
            / sum by (job, model) (rate(warmlane_model_requests_total{job=~".*warmlane.*", outcome=~"completed|cancelled"}[5m]))
            > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Clients give up {{ $value | humanizePercentage }} of their requests for {{ $labels.model }}.
          description: Their timeouts may be shorter than the wait. Compare the time in the queue on the dashboard.

      - alert: WarmlaneQueueOverflowing
        expr: |
          sum by (job, model, tenant) (rate(warmlane_model_rejections_total{job=~".*warmlane.*", reason=~"depth|tokens|wait|queue_depth"}[5m]))
            / sum by (job, model, tenant) (rate(warmlane_model_requests_total{job=~".*warmlane.*"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests {{ with $labels.tenant }}of {{ . }} {{ end }}for {{ $labels.model }} get 429.'
          description: They pass a bound of the router's queue. Add workers, or give the tenant more weight.

      - alert: WarmlaneSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (job, model, le) (rate(warmlane_model_time_to_first_token_seconds_bucket{job=~".*warmlane.*"}[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One stream of {{ $labels.model }} in 20 waits over {{ $value | humanizeDuration }} for its first token.
          description: Compare the time in the queue and the cache hits on the dashboard.

      - alert: WarmlaneColdStartStuck
        expr: sum by (job, model) (warmlane_cold_start_requests{job=~".*warmlane.*"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests have waited 15 minutes for {{ $labels.model }} to get a worker.
          description: Check the autoscaler, and that the engine's pod can be scheduled.

      # Below a fifth of expected hits, the ratio is mostly noise.
      - alert: WarmlaneCacheHitsLost
        expr: |
          (
            sum by (job, model) (rate(warmlane_model_cached_tokens_total{job=~".*warmlane.*", stage="delivered"}[10m]))
              / sum by (job, model) (rate(warmlane_model_reported_prompt_tokens_total{job=~".*warmlane.*"}[10m]))
          ) / (
            sum by (job, model) (rate(warmlane_model_cached_tokens_total{job=~".*warmlane.*", stage="chosen"}[10m]))
              / sum by (job, model) (rate(warmlane_model_prompt_tokens_total{job=~".*warmlane.*"}[10m]))
              > 0.2
          ) < 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The engines of {{ $labels.model }} find {{ $value | humanizePercentage }} of the cache hits that the router expects.
          description: The router's view of their caches is wrong. Run `warmlane doctor`.

  # Each router reports every worker, so these rules take one value from all of them.
  - name: warmlane-workers
    rules:
      - alert: WarmlaneNoHealthyWorker
        expr: |
          max by (job, model, worker_type) (warmlane_worker_state{job=~".*warmlane.*", state="healthy", model!=""}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.worker_type }} worker of {{ $labels.model }} is healthy.
          description: The admin page shows each worker's state and problems.

      - alert: WarmlaneWorkerDown
        expr: |
          max by (job, model, worker) (warmlane_worker_state{job=~".*warmlane.*", state=~"starting|down|not_ready"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} has been out of use for 10 minutes, and is not being drained.
          description: The admin page gives the cause.

      - alert: WarmlaneWorkerProblem
        expr: |
          max by (job, model, worker, code) (
            warmlane_worker_problem{job=~".*warmlane.*"}
              * on (job, instance, worker) group_left (model) warmlane_worker_state{job=~".*warmlane.*", state="healthy"}
          ) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} serves requests, but has the problem {{ $labels.code }}.
          description: The admin page and `warmlane doctor` give the remedy.

      - alert: WarmlanePoolSaturated
        expr: |
          max by (job, model, worker_type) (avg_over_time(warmlane_pool_saturation{job=~".*warmlane.*"}[5m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.worker_type }} workers of {{ $labels.model }} are at {{ $value | humanizePercentage }} of what they can take.
          description: Add workers, or raise the autoscaler's maximum.

      - alert: WarmlaneKvCacheFull
        expr: |
          max by (job, model, worker) (
            avg_over_time(warmlane_worker_kv_active_tokens{job=~".*warmlane.*"}[5m])
              / warmlane_worker_kv_capacity_tokens{job=~".*warmlane.*"}
          ) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Running requests need {{ $value | humanizePercentage }} of the KV cache of {{ $labels.worker }}.
          description: Its engine keeps little for reuse, and may preempt requests. Add workers, or set --busy-kv-fraction.
