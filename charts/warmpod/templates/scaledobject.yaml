{{- include "warmpod.restoreDefaults" . -}}
{{- $keda := .Values.scaling.keda }}
{{- $scope := $keda.metricLabels | default (dict "namespace" .Release.Namespace "job" (include "warmpod.name" .)) }}
{{- range include "warmpod.scaleTargets" . | fromYamlArray }}
{{- $labels := merge (dict "role" (.role | default "both")) (pick . "model") $scope }}
{{- $matchers := list }}
{{- range $label, $value := $labels }}{{ $matchers = append $matchers (printf "%s=%s" $label (toString $value | quote)) }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .name | quote }}
  namespace: {{ include "warmpod.podsNamespace" $ | quote }}
  labels:
    {{- include "warmpod.labels" (list $ "scaling") | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: {{ .apiVersion | default "apps/v1" | quote }}
    kind: {{ .kind | default "Deployment" | quote }}
    name: {{ .name | quote }}
  minReplicaCount: {{ hasKey . "minReplicas" | ternary .minReplicas $keda.minReplicas | int }}
  maxReplicaCount: {{ .maxReplicas | default $keda.maxReplicas | int }}
  pollingInterval: 5
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* The metric itself falls slowly. */}}
        scaleDown: {stabilizationWindowSeconds: 0}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $keda.prometheusUrl | quote }}
        {{- /* Each router reports the whole fleet's need. */}}
        query: {{ printf "max(warmpod_router_pods_wanted{%s})" (join ", " $matchers) | quote }}
        threshold: {{ toString $keda.threshold | quote }}
        {{- /* Routers that cannot be scraped must not look like an idle fleet. */}}
        ignoreNullValues: "false"
        {{- with $keda.triggerMetadata }}
        {{- include "warmpod.textMap" . | nindent 8 }}
        {{- end }}
      {{- if $keda.authenticationRef.name }}
      authenticationRef:
        {{- toYaml $keda.authenticationRef | nindent 8 }}
      {{- end }}
{{- end }}
