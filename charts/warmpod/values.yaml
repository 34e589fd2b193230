# No image is published: build one from the Dockerfile, push it, and name it here.
image:
  repository: warmpod
  # Default: the chart's appVersion. The image with torch has the tag <tag>-worker.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# For a parent chart's `condition: warmpod.enabled`. This chart does not read it.
enabled: true
# Replaces "warmpod" in object names and in the label app.kubernetes.io/name. Set it at install: selectors cannot change.
nameOverride: ""
# Replaces the prefix of every object's name.
fullnameOverride: ""
# Labels for every object and pod.
commonLabels: {}
# Listen on IPv6. Set it where a pod's first address is IPv6.
ipv6: false

# The serving pods to route to. The annotations warmpod/port, warmpod/events-port, warmpod/replay-port and
# warmpod/ranks override these numbers for one pod.
pods:
  # A label selector, with matchLabels and matchExpressions.
  # Default: this release's own serving pods if it has any, else the label warmpod/serving: "true".
  selector: {}
  # Default: the release's.
  namespace: ""
  port: 8000
  # Where engines bind their KV events and replay. 0 asks each engine.
  eventsPort: 0
  replayPort: 0
  # Data-parallel ranks a pod. Rank r uses each event port + r.
  ranks: 1

events:
  # dial: every indexer connects to every pod.
  # central: pods connect to the Service <name>-events on port 5557. Needs indexer.replicas: 1.
  mode: dial

# Options for both routers and indexers, as in a warmpod config file. warmpod checks these keys when it starts.
config:
  log-format: json

router:
  replicas: 2
  # Options for routers only, such as `policy: least-load`.
  config: {}
  # Seconds that requests in progress get to finish when a router or a vLLM pod stops.
  drainSeconds: 120
  # Each router writes its traffic's shape to /capture/traffic.jsonl, for `warmpod simulate`. It takes up to 1Gi of disk.
  capture: false
  # Front ends in each router, for more than one core. 0 takes the whole cores of the CPU request.
  processes: 0
  # At the default limits, requests take a router to 1Gi at most. An embedded index is extra, and so are 80Mi and the
  # tokenizers for each front end.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Of the CPU request.
    targetCPUUtilizationPercentage: 80
  # The inference port. The admin port has a Service of its own, which stays inside the cluster.
  service:
    type: ClusterIP
    port: 8080
    # For NodePort and LoadBalancer. 0 lets Kubernetes choose.
    nodePort: 0
    externalTrafficPolicy: ""
    loadBalancerClass: ""
    loadBalancerSourceRanges: []
    annotations: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # Default: prefer different nodes.
  topologySpreadConstraints: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Names that several models serve by weight. Routers take a change without a restart.
aliases: {}
#  chat: {qwen-v1: 90, qwen-v2: 10}

# Adapters that routers load on a pod when they are asked for, each with its path in the pods. These too need no restart.
adapterSources: {}
#  sql: /adapters/sql
#  legal: /adapters/legal,model=qwen-v2

# The teams that share the fleet, by name. Behind a gateway, set `tenant-header` in router.config and leave out `keys`.
tenants: {}
#  chat:
#    keys: {name: chat-keys, key: keys}  # An existing Secret, with one key a line.
#    priority: 10
#    weight: 1
#    maxInFlight: 200
#    tokensPerMinute: 2000000
#    models: [Qwen/Qwen3-8B]
#    isolateCache: false

scaling:
  # Hand caches over when pods leave or join. Each router keeps up to 256Mi more, of recent prompts' token ids.
  warm: false
  # Routers annotate the serving pods, so that the coldest is removed first. This grants them patch on pods.
  podDeletionCost: false
  # How long a request is held while its model has no pod. For scaling from zero, more than a pod takes to start.
  waitForPodsSeconds: 0
  # A ScaledObject for each target, on warmpod_router_pods_wanted. Needs KEDA, and a Prometheus that scrapes the routers.
  keda:
    enabled: false
    prometheusUrl: ""
    minReplicas: 1
    maxReplicas: 8
    # The wanted pods are divided by this: 0.8 keeps a quarter more, and 1.25 a fifth fewer.
    threshold: 1
    # Workloads in pods.namespace. Default: this release's own serving pods.
    targets: []
    #  - name: vllm
    #    model: Qwen/Qwen3-8B  # Needed if the routers see several.
    #    role: both
    #    kind: Deployment
    #    apiVersion: apps/v1
    #    minReplicas: 0
    #    maxReplicas: 16
    # The labels of the routers' series in Prometheus. Default: those that monitoring.serviceMonitor gives them.
    metricLabels: {}
    # For a Prometheus that asks for credentials.
    authenticationRef: {name: "", kind: TriggerAuthentication}
    # More of the trigger's metadata, such as {authModes: bearer}.
    triggerMetadata: {}

