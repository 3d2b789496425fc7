# Teaches Argo CD what an LLMDeployment's conditions mean:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file health.yaml
data:
  resource.customizations.health.llmscaler.dev_LLMDeployment: |
    local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      for _, condition in ipairs(status.conditions or {}) do
        -- All that is asked for serves, so what is left is a drain, which can take long.
        if condition.type == "Available" and condition.status == "True"
          and status.readyReplicas >= status.desiredReplicas
          and status.updatedReplicas >= status.replicas then
          health.Reconciling = "Healthy"
        end
      end
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" and health[condition.type] then
          if condition.reason == "Paused" then
            return {status = "Suspended", message = condition.message}
          end
          return {status = health[condition.type], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "waiting for the operator"}
