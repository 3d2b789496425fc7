{{- if include "llmscaler.hasNodeAgent" . }}
{{- $agent := .Values.nodeAgent }}
{{- $preset := get (.Files.Get "files/agent-presets.yaml" | fromYaml) ($agent.preset | default "") | default dict }}
{{- $account := $agent.serviceAccountName | default (print .Release.Name "-node-agent") }}

{{- /* The kubelet's socket belongs to root. */}}
{{- $security := include "llmscaler.lockedDown" . | fromYaml | merge (dict "runAsUser" 0) }}
{{- if or $preset.isPrivileged ($agent.securityContext).privileged }}
  {{- $security = dict "runAsUser" 0 "privileged" true "readOnlyRootFilesystem" true }}
{{- else if $agent.mig }}
  {{- $_ := set $security.capabilities "add" (list "SYS_ADMIN") }}
  {{- $_ := unset $security "allowPrivilegeEscalation" }}
{{- end }}

{{- $terms := list }}
{{- range $preset.nodeLabels }}
  {{- $terms = append $terms (dict "matchExpressions" (list (dict "key" . "operator" "Exists"))) }}
{{- else }}
  {{- /* A DaemonSet's pod never starts on these. */}}
  {{- $fargate := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate") }}
  {{- $virtual := dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet") }}
  {{- $terms = list (dict "matchExpressions" (list $fargate $virtual)) }}
{{- end }}
{{- $affinity := dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms)) }}

{{- if not $agent.serviceAccountName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "node-agent") | nindent 4 }}
---
{{- end }}
{{- if eq ($agent.preset | default "") "openshift" }}
# To this account alone: what the operator may use, the pods of every tenant may.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-node-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "llmscaler.labels" (list . "node-agent") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  - {kind: ServiceAccount, name: {{ $account | quote }}, namespace: {{ .Release.Namespace }}}
---
{{- end }}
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
      annotations: {{ merge (dict) ($agent.podAnnotations | default dict) ($preset.podAnnotations | default dict) | toJson }}
    spec:
      # The driver leaves out processes that are not in the caller's PID namespace.
      hostPID: true
      serviceAccountName: {{ $account | quote }}
      {{- /* The API server restores a dropped name from its alias, which would break a rollback. */}}
      serviceAccount: {{ $account | quote }}
      automountServiceAccountToken: false
      priorityClassName: {{ include "llmscaler.priorityClass" . }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) ($agent.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
      affinity: {{ $agent.affinity | default $affinity | toJson }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- with $agent.runtimeClassName | default $preset.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: node-agent
          image: {{ include "llmscaler.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - node-agent
            - --public-key=/etc/llmscaler/public.pem
            {{- if hasKey $agent "idleMib" }}
            - --idle-mib={{ int $agent.idleMib }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {{ include "llmscaler.logFormat" . }}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            # Every GPU, for reading only, and without taking any from the pods.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- if $preset.driverFolder }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: report, containerPort: 8300}
          startupProbe:
            tcpSocket: {port: report}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {port: report, path: /ready}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          resources: {{ toJson $agent.resources }}
          securityContext: {{ mergeOverwrite $security ($agent.securityContext | default dict) | toJson }}
          volumeMounts:
            - {name: key, mountPath: /etc/llmscaler, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $preset.driverFolder }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
            - {name: dev, mountPath: /dev}
            {{- end }}
            {{- with $agent.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        # The operator makes this Secret when it first starts. Only the public half is mounted.
        - name: key
          secret:
            secretName: {{ .Release.Name }}-signing-key
            items: [{key: public.pem, path: public.pem}]
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRoot | quote }}, type: Directory}
        {{- with $preset.driverFolder }}
        - name: driver
          hostPath: {path: {{ . }}, type: DirectoryOrCreate}
        # The devices may appear after the agent has started.
        - name: dev
          hostPath: {path: /dev}
        {{- end }}
        {{- with $agent.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
