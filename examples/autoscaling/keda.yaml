# Needs KEDA, and a Prometheus that scrapes the sidecars (the chart's podMonitor.enabled).
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: llmscaler.dev/v1alpha1, kind: LLMDeployment, name: qwen}
  # Not 0: under an HPA no activator holds requests, and nothing would report them.
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(llmscaler_requests_in_flight{namespace="default", llmdeployment="qwen"})
        threshold: "32"
        # Or an empty result would read as no load.
        ignoreNullValues: "false"
