# Prefill and decode pods that scale independently behind vllm-ascend's proxy. See docs/routers.md.
# The engines' settings follow vllm-ascend's tutorial, and have not been run on an NPU.
# Hardware: one Ascend 910B of 64 GB for each pod, with the NPUs' RoCE network set up between nodes.
# It mounts the node's /etc/hccn.conf, which takes the chart's allowHostAccess.
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: prefill
spec:
  model: Qwen/Qwen3-8B
  autoscaling: {minReplicas: 1, maxReplicas: 4, targetConcurrency: 4}
  routers:
    - {type: ascend, service: proxy, role: prefill}
  # A decode pod reads a request's KV blocks after the prefill's reply, once that request's turn comes.
  drain: {minSeconds: 60}
  gpu: {resource: huawei.com/Ascend910}
  engine:
    image: quay.io/ascend/vllm-ascend:v0.23.0
    # The image sets its library paths only in its entrypoint and .bashrc, and neither runs here.
    command:
      - bash
      - -c
      - >-
        source /usr/local/Ascend/ascend-toolkit/set_env.sh &&
        source /usr/local/Ascend/nnal/atb/set_env.sh &&
        LD_LIBRARY_PATH="$LD_LIBRARY_PATH:/usr/local/lib" exec vllm serve "$@"
      - vllm
    env:
      - {name: HCCL_IF_IP, value: $(POD_IP)}
      - {name: HCCL_SOCKET_IFNAME, value: eth0}
      - {name: GLOO_SOCKET_IFNAME, value: eth0}
      - {name: TP_SOCKET_IFNAME, value: eth0}
    resources:
      requests: {cpu: 8, memory: 32Gi}
    args:
      - --kv-transfer-config
      - >-
        {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": "30000",
        "kv_connector_extra_config":
        {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": 1}}}
  podTemplate:
    spec:
      containers:
        - name: engine
          volumeMounts: [{name: hccn, mountPath: /etc/hccn.conf, readOnly: true}]
      # The NPUs' own addresses.
      volumes: [{name: hccn, hostPath: {path: /etc/hccn.conf, type: File}}]
---
apiVersion: llmscaler.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: decode
spec:
  model: Qwen/Qwen3-8B
  autoscaling: {minReplicas: 1, maxReplicas: 8, targetConcurrency: 32}
  routers:
    - {type: ascend, service: proxy, role: decode}
  gpu: {resource: huawei.com/Ascend910}
  engine:
    image: quay.io/ascend/vllm-ascend:v0.23.0
    # The image sets its library paths only in its entrypoint and .bashrc, and neither runs here.
    command:
      - bash
      - -c
      - >-
        source /usr/local/Ascend/ascend-toolkit/set_env.sh &&
        source /usr/local/Ascend/nnal/atb/set_env.sh &&
        LD_LIBRARY_PATH="$LD_LIBRARY_PATH:/usr/local/lib" exec vllm serve "$@"
      - vllm
    env:
      - {name: HCCL_IF_IP, value: $(POD_IP)}
      - {name: HCCL_SOCKET_IFNAME, value: eth0}
      - {name: GLOO_SOCKET_IFNAME, value: eth0}
      - {name: TP_SOCKET_IFNAME, value: eth0}
    resources:
      requests: {cpu: 8, memory: 32Gi}
    args:
      - --kv-transfer-config
      - >-
        {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_port": "30100",
        "kv_connector_extra_config":
        {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": 1}}}
  podTemplate:
    spec:
      containers:
        - name: engine
          volumeMounts: [{name: hccn, mountPath: /etc/hccn.conf, readOnly: true}]
      # The NPUs' own addresses.
      volumes: [{name: hccn, hostPath: {path: /etc/hccn.conf, type: File}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  selector:
    matchLabels: {app: proxy}
  template:
    metadata:
      labels: {app: proxy}
    spec:
      containers:
        - name: proxy
          image: quay.io/ascend/vllm-ascend:v0.23.0
          command:
            - python3
            - /vllm-workspace/vllm-ascend/examples/disaggregated_prefill_v1/load_balance_proxy_server_example.py
            - --host=0.0.0.0
            - --waiting-retry-interval=2
            # It cannot start with no members. These are the two LLMDeployments' Services.
            - --prefiller-hosts=prefill
            - --prefiller-ports=8000
            - --decoder-hosts=decode
            - --decoder-ports=8000
          resources:
            requests: {cpu: 1, memory: 512Mi}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: proxy
spec:
  selector: {app: proxy}
  ports:
    - {port: 8000, targetPort: http}
