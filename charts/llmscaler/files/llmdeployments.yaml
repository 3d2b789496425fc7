# Generated from operator/llmscaler/api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmdeployments.llmscaler.dev
spec:
  group: llmscaler.dev
  scope: Namespaced
  names:
    kind: LLMDeployment
    plural: llmdeployments
    singular: llmdeployment
    shortNames:
    - llm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Desired
      type: integer
      jsonPath: .status.desiredReplicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Up-to-date
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: GPUs
      type: string
      jsonPath: .status.conditions[?(@.type=="GPUsReleased")].reason
      priority: 1
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A language model served at a size that can change without losing requests.
        required:
        - spec
        properties:
          spec:
            description: The desired state.
            properties:
              model:
                description: A Hugging Face model name, or a path in the engine's container.
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: model must be a Hugging Face name or a path, such as Qwen/Qwen3-8B
                  rule: self.matches('^[^-\\s]')
              engine:
                properties:
                  type:
                    default: vllm
                    description: 'The inference server. `custom` is any that speaks OpenAI''s API: it
                      must listen on $(LLMSCALER_HOST) and $(LLMSCALER_PORT), and finds the model in $(LLMSCALER_MODEL).'
                    enum:
                    - vllm
                    - sglang
                    - dynamo
                    - custom
                    type: string
                  image:
                    minLength: 1
                    type: string
                    description: The engine's image. The default is set in the chart. See also `elastic.backend`.
                  command:
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: Replaces `vllm serve`, `sglang serve` or `python3 -m dynamo.vllm`; the
                      model and the flags follow it. For `custom` it replaces the image's entrypoint.
                  args:
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 128
                    type: array
                    description: Further flags for the engine, one word per item.
                  env:
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          minLength: 1
                          type: string
                        value:
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: Where its value comes from, as in a container.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    type: array
                    description: Further environment variables for the engine.
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: As in a container.
                      limits:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: As in a container. The GPU limit comes from `gpu` and the parallel
                          sizes.
                    type: object
                    description: CPU and memory of the engine's container.
                  tensorParallel:
                    default: 1
                    description: How many GPUs each layer is split over.
                    maximum: 64
                    minimum: 1
                    type: integer
                  pipelineParallel:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: How many stages the layers are split into. A rank takes `tensorParallel`
                      GPUs for each.
                  dataParallel:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: A fixed number of ranks in each engine, which then counts as one replica.
                  nodes:
                    maximum: 64
                    minimum: 1
                    type: integer
                    description: How many pods the GPUs of one engine are split over, evenly. They start,
                      drain and are replaced together.
                  topologyKey:
                    maxLength: 317
                    minLength: 1
                    type: string
                    description: 'With `nodes`: a node label, such as topology.kubernetes.io/zone. The
                      pods of one engine run where it has one value.'
                  hfTokenSecretRef:
                    properties:
                      name:
                        description: A Secret in the same namespace.
                        minLength: 1
                        type: string
                      key:
                        description: The key in that Secret.
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: A Hugging Face token, for gated models.
                  apiKeySecretRef:
                    properties:
                      name:
                        description: A Secret in the same namespace.
                        minLength: 1
                        type: string
                      key:
                        description: The key in that Secret.
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The API key that clients must send.
                  extraPaths:
                    items:
                      maxLength: 128
                      pattern: ^/[A-Za-z0-9_~-][A-Za-z0-9_~.:@-]*(/([A-Za-z0-9_~-][A-Za-z0-9_~.:@-]*|[*]))*/?$
                      type: string
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: Further paths to pass to the engine as inference, such as a plugin's.
                      Each is plain text, in which a segment after the first may be `*`, for any one segment.
                type: object
                x-kubernetes-validations:
                - message: 'engine.image: a custom engine has no default image, so name yours'
                  rule: self.type != 'custom' || has(self.image)
                - message: 'engine.args: llmscaler sets the host and the port, where it needs plain HTTP:
                    remove that flag, and use service.port, engine.nodes, or a gateway for TLS'
                  rule: '!(self.type in [''vllm'', ''sglang'', ''dynamo'']) || !has(self.args) || self.args.all(arg,
                    !arg.matches(''^(--((http.)?(hos?t?|por?t?)|uds?|grpc(.mo?d?e?)?|headle?s?s?|ssl.(key|cert)(fi?l?e?)?))(=|$)''))'
                - message: 'engine.args: llmscaler sets the parallel sizes: remove that flag, and use
                    engine.tensorParallel, engine.dataParallel, replicas or elastic'
                  rule: '!(self.type in [''vllm'', ''dynamo'']) || !has(self.args) || self.args.all(arg,
                    !arg.matches(''^(-tp|-dp|-dpl|-asc|--(tensor.p[arle]*(.s?i?z?e?)?|data.parallel.size(.l?o?c?a?l?)?|api.s[erv]*(.c[ount]*)?|elastic.ep.ma?x?(.dp?(.s[ize]*)?)?))(=|$)''))'
                - message: 'engine.args: llmscaler sets the parallel sizes: remove that flag, and use
                    engine.tensorParallel, engine.dataParallel or replicas'
                  rule: '!(self.type in [''sglang'']) || !has(self.args) || self.args.all(arg, !arg.matches(''^(--((tp|dp)(.si?z?e?)?|(tensor|data).p[arle]*(.s?i?z?e?)?))(=|$)''))'
                - message: 'engine.args: llmscaler sets the model: remove that flag'
                  rule: '!(self.type in [''sglang'', ''dynamo'']) || !has(self.args) || self.args.all(arg,
                    !arg.matches(''^(--model(.pa?t?h?)?)(=|$)''))'
                - message: 'engine.args: llmscaler sets how the frontend reaches its worker: remove that
                    flag'
                  rule: '!(self.type in [''dynamo'']) || !has(self.args) || self.args.all(arg, !arg.matches(''^(--(discovery.backend|(request|response|event).plane))(=|$)''))'
                - message: 'engine.command: this shell would not pass on llmscaler''s flags: remove it,
                    put the model in spec.model, and one flag or value in each item of engine.args'
                  rule: self.type == 'custom' || !has(self.command) || !self.command[0].matches('(^|/)(ba|da|a|z)?sh$')
                    || !self.command[self.command.size() - 1].matches('^-[a-z]*c$') && !self.command.exists(word,
                    word.matches('(vllm|sglang) serve|-m (vllm|sglang)[.]') && !word.matches('[$][{]?[@*0-9]|8200|PORT|--config'))
                - message: 'engine.command: llmscaler runs `vllm serve MODEL` itself: remove it, put the
                    model in spec.model, and one flag or value in each item of engine.args'
                  rule: '!(self.type == ''vllm'' && (!has(self.command) || self.command[0].matches(''(^|/)vllm$'')))
                    || !has(self.command) || self.command.size() > 1 && (self.command.size() == 2 || self.command[2].matches(''^[-$]''))'
                - message: 'engine.args must begin with a flag: put the model in spec.model, and one flag
                    or value in each item of engine.args'
                  rule: '!(self.type != ''custom'' && (!has(self.command) || self.command[0].matches(''(^|/)(vllm|sglang)$'')
                    || self.command.size() > 2 && self.command[1] == ''-m'' && self.command[2].matches(''^(vllm|sglang|dynamo)[.]'')))
                    || self.type == ''sglang'' || !has(self.args) || self.args.size() == 0 || self.args[0].matches(''^[-$]'')'
                - message: 'engine.args: llmscaler sets the model: remove --model, and use spec.model'
                  rule: '!(self.type == ''vllm'' && (!has(self.command) || self.command[0].matches(''(^|/)vllm$'')))
                    || !has(self.args) || self.args.all(arg, !arg.matches(''^--model(=|$)''))'
                - message: 'engine.args: an item holds a flag and its value: write --flag=value, or two
                    items'
                  rule: '!(self.type != ''custom'' && (!has(self.command) || self.command[0].matches(''(^|/)(vllm|sglang)$'')
                    || self.command.size() > 2 && self.command[1] == ''-m'' && self.command[2].matches(''^(vllm|sglang|dynamo)[.]'')))
                    || !has(self.args) || self.args.all(arg, !arg.matches(''^(--[a-z][a-z0-9_.-]*|-[a-z]{1,4})\\s''))'
                - message: 'engine.extraPaths: an engine''s admin routes are never passed: remove that
                    path'
                  rule: '!has(self.extraPaths) || self.extraPaths.all(path, !path.matches(''(?i)^(/v1)?/((is_)?scal(e|ing)_elastic_ep|sleep|wake_up|is_(sleeping|paused)|pause|resume|(pause|continue)_generation|abort_requests?|slow_down|freeze_gc|pd_role_switch|checkpoint|fault_tolerance|collective_rpc|engine|busy_threshold|rl|rollout|(un)?load_lora[a-z_]*|loras|adapters|set_lora|list_loras|(un)?merge_lora_weights|(update|init|send|get)_weights?_[a-z_]*|update_weights|weights?_(checker|info)|[a-z_]*_weights?_(update(_group)?|transfer_engine)|[a-z_]*transfer_engine_info|(reset|flush)_[a-z_]*cache|clear_kv_blocks|hicache|unified-cache|get_hicache[a-z0-9_]*|(release|resume)_[a-z_]*memory[a-z_]*|[a-z]*_external_corp(us|ora)|get_world_size|(start|stop)_profile|[a-z]*_expert_distribution_record|set_trace_level|configure_logging|(get_)?server_info|set_internal_state|dumper)(/|$)''))'
                description: The inference server and how it is started.
                default:
                  type: vllm
                  tensorParallel: 1
              cache:
                properties:
                  claimName:
                    description: A PersistentVolumeClaim that keeps downloaded weights and compiled code
                      between pods. It must be ReadWriteMany or ReadOnlyMany, unless all pods run on one
                      node.
                    minLength: 1
                    type: string
                required:
                - claimName
                type: object
                description: Where weights and compiled code are kept.
              gpu:
                properties:
                  resource:
                    default: nvidia.com/gpu
                    description: The extended resource to ask for. With a claim, it only says which taint
                      to tolerate and whose exporter to read.
                    minLength: 1
                    type: string
                  deviceClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: Asks for the GPUs by a DRA claim of this class, such as gpu.nvidia.com.
                      Needs Kubernetes 1.34.
                  perRank:
                    maximum: 64
                    minimum: 0
                    type: integer
                    description: GPUs for each rank; 0 runs on CPU. Defaults to `engine.tensorParallel`
                      times `engine.pipelineParallel`.
                  release:
                    properties:
                      timeoutSeconds:
                        default: 60
                        description: How long a leaving pod keeps its GPUs while their memory is still
                          in use.
                        maximum: 3600
                        minimum: 1
                        type: integer
                      onLeak:
                        default: Report
                        description: '`Taint` also keeps new pods off the node until the memory is free,
                          if the chart allows it.'
                        enum:
                        - Report
                        - Taint
                        type: string
                    type: object
                    description: How a GPU is confirmed free.
                    default:
                      timeoutSeconds: 60
                      onLeak: Report
                type: object
                description: The accelerators of each rank.
                default:
                  resource: nvidia.com/gpu
                  release:
                    timeoutSeconds: 60
                    onLeak: Report
              elastic:
                properties:
                  minRanksPerEngine:
                    default: 2
                    description: The size at which an engine starts, and below which it cannot shrink.
                    maximum: 1024
                    minimum: 2
                    type: integer
                  maxRanksPerEngine:
                    default: 8
                    description: The size past which a further engine starts.
                    maximum: 1024
                    minimum: 2
                    type: integer
                  ranksPerPod:
                    default: 1
                    description: How many ranks a pod has GPUs for.
                    maximum: 64
                    minimum: 1
                    type: integer
                  backend:
                    enum:
                    - ray
                    - mp
                    type: string
                    description: 'What runs the ranks. Unset: `ray`, which must be in the image. `mp`
                      works on the stock image of vLLM 0.33 or later.'
                type: object
                x-kubernetes-validations:
                - message: minRanksPerEngine must not be above maxRanksPerEngine
                  rule: self.minRanksPerEngine <= self.maxRanksPerEngine
                - message: ranksPerPod must not be above maxRanksPerEngine
                  rule: self.ranksPerPod <= self.maxRanksPerEngine
                - message: 'an engine starts in one pod or in full ones: make minRanksPerEngine smaller
                    than ranksPerPod, or a multiple of it'
                  rule: self.minRanksPerEngine < self.ranksPerPod || self.minRanksPerEngine % self.ranksPerPod
                    == 0
                description: Makes ranks members of one engine that is resized in place. Needs a mixture-of-experts
                  model.
              lora:
                properties:
                  adapters:
                    items:
                      properties:
                        name:
                          description: What clients give as `model`.
                          maxLength: 128
                          minLength: 1
                          pattern: ^\S+$
                          type: string
                        source:
                          description: A Hugging Face name, or a folder in the engine's container. Give
                            new weights a new one.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - name
                      - source
                      type: object
                    maxItems: 64
                    type: array
                    description: They are loaded and unloaded in the engines that run.
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                type: object
                description: LoRA adapters, for vLLM. Turning it on (`{}` is enough) or off replaces the
                  pods.
              drain:
                properties:
                  timeoutSeconds:
                    default: 300
                    description: How long open requests get to finish. Those still open then are cut.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  minSeconds:
                    default: 0
                    description: How long a draining pod stays after its last reply, for KV blocks still
                      being read.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  stopSeconds:
                    default: 30
                    description: How long the engine gets to exit after SIGTERM before it is killed.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  deregistrationSeconds:
                    default: 0
                    description: How long a pod goes on serving after it has left the Service, for load
                      balancers that lag. `timeoutSeconds` counts from its end.
                    maximum: 3600
                    minimum: 0
                    type: integer
                  noticeSeconds:
                    maximum: 86400
                    minimum: 1
                    type: integer
                    description: 'On spot nodes: how long an evicted pod has before its machine goes,
                      whatever its grace period says. The last pod stops taking requests in time for that.'
                  moveAfterSeconds:
                    maximum: 86400
                    minimum: 0
                    type: integer
                    description: 'With a balancer: how long open replies may finish on a leaving pod before
                      they move to another. Unset: 30. They never get more than half of the time that
                      the pod has.'
                type: object
                x-kubernetes-validations:
                - message: minSeconds must not exceed timeoutSeconds
                  rule: self.minSeconds <= self.timeoutSeconds
                description: How a pod finishes its requests and stops.
                default:
                  timeoutSeconds: 300
                  minSeconds: 0
                  stopSeconds: 30
                  deregistrationSeconds: 0
              health:
                properties:
                  probe:
                    default: generate
                    description: The request that proves an engine works. If the engine has no such route,
                      one that it has is used. `http` only asks its health route.
                    enum:
                    - generate
                    - embed
                    - rerank
                    - http
                    type: string
                  startupTimeoutSeconds:
                    default: 1800
                    description: How long an engine may take to load before it is reported as stalled,
                      or to resize before it is replaced.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  unresponsiveSeconds:
                    default: 300
                    description: How long an engine may show no progress before its requests are cut and
                      it is replaced.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                description: How an engine is found to be working.
                default:
                  probe: generate
                  startupTimeoutSeconds: 1800
                  unresponsiveSeconds: 300
              podTemplate:
                type: object
                description: A pod's `metadata` and `spec`, merged over ours by name. It cannot remove
                  our sidecar, labels, hooks or grace period.
                x-kubernetes-preserve-unknown-fields: true
              replicas:
                default: 1
                description: How many engines to run, or with `elastic`, ranks. A size that cannot be
                  had is rounded up.
                maximum: 1024
                minimum: 0
                type: integer
              autoscaling:
                properties:
                  minReplicas:
                    default: 1
                    description: The smallest size. With 0 the deployment sleeps when idle, and a request
                      wakes it.
                    maximum: 1024
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: The largest size.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  latency:
                    properties:
                      firstTokenSeconds:
                        description: How long a request may wait for its first token, beyond its prompt's
                          own prefill on an idle engine. One that is not streamed is judged by its time
                          in a queue.
                        maximum: 3600
                        minimum: 0.001
                        type: number
                      perTokenSeconds:
                        maximum: 3600
                        minimum: 0.0001
                        type: number
                        description: How long each further token may take, on average, with one second
                          to spare in a reply.
                      percent:
                        default: 95
                        description: The share of requests that should be on time.
                        maximum: 99.99
                        minimum: 50
                        type: number
                    required:
                    - firstTokenSeconds
                    type: object
                    description: How long users will wait. The size then follows the work that arrives.
                  schedules:
                    items:
                      properties:
                        minReplicas:
                          description: The smallest size during this time. Pods are started early enough
                            to serve at `start`.
                          maximum: 1024
                          minimum: 1
                          type: integer
                        start:
                          description: A time of day, such as "08:30", in quotes.
                          pattern: ^([01]?[0-9]|2[0-3]):[0-5][0-9]$
                          type: string
                        end:
                          description: The same. If it is not after `start`, it is on the next day.
                          pattern: ^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$
                          type: string
                        days:
                          items:
                            enum:
                            - Mon
                            - Tue
                            - Wed
                            - Thu
                            - Fri
                            - Sat
                            - Sun
                            type: string
                          maxItems: 7
                          minItems: 1
                          type: array
                          description: 'The days on which it starts. Unset: every day.'
                        timeZone:
                          default: UTC
                          description: An IANA name, such as Europe/Berlin.
                          maxLength: 64
                          type: string
                      required:
                      - minReplicas
                      - start
                      - end
                      type: object
                    maxItems: 32
                    type: array
                    description: Minimum sizes by time of day and week, up to `maxReplicas`.
                  targetConcurrency:
                    default: 32
                    description: Requests in flight for each rank, queued ones included. With `latency`,
                      it counts only until the engine's costs are learned.
                    minimum: 1
                    type: integer
                  targetKvCachePercent:
                    maximum: 100
                    minimum: 1
                    type: integer
                    description: How full each rank's KV cache should be.
                  queries:
                    items:
                      properties:
                        query:
                          description: PromQL that yields one number for the whole deployment.
                          maxLength: 4096
                          minLength: 1
                          type: string
                        target:
                          description: How much of that number one rank should carry.
                          minimum: 1.0e-06
                          type: number
                      required:
                      - query
                      - target
                      type: object
                    maxItems: 8
                    type: array
                    description: Further targets, read from the Prometheus that the chart names.
                  stabilizationSeconds:
                    default: 300
                    description: How long the need must have been lower before the size follows it down.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  idleSeconds:
                    default: 600
                    description: 'With `minReplicas: 0`, how long without a request before the size goes
                      to 0.'
                    minimum: 1
                    type: integer
                  wakeTimeoutSeconds:
                    default: 600
                    description: How long a request is held while the model wakes, before it is answered
                      with 503.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  activatorPodTemplate:
                    type: object
                    description: 'A pod''s `metadata` and `spec`, merged over the activator''s. Its container
                      is `activator`. Unset: the labels, pull secrets, tolerations and priority class
                      of `podTemplate`.'
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - maxReplicas
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not be above maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                description: Sets `replicas` from the load. It stands down while an HPA targets this resource.
              rollout:
                properties:
                  maxSurge:
                    default: 1
                    description: How many engines may run beyond the desired number.
                    maximum: 1024
                    minimum: 0
                    type: integer
                  maxUnavailable:
                    maximum: 1024
                    minimum: 0
                    type: integer
                    description: 'How many engines may be missing. Unset: none while there is room for
                      a new one; otherwise one, but never the last.'
                  schedulingTimeoutSeconds:
                    default: 600
                    description: How long a new pod may find no room before an old engine makes way for
                      it, and the longest that part of an engine waits for the rest. The default leaves
                      a node autoscaler time to add a GPU node.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: 'maxSurge and maxUnavailable cannot both be 0: raise one of them'
                  rule: self.maxSurge > 0 || !has(self.maxUnavailable) || self.maxUnavailable > 0
                description: How pods are replaced when the spec changes, counted in engines.
                default:
                  maxSurge: 1
                  schedulingTimeoutSeconds: 600
              service:
                properties:
                  enabled:
                    default: true
                    description: Whether to make a Service. Without one, bring your own or name `routers`.
                    type: boolean
                  port:
                    default: 8000
                    description: The Service's port.
                    maximum: 65535
                    minimum: 1
                    type: integer
                type: object
                description: The Service in front of the engines.
                default:
                  enabled: true
                  port: 8000
              balancer:
                properties:
                  replicas:
                    default: 2
                    description: How many balancer pods to run.
                    maximum: 16
                    minimum: 1
                    type: integer
                  maxQueuedRequests:
                    default: 2048
                    description: How many requests may wait in each of them. Further ones are answered
                      with 503.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  queueTimeoutSeconds:
                    default: 600
                    description: How long a request may wait for an engine with room, before it is answered
                      with 503.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  podTemplate:
                    type: object
                    description: A pod's `metadata` and `spec`, merged over the balancer's. Its container
                      is `balancer`.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Pods behind the Service that queue requests until an engine has room. `{}`
                  turns it on.
              routers:
                items:
                  properties:
                    type:
                      description: The vllm-ascend load-balance proxy, or the SGLang router.
                      enum:
                      - ascend
                      - sglang
                      type: string
                    service:
                      description: A Service in the same namespace. Each pod that it selects is given
                        the members.
                      maxLength: 63
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    port:
                      maximum: 65535
                      minimum: 1
                      type: integer
                      description: The Service's port, if it has several.
                    role:
                      default: regular
                      description: What the router uses these pods for.
                      enum:
                      - prefill
                      - decode
                      - regular
                      type: string
                  required:
                  - type
                  - service
                  type: object
                  x-kubernetes-validations:
                  - message: 'the ascend proxy has no regular members: set role to prefill or decode'
                    rule: self.type != 'ascend' || self.role != 'regular'
                maxItems: 8
                type: array
                description: Routers that are told of each pod once it serves, and again before it drains.
              networkPolicy:
                properties:
                  enabled:
                    default: false
                    description: Closes every port to other deployments' pods, except those for requests
                      and for scrapes.
                    type: boolean
                  clients:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: 'Who may send requests, as in a NetworkPolicy''s `from`. Unset: anyone.'
                type: object
                description: A NetworkPolicy over the pods.
                default:
                  enabled: false
              apiKeyOverlapSeconds:
                maximum: 2592000
                minimum: 0
                type: integer
                description: 'How long an API key goes on working after its Secret has got another. Unset:
                  an hour.'
              paused:
                default: false
                description: Stops scaling and rollouts. Pods that are lost are still replaced.
                type: boolean
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: 'an elastic engine takes engine.tensorParallel GPUs per rank: remove gpu.perRank'
              rule: '!has(self.elastic) || !has(self.gpu.perRank) || self.gpu.perRank == self.engine.tensorParallel'
            - message: 'only vllm and dynamo can be resized in place: remove elastic'
              rule: '!has(self.elastic) || self.engine.type in [''vllm'', ''dynamo'']'
            - message: 'a router with no members cannot wake the model: raise autoscaling.minReplicas'
              rule: '!has(self.autoscaling) || self.autoscaling.minReplicas > 0 || !has(self.routers)
                || self.routers.size() == 0'
            - message: 'only vllm can be resized without Ray: remove elastic.backend'
              rule: '!has(self.elastic) || !has(self.elastic.backend) || self.elastic.backend == ''ray''
                || self.engine.type == ''vllm'''
            - message: 'only a vllm engine that is not elastic can load adapters: remove lora'
              rule: '!has(self.lora) || self.engine.type == ''vllm'' && !has(self.elastic)'
            - message: 'engine.args: llmscaler sets the back end and the address of an elastic engine''s
                ranks: remove that flag'
              rule: '!has(self.elastic) || !(self.engine.type in [''vllm'', ''dynamo'']) || !has(self.engine.args)
                || self.engine.args.all(arg, !arg.matches(''^(-dpb|-dpa|--data.parallel.(b[ackend]*|a[dres]*))(=|$)''))'
            - message: engine.nodes must divide an engine's GPUs, which are tensorParallel x pipelineParallel
                x dataParallel (or gpu.perRank x dataParallel)
              rule: '((has(self.gpu.perRank) && self.gpu.perRank > 0 ? self.gpu.perRank : self.engine.tensorParallel
                * (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel : 1)) * (has(self.engine.dataParallel)
                ? self.engine.dataParallel : 1)) % (has(self.engine.nodes) ? self.engine.nodes : 1) ==
                0'
            - message: 'vLLM gives a pod whole ranks, or a rank whole pods: one of engine.dataParallel
                and engine.nodes must divide the other'
              rule: 'self.engine.type != ''vllm'' || (has(self.engine.dataParallel) ? self.engine.dataParallel
                : 1) % (has(self.engine.nodes) ? self.engine.nodes : 1) == 0 || (has(self.engine.nodes)
                ? self.engine.nodes : 1) % (has(self.engine.dataParallel) ? self.engine.dataParallel :
                1) == 0'
            - message: 'SGLang gives a pod whole stages, or a stage whole pods: one of engine.pipelineParallel
                and engine.nodes must divide the other'
              rule: 'self.engine.type != ''sglang'' || (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel
                : 1) % (has(self.engine.nodes) ? self.engine.nodes : 1) == 0 || (has(self.engine.nodes)
                ? self.engine.nodes : 1) % (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel
                : 1) == 0'
            - message: 'a rank takes engine.tensorParallel x engine.pipelineParallel GPUs, and gpu.perRank
                is less: remove it'
              rule: 'self.engine.type == ''custom'' || (has(self.engine.dataParallel) ? self.engine.dataParallel
                : 1) * (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel : 1) * (has(self.engine.nodes)
                ? self.engine.nodes : 1) == 1 || (has(self.gpu.perRank) && self.gpu.perRank > 0 ? self.gpu.perRank
                : self.engine.tensorParallel * (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel
                : 1)) >= self.engine.tensorParallel * (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel
                : 1)'
            - message: 'an elastic engine has no fixed shape: remove elastic, or engine.dataParallel,
                engine.pipelineParallel and engine.nodes'
              rule: '!has(self.elastic) || (has(self.engine.dataParallel) ? self.engine.dataParallel :
                1) * (has(self.engine.pipelineParallel) ? self.engine.pipelineParallel : 1) * (has(self.engine.nodes)
                ? self.engine.nodes : 1) == 1'
            - message: 'a dynamo engine has one rank in one pod, unless it is elastic: remove engine.dataParallel
                and engine.nodes'
              rule: 'self.engine.type != ''dynamo'' || (has(self.engine.dataParallel) ? self.engine.dataParallel
                : 1) * (has(self.engine.nodes) ? self.engine.nodes : 1) == 1'
            - message: 'engine.args: a parallelism flag needs more GPUs than gpu.perRank: remove gpu.perRank'
              rule: '!(has(self.gpu.perRank) && self.gpu.perRank > 0) || self.gpu.perRank >= 2 * self.engine.tensorParallel
                || self.engine.type == ''custom'' || !has(self.engine.args) || has(self.podTemplate) ||
                self.engine.args.exists(arg, arg.matches(''(^|=)1$|[$]'')) || self.engine.args.all(arg,
                !arg.matches(''^(-pp|--pp(.si?z?e?)?|--pipeline(.p[arle]*(.s?i?z?e?)?)?|-pcp|--prefill.context[-_a-z]*)(=|$)''))'
            - message: 'engine.args: llmscaler sets the pipeline stages: remove that flag, and use engine.pipelineParallel'
              rule: '(!has(self.engine.pipelineParallel) && (has(self.engine.nodes) ? self.engine.nodes
                : 1) == 1) || !(self.engine.type in [''vllm'', ''sglang'', ''dynamo'']) || !has(self.engine.args)
                || self.engine.args.all(arg, !arg.matches(''^(-pp|--pp(.si?z?e?)?|--pipeline(.p[arle]*(.s?i?z?e?)?)?)(=|$)''))'
            - message: 'engine.args: llmscaler sets how the pods of an engine find each other: remove
                that flag, and use engine.nodes'
              rule: '(has(self.engine.nodes) ? self.engine.nodes : 1) == 1 || !(self.engine.type in [''vllm'',
                ''sglang'']) || !has(self.engine.args) || self.engine.args.all(arg, !arg.matches(''^(-n|-r|-dpa|-dpb|--(nno[des]*|node.r[ank]*|master.a[dr]*|(dist|nccl).init[-_adr]*|data.parallel.(b[ackend]*|a[dres]*)))(=|$)''))'
          status:
            description: The observed state.
            properties:
              observedGeneration:
                type: integer
                description: The generation that this status describes.
              replicas:
                default: 0
                description: Ranks that exist or are starting, and are not leaving.
                type: integer
              desiredReplicas:
                default: 0
                description: '`spec.replicas`, rounded up to a size that can be had.'
                type: integer
              readyReplicas:
                default: 0
                description: Ranks that serve.
                type: integer
              updatedReplicas:
                default: 0
                description: Ranks made from the current spec.
                type: integer
              replicasInManifest:
                type: boolean
                description: Whether a manifest has set a size above 1, so that its removal can be told
                  from a scaling.
              pausedReplicas:
                type: integer
                description: 'While `spec.paused` is set: the size up to which lost pods are replaced.'
              selector:
                type: string
                description: The label selector of the pods, for the scale subresource.
              url:
                type: string
                description: The model's address in the cluster.
              startSeconds:
                type: integer
                description: How long the last engine took from the making of its pod until it served.
              engines:
                description: Each engine.
                items:
                  properties:
                    name:
                      description: The engine's leader pod.
                      type: string
                    phase:
                      description: Where it is in its life.
                      enum:
                      - Starting
                      - Serving
                      - Resizing
                      - Draining
                      - Stopping
                      - Releasing
                      type: string
                    ranks:
                      description: 'How many replicas it counts as: its data-parallel size if it is elastic,
                        and otherwise 1.'
                      type: integer
                    desiredRanks:
                      description: The size it is meant to have.
                      type: integer
                    pods:
                      description: Its pods, the leader first.
                      items:
                        type: string
                      type: array
                    updated:
                      description: Whether it was made from the current spec.
                      type: boolean
                    staleSettings:
                      items:
                        type: string
                      type: array
                      description: Fields whose earlier values it keeps until it is replaced, as its sidecar
                        is too old to take new ones.
                  required:
                  - name
                  - phase
                  - ranks
                  - desiredRanks
                  - pods
                  - updated
                  type: object
                type: array
              leaving:
                items:
                  properties:
                    pod:
                      description: A pod that is leaving.
                      type: string
                    phase:
                      description: How far it has got.
                      enum:
                      - Starting
                      - Serving
                      - Resizing
                      - Draining
                      - Stopping
                      - Releasing
                      type: string
                    blockedBy:
                      description: What it is waiting for.
                      type: string
                    deadline:
                      format: date-time
                      type: string
                      description: When the wait ends at the latest.
                    remedy:
                      description: What can be done about it.
                      type: string
                  required:
                  - pod
                  - phase
                  - blockedBy
                  - remedy
                  type: object
                type: array
                description: Why each pod that is leaving is still there.
              rollout:
                properties:
                  placedRanks:
                    description: The most ranks that have had room since the rollout began.
                    type: integer
                  desiredRanks:
                    description: The size that was asked for, until `rollout.schedulingTimeoutSeconds`
                      passed.
                    type: integer
                  noRoomSince:
                    format: date-time
                    type: string
                    description: Since when a new pod has found no room. Once the timeout has passed,
                      this stays.
                required:
                - placedRanks
                - desiredRanks
                type: object
                description: What a rollout counts its allowance from.
              balancer:
                properties:
                  replicas:
                    description: How many balancer pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are in the Service. With none, the engines are.
                    type: integer
                  olderEngines:
                    type: integer
                    description: Engines whose sidecar is too old to refuse a request, so that each balancer
                      limits them by its own count.
                required:
                - replicas
                - readyReplicas
                type: object
                description: The balancer's pods.
              models:
                properties:
                  revision:
                    description: A digest of the `model` and `engine` that they were listed with.
                    type: string
                  data:
                    description: The entries of `/v1/models`.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                required:
                - revision
                - data
                type: object
                description: What an activator or a balancer lists while no engine serves.
              routers:
                items:
                  properties:
                    router:
                      properties:
                        type:
                          description: The vllm-ascend load-balance proxy, or the SGLang router.
                          enum:
                          - ascend
                          - sglang
                          type: string
                        service:
                          description: A Service in the same namespace. Each pod that it selects is given
                            the members.
                          maxLength: 63
                          pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        port:
                          maximum: 65535
                          minimum: 1
                          type: integer
                          description: The Service's port, if it has several.
                        role:
                          default: regular
                          description: What the router uses these pods for.
                          enum:
                          - prefill
                          - decode
                          - regular
                          type: string
                      required:
                      - type
                      - service
                      type: object
                      x-kubernetes-validations:
                      - message: 'the ascend proxy has no regular members: set role to prefill or decode'
                        rule: self.type != 'ascend' || self.role != 'regular'
                      description: A router that has, or should have, pods of this deployment.
                    members:
                      description: The addresses that llmscaler answers for. Any other member is left
                        alone.
                      items:
                        type: string
                      type: array
                    isolated:
                      description: Those that the router no longer uses and cannot be given back.
                      items:
                        type: string
                      type: array
                    problem:
                      type: string
                      description: Why its members cannot be read or changed.
                  required:
                  - router
                  type: object
                type: array
                description: The members of each router.
              autoscaling:
                properties:
                  latency:
                    properties:
                      message:
                        description: The figures below, in a sentence.
                        type: string
                      replicasNeeded:
                        type: integer
                        description: The size that the target calls for. Unset until the engine's costs
                          are learned.
                      requestsPerSecond:
                        description: What has arrived in the last minute.
                        type: number
                      requestsPerReplica:
                        type: number
                        description: How many such requests a second one rank can serve on time, if they
                          came evenly.
                      onTimePercent:
                        type: number
                        description: Of the requests that ended in about the last five minutes.
                      tailSeconds:
                        type: number
                        description: 99% of them had their first token within this time.
                      problem:
                        type: string
                        description: Why no size would meet the target.
                      headroom:
                        default: 1
                        description: A factor on the work. It rises while requests are late on a size
                          that should be enough.
                        type: number
                      costs:
                        properties:
                          stepSeconds:
                            description: What a step takes, however few requests are in it.
                            type: number
                          byteSeconds:
                            description: What each byte of a prompt adds.
                            type: number
                          tokenSeconds:
                            description: What each generated token adds.
                            type: number
                          replyTokens:
                            description: The mean length of a reply.
                            type: number
                          batch:
                            description: How many requests a rank is taken to run at once, at most.
                            type: number
                          isBatchKnown:
                            default: false
                            description: Whether an engine has been seen full. Until then, `batch` is
                              twice the most that have run.
                            type: boolean
                        required:
                        - stepSeconds
                        - byteSeconds
                        - tokenSeconds
                        - replyTokens
                        - batch
                        type: object
                        description: What has been learned of the engine.
                      revision:
                        description: A digest of the spec that `costs` were learned from.
                        type: string
                      time:
                        description: When this was written. It follows the load once a minute, or when
                          the need changes.
                        format: date-time
                        type: string
                    required:
                    - message
                    - requestsPerSecond
                    - revision
                    - time
                    type: object
                    description: Why `autoscaling.latency` asks for its size.
                  lows:
                    description: The stabilisation window, largest size first. Kept here, it outlives
                      the operator.
                    items:
                      properties:
                        replicas:
                          description: A size below the present one.
                          type: integer
                        since:
                          description: Since when that size would have been enough.
                          format: date-time
                          type: string
                      required:
                      - replicas
                      - since
                      type: object
                    type: array
                  lowsChecked:
                    format: date-time
                    type: string
                    description: When `lows` last changed or was confirmed.
                  decisions:
                    description: The latest changes of size, newest last.
                    items:
                      properties:
                        time:
                          description: When the size was changed.
                          format: date-time
                          type: string
                        fromReplicas:
                          description: The size before.
                          type: integer
                        toReplicas:
                          description: The size after.
                          type: integer
                        reason:
                          description: The reading that called for it.
                          type: string
                      required:
                      - time
                      - fromReplicas
                      - toReplicas
                      - reason
                      type: object
                    type: array
                type: object
                description: What `spec.autoscaling` has decided, and why.
              gpuVerdicts:
                description: What became of the GPUs of the pods that left most recently, newest last.
                items:
                  properties:
                    pod:
                      description: The pod that left.
                      type: string
                    node:
                      description: The node it ran on.
                      type: string
                    devices:
                      description: Its GPUs.
                      items:
                        type: string
                      type: array
                    outcome:
                      description: What became of them.
                      enum:
                      - Released
                      - Leaked
                      - Unverified
                      - NodeGone
                      type: string
                    message:
                      description: The evidence.
                      type: string
                    time:
                      description: When this was decided.
                      format: date-time
                      type: string
                    leaks:
                      items:
                        properties:
                          device:
                            description: The GPU.
                            type: string
                          resource:
                            description: Its extended resource.
                            type: string
                          usedMib:
                            description: The memory that was still in use.
                            type: integer
                          holder:
                            description: The processes that held it.
                            type: string
                          pids:
                            description: Their ids, if the source tells.
                            items:
                              type: integer
                            type: array
                          podUid:
                            description: The pod that left it behind.
                            type: string
                          claimedAs:
                            properties:
                              driver:
                                description: Its DRA driver.
                                type: string
                              pool:
                                description: Its pool.
                                type: string
                              device:
                                description: Its name there.
                                type: string
                            required:
                            - driver
                            - pool
                            - device
                            type: object
                            description: Set if the pod had it by a claim.
                        required:
                        - device
                        - resource
                        - usedMib
                        - holder
                        - podUid
                        type: object
                      type: array
                      description: What is leaked. A leak is taken off this list when its GPU reads clean.
                  required:
                  - pod
                  - node
                  - devices
                  - outcome
                  - message
                  - time
                  type: object
                type: array
              recentFailures:
                items:
                  properties:
                    pod:
                      description: A pod that was given up because it, or the engine that it leads, had
                        failed.
                      type: string
                    revision:
                      description: A digest of the spec that it was made from.
                      type: string
                    message:
                      description: What happened to it.
                      type: string
                    time:
                      description: When it was given up.
                      format: date-time
                      type: string
                    attempt:
                      default: 1
                      description: 1 for a pod that replaced no failed one, 2 for its replacement, and
                        so on. 0 if its node shut down.
                      type: integer
                  required:
                  - pod
                  - revision
                  - message
                  - time
                  type: object
                type: array
                description: Failures of the last ten minutes. Each attempt doubles the wait before the
                  next.
              failedResizes:
                items:
                  properties:
                    pod:
                      description: The leader of the engine that failed to resize.
                      type: string
                    revision:
                      description: A digest of the spec that it was made from.
                      type: string
                    message:
                      description: What happened to it.
                      type: string
                    time:
                      description: When it failed.
                      format: date-time
                      type: string
                    ranks:
                      description: The size that the engine was to have.
                      type: integer
                    replicas:
                      description: '`spec.replicas` at the time.'
                      type: integer
                  required:
                  - pod
                  - revision
                  - message
                  - time
                  - ranks
                  - replicas
                  type: object
                type: array
                description: Resizes that failed in the last day. A size that is listed twice for one
                  revision is not tried again.
              failedPlacements:
                items:
                  properties:
                    pod:
                      description: The leader of an engine of which only a part found room.
                      type: string
                    revision:
                      description: A digest of the spec that it was made from.
                      type: string
                    message:
                      description: What happened to it.
                      type: string
                    time:
                      description: When it was given up.
                      format: date-time
                      type: string
                    attempt:
                      description: How many have been given up in a row.
                      type: integer
                    placedEngines:
                      description: How many engines had room then. When that changes, the attempts start
                        afresh.
                      type: integer
                  required:
                  - pod
                  - revision
                  - message
                  - time
                  - attempt
                  - placedEngines
                  type: object
                type: array
                description: For each revision, the last engine with several `nodes` that gave its room
                  back.
              unfinishedStart:
                properties:
                  revision:
                    description: A digest of the spec that was to start.
                    type: string
                  reason:
                    description: The last reason of `Stalled`, or StartUnfinished.
                    type: string
                  message:
                    description: What went with it.
                    type: string
                required:
                - revision
                - reason
                - message
                type: object
                description: Set while no engine has served since the last was wanted. It outlasts a sleep.
              apiKeys:
                items:
                  properties:
                    digest:
                      description: Its scrypt hash.
                      type: string
                    retiredAt:
                      format: date-time
                      type: string
                      description: Since when no pod has had it from the Secret.
                  required:
                  - digest
                  type: object
                type: array
                description: The API keys that work, so that a new pod knows the one before its own.
              warnings:
                items:
                  type: string
                type: array
                description: What in the spec is accepted, but unlikely to do what was meant.
              conditions:
                description: Follow the kstatus conventions.
                items:
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled, Available, GPUsReleased or Autoscaling.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation that this describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 50 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: 'metadata.name also names a Service and pods: use at most 50 lower-case letters, digits
            and dashes, starting with a letter'
