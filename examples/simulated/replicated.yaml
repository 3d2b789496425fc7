# For the local cluster (`make up`), whose default engine image is the simulator.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: replicated
spec:
  model: sim
