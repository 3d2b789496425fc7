{{- /* After an uninstall, nobody else would remove the operator's finalizers and taints. */}}
{{- define "llmscaler.afterUninstall" -}}
helm.sh/hook: post-delete
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
helm.sh/hook-weight: {{ . | quote }}
{{- end }}

{{- define "llmscaler.rules.cleanup" }}
- apiGroups: [""]
  resources: [pods{{ if not .Values.watchNamespace }}, nodes{{ end }}]
  verbs: [list, patch]
{{- if not .Values.watchNamespace }}{{ include "llmscaler.rules.deviceTaints" . }}{{ end }}
{{- end }}

{{- define "llmscaler.rules.awaitOperator" }}
{{- include "llmscaler.rules.listPods" . }}
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [{{ .Release.Name }}]
  verbs: [get]
{{- end }}

{{- $name := print .Release.Name "-cleanup" }}
{{- $first := include "llmscaler.afterUninstall" 0 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "cleanup") | nindent 4 }}
  annotations: {{- $first | nindent 4 }}

{{- $to := dict "root" . "account" $name "annotations" $first }}
{{- include "llmscaler.grant" (merge (dict "name" (print (include "llmscaler.outsideName" .) "-cleanup") "namespace" .Values.watchNamespace "rules" (include "llmscaler.rules.cleanup" .)) $to) }}
{{- include "llmscaler.grant" (merge (dict "name" $name "namespace" .Release.Namespace "rules" (include "llmscaler.rules.awaitOperator" .)) $to) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "cleanup") | nindent 4 }}
  annotations: {{- include "llmscaler.afterUninstall" 1 | nindent 4 }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels: {{- include "llmscaler.labels" (list . "cleanup") | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      # The taint that it is to remove may be on every node.
      tolerations: {{ append (.Values.operator.tolerations | default list) (dict "key" "llmscaler.dev/gpu-leak" "operator" "Exists") | toJson }}
      containers:
        - name: cleanup
          image: {{ include "llmscaler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - cleanup
            - {{ with .Values.watchNamespace }}--namespace={{ . }}{{ else }}--all-namespaces{{ end }}
            - --after-operator={{ .Release.Namespace }}
            - --release={{ .Release.Name }}
            - --timeout=120
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            runAsNonRoot: true
            {{- include "llmscaler.lockedDown" . | nindent 12 }}
