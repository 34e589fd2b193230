{{/* Templates that take a list get the root context first, then a component's name. */}}

{{- define "warmpod.appName" -}}
{{ .Values.nameOverride | default "warmpod" }}
{{- end -}}

{{/* Short enough to leave room for the longest suffix, and a valid start of a Service's name. */}}
{{- define "warmpod.name" -}}
{{- $app := include "warmpod.appName" . -}}
{{- $name := contains $app .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $app) -}}
{{- $name = regexMatch "^[a-z]" $name | ternary $name (printf "%s-%s" $app .Release.Name) | replace "." "-" -}}
{{- $name = .Values.fullnameOverride | default $name -}}
{{- if gt (len $name) 46 -}}
{{- $name = printf "%s-%s" (trunc 39 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "warmpod.host" -}}
{{- $root := first . -}}
{{ include "warmpod.name" $root }}-{{ last . }}.{{ $root.Release.Namespace }}.svc
{{- end -}}

{{- define "warmpod.selectorLabels" -}}
app.kubernetes.io/name: {{ include "warmpod.appName" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "warmpod.labels" -}}
{{- $root := first . -}}
{{- $labels := include "warmpod.selectorLabels" . | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{ include "warmpod.textMap" (merge $labels $root.Values.commonLabels) }}
{{- end -}}

{{/* The name, namespace and labels of a component's object. */}}
{{- define "warmpod.metadata" -}}
{{- $root := first . -}}
name: {{ include "warmpod.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "warmpod.labels" . | nindent 2 }}
{{- end -}}

{{/* The components that watch pods, with spaces between them. */}}
{{- define "warmpod.servers" -}}
router{{ if .Values.indexer.enabled }} indexer{{ end }}
{{- end -}}

{{- define "warmpod.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "warmpod.name" .) }}
{{- end -}}

{{- define "warmpod.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" }}
{{- end -}}

{{- define "warmpod.anyHost" -}}
{{ .Values.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- end -}}

{{- define "warmpod.scheme" -}}
{{ empty .Values.secrets.tls.name | ternary "http" "https" }}
{{- end -}}

{{- define "warmpod.podsNamespace" -}}
{{ .Values.pods.namespace | default .Release.Namespace }}
{{- end -}}

{{/* A map whose values are all text: `--set` makes numbers and booleans of some. */}}
{{- define "warmpod.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . -}}
{{- $_ := set $texts $key (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{ toYaml $texts }}
{{- end -}}

{{/* The serving pods' LabelSelector. */}}
{{- define "warmpod.podSelector" -}}
{{- $given := .Values.pods.selector -}}
{{- if or $given.matchLabels $given.matchExpressions -}}
matchLabels:
  {{- include "warmpod.textMap" $given.matchLabels | nindent 2 }}
{{- with $given.matchExpressions }}
matchExpressions:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- else if and .Values.serving.enabled .Values.serving.prefill.enabled -}}
matchLabels:
  {{- omit (include "warmpod.selectorLabels" (list . "serving") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [serving, prefill]}
{{- else if .Values.serving.enabled -}}
matchLabels:
  {{- include "warmpod.selectorLabels" (list . "serving") | nindent 2 }}
{{- else -}}
matchLabels:
  warmpod/serving: "true"
{{- end -}}
{{- end -}}

{{/* The same, as kubectl and warmpod take it. */}}
{{- define "warmpod.podSelectorText" -}}
{{- $selector := include "warmpod.podSelector" . | fromYaml -}}
{{- $terms := list -}}
{{- range $key, $value := $selector.matchLabels -}}
{{- $terms = append $terms (printf "%s=%s" $key $value) -}}
{{- end -}}
{{- range $selector.matchExpressions -}}
{{- if has .operator (list "In" "NotIn") -}}
{{- $terms = append $terms (printf "%s %s (%s)" .key (lower .operator) (join "," .values)) -}}
{{- else -}}
{{- $terms = append $terms (printf "%s%s" (eq .operator "Exists" | ternary "" "!") .key) -}}
{{- end -}}
{{- end -}}
{{ join "," $terms }}
{{- end -}}
