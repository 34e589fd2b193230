{{- include "warmpod.restoreDefaults" . -}}
{{- $metadata := include "warmpod.metadata" (list . "monitoring") | fromYaml -}}
{{- $secrets := .Values.secrets -}}
{{- define "warmpod.withLabels" -}}
{{ merge (dict "labels" (include "warmpod.textMap" (last .) | fromYaml)) (first .) | toYaml }}
{{- end -}}

{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "warmpod.withLabels" (list $metadata .labels) | nindent 2 }}
spec:
  jobLabel: warmpod/job
  selector:
    matchLabels:
      warmpod/job: {{ include "warmpod.name" $ }}
  endpoints:
    {{- range $service, $port := dict "admin" "admin" "indexer" "http" }}
    - port: {{ $port }}
      interval: {{ $.Values.monitoring.serviceMonitor.interval }}
      scheme: {{ include "warmpod.scheme" $ }}
      {{- /* In warmpod's metrics, `pod` is a serving pod. */}}
      honorLabels: true
      {{- if $secrets.adminToken.name }}
      authorization:
        credentials: {{ toJson $secrets.adminToken }}
      {{- end }}
      {{- with $secrets.tls.name }}
      tlsConfig:
        serverName: {{ include "warmpod.host" (list $ $service) }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmpod.withLabels" (list $metadata .Values.monitoring.alerts.labels) | nindent 2 }}
spec:
  {{- $scope := printf "namespace=%q, job=%q" .Release.Namespace (include "warmpod.name" .) }}
  {{- .Files.Get "files/alerts.yaml" | replace `job=~".*warmpod.*"` $scope | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmpod.withLabels" (list $metadata .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  warmpod.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
