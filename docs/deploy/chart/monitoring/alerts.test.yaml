# Each alert both fires and stays silent: `promtool test rules alerts.test.yaml`. A step is a minute.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the routers' job goes, and another stays
    interval: 1m
    input_series:
      - series: 'up{job="warmlane", instance="r1"}'
        values: 1x10 stale
      - series: 'up{job="other"}'
        values: 1x30
    alert_rule_test:
      - {alertname: WarmlaneNotScraped, eval_time: 10m, exp_alerts: []}
      - alertname: WarmlaneNotScraped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus knows no router, so no other alert can fire.
              description: Check that the routers run, and that their job's name matches these rules.

  - name: one router goes down, and another misses one scrape
    interval: 1m
    input_series:
      - series: 'up{job="warmlane", instance="r1"}'
        values: 1x4 0x4 1x5
      - series: 'up{job="warmlane", instance="r2"}'
        values: 1x7 0 1x6
      - series: 'up{job="other"}'
        values: 0x15
    alert_rule_test:
      - {alertname: WarmlaneRouterDown, eval_time: 6m, exp_alerts: []}
      - alertname: WarmlaneRouterDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: warmlane, instance: r1}
            exp_annotations:
              summary: The router r1 cannot be scraped.
              description: It is down or frozen, or it refuses the metrics token. Prometheus's list of targets says which.
      - {alertname: WarmlaneRouterDown, eval_time: 11m, exp_alerts: []}

  - name: one router loses NATS
    interval: 1m
    input_series:
      - series: 'warmlane_replica_connected{job="warmlane", instance="r1"}'
        values: 1 0x10 1x3
      - series: 'warmlane_replica_connected{job="warmlane", instance="r2"}'
        values: 1x15
    alert_rule_test:
      - {alertname: WarmlaneReplicaCutOff, eval_time: 5m, exp_alerts: []}
      - alertname: WarmlaneReplicaCutOff
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, instance: r1}
            exp_annotations:
              summary: The router r1 has no connection to NATS.
              description: It routes without the other routers' load, so workers can be overfilled. Its log gives the cause.
      - {alertname: WarmlaneReplicaCutOff, eval_time: 13m, exp_alerts: []}

  - name: one router's disk fills
    interval: 1m
    input_series:
      - series: 'warmlane_state_writable{job="warmlane", instance="r1"}'
        values: 1 0x20
      - series: 'warmlane_state_writable{job="warmlane", instance="r2"}'
        values: 1x21
    alert_rule_test:
      - {alertname: WarmlaneStateNotSaved, eval_time: 15m, exp_alerts: []}
      - alertname: WarmlaneStateNotSaved
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, instance: r1}
            exp_annotations:
              summary: The router r1 cannot write to its state folder.
              description: After a restart it would not know what the workers have cached. Its log gives the cause.

  - name: one model gets 503 for long, and another once
    interval: 1m
    input_series:
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="a", reason="no_worker"}'
        values: 0x4 10+10x9 100x10
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", reason="no_worker"}'
        values: 0x4 10+10x9 100x10
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="b", reason="no_worker"}'
        values: 0x8 5x16
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="b", reason="wait"}'
        values: 0+10x25
    alert_rule_test:
      - {alertname: WarmlaneModelUnavailable, eval_time: 6m, exp_alerts: []}
      - alertname: WarmlaneModelUnavailable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: warmlane, model: a}
            exp_annotations:
              summary: Requests for a get 503, as it has no worker.
              description: The admin page shows which workers are down, and why.
          - exp_labels: {severity: critical, job: warmlane}
            exp_annotations:
              summary: Requests for an unknown model get 503, as it has no worker.
              description: The admin page shows which workers are down, and why.
      - {alertname: WarmlaneModelUnavailable, eval_time: 20m, exp_alerts: []}

  - name: a tenth of one model's requests fail, and clients' own mistakes do not count
    interval: 1m
    input_series:
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", outcome="failed"}'
        values: 0+10x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r2", model="a", outcome="completed"}'
        values: 0+90x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="failed"}'
        values: 0+1x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="completed"}'
        values: 0+99x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="invalid"}'
        values: 0+99x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="idle", outcome="failed"}'
        values: 0x20
    alert_rule_test:
      - {alertname: WarmlaneRequestsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: WarmlaneRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: warmlane, model: a}
            exp_annotations:
              summary: 10% of the requests for a fail.
              description: Every attempt failed, or the stream broke. `warmlane explain` names the workers and the causes.

  - name: most clients of one model leave, and a few of another
    interval: 1m
    input_series:
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", outcome="cancelled"}'
        values: 0+80x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", outcome="completed"}'
        values: 0+20x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="cancelled"}'
        values: 0+20x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="completed"}'
        values: 0+80x20
    alert_rule_test:
      - {alertname: WarmlaneClientsLeaving, eval_time: 9m, exp_alerts: []}
      - alertname: WarmlaneClientsLeaving
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a}
            exp_annotations:
              summary: Clients give up 80% of their requests for a.
              description: Their timeouts may be shorter than the wait. Compare the time in the queue on the dashboard.

  - name: the queue refuses one tenant, and clients without one
    interval: 1m
    input_series:
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="a", tenant="red", reason="wait"}'
        values: 0+25x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", tenant="red", outcome="rejected"}'
        values: 0+25x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", tenant="red", outcome="completed"}'
        values: 0+75x20
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="a", tenant="blue", reason="depth"}'
        values: 0+1x20
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="a", tenant="blue", reason="no_worker"}'
        values: 0+50x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="a", tenant="blue", outcome="completed"}'
        values: 0+99x20
      - series: 'warmlane_model_rejections_total{job="warmlane", instance="r1", model="b", reason="tokens"}'
        values: 0+5x20
      - series: 'warmlane_model_requests_total{job="warmlane", instance="r1", model="b", outcome="rejected"}'
        values: 0+5x20
    alert_rule_test:
      - {alertname: WarmlaneQueueOverflowing, eval_time: 9m, exp_alerts: []}
      - alertname: WarmlaneQueueOverflowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a, tenant: red}
            exp_annotations:
              summary: 25% of the requests of red for a get 429.
              description: They pass a bound of the router's queue. Add workers, or give the tenant more weight.
          - exp_labels: {severity: warning, job: warmlane, model: b}
            exp_annotations:
              summary: 100% of the requests for b get 429.
              description: They pass a bound of the router's queue. Add workers, or give the tenant more weight.

  - name: a tenth of one model's streams are slow, and a hundredth of another's
    interval: 1m
    input_series:
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="a", le="5"}'
        values: 0+90x20
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="a", le="10"}'
        values: 0+100x20
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="a", le="+Inf"}'
        values: 0+100x20
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="b", le="5"}'
        values: 0+99x20
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="b", le="10"}'
        values: 0+100x20
      - series: 'warmlane_model_time_to_first_token_seconds_bucket{job="warmlane", instance="r1", model="b", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: WarmlaneSlowFirstToken, eval_time: 9m, exp_alerts: []}
      - alertname: WarmlaneSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a}
            exp_annotations:
              summary: One stream of a in 20 waits over 7.5s for its first token.
              description: Compare the time in the queue and the cache hits on the dashboard.

  - name: one model never starts, and another does after ten minutes
    interval: 1m
    input_series:
      - series: 'warmlane_cold_start_requests{job="warmlane", instance="r1", model="a"}'
        values: 3x20
      - series: 'warmlane_cold_start_requests{job="warmlane", instance="r1", model="b"}'
        values: 3x10 0x10
    alert_rule_test:
      - {alertname: WarmlaneColdStartStuck, eval_time: 14m, exp_alerts: []}
      - alertname: WarmlaneColdStartStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a}
            exp_annotations:
              summary: Requests have waited 15 minutes for a to get a worker.
              description: Check the autoscaler, and that the engine's pod can be scheduled.

  - name: one model loses its hits; others report seldom, never, or have few to lose
    interval: 1m
    input_series:
      - series: 'warmlane_model_prompt_tokens_total{job="warmlane", instance="r1", model="a"}'
        values: 0+1000x25
      - series: 'warmlane_model_reported_prompt_tokens_total{job="warmlane", instance="r1", model="a"}'
        values: 0+1000x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="a", stage="chosen"}'
        values: 0+800x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="a", stage="delivered"}'
        values: 0+200x25
      - series: 'warmlane_model_prompt_tokens_total{job="warmlane", instance="r1", model="seldom"}'
        values: 0+1000x25
      - series: 'warmlane_model_reported_prompt_tokens_total{job="warmlane", instance="r1", model="seldom"}'
        values: 0+100x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="seldom", stage="chosen"}'
        values: 0+800x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="seldom", stage="delivered"}'
        values: 0+80x25
      - series: 'warmlane_model_prompt_tokens_total{job="warmlane", instance="r1", model="never"}'
        values: 0+1000x25
      - series: 'warmlane_model_reported_prompt_tokens_total{job="warmlane", instance="r1", model="never"}'
        values: 0+0x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="never", stage="chosen"}'
        values: 0+800x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="never", stage="delivered"}'
        values: 0+0x25
      - series: 'warmlane_model_prompt_tokens_total{job="warmlane", instance="r1", model="few"}'
        values: 0+1000x25
      - series: 'warmlane_model_reported_prompt_tokens_total{job="warmlane", instance="r1", model="few"}'
        values: 0+1000x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="few", stage="chosen"}'
        values: 0+100x25
      - series: 'warmlane_model_cached_tokens_total{job="warmlane", instance="r1", model="few", stage="delivered"}'
        values: 0+0x25
    alert_rule_test:
      - {alertname: WarmlaneCacheHitsLost, eval_time: 14m, exp_alerts: []}
      - alertname: WarmlaneCacheHitsLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a}
            exp_annotations:
              summary: The engines of a find 25% of the cache hits that the router expects.
              description: The router's view of their caches is wrong. Run `warmlane doctor`.

  - name: one pool loses all its workers, and another only some
    interval: 1m
    input_series:
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="p", model="a", worker_type="prefill", state="healthy"}'
        values: 1 0x9
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="d", model="a", worker_type="decode", state="healthy"}'
        values: 1x10
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="x", model="b", worker_type="aggregated", state="healthy"}'
        values: 0x10
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="y", model="b", worker_type="aggregated", state="healthy"}'
        values: 1x10
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="new", worker_type="aggregated", state="healthy"}'
        values: 0x10
    alert_rule_test:
      - {alertname: WarmlaneNoHealthyWorker, eval_time: 2m, exp_alerts: []}
      - alertname: WarmlaneNoHealthyWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: warmlane, model: a, worker_type: prefill}
            exp_annotations:
              summary: No prefill worker of a is healthy.
              description: The admin page shows each worker's state and problems.

  - name: two routers see one worker down, one never answers, and one is drained
    interval: 1m
    input_series:
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="x", model="a", worker_type="aggregated", state="down"}'
        values: 1x15
      - series: 'warmlane_worker_state{job="warmlane", instance="r2", worker="x", model="a", worker_type="aggregated", state="down"}'
        values: 1x15
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="new", worker_type="aggregated", state="starting"}'
        values: 1x15
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="y", model="a", worker_type="aggregated", state="draining"}'
        values: 1x15
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="y", model="a", worker_type="aggregated", state="down"}'
        values: 0x15
    alert_rule_test:
      - {alertname: WarmlaneWorkerDown, eval_time: 9m, exp_alerts: []}
      - alertname: WarmlaneWorkerDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a, worker: x}
            exp_annotations:
              summary: The worker x has been out of use for 10 minutes, and is not being drained.
              description: The admin page gives the cause.
          - exp_labels: {severity: warning, job: warmlane, worker: new}
            exp_annotations:
              summary: The worker new has been out of use for 10 minutes, and is not being drained.
              description: The admin page gives the cause.

  - name: a worker in use has a problem, and one that is down has its own alert
    interval: 1m
    input_series:
      - series: 'warmlane_worker_problem{job="warmlane", instance="r1", worker="x", code="events_off"}'
        values: 1x20
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="x", model="a", worker_type="aggregated", state="healthy"}'
        values: 1x20
      - series: 'warmlane_worker_problem{job="warmlane", instance="r2", worker="x", code="events_off"}'
        values: 1x20
      - series: 'warmlane_worker_state{job="warmlane", instance="r2", worker="x", model="a", worker_type="aggregated", state="healthy"}'
        values: 1x20
      - series: 'warmlane_worker_problem{job="warmlane", instance="r1", worker="y", code="unreachable"}'
        values: 1x20
      - series: 'warmlane_worker_state{job="warmlane", instance="r1", worker="y", model="a", worker_type="aggregated", state="healthy"}'
        values: 0x20
    alert_rule_test:
      - {alertname: WarmlaneWorkerProblem, eval_time: 14m, exp_alerts: []}
      - alertname: WarmlaneWorkerProblem
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a, worker: x, code: events_off}
            exp_annotations:
              summary: The worker x serves requests, but has the problem events_off.
              description: The admin page and `warmlane doctor` give the remedy.

  - name: one pool stays full, and another has a burst
    interval: 1m
    input_series:
      - series: 'warmlane_pool_saturation{job="warmlane", instance="r1", model="a", worker_type="decode"}'
        values: 1.25x20
      - series: 'warmlane_pool_saturation{job="warmlane", instance="r1", model="b", worker_type="decode"}'
        values: 0.5x14 3 0.5x5
    alert_rule_test:
      - {alertname: WarmlanePoolSaturated, eval_time: 14m, exp_alerts: []}
      - alertname: WarmlanePoolSaturated
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a, worker_type: decode}
            exp_annotations:
              summary: The decode workers of a are at 125% of what they can take.
              description: Add workers, or raise the autoscaler's maximum.

  - name: one worker's cache is full, one is half full, and one has no stated size
    interval: 1m
    input_series:
      - series: 'warmlane_worker_kv_active_tokens{job="warmlane", instance="r1", worker="x", model="a"}'
        values: 980x15
      - series: 'warmlane_worker_kv_capacity_tokens{job="warmlane", instance="r1", worker="x", model="a"}'
        values: 1000x15
      - series: 'warmlane_worker_kv_active_tokens{job="warmlane", instance="r1", worker="y", model="a"}'
        values: 500x15
      - series: 'warmlane_worker_kv_capacity_tokens{job="warmlane", instance="r1", worker="y", model="a"}'
        values: 1000x15
      - series: 'warmlane_worker_kv_active_tokens{job="warmlane", instance="r1", worker="z", model="a"}'
        values: 9000x15
    alert_rule_test:
      - {alertname: WarmlaneKvCacheFull, eval_time: 9m, exp_alerts: []}
      - alertname: WarmlaneKvCacheFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: warmlane, model: a, worker: x}
            exp_annotations:
              summary: Running requests need 98% of the KV cache of x.
              description: Its engine keeps little for reuse, and may preempt requests. Add workers, or set --busy-kv-fraction.
