# Values for the prometheus-adapter chart. They serve the metrics that hpa.yaml asks for.
rules:
  custom:
    - seriesQuery: '{__name__=~"llmscaler_requests_(in_flight|queued)", namespace!=""}'
      resources: &resources
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
          llmdeployment: {group: llmscaler.dev, resource: llmdeployment}
      metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>}) by (<<.GroupBy>>)
    - seriesQuery: 'llmscaler_kv_cache_usage{namespace!=""}'
      resources: *resources
      metricsQuery: avg(<<.Series>>{<<.LabelMatchers>>}) by (<<.GroupBy>>)
