# Prometheus alert rules for `gemlet serve`. They expect a scrape job named gemlet: see docs/guide/serving.md.
groups:
  - name: gemlet
    rules:
      - alert: GemletDown
        expr: up{job="gemlet"} == 0 or absent(up{job="gemlet"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server cannot be scraped. Check the process, and the key that Prometheus sends.

      - alert: GemletServerErrors
        expr: |
          sum by (instance) (rate(gemlet_http_requests_total{status=~"5.."}[5m]))
            / sum by (instance) (rate(gemlet_http_requests_total{route!~"/metrics|/health"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests get a 5xx answer. Read the server's log.

      # A stream that fails has already been answered with 200.
      - alert: GemletRepliesFailing
        expr: |
          sum by (instance) (rate(gemlet_replies_total{reason="error"}[5m]))
            / sum by (instance) (rate(gemlet_replies_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of replies end in an error. Read the server's log.

      - alert: GemletQueueNearlyFull
        expr: (gemlet_requests_running + gemlet_requests_waiting) / gemlet_requests_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is over 80% full, and past its limit requests get 429. Add capacity.

      - alert: GemletSlowFirstToken
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(gemlet_first_token_seconds_bucket[10m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of replies take more than 30 s to start. Look at the queue and the cache hits.

      - alert: GemletSlowTokens
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(gemlet_between_tokens_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the gaps between tokens exceed 1 s. Look for swapping or a busy CPU.
