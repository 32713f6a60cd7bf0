# Alerts for one deployment, whose workers are scraped as the job `megaflow`. docs/reference/monitoring.md says what to do about each.
groups:
  - name: megaflow
    rules:
      - alert: WorkerDown
        expr: up{job="megaflow"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: WorkerCutOff
        expr: megaflow_worker_state{state="cut_off"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The heartbeats of {{ $labels.instance }} do not come back from the bus"

      - alert: NoScheduler
        expr: absent(megaflow_partitions_owned{topic="slots"} > 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No scheduler leads, so no rollout starts

      - alert: NoAgentWorker
        expr: absent(megaflow_partitions_owned{topic="rollouts"} > 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No agent worker reads the rollouts, so none moves

      - alert: NoHost
        expr: sum(megaflow_sandboxes_waiting) > 0 and sum(megaflow_hosts{state="up"}) == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Sandboxes wait, and no host takes any

      - alert: HostSick
        expr: sum(megaflow_hosts{state="sick"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Hosts whose engine does not answer: {{ $value }}"

      - alert: RolloutsFailing
        expr: >-
          (sum by (cause) (increase(megaflow_rollouts_ended_total{status="failed"}[15m])) >= 3)
          / scalar(sum(increase(megaflow_rollouts_ended_total{status!="cancelled"}[15m]))) > 0.05
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of rollouts fail with {{ $labels.cause }}"

      # With `unless`, it also holds for a model that has never answered, and so has no series of answers.
      - alert: ModelFailing
        expr: >-
          sum by (model) (rate(megaflow_model_errors_total{cause!="context_overflow"}[2m])) > 0
          unless sum by (model) (rate(megaflow_phase_seconds_count{phase="model"}[2m]))
          >= sum by (model) (rate(megaflow_model_errors_total{cause!="context_overflow"}[2m]))
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Most calls to {{ $labels.model }} fail"

      - alert: RunPaused
        expr: sum(megaflow_runs_paused) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Paused runs: {{ $value }}"

      - alert: QueueHeldBack
        expr: sum by (queue) (megaflow_queue_depth) > 0 and sum by (queue) (megaflow_queue_limit) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The quota of the queue {{ $labels.queue }} lets no rollout start"

      - alert: NewDeadLetters
        expr: max(megaflow_dead_letters - min_over_time(megaflow_dead_letters[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Messages sent to dead letters in 15 minutes: {{ $value }}"

      - alert: ConsumerLagging
        expr: megaflow_consumer_lag > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value }} records behind on {{ $labels.topic }}"

      - alert: LaunchesFailing
        expr: sum(megaflow_failed_launches) >= 2
        labels: { severity: critical }
        annotations:
          summary: "In {{ $value }} launches in a row, no instance became a host"
