# Every operator replica reports the same, so each rule takes the maximum.
groups:
  - name: llmscaler
    rules:
      - alert: LLMScalerGPULeaked
        expr: max by (namespace, llmdeployment, node, device) (llmscaler_gpu_leaked_mib)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} left {{ $value }} MiB on {{ $labels.device }} of {{ $labels.node }}."
          runbook_url: docs/runbook.md#gpu-leaked

      - alert: LLMScalerDrainStuck
        expr: |
          max by (namespace, llmdeployment, engine_pod) (
            llmscaler_pod_leaving_seconds > llmscaler_pod_leaving_limit_seconds
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.engine_pod }} has been leaving for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#drain-stuck

      - alert: LLMScalerRequestsCut
        # The second half is for cuts before a replica's first scrape, which are no increase.
        expr: |
          max by (namespace, llmdeployment) (
            increase(llmscaler_requests_cut_total[15m]) > 0
            or (llmscaler_requests_cut_total > 0 unless llmscaler_requests_cut_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} cut open requests in the last 15 minutes."
          runbook_url: docs/runbook.md#requests-cut

      - alert: LLMScalerUnavailable
        # Only one that has served, or could be woken: a first start may take long.
        expr: |
          max by (namespace, llmdeployment) (llmscaler_condition{type="Available", reason="NoEngineServes"})
          and max by (namespace, llmdeployment) (max_over_time(llmscaler_condition{type="Available", status="True"}[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} answers no request."
          runbook_url: docs/runbook.md#unavailable

      - alert: LLMScalerStalled
        # Without the reason, which alternates for an engine that keeps failing.
        expr: max by (namespace, llmdeployment) (llmscaler_condition{type="Stalled", status="True"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} will not reach its spec without help."
          runbook_url: docs/runbook.md#stalled

      - alert: LLMScalerAtMaximum
        expr: max by (namespace, llmdeployment) (llmscaler_at_maximum) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} has been at maxReplicas for 30 minutes."
          runbook_url: docs/runbook.md#at-the-maximum

      - alert: LLMScalerRequestsLate
        # Twice the late share that the target allows, or one in two healthy deployments would fire.
        expr: max by (namespace, llmdeployment) (1 - llmscaler_on_time_ratio > 2 * (1 - llmscaler_on_time_target_ratio))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.llmdeployment }} misses its latency target."
          runbook_url: docs/runbook.md#late-requests

      - alert: LLMScalerNoLeader
        expr: absent(llmscaler_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator replica leads, or none is scraped. Nothing is scaled or repaired.
          runbook_url: docs/runbook.md#no-leader
