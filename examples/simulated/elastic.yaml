# For the local cluster (`make up`), whose default engine image is the simulator.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: elastic
spec:
  model: sim
  replicas: 2
  elastic:
    minRanksPerEngine: 2
    maxRanksPerEngine: 4
    ranksPerPod: 1
