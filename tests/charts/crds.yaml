# Stand-ins for the CRDs that the chart can use. The InferencePool and the ScaledObject have schemas, with
# the real ones' types and required fields for all that the chart can write.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations: {api-approved.kubernetes.io: unapproved}
spec:
  group: inference.networking.k8s.io
  names: {kind: InferencePool, plural: inferencepools}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels: {type: object, minProperties: 1, additionalProperties: {type: string}}
                targetPorts:
                  type: array
                  items: {type: object, required: [number], properties: {number: {type: integer}}}
                endpointPickerRef:
                  type: object
                  required: [name, port]
                  properties:
                    name: {type: string}
                    port: {type: object, required: [number], properties: {number: {type: integer}}}
                    failureMode: {type: string, enum: [FailOpen, FailClose]}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: ServiceMonitor, plural: servicemonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: PrometheusRule, plural: prometheusrules}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  names: {kind: ScaledObject, plural: scaledobjects}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [scaleTargetRef, triggers]
              properties:
                scaleTargetRef:
                  type: object
                  required: [name]
                  properties: {apiVersion: {type: string}, kind: {type: string}, name: {type: string}}
                minReplicaCount: {type: integer, format: int32}
                maxReplicaCount: {type: integer, format: int32}
                pollingInterval: {type: integer, format: int32}
                advanced:
                  type: object
                  properties:
                    horizontalPodAutoscalerConfig:
                      type: object
                      properties:
                        behavior:
                          type: object
                          properties:
                            scaleDown:
                              type: object
                              properties: {stabilizationWindowSeconds: {type: integer, format: int32}}
                triggers:
                  type: array
                  items:
                    type: object
                    required: [type, metadata]
                    properties:
                      type: {type: string}
                      metricType: {type: string}
                      metadata: {type: object, additionalProperties: {type: string}}
                      authenticationRef:
                        type: object
                        required: [name]
                        properties: {name: {type: string}, kind: {type: string}}
