# promtool test rules tests/monitoring/alerts.test.yml
# Each case lists every alert that fires.
rule_files: [../../ops/monitoring/alerts.yml]

tests:
  - name: work that makes no tokens is not stuck
    interval: 1m
    input_series:
      - {series: 'headrace_running_jobs{model="prefilling", task="chat"}', values: 1x20}
      - {series: 'headrace_completion_tokens_total{model="prefilling", task="chat"}', values: 5x20}
      - {series: 'headrace_busy_seconds_total{model="prefilling"}', values: 0+60x20}
      - {series: 'headrace_running_jobs{model="scoring-remotely", task="completion"}', values: 4x20}
      - {series: 'headrace_completion_tokens_total{model="scoring-remotely", task="completion"}', values: 0x20}
      - {series: 'headrace_jobs_total{model="scoring-remotely", task="completion", outcome="completed"}', values: 0+9x20}
      - {series: 'headrace_running_jobs{model="voice", task="speech"}', values: 1x20}
      - {series: 'headrace_completion_tokens_total{model="voice", task="speech"}', values: 0x20}
      - {series: 'headrace_jobs_total{model="voice", task="speech", outcome="completed"}', values: 0+9x20}
      - {series: 'headrace_running_jobs{model="writing-remotely", task="chat"}', values: 1x20}
      - {series: 'headrace_completion_tokens_total{model="writing-remotely", task="chat"}', values: 0+90x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: clients that give up are no progress
    interval: 1m
    input_series:
      - {series: 'headrace_running_jobs{model="m", task="chat"}', values: 1x20}
      - {series: 'headrace_completion_tokens_total{model="m", task="chat"}', values: 5x20}
      - {series: 'headrace_jobs_total{model="m", task="chat", outcome="aborted"}', values: 0+1x20}
      - {series: 'headrace_running_jobs{model="voice", task="speech"}', values: 1x20}
      - {series: 'headrace_completion_tokens_total{model="well", task="chat"}', values: 0+90x20}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="HeadraceStuck", model="m"}', value: 1}
          - {labels: '{alertname="HeadraceStuck", model="voice"}', value: 1}

  - name: each other rule stays quiet for ten good minutes, and then fires once
    interval: 1m
    input_series:
      - {series: 'up{job="headrace"}', values: 1x10 0x25}
      - {series: headrace_redis_up, values: 1x10 0x25}
      - {series: 'headrace_members{service="aggregator"}', values: 1x10 0x25}
      - {series: 'headrace_unserved_jobs{instance="a"}', values: 0x10 3x25}
      - {series: 'headrace_unserved_jobs{instance="b"}', values: 0x10 3x25}
      - {series: 'headrace_queue_fill_ratio{class="interactive"}', values: 0.5x10 0.9x25}
      - {series: 'headrace_queue_fill_ratio{class="bulk"}', values: 1x36}
      - {series: 'headrace_first_token_seconds_bucket{priority="high", le="10.0"}', values: 0+9x10 90x25}
      - {series: 'headrace_first_token_seconds_bucket{priority="high", le="20.0"}', values: 0+9x36}
      - {series: 'headrace_first_token_seconds_bucket{priority="high", le="+Inf"}', values: 0+9x36}
      - {series: 'headrace_jobs_total{outcome="completed"}', values: 0+9x36}
      - {series: 'headrace_jobs_total{outcome="failed"}', values: 0x10 1+1x25}
      - {series: 'headrace_http_replies_total{route="/ready", code="503"}', values: 0+9x36}
      - {series: 'headrace_http_replies_total{route="/v1/requests", code="503"}', values: 0x10 1+1x25}
      - {series: headrace_takeovers_total, values: 0x30 1x5}
      - {series: headrace_dead_letters_total, values: 0x30 1x5}
      - {series: headrace_out_of_memory_total, values: 0x30 1x5}
      - {series: headrace_preemptions_total, values: 0+1x10 20+10x25}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}) == 1)
        eval_time: 35m
        exp_samples: [{labels: "{}", value: 12}]
