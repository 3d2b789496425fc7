{{- /* A CRD's own rules can only refuse, and such a spec serves. */}}
{{- if and (not .Values.skipCrd) (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") }}
{{- $name := print (include "llmscaler.outsideName" .) "-warnings" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [llmscaler.dev]
        apiVersions: [v1alpha1]
        resources: [llmdeployments]
        operations: [CREATE, UPDATE]
  validations:
    - expression: >-
        !has(object.spec.engine.resources) || ['limits', 'requests'].all(kind,
        !(kind in dyn(object.spec.engine).resources)
        || !(object.spec.gpu.resource in dyn(object.spec.engine).resources[kind]))
      message: >-
        engine.resources does not set the number of GPUs: remove them there, and set
        engine.tensorParallel or gpu.perRank
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "llmscaler.labels" (list . "operator") | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Warn]
{{- end }}
