{{- define "llmscaler.rules.apiService" }}
- apiGroups: [apiregistration.k8s.io]
  resources: [apiservices]
  resourceNames: [v1beta2.{{ . }}]
  verbs: [get, patch]
{{- end }}

{{- if .Values.metricsApi.enabled }}
{{- $group := "custom.metrics.k8s.io" }}
{{- $name := printf "%s-metrics" .Release.Name }}
{{- $advice := "A cluster can have only one such server. Set metricsApi.enabled=false, and use that adapter or spec.autoscaling." }}
{{- /* The HPA uses one version of the group, so a second server would hide the first. */}}
{{- range (lookup "apiregistration.k8s.io/v1" "APIService" "" "").items }}
  {{- $owner := printf "%s/%s" (dig "service" "namespace" "" .spec) (dig "service" "name" "" .spec) }}
  {{- if and (eq (.spec.group | default "") $group) (ne $owner (printf "%s/%s" $.Release.Namespace $name)) }}
    {{- fail (printf "%s is already served by %s. %s" .metadata.name $owner $advice) }}
  {{- end }}
{{- end }}
{{- /* `helm template` and Argo CD cannot look up, but they do know the cluster's API versions. */}}
{{- if .Capabilities.APIVersions.Has (printf "%s/v1beta1" $group) }}
  {{- fail (printf "%s/v1beta1 is already served by another adapter. %s" $group $advice) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
spec:
  selector: {{- include "llmscaler.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: metrics-api}
---
# The operator fills in caBundle.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1beta2.{{ $group }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
spec:
  group: {{ $group }}
  version: v1beta2
  service: {namespace: {{ .Release.Namespace }}, name: {{ $name }}, port: 443}
  groupPriorityMinimum: 100
  versionPriority: 200
{{- $rules := include "llmscaler.rules.apiService" $group }}
{{- include "llmscaler.grant" (dict "root" . "account" .Release.Name "name" $name "rules" $rules) }}
{{- if not .Values.metricsApi.skipRoleBinding }}
---
# To read which certificate the API server's front proxy presents.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
