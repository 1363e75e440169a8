# Every gateway reports the whole deployment, so a sum first takes one gateway's word: max without (instance, pod).
groups:
  - name: headrace
    rules:
      - alert: HeadraceGatewayDown
        expr: up{job="headrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            Prometheus cannot scrape {{ $labels.instance }}. Start that gateway or, if it is running, give Prometheus
            an operator's key.

      - alert: HeadraceRedisDown
        expr: headrace_redis_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot reach Redis and refuses new work. Start Redis or mend the network; accepted
            work then goes on by itself.

      - alert: HeadraceNoAggregator
        expr: max by (job) (headrace_members{service="aggregator"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No request can settle and no batch can advance. Start `headrace aggregator`.

      - alert: HeadraceNoWorker
        expr: max by (job, task, model) (headrace_unserved_jobs) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            No ready worker takes the {{ $labels.task }} jobs that are waiting. Run `headrace doctor`, which says
            how to start one.

      - alert: HeadraceQueueNearlyFull
        expr: max by (job) (headrace_queue_fill_ratio{class="interactive"}) > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The queue is {{ $value | humanizePercentage }} full, and clients will soon get 429. Add workers, move bulk
            work to batches, or raise --queue-max-jobs and --queue-max-bytes.

      - alert: HeadraceSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (job, model, le) (max without (instance, pod) (
            rate(headrace_first_token_seconds_bucket{priority!="low"}[5m])))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            One job in twenty on {{ $labels.model }} waits {{ $value | humanizeDuration }} or more for its first token.
            Add workers, or send bulk work at low priority.

      - alert: HeadraceStuck
        # A long prompt, scoring and speech make no tokens, and only some engines have steps.
        expr: >-
          max by (job, model) (headrace_running_jobs{model!=""}) > 0
          unless max by (job, model) (increase(headrace_completion_tokens_total[5m])) > 0
          unless max by (job, model) (increase(headrace_busy_seconds_total[5m])) > 0
          unless max by (job, model) (increase(headrace_jobs_total{outcome=~"completed|onward"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The workers of {{ $labels.model }} hold jobs and make no progress. Read their logs, and check the server
            behind a remote engine.

      - alert: HeadraceJobsFailing
        expr: >-
          sum by (job, task, model) (max without (instance, pod) (rate(headrace_jobs_total{outcome="failed"}[5m])))
          / sum by (job, task, model) (max without (instance, pod) (rate(headrace_jobs_total[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.task }} jobs fail. Read the `error` of a failed choice, and
            the workers' logs.

      - alert: HeadraceServerErrors
        expr: >-
          sum by (job, route, code) (max without (instance, pod) (
            rate(headrace_http_replies_total{code=~"5..", route!="/ready"}[2m]))) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.route }} keeps answering {{ $labels.code }}. Run `headrace doctor`, and read the gateways' logs.

      - alert: HeadraceWorkerDied
        expr: max by (job, model) (increase(headrace_takeovers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A worker died or hung, and its jobs went back to the queue with nothing lost. Read its log, and its
            machine's for a lack of memory.

      - alert: HeadraceDeadLetter
        expr: max by (job, task, model) (increase(headrace_dead_letters_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A {{ $labels.task }} prompt killed every worker that ran it, and was given up. Run `headrace status` for
            its request's id.

      - alert: HeadraceOutOfMemory
        expr: max by (job, model) (increase(headrace_out_of_memory_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A step of {{ $labels.model }} ran out of memory. Lower --step-tokens, --batch-max-size or --kv-cache-mb.

      - alert: HeadraceKvCacheTooSmall
        expr: max by (job, model) (rate(headrace_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Sequences of {{ $labels.model }} keep losing their pages and are computed again. Raise --kv-cache-mb, or
            lower --batch-max-size.
