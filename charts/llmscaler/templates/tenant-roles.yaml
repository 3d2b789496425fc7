{{- /* Whoever may create pods in a namespace gains nothing by creating LLMDeployments there. */}}
{{- $read := list "get" "list" "watch" }}
{{- $write := concat $read (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $verbs := dict "view" $read "edit" $write }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "llmscaler.outsideName" $ }}-{{ $role }}
  labels:
    {{- include "llmscaler.labels" (list $ "operator") | nindent 4 }}
    # `admin` takes in all of `edit`.
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [llmscaler.dev]
    resources: [llmdeployments, llmdeployments/scale]
    verbs: {{ toJson $verbs }}
  - apiGroups: [llmscaler.dev]
    resources: [llmdeployments/status]
    verbs: {{ toJson $read }}
{{- end }}
