{{/* What every pod's spec has in common. Takes the root context and a component's values. */}}
{{- define "warmpod.podBasics" -}}
{{- $root := first . -}}
{{- $own := last . -}}
{{- /* Service links would set WARMPOD_* variables, which warmpod reads as options. */ -}}
{{- $spec := dict "enableServiceLinks" false -}}
{{- $_ := set $spec "securityContext" ($own.podSecurityContext | default $root.Values.podSecurityContext) -}}
{{- range $root.Values.imagePullSecrets -}}
{{- $secret := kindIs "string" . | ternary (dict "name" .) . -}}
{{- $_ := set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) $secret) -}}
{{- end -}}
{{- range $key, $value := pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" -}}
{{- if $value }}{{ $_ := set $spec $key $value }}{{ end -}}
{{- end -}}
{{- with $own.nodeSelector }}{{ $_ := set $spec "nodeSelector" (include "warmpod.textMap" . | fromYaml) }}{{ end -}}
{{ toYaml $spec }}
{{- end -}}

{{/* A pod's labels and annotations. Takes the root context, a component's name, and more of each. */}}
{{- define "warmpod.podMetadata" -}}
{{- $root := first . -}}
{{- $own := index $root.Values (index . 1) -}}
{{- $labels := include "warmpod.selectorLabels" (slice . 0 2) | fromYaml -}}
labels:
  {{- include "warmpod.textMap" (merge $labels (index . 2) $own.podLabels $root.Values.commonLabels) | nindent 2 }}
annotations:
  {{- include "warmpod.textMap" (merge dict (index . 3) $own.podAnnotations) | nindent 2 }}
{{- end -}}

{{/* What every container from warmpod's slim image has in common. */}}
{{- define "warmpod.containerBasics" -}}
image: {{ include "warmpod.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end -}}

{{/* A volume with one file for each named entry of `secrets` that is set. Takes the root context, then those names. */}}
{{- define "warmpod.secretsVolume" -}}
{{- $secrets := (first .).Values.secrets -}}
{{- $sources := list -}}
{{- range $entry := rest . -}}
{{- $secret := index $secrets $entry -}}
{{- if $secret.name -}}
{{- $source := dict "name" $secret.name -}}
{{- with $secret.key }}{{ $_ := set $source "items" (list (dict "key" . "path" $entry)) }}{{ end -}}
{{- $sources = append $sources (dict "secret" $source) -}}
{{- end -}}
{{- end -}}
- name: secrets
  projected:
    defaultMode: 288 {{- /* 0440 */}}
    sources:
      {{- toYaml $sources | nindent 6 }}
{{- end -}}

{{/* An entry of `env` from an entry of `secrets`, if that is set. Takes the variable's name and the entry. */}}
{{- define "warmpod.secretVariable" -}}
{{- $secret := last . -}}
{{- if $secret.name -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.name }}, key: {{ quote $secret.key }}}
{{- end -}}
{{- end -}}

{{- define "warmpod.volumeOrEmptyDir" -}}
{{ . | default (dict "emptyDir" dict) | toYaml }}
{{- end -}}
