# promtool test rules alerts.test.yml
# Each rule stays quiet at first, then fires for an instance just over its threshold and not for one just under it.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: GemletDown
    interval: 1m
    input_series:
      - {series: 'up{job="gemlet", instance="good"}', values: 1 0 1 1 1 1}
      - {series: 'up{job="gemlet", instance="bad"}', values: 1 0 0 0 0 0}
    alert_rule_test:
      - {eval_time: 2m, alertname: GemletDown, exp_alerts: []}
      - eval_time: 4m
        alertname: GemletDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gemlet, instance: bad}
            exp_annotations:
              summary: The server cannot be scraped. Check the process, and the key that Prometheus sends.

  - name: GemletDown, with no target
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="good"}', values: 1+0x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: GemletDown, exp_alerts: []}
      - eval_time: 4m
        alertname: GemletDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gemlet}
            exp_annotations:
              summary: The server cannot be scraped. Check the process, and the key that Prometheus sends.

  - name: GemletServerErrors
    interval: 1m
    input_series:
      - {series: 'gemlet_http_requests_total{instance="good", route="/v1/messages", status="200"}', values: 0+50x20}
      - {series: 'gemlet_http_requests_total{instance="good", route="/v1/messages", status="400"}', values: 0+49x20}
      - {series: 'gemlet_http_requests_total{instance="good", route="/v1/messages", status="500"}', values: 0+1x20}
      - {series: 'gemlet_http_requests_total{instance="bad", route="/v1/messages", status="200"}', values: 0+97x20}
      - {series: 'gemlet_http_requests_total{instance="bad", route="/v1/messages", status="503"}', values: 0+3x20}
      - {series: 'gemlet_http_requests_total{instance="bad", route="/health", status="200"}', values: 0+900x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GemletServerErrors, exp_alerts: []}
      - eval_time: 10m
        alertname: GemletServerErrors
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: Over 2% of requests get a 5xx answer. Read the server's log.

  - name: GemletRepliesFailing
    interval: 1m
    input_series:
      - {series: 'gemlet_replies_total{instance="good", reason="cancelled"}', values: 0+99x20}
      - {series: 'gemlet_replies_total{instance="good", reason="error"}', values: 0+1x20}
      - {series: 'gemlet_replies_total{instance="bad", reason="stop"}', values: 0+97x20}
      - {series: 'gemlet_replies_total{instance="bad", reason="error"}', values: 0+3x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GemletRepliesFailing, exp_alerts: []}
      - eval_time: 10m
        alertname: GemletRepliesFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: Over 2% of replies end in an error. Read the server's log.

  - name: GemletQueueNearlyFull
    interval: 1m
    input_series:
      - {series: 'gemlet_requests_running{instance="good"}', values: 20+0x20}
      - {series: 'gemlet_requests_waiting{instance="good"}', values: 59+0x20}
      - {series: 'gemlet_requests_limit{instance="good"}', values: 100+0x20}
      - {series: 'gemlet_requests_running{instance="bad"}', values: 20+0x20}
      - {series: 'gemlet_requests_waiting{instance="bad"}', values: 61+0x20}
      - {series: 'gemlet_requests_limit{instance="bad"}', values: 100+0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: GemletQueueNearlyFull, exp_alerts: []}
      - eval_time: 10m
        alertname: GemletQueueNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The queue is over 80% full, and past its limit requests get 429. Add capacity.

  - name: GemletSlowFirstToken
    interval: 1m
    input_series:
      - {series: 'gemlet_first_token_seconds_bucket{instance="good", le="30.0"}', values: 0+96x20}
      - {series: 'gemlet_first_token_seconds_bucket{instance="good", le="60.0"}', values: 0+100x20}
      - {series: 'gemlet_first_token_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20}
      - {series: 'gemlet_first_token_seconds_bucket{instance="bad", le="30.0"}', values: 0+94x20}
      - {series: 'gemlet_first_token_seconds_bucket{instance="bad", le="60.0"}', values: 0+100x20}
      - {series: 'gemlet_first_token_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GemletSlowFirstToken, exp_alerts: []}
      - eval_time: 15m
        alertname: GemletSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Over 5% of replies take more than 30 s to start. Look at the queue and the cache hits.

  - name: GemletSlowTokens
    interval: 1m
    input_series:
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="good", le="1.0"}', values: 0+96x20}
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="good", le="2.5"}', values: 0+100x20}
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20}
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="bad", le="1.0"}', values: 0+94x20}
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="bad", le="2.5"}', values: 0+100x20}
      - {series: 'gemlet_between_tokens_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GemletSlowTokens, exp_alerts: []}
      - eval_time: 15m
        alertname: GemletSlowTokens
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Over 5% of the gaps between tokens exceed 1 s. Look for swapping or a busy CPU.
