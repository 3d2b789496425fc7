# Hardware: spot nodes from Karpenter on AWS with a GPU of 24 GB, and ordinary nodes for balancers.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3-4B
  engine:
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
  # It continues the replies of a node that is taken away, and keeps off spot nodes itself.
  balancer: {}
  autoscaling: {minReplicas: 2, maxReplicas: 8}
  drain:
    # 30 on AKS. GKE gives no notice beyond the node's shutdown.
    noticeSeconds: 120
  podTemplate:
    spec:
      nodeSelector: {karpenter.sh/capacity-type: spot}
      # A zone's spot nodes tend to go together.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {llmscaler.dev/deployment: qwen}
