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
    spec:
      serviceAccountName: {{ .Release.Name }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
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
            - {name: metrics-api, containerPort: 8443}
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
