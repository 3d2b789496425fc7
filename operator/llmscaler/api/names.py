"""Names and ports that users, stored objects and running pods depend on."""

GROUP = "llmscaler.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "LLMDeployment"
PLURAL = "llmdeployments"

PART_OF_LABEL = "app.kubernetes.io/part-of"
PART_OF = "llmscaler"
COMPONENT_LABEL = "app.kubernetes.io/component"
DEPLOYMENT_LABEL = f"{GROUP}/deployment"
# On every pod of a deployment, its activator and balancers too.
MEMBER_LABEL = f"{GROUP}/member-of"
ENGINE_LABEL = f"{GROUP}/engine"
ROLE_LABEL = f"{GROUP}/role"
# What the Service selects. It goes when the gate closes: cloud load balancers ignore the gate.
SERVICE_LABEL = f"{GROUP}/service"
# Stands in for DEPLOYMENT_LABEL on an activator, which no HPA may count as a replica.
ACTIVATOR_LABEL = f"{GROUP}/activator"
# Likewise on a balancer.
BALANCER_LABEL = f"{GROUP}/balancer"

REVISION_ANNOTATION = f"{GROUP}/revision"
PROGRESS_ANNOTATION = f"{GROUP}/progress"
LEADER_IP_ANNOTATION = f"{GROUP}/leader-ip"
PUBLIC_KEY_ANNOTATION = f"{GROUP}/public-key"

# Why a leaving pod is still there: `api.explanation`, as YAML.
EXPLANATION_ANNOTATION = f"{GROUP}/explanation"
# Set to "true" on a pod by a user, it lets the pod go without waiting for its GPUs.
SKIP_HOLD_ANNOTATION = f"{GROUP}/skip-hold"
# Set in a podTemplate, where any change replaces the pods.
RESTARTED_AT_ANNOTATION = f"{GROUP}/restarted-at"

DO_NOT_DISRUPT_ANNOTATION = "karpenter.sh/do-not-disrupt"

LEAKS_ANNOTATION = f"{GROUP}/gpu-leaks"
LEAK_TAINT = f"{GROUP}/gpu-leak"

GATE = f"{GROUP}/serving"
# Keeps the pods of an engine from being scheduled until all of them exist.
SCHEDULING_GATE = f"{GROUP}/group"
FINALIZER = f"{GROUP}/gpu-release"

# A volume on which the sidecar puts what the engine's container is to run.
SHARED_PATH = "/llmscaler"

ENGINE_CONTAINER = "engine"
SIDECAR_CONTAINER = "sidecar"
ACTIVATOR_CONTAINER = "activator"
BALANCER_CONTAINER = "balancer"
# Those that run `llmscaler.sidecar`.
OUR_CONTAINERS = (SIDECAR_CONTAINER, ACTIVATOR_CONTAINER, BALANCER_CONTAINER)

# What each pod of an engine with several `nodes` is told.
NODES_ENV = "LLMSCALER_NODES"
NODE_RANK_ENV = "LLMSCALER_NODE_RANK"
LEADER_IP_ENV = "LLMSCALER_LEADER_IP"

METRICS_GROUP = "custom.metrics.k8s.io"
# The same in Prometheus and in the custom metrics API, so that one HPA works with either.
IN_FLIGHT_METRIC = "llmscaler_requests_in_flight"
NEEDED_METRIC = "llmscaler_replicas_needed"
QUEUED_METRIC = "llmscaler_requests_queued"
KV_CACHE_METRIC = "llmscaler_kv_cache_usage"

PROXY_PORT = 8000
CONTROL_PORT = 8100
ENGINE_PORT = 8200
NODE_AGENT_PORT = 8300
RENDEZVOUS_PORT = 8400
RAY_PORT = 6379
RAY_DASHBOARD_PORT = 8265


def host_port(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
