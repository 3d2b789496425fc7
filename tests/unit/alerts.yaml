# Cases for `promtool test rules`, one sample a minute. A check with no exp_alerts expects none.
rule_files: [rules.yaml]
tests:
  - name: a leak is one alert however many replicas report it, until it is freed
    interval: 1m
    input_series:
      - series: llmscaler_gpu_leaked_mib{namespace="team",llmdeployment="llm",node="n1",device="GPU-0",instance="a"}
        values: 900+0x9 stale
      - series: llmscaler_gpu_leaked_mib{namespace="team",llmdeployment="llm",node="n1",device="GPU-0",instance="b"}
        values: 900+0x9 stale
    alert_rule_test:
      - {alertname: LLMScalerGPULeaked, eval_time: 4m}
      - alertname: LLMScalerGPULeaked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, llmdeployment: llm, node: n1, device: GPU-0}
            exp_annotations:
              summary: team/llm left 900 MiB on GPU-0 of n1.
              runbook_url: docs/runbook.md#gpu-leaked
      - {alertname: LLMScalerGPULeaked, eval_time: 11m}

  - name: a drain is stuck only past its own pod's limit
    interval: 1m
    input_series:
      - series: llmscaler_pod_leaving_seconds{namespace="team",llmdeployment="llm",engine_pod="stuck"}
        values: 0+60x20
      - series: llmscaler_pod_leaving_limit_seconds{namespace="team",llmdeployment="llm",engine_pod="stuck"}
        values: 300+0x20
      - series: llmscaler_pod_leaving_seconds{namespace="team",llmdeployment="llm",engine_pod="patient"}
        values: 0+60x20
      - series: llmscaler_pod_leaving_limit_seconds{namespace="team",llmdeployment="llm",engine_pod="patient"}
        values: 3600+0x20
    alert_rule_test:
      - {alertname: LLMScalerDrainStuck, eval_time: 10m}
      - alertname: LLMScalerDrainStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, llmdeployment: llm, engine_pod: stuck}
            exp_annotations:
              summary: team/stuck has been leaving for 12m 0s.
              runbook_url: docs/runbook.md#drain-stuck

  - name: cut requests alert for a while, also if they came before a new replica's first scrape
    interval: 1m
    input_series:
      - series: llmscaler_requests_cut_total{namespace="team",llmdeployment="llm",instance="old"}
        values: 0+0x19 3+0x19 stale
      - series: llmscaler_requests_cut_total{namespace="team",llmdeployment="llm",instance="new"}
        values: _x40 1+0x30
    alert_rule_test:
      - {alertname: LLMScalerRequestsCut, eval_time: 19m}
      - alertname: LLMScalerRequestsCut
        eval_time: 21m
        exp_alerts: &cut
          - exp_labels: {severity: warning, namespace: team, llmdeployment: llm}
            exp_annotations:
              summary: team/llm cut open requests in the last 15 minutes.
              runbook_url: docs/runbook.md#requests-cut
      - {alertname: LLMScalerRequestsCut, eval_time: 38m}
      - {alertname: LLMScalerRequestsCut, eval_time: 42m, exp_alerts: *cut}
      - {alertname: LLMScalerRequestsCut, eval_time: 60m}

  - name: a stall counts on through a change of reason
    interval: 1m
    input_series:
      - series: llmscaler_condition{namespace="team",llmdeployment="llm",type="Stalled",status="True",reason="CrashLoop"}
        values: 1+0x5 stale
      - series: llmscaler_condition{namespace="team",llmdeployment="llm",type="Stalled",status="True",reason="OutOfMemory"}
        values: _x6 1+0x9
      - series: llmscaler_condition{namespace="team",llmdeployment="sound",type="Stalled",status="False",reason="Ready"}
        values: 1+0x15
    alert_rule_test:
      - {alertname: LLMScalerStalled, eval_time: 9m}
      - alertname: LLMScalerStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, llmdeployment: llm}
            exp_annotations:
              summary: team/llm will not reach its spec without help.
              runbook_url: docs/runbook.md#stalled

  - name: a peak at the maximum is no alert, and half an hour there is
    interval: 1m
    input_series:
      - series: llmscaler_at_maximum{namespace="team",llmdeployment="llm"}
        values: 1+0x19 0 1+0x40
    alert_rule_test:
      - {alertname: LLMScalerAtMaximum, eval_time: 45m}
      - alertname: LLMScalerAtMaximum
        eval_time: 52m
        exp_alerts:
          - exp_labels: {severity: info, namespace: team, llmdeployment: llm}
            exp_annotations:
              summary: team/llm has been at maxReplicas for 30 minutes.
              runbook_url: docs/runbook.md#at-the-maximum

  - name: a little below the target is no alarm
    interval: 1m
    input_series:
      - series: llmscaler_on_time_ratio{namespace="team", llmdeployment="llm"}
        values: 0.93+0x29 0.8+0x30
      - series: llmscaler_on_time_target_ratio{namespace="team", llmdeployment="llm"}
        values: 0.95+0x60
    alert_rule_test:
      - {alertname: LLMScalerRequestsLate, eval_time: 44m}
      - alertname: LLMScalerRequestsLate
        eval_time: 46m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, llmdeployment: llm}
            exp_annotations:
              summary: team/llm misses its latency target.
              runbook_url: docs/runbook.md#late-requests

  - name: a standby alone is no leader
    interval: 1m
    input_series:
      - series: llmscaler_leader{instance="a"}
        values: 1+0x9 stale
      - series: llmscaler_leader{instance="b"}
        values: 0+0x20
    alert_rule_test:
      - {alertname: LLMScalerNoLeader, eval_time: 14m}
      - alertname: LLMScalerNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No operator replica leads, or none is scraped. Nothing is scaled or repaired.
              runbook_url: docs/runbook.md#no-leader

  - name: an outage is no first start, sleep or drain
    interval: 1m
    input_series:
      - series: llmscaler_condition{namespace="team",llmdeployment="down",type="Available",status="True",reason="Serving"}
        values: 1+0x4 stale
      - series: llmscaler_condition{namespace="team",llmdeployment="down",type="Available",status="False",reason="NoEngineServes"}
        values: _x5 1+0x10
      - series: llmscaler_condition{namespace="team",llmdeployment="new",type="Available",status="False",reason="NoEngineServes"}
        values: 1+0x15
      - series: llmscaler_condition{namespace="team",llmdeployment="asleep",type="Available",status="True",reason="Sleeping"}
        values: 1+0x15
    alert_rule_test:
      - {alertname: LLMScalerUnavailable, eval_time: 6m}
      - alertname: LLMScalerUnavailable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: team, llmdeployment: down}
            exp_annotations:
              summary: team/down answers no request.
              runbook_url: docs/runbook.md#unavailable
