{{/* With --reuse-values, a value that is newer than the release is absent. Each must mean "as before". */}}

{{- define "llmscaler.registry" -}}
{{ .Values.imageRegistry | default "" | trimSuffix "/" }}
{{- end }}

{{- define "llmscaler.image" -}}
{{- $repository := .Values.image.repository }}
{{- with include "llmscaler.registry" . }}
  {{- $repository = printf "%s/%s" . (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "") }}
{{- end }}
{{- $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "llmscaler.logFormat" -}}
{name: LLMSCALER_LOG_FORMAT, value: {{ .Values.logFormat | default "text" }}}
{{- end }}

{{/* For what is outside the release's namespace. Releases that each watch one may share a name. */}}
{{- define "llmscaler.outsideName" -}}
{{ .Release.Name }}{{ if .Values.watchNamespace }}-{{ .Release.Namespace }}{{ end }}
{{- end }}

{{/*
A role and its binding to a service account of the release. Takes a dict of root, name, account,
rules (YAML), and optionally namespace (without it, a ClusterRole) and annotations (YAML).
*/}}
{{- define "llmscaler.grant" }}
{{- $role := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range $kind := list $role (print $role "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "llmscaler.labels" (list $.root "operator") | nindent 4 }}
  {{- with $.annotations }}
  annotations: {{- . | nindent 4 }}
  {{- end }}
{{- if eq $kind $role }}
rules: {{- $.rules | trim | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.account }}, namespace: {{ $.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "llmscaler.hasNodeAgent" -}}
{{ if or .Values.nodeAgent.enabled .Values.nodeAgent.preset }}true{{ end }}
{{- end }}

{{- define "llmscaler.priorityClass" -}}
{{ .Values.priorityClassName | default (include "llmscaler.outsideName" .) | quote }}
{{- end }}

{{- define "llmscaler.metricsApiPort" -}}
{{ .Values.metricsApi.port | default 10250 }}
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
{{- with .Values.watchNamespace }}
watchNamespace: {{ . | quote }}
{{- end }}
{{- with include "llmscaler.registry" . }}
imageRegistry: {{ . | quote }}
{{- end }}
{{- if .Values.metricsApi.enabled }}
metricsApiPort: {{ include "llmscaler.metricsApiPort" . }}
{{- end }}
{{- with .Values.prometheus.url }}
prometheus:
  url: {{ . | quote }}
  credentials: /etc/prometheus-credentials
{{- end }}
departureTaints: {{ .Values.departureTaints | default list | toJson }}
gpuEvidence: {{ toJson .Values.gpuEvidence }}
maxTaintedNodes: {{ ternary .Values.leakTaint.maxNodes 0 .Values.leakTaint.enabled }}
pods:
  sidecarImage: {{ include "llmscaler.image" . | quote }}
  sidecarPullPolicy: {{ .Values.image.pullPolicy | quote }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  sidecarResources: {{ toJson .Values.sidecar.resources }}
  logFormat: {{ .Values.logFormat | default "text" }}
  allowHostAccess: {{ .Values.allowHostAccess | default false }}
  setFsGroup: {{ not (or .Values.skipFsGroup (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  template: {{ .Values.podDefaults | default dict | toJson }}
  {{- $images := dict }}
  {{- range $type, $engine := .Values.engines }}
  {{- if $engine.image }}{{ $_ := set $images $type $engine.image }}{{ end }}
  {{- end }}
  engineImages: {{ toJson $images }}
{{- end }}
