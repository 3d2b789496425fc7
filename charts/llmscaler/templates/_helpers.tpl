{{- define "llmscaler.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "llmscaler.selector" -}}
app.kubernetes.io/name: llmscaler
app.kubernetes.io/instance: {{ (index . 0).Release.Name }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "llmscaler.labels" -}}
{{ include "llmscaler.selector" . }}
app.kubernetes.io/part-of: llmscaler
{{- end }}

{{- define "llmscaler.lockedDown" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "llmscaler.settings" -}}
namespace: {{ .Release.Namespace | quote }}
name: {{ .Release.Name | quote }}
healthPort: 8080
{{- if .Values.metricsApi.enabled }}
metricsApiPort: 8443
{{- end }}
{{- with .Values.prometheus.url }}
prometheus:
  url: {{ . | quote }}
  credentials: /etc/prometheus-credentials
{{- end }}
gpuEvidence: {{ toJson .Values.gpuEvidence }}
maxTaintedNodes: {{ ternary .Values.leakTaint.maxNodes 0 .Values.leakTaint.enabled }}
pods:
  sidecarImage: {{ include "llmscaler.image" . | quote }}
  sidecarPullPolicy: {{ .Values.image.pullPolicy | quote }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  sidecarResources: {{ toJson .Values.sidecar.resources }}
  {{- $images := dict }}
  {{- range $type, $engine := .Values.engines }}
  {{- if $engine.image }}{{ $_ := set $images $type $engine.image }}{{ end }}
  {{- end }}
  engineImages: {{ toJson $images }}
{{- end }}
