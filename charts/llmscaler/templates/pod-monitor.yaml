{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-sidecars
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "llmscaler.labels" (list . "sidecar") | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector: {any: true}
  # Leaders and activators. Followers take no requests.
  selector:
    matchExpressions:
      - {key: llmscaler.dev/service, operator: Exists}
  podMetricsEndpoints:
    - port: control
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
