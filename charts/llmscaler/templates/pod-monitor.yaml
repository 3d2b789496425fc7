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
  {{- with .Values.watchNamespace }}
  namespaceSelector: {matchNames: [{{ . | quote }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  # Leaders, balancers and activators, also while they drain. Followers take no requests.
  selector:
    matchExpressions:
      - {key: llmscaler.dev/member-of, operator: Exists}
      - {key: llmscaler.dev/role, operator: NotIn, values: [follower]}
  podMetricsEndpoints:
    - port: control
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "llmscaler.selector" (list . "operator") | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      # A series' namespace is its deployment's, not the operator's.
      honorLabels: true
{{- end }}
