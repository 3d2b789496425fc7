{{- define "llmscaler.rules.models" }}
- apiGroups: [llmscaler.dev]
  resources: [llmdeployments]
  verbs: [get, list, watch]
- apiGroups: [llmscaler.dev]
  resources: [llmdeployments/status, llmdeployments/finalizers]
  verbs: [update]
- apiGroups: [llmscaler.dev]
  resources: [llmdeployments/scale]
  verbs: [patch]
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
# The revisions that have served.
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [list, watch, create, patch, delete]
# The readiness gate.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# `get` finds the pods behind a router's Service.
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch, create, update, patch, delete]
# Some clusters let only those who may delete an object adopt it.
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch, create, update, patch, delete]
# For an engine over several nodes that Volcano schedules.
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [create]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, create]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
# Why a pod does not start.
- apiGroups: [""]
  resources: [events]
  verbs: [list]
# Secrets: a Ray token for each elastic deployment, which is never read back.
- apiGroups: [""]
  resources: [events, secrets]
  verbs: [create]
{{- end }}

{{- define "llmscaler.rules.deviceTaints" }}
- apiGroups: [resource.k8s.io]
  resources: [devicetaintrules]
  verbs: [get, create, delete]
{{- end }}

{{- define "llmscaler.rules.cluster" }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [llmdeployments.llmscaler.dev]
  verbs: [get]
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch{{ if .Values.leakTaint.enabled }}, patch{{ end }}]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  verbs: [get]
{{- if .Values.leakTaint.enabled }}{{ include "llmscaler.rules.deviceTaints" . }}{{ end }}
{{- if not .Values.watchNamespace }}{{ include "llmscaler.rules.models" . }}{{ end }}
{{- end }}

{{- define "llmscaler.rules.own" }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ .Release.Name }}-signing-key]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ .Release.Name }}]
  verbs: [get, update]
# RBAC cannot limit a creation to one name.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
# The node agents.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch{{ if include "llmscaler.hasNodeAgent" . }}, patch{{ end }}]
{{- end }}

{{- define "llmscaler.rules.listPods" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}

{{- $to := dict "root" . "account" .Release.Name }}
{{- $name := include "llmscaler.outsideName" . }}
{{- include "llmscaler.grant" (merge (dict "name" $name "rules" (include "llmscaler.rules.cluster" .)) $to) }}
{{- include "llmscaler.grant" (merge (dict "name" .Release.Name "namespace" .Release.Namespace "rules" (include "llmscaler.rules.own" .)) $to) }}

{{- with .Values.watchNamespace }}
  {{- range $value, $need := dict "leakTaint" "patch nodes" "metricsApi" "patch an APIService" }}
    {{- if (get $.Values $value).enabled }}
      {{- fail (printf "%s.enabled needs the right to %s, and watchNamespace allows no cluster-wide write. Unset one of them." $value $need) }}
    {{- end }}
  {{- end }}
  {{- include "llmscaler.grant" (merge (dict "name" $name "namespace" . "rules" (include "llmscaler.rules.models" $)) $to) }}
  {{- range $exporter, $settings := $.Values.gpuEvidence.exporters }}
    {{- with ($settings).namespace }}
      {{- include "llmscaler.grant" (merge (dict "name" (print $name "-" $exporter) "namespace" . "rules" (include "llmscaler.rules.listPods" $)) $to) }}
    {{- end }}
  {{- end }}
{{- end }}
