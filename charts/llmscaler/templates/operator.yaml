{{- if not .Values.priorityClassName }}
# While the operator is away, no deleted pod goes.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "llmscaler.priorityClass" . }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
value: 1000000
description: The operator and the node agents of llmscaler.
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
data:
  settings.yaml: |
    {{- include "llmscaler.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "llmscaler.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "llmscaler.labels" (list . "operator") | nindent 8 }}
      annotations:
        checksum/settings: {{ include "llmscaler.settings" . | sha256sum }}
        # Its only volume is scratch space, which cluster-autoscaler would take for data.
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: {{ include "llmscaler.priorityClass" . }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) (.Values.operator.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "llmscaler.selector" (list . "operator") | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "llmscaler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [operator, --config=/etc/llmscaler/settings.yaml]
          env:
            - {{ include "llmscaler.logFormat" . }}
          ports:
            - {name: health, containerPort: 8080}
            {{- if .Values.metricsApi.enabled }}
            - {name: metrics-api, containerPort: {{ include "llmscaler.metricsApiPort" . }}}
          readinessProbe:
            tcpSocket: {port: metrics-api}
            periodSeconds: 2
            {{- end }}
          startupProbe:
            httpGet: {port: health, path: /healthz}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {port: health, path: /healthz}
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            runAsNonRoot: true
            {{- include "llmscaler.lockedDown" . | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/llmscaler, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.prometheus.credentialsSecret }}
            - {name: prometheus, mountPath: /etc/prometheus-credentials, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- with .Values.prometheus.credentialsSecret }}
        - name: prometheus
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        - name: settings
          configMap: {name: {{ .Release.Name }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  # No LLMDeployment's budget can have a name with this ending.
  name: {{ .Release.Name }}.operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.selector" (list . "operator") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "llmscaler.selector" (list . "operator") | nindent 6 }}
