# The image of the operator, the sidecar and the node agent. Build it from the Dockerfile.
image:
  repository: llmscaler
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # As [{name: ...}]. They must exist in this namespace and in each that has an LLMDeployment.
  pullSecrets: []

# A mirror, such as registry.example.com/mirror. It replaces the registry of the image above and of
# the engines' default images: nvcr.io/nvidia/x becomes <imageRegistry>/nvidia/x. An image named
# under `engines` or in a resource is used as it is.
imageRegistry: ""

# The image for resources that name none. Empty means the official image that this release pins.
engines:
  vllm:
    image: ""
  sglang:
    image: ""
  dynamo:
    image: ""

# A pod's `metadata` and `spec`, merged under the podTemplate of every engine pod. For example
# {spec: {runtimeClassName: nvidia}}.
podDefaults: {}

# Whether a podTemplate may reach into the node, as with hostPath or a privileged container.
allowHostAccess: false

# Gives no fsGroup to a Dynamo pod with a cache. On OpenShift, which assigns one, this is automatic
# if Helm can see the cluster's APIs.
skipFsGroup: false

# Serves LLMDeployments in this namespace alone, with no right to write anything cluster-wide.
# That rules out leakTaint and metricsApi.
watchNamespace: ""

# Leaves the CRD to another release, or to an administrator.
skipCrd: false

# json or text, for the operator, the node agent, and our containers in new pods.
logFormat: json

# For the operator and the node agent. Empty: a class of the chart's own, with the value 1000000.
priorityClassName: ""

# Keys of further taints that announce a node's end, so that its pods are replaced first. A `*`
# stands for any text. docs/platforms.md lists those that are built in.
departureTaints: []

operator:
  # One replica leads; the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

sidecar:
  # No CPU limit: throttling the proxy would stall every stream through it.
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 512Mi}

# Confirms that a GPU is free. It only reads, but needs the host's PID namespace and the kubelet's
# pod-resources socket. It is the fastest source, and the only one that names a leak's holder.
nodeAgent:
  enabled: false
  # Turns it on, with what it needs on gpu-operator, gpu-operator-nri, gke, eks, k3s or openshift.
  # The values below override a preset. See docs/platforms.md.
  preset: ""
  # For MIG, whose instances only a process with SYS_ADMIN can read.
  mig: false
  # The most memory that an idle GPU reads.
  idleMib: 256
  nodeSelector: {}
  affinity: {}
  # Of its container.
  securityContext: {}
  # Empty: an account of the chart's own, with no rights.
  serviceAccountName: ""
  tolerations:
    - operator: Exists
  # Set to "nvidia" where that is not the default runtime.
  runtimeClassName: ""
  kubeletRoot: /var/lib/kubelet
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}
  env: []
  extraVolumes: []
  extraVolumeMounts: []

# What is asked on a node that has no node agent. With no source, verdicts are Unverified.
gpuEvidence:
  # An entry named dcgm, amd, ascend or gaudi starts from that preset: see docs/gpu-release.md.
  exporters:
    dcgm: {}
  # Where an exporter's pod cannot be found, read its series from prometheus.url.
  throughPrometheus: true

# Allows `onLeak: Taint`, and gives the operator the right to patch nodes.
leakTaint:
  enabled: false
  maxNodes: 2

# Serves custom.metrics.k8s.io, so that an HPA needs no Prometheus. A cluster can have only one
# such server, and while it is down no namespace finishes deleting.
metricsApi:
  enabled: false
  # The firewall of a private GKE cluster lets the control plane reach this one.
  port: 10250
  # Where nothing may be written to kube-system, as on Autopilot. Bind the operator to the Role
  # extension-apiserver-authentication-reader in another way.
  skipRoleBinding: false

# Answers spec.autoscaling.queries, and is the last resort for GPU evidence.
prometheus:
  url: ""
  # A Secret in this namespace with `token`, or `username` and `password`; optionally `ca.crt`.
  credentialsSecret: ""

# Has the Prometheus Operator scrape the operator and every sidecar.
podMonitor:
  enabled: false
  interval: 15s
  # Must match the Prometheus's podMonitorSelector.
  labels: {}

# A PrometheusRule: see docs/runbook.md.
alerts:
  enabled: false
  # Must match the Prometheus's ruleSelector.
  labels: {}
  # Where you publish that page. Each alert links to a section of it.
  runbookUrl: docs/runbook.md

# A ConfigMap for the dashboard sidecar of Grafana's chart.
dashboard:
  enabled: false
  # By default {grafana_dashboard: "1"}.
  labels: {}
