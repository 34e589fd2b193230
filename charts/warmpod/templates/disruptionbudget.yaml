{{- include "warmpod.restoreDefaults" . -}}
{{- range $component := list "router" "indexer" "serving" "prefill" }}
{{- $own := index $.Values (eq $component "prefill" | ternary "serving" $component) }}
{{- if and (or (eq $component "router") $own.enabled) (or (ne $component "prefill") $own.prefill.enabled) $own.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmpod.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $own.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmpod.selectorLabels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
