# Adds warmpod's sidecar and vLLM's event flags to every Deployment labelled warmpod/sidecar: "true".
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: engine-flags.yaml
    target: {kind: Deployment, labelSelector: warmpod/sidecar=true}
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: warmpod/sidecar=true}
  # Remove this one for vLLM before 0.18, or if the Deployment sets its own --shutdown-timeout.
  - path: shutdown-timeout.yaml
    target: {kind: Deployment, labelSelector: warmpod/sidecar=true}
