{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ include "llmscaler.labels" (list . "dashboard") | fromYaml | merge (dict) (.Values.dashboard.labels | default (dict "grafana_dashboard" "1")) | toJson }}
data:
  llmscaler.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
