{{- define "llmscaler.keep" }}
metadata:
  # Deleting it would delete every model.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{ end }}

{{- /* A template, since Helm never upgrades what is in a chart's crds folder. */}}
{{- if not .Values.skipCrd }}
{{- .Files.Get "files/llmdeployments.yaml" | replace "\nmetadata:\n" (include "llmscaler.keep" .) }}
{{- end }}