indexer:
  # If false, each router keeps an index of its own.
  enabled: true
  # Each replica holds the whole index.
  replicas: 2
  config: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

tokenizers:
  # Served model name -> Hub name, or a folder under /tokenizers. Default: what the engine says it loaded.
  models: {}
  # A volume source, mounted read-only at /tokenizers, such as `persistentVolumeClaim: {claimName: models}`.
  volume: {}
  # A volume source for downloads. Default: an emptyDir.
  cacheVolume: {}
  # Never call the Hub.
  offline: false

# Existing Secrets. The chart creates none, and an empty name turns the feature off.
secrets:
  # A Hugging Face token, for gated tokenizers and models.
  hubToken: {name: "", key: token}
  # The keys that clients of the inference port must show, one a line.
  apiKeys: {name: "", key: keys}
  # The token of the admin, HTTP and gRPC ports.
  adminToken: {name: "", key: token}
  # The key that engines ask for.
  engineApiKey: {name: "", key: key}
  # Encrypts events between sidecars and indexers: any text of 16 characters or more.
  curveKey: {name: "", key: key}
  redisPassword: {name: "", key: password}
  # Any long random text. Tenants with isolateCache need it.
  saltSecret: {name: "", key: secret}
  # The tokens that a gateway must show to the picker's port, one a line.
  pickerToken: {name: "", key: token}
  # The authorities of the certificate that it must show there. Needs `tls`.
  pickerClientCa: {name: "", key: ca.crt}
  # With tls.crt, tls.key and ca.crt. Turns on TLS for every listener of routers and indexers.
  tls: {name: ""}

# An outside Redis or Valkey, for checkpoints and the routers' shared load: redis://HOST:PORT or rediss://HOST:PORT.
redis:
  url: ""

# Or a Valkey of this release's own. It keeps nothing on disk, since losing it costs no request.
valkey:
  enabled: false
  image: valkey/valkey:8.1-alpine
  maxMemory: 768mb
  resources:
    requests: {cpu: 100m, memory: 1Gi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Routers also act as an Envoy gateway's endpoint picker, behind the Service <name>-picker on port 9002.
picker:
  enabled: false
  # Needs the Gateway API Inference Extension's CRDs.
  inferencePool:
    enabled: false
    # FailOpen keeps serving while no router answers, but then nothing checks secrets.apiKeys.
    failureMode: FailClose

# KV events carry prompt tokens. With this, only this release reaches serving pods on any port but pods.port.
networkPolicy:
  enabled: false
  # Who else may reach pods.port, as NetworkPolicy peers. Default: anyone.
  httpFrom: []
  # Who may reach the picker's port, which takes no token. Default: anyone.
  pickerFrom: []

monitoring:
  # The first two need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# Serving pods of this release's own, with their events wired up.
serving:
  enabled: false
  # vllm, or worker for warmpod's own.
  engine: vllm
  # A Hub name or a folder. The worker's `demo` needs no model and no GPU.
  model: ""
  replicas: 2
  # Default: vllm/vllm-openai:v0.33.0, or warmpod's.
  image: ""
  # More arguments for the engine.
  args: []
  # Whether vLLM gets --shutdown-timeout=<router.drainSeconds>. Without it, a pod that stops aborts its requests.
  # vLLM before 0.18 refuses the flag, so auto sets it only for a vllm-openai image whose tag shows a later one.
  # auto, always or never.
  shutdownTimeout: auto
  gpus: 1
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: "2", memory: 8Gi}
  # How long the model may take to load.
  startupSeconds: 1800
  # A volume source for downloaded models. Default: an emptyDir.
  cacheVolume: {}
  # A second pool, which only prefills. The pods above then get the role decode, and both pools get NIXL's flags.
  prefill:
    enabled: false
    replicas: 1
    # Added after serving.args.
    args: []
    # Each of these is the same as in serving, unless it is set here.
    gpus: 0
    resources: {}
    nodeSelector: {}
  sidecar:
    enabled: true
    resources:
      requests: {cpu: 100m, memory: 128Mi}
  # The unprivileged user of vLLM's image. warmpod's images run as any user.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    seccompProfile: {type: RuntimeDefault}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
