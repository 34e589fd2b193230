# Every safeguard, for pods that have the sidecar (examples/sidecar). It needs the Prometheus Operator, and:
#   kubectl create secret generic warmpod \
#     --from-file=api-keys --from-file=admin-token --from-file=redis-password
# and the Secret warmpod-tls, such as cert-manager makes, for the names of the release's Services.
secrets:
  apiKeys: {name: warmpod, key: api-keys}
  adminToken: {name: warmpod, key: admin-token}
  redisPassword: {name: warmpod, key: redis-password}
  tls: {name: warmpod-tls}
router:
  config:
    salt-by-key: true
  autoscaling:
    enabled: true
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}
indexer:
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
valkey:
  enabled: true
networkPolicy:
  enabled: true
monitoring:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
