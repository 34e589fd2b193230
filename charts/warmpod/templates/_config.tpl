{{/* A router's front ends. Without a CPU request, Kubernetes takes the limit for one. */}}
{{- define "warmpod.processes" -}}
{{- $resources := .Values.router.resources -}}
{{- $cpu := ($resources.requests | default dict).cpu | default ($resources.limits | default dict).cpu | default 0 | toString -}}
{{- $cores := divf (trimSuffix "m" $cpu) (ternary 1000 1 (hasSuffix "m" $cpu)) | floor | int -}}
{{- .Values.router.processes | default (min 128 (max 1 $cores)) -}}
{{- end -}}

{{/* The options that the chart derives from its values. Takes the root context and `router` or `indexer`. */}}
{{- define "warmpod.derivedConfig" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $secrets := $values.secrets -}}
{{- $any := include "warmpod.anyHost" $root -}}
{{- $isRouter := eq (last .) "router" -}}
{{- $holdsIndex := not (and $isRouter $values.indexer.enabled) -}}
selector: {{ include "warmpod.podSelectorText" $root | quote }}
namespace: {{ include "warmpod.podsNamespace" $root | quote }}
pod-port: {{ $values.pods.port }}
pod-ranks: {{ $values.pods.ranks }}
{{- with $values.pods.eventsPort }}
pod-events-port: {{ . }}
{{- end }}
{{- with $values.pods.replayPort }}
pod-replay-port: {{ . }}
{{- end }}

{{- if $isRouter }}
listen: "{{ $any }}:8080"
admin: "{{ $any }}:8081"
drain-timeout: {{ $values.router.drainSeconds }}
processes: {{ include "warmpod.processes" $root }}
{{- if $values.picker.enabled }}
ext-proc: "{{ $any }}:9002"
{{- end }}
{{- if $secrets.apiKeys.name }}
api-key-file: /secrets/apiKeys
{{- end }}
{{- if and $values.picker.enabled $secrets.pickerToken.name }}
ext-proc-token-file: /secrets/pickerToken
{{- end }}
{{- if and $values.picker.enabled $secrets.pickerClientCa.name }}
ext-proc-client-ca-file: /secrets/pickerClientCa
{{- end }}
{{- if $values.scaling.warm }}
warm: true
{{- end }}
{{- if $values.scaling.podDeletionCost }}
pod-deletion-cost: true
{{- end }}
{{- with $values.scaling.waitForPodsSeconds }}
wait-for-pods: {{ int . }}
{{- end }}
{{- if $values.router.capture }}
capture: /capture/traffic.jsonl
{{- end }}
{{- with $values.adapterSources }}
adapter-source:
  {{- range $name, $path := . }}
  - {{ printf "%s=%s" $name $path | quote }}
  {{- end }}
{{- end }}
{{- with $values.aliases }}
alias:
  {{- range $name, $models := . }}
  {{- $weights := list }}
  {{- range $model, $weight := $models }}{{ $weights = append $weights (printf "%s:%s" $model (toJson $weight)) }}{{ end }}
  - {{ printf "%s=%s" $name (join "," $weights) | quote }}
  {{- end }}
{{- end }}
{{- if $values.tenants }}
tenants-file: /etc/warmpod/tenants.yaml
{{- end }}
{{- if $secrets.saltSecret.name }}
salt-secret-file: /secrets/saltSecret
{{- end }}
{{- else }}
http: "{{ $any }}:8090"
grpc: "{{ $any }}:50051"
{{- if eq $values.events.mode "central" }}
events: "tcp://{{ $any }}:5557"
ranks: {{ $values.pods.ranks }}
{{- end }}
{{- end }}

{{- if not $holdsIndex }}
indexer: {{ include "warmpod.host" (list $root "indexer-replicas") }}:50051
{{- if $secrets.adminToken.name }}
indexer-token-file: /secrets/adminToken
{{- end }}
{{- if $secrets.tls.name }}
indexer-ca-file: /secrets/ca.crt
{{- end }}
{{- end }}

{{- if $values.valkey.enabled }}
redis: redis://{{ include "warmpod.host" (list $root "valkey") }}:6379
{{- else if $values.redis.url }}
redis: {{ quote $values.redis.url }}
{{- end }}
{{- if or $values.valkey.enabled $values.redis.url }}
{{- /* Releases may share one Redis. */}}
redis-prefix: warmpod.{{ $root.Release.Namespace }}.{{ $root.Release.Name }}
{{- end }}

{{- with $values.tokenizers.models }}
tokenizer:
  {{- range $model, $source := . }}
  - {{ printf "%s=%s" $model $source | quote }}
  {{- end }}
{{- end }}

{{- $files := dict "adminToken" "admin-token" "engineApiKey" "engine-api-key" }}
{{- $files = merge $files (dict "curveKey" "curve-key" "redisPassword" "redis-password") }}
{{- range $entry, $option := $files }}
{{- if (index $secrets $entry).name }}
{{ $option }}-file: /secrets/{{ $entry }}
{{- end }}
{{- end }}
{{- if $secrets.tls.name }}
tls-cert-file: /secrets/tls.crt
tls-key-file: /secrets/tls.key
{{- end }}
{{- end -}}

{{/* A component's whole config file. */}}
{{- define "warmpod.config" -}}
{{- $values := (first .).Values -}}
{{- $derived := include "warmpod.derivedConfig" . | fromYaml -}}
{{- $given := deepCopy ($values.config | default dict) -}}
{{- range $key, $value := (index $values (last .)).config }}{{ $_ := set $given $key $value }}{{ end -}}
{{- range $key, $_ := $given -}}
{{- if or (hasKey $derived $key) (has $key (list "events" "indexer")) -}}
{{- fail (printf "The option %q cannot be set under `config`: the chart derives it from its other values" $key) -}}
{{- end -}}
{{- end -}}
{{ merge $derived $given | toYaml }}
{{- end -}}
