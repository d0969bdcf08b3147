# More than one needs `postgresql`. It also adds the proxy and a disruption
# budget, and requires numbered steps.
replicas: 1

# No image is published: build the Dockerfile and push it to your registry.
image:
  repository: reflexd
  # The chart's appVersion if empty, with "-cuda" added when gpu.enabled.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

auth:
  # A Secret whose key `tokens` is a file for reflexd --tokens. If empty, the
  # chart makes one with a robot's token and an operator's.
  existingSecret: ""
  # No tokens: whoever reaches the Service may change models, unless
  # tls.requireClientCertificate is set.
  anonymous: false

tls:
  enabled: true
  # A Secret with tls.crt and tls.key. With several replicas or client
  # certificates it also needs ca.crt. If empty, the chart makes a CA of its own.
  existingSecret: ""
  # A name in the certificate, which the proxy checks. SERVICE.NAMESPACE.svc if empty.
  serverName: ""
  # Further names and addresses for the certificate that the chart makes.
  hosts: []
  # Mutual TLS against ca.crt, for one replica.
  requireClientCertificate: false

# Takes the place of the volume. Give one of the two.
postgresql:
  # postgresql://USER:PASSWORD@HOST/DATABASE, which the chart puts in a Secret.
  uri: ""
  # Or a Secret that holds such a URI, under secretKey.
  existingSecret: ""
  secretKey: uri

# The data directory, without PostgreSQL. The claim outlives the release.
persistence:
  enabled: true
  existingClaim: ""
  size: 10Gi
  storageClassName: ""

# One GPU for each replica.
gpu:
  enabled: false
  resourceName: nvidia.com/gpu
  runtimeClassName: ""

# reflexd sizes its own limits by the memory limit. A CPU limit would add pauses
# to control loops.
resources:
  requests:
    cpu: "1"
    memory: 4Gi
  limits:
    memory: 4Gi

# A pod's grace period is the sum of these two.
shutdown:
  # Steps go on this long after SIGTERM, while traffic moves away.
  drainSeconds: 5
  # For saving sessions and training jobs.
  saveSeconds: 40

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilization: 60
  # Metrics of a HorizontalPodAutoscaler, in place of that target.
  metrics: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 50051
  annotations: {}

# openpi's protocol, with the same tokens and TLS, on a Service of its own.
websocket:
  enabled: false
  service:
    type: ClusterIP
    port: 8000
    annotations: {}

# Closes every port but those below. Each list holds peers of a NetworkPolicy,
# and an empty one admits everyone.
networkPolicy:
  enabled: false
  # For gRPC and openpi's protocol.
  clients: []
  # For metrics.
  monitoring: []

# HAProxy, in front of several replicas.
proxy:
  # Turn it off only for a mesh that hashes on the `reflex-session` header.
  enabled: true
  replicas: 2
  image: haproxy:3.0
  maxConnections: 8000
  resources:
    requests:
      cpu: 500m
      memory: 256Mi
    limits:
      memory: 1Gi

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}
  interval: 15s

# Flags of reflexd, such as --session-ttl=1h or --model=walk=/models/walk.onnx.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
clusterDomain: cluster.local
