{{- if .Values.nodeAgent.enabled }}
{{- $agent := .Values.nodeAgent }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-node-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "node-agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "llmscaler.selector" (list . "node-agent") | nindent 6 }}
  # The new agent starts before the old one stops, so that a node is never without evidence.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{- include "llmscaler.labels" (list . "node-agent") | nindent 8 }}
      annotations: {{ toJson $agent.podAnnotations }}
    spec:
      # The driver leaves out processes that are not in the caller's PID namespace.
      hostPID: true
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: node-agent
          image: {{ include "llmscaler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [node-agent, --public-key=/etc/llmscaler/public.pem]
          env:
            - {{ include "llmscaler.logFormat" . }}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            # Every GPU, for reading only, and without taking any from the pods.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: report, containerPort: 8300}
          startupProbe:
            tcpSocket: {port: report}
            periodSeconds: 1
            failureThreshold: 120
          resources: {{ toJson $agent.resources }}
          securityContext:
            # The kubelet's socket belongs to root. No capability is needed.
            runAsUser: 0
            {{- include "llmscaler.lockedDown" . | nindent 12 }}
          volumeMounts:
            - {name: key, mountPath: /etc/llmscaler, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- with $agent.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        # The operator makes this Secret when it first starts. Only the public half is mounted.
        - name: key
          secret:
            secretName: {{ .Release.Name }}-signing-key
            items: [{key: public.pem, path: public.pem}]
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRoot | quote }}, type: Directory}
        {{- with $agent.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
