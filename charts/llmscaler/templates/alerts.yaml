{{- if (.Values.alerts).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "llmscaler.labels" (list . "operator") | fromYaml | merge (dict) (.Values.alerts.labels | default dict) | toJson }}
spec:
  {{- $runbook := "docs/runbook.md" }}
  {{- .Files.Get "files/alerts.yaml" | replace $runbook (.Values.alerts.runbookUrl | default $runbook) | nindent 2 }}
{{- end }}
