{{/*
The event ports of a serving pod, for rank 0. The gaps leave room for more ranks.
Engine: events 5557, replay 5657. Sidecar: events 5757, replay 5857. NIXL: 5957.
*/}}

{{- define "warmpod.centralEvents" -}}
tcp://{{ include "warmpod.host" (list . "events") }}:5557
{{- end -}}

{{- define "warmpod.podId" -}}
{{ .Values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:{{ .Values.pods.port }}
{{- end -}}

{{- define "warmpod.servingAnnotations" -}}
{{- $sidecar := .Values.serving.sidecar.enabled -}}
{{- if eq .Values.events.mode "dial" }}
warmpod/events-port: "{{ $sidecar | ternary 5757 5557 }}"
{{- end }}
warmpod/replay-port: "{{ $sidecar | ternary 5857 5657 }}"
{{- if .Values.serving.prefill.enabled }}
warmpod/role: {{ eq .Component "prefill" | ternary "prefill" "decode" }}
{{- end }}
{{- end -}}

{{- define "warmpod.engineImage" -}}
{{- if .Values.serving.image -}}
{{ .Values.serving.image }}
{{- else if eq .Values.serving.engine "vllm" -}}
vllm/vllm-openai:v0.33.0
{{- else if eq .Values.serving.model "demo" -}}
{{ include "warmpod.image" . }}
{{- else if contains "@" (include "warmpod.image" .) -}}
{{ fail "image is pinned by a digest, which cannot also name the image with torch. Set serving.image to that one." }}
{{- else -}}
{{ include "warmpod.image" . }}-worker
{{- end -}}
{{- end -}}

{{/* Not empty if vLLM is to get --shutdown-timeout, which it has since 0.18. */}}
{{- define "warmpod.vllmDrains" -}}
{{- $tag := regexFind "vllm-openai[a-z-]*:[^@/]+" (include "warmpod.engineImage" .) | splitList ":" | last -}}
{{- $version := regexFind "^v?[0-9]+[.][0-9]+[.][0-9]+" $tag | default "0.0.0" -}}
{{- $known := or (regexMatch "^(latest|nightly)$" $tag) (semverCompare ">=0.18.0" $version) -}}
{{- $choice := .Values.serving.shutdownTimeout -}}
{{- if or (eq $choice "always") (and (eq $choice "auto") $known) }}true{{ end -}}
{{- end -}}

{{- define "warmpod.vllmCommand" -}}
{{- $serving := .Values.serving -}}
{{- $connects := and (eq .Values.events.mode "central") (not $serving.sidecar.enabled) -}}
{{- /* vLLM binds an endpoint that has a *, and connects to any other. */ -}}
{{- $events := dict "enable_kv_cache_events" true "publisher" "zmq" -}}
{{- $_ := set $events "endpoint" ($connects | ternary (include "warmpod.centralEvents" .) "tcp://*:5557") -}}
{{- $_ := set $events "replay_endpoint" ($serving.sidecar.enabled | ternary "tcp://127.0.0.1:5657" "tcp://*:5657") -}}
{{- $_ := set $events "topic" (printf "kv@%s@%s" (include "warmpod.podId" .) $serving.model) -}}
- vllm
- serve
- {{ quote $serving.model }}
- "--host={{ include "warmpod.anyHost" . | trimAll "[]" }}"
- --port={{ .Values.pods.port }}
- --enable-prompt-tokens-details
{{- if include "warmpod.vllmDrains" . }}
{{- /* A value in serving.args comes later, and wins. */}}
- --shutdown-timeout={{ .Values.router.drainSeconds }}
{{- end }}
- {{ printf "--kv-events-config=%s" (toJson $events) | quote }}
{{- if $serving.prefill.enabled }}
{{- $role := eq .Component "prefill" | ternary "kv_producer" "kv_consumer" }}
- {{ printf "--kv-transfer-config=%s" (dict "kv_connector" "NixlConnector" "kv_role" $role | toJson) | quote }}
{{- end }}
{{- if gt (int .Values.pods.ranks) 1 }}
- --data-parallel-size={{ .Values.pods.ranks }}
{{- end }}
{{- end -}}

{{- define "warmpod.workerCommand" -}}
{{- $serving := .Values.serving -}}
{{- $any := include "warmpod.anyHost" . -}}
{{- $eventsHost := $serving.sidecar.enabled | ternary "127.0.0.1" $any -}}
- warmpod
- worker
- {{ printf "--model=%s" $serving.model | quote }}
- --listen={{ $any }}:{{ .Values.pods.port }}
{{- if eq $serving.model "demo" }}
- --backend=timed
{{- if $serving.prefill.enabled }}
- --kv-transfer
{{- end }}
{{- else if $serving.gpus }}
- --device=cuda
{{- end }}
{{- if and (eq .Values.events.mode "central") (not $serving.sidecar.enabled) }}
- --events-to={{ include "warmpod.centralEvents" . }}
{{- else }}
- --events=tcp://{{ $eventsHost }}:5557
{{- end }}
- --replay=tcp://{{ $eventsHost }}:5657
- {{ printf "--topic=kv@%s@%s" (include "warmpod.podId" .) $serving.model | quote }}
{{- if .Values.secrets.engineApiKey.name }}
- --api-key-file=/secrets/engineApiKey
{{- end }}
{{- end -}}

{{- define "warmpod.sidecarCommand" -}}
{{- $any := include "warmpod.anyHost" . -}}
- warmpod
- sidecar
- --pod-id={{ include "warmpod.podId" . }}
- --ranks={{ .Values.pods.ranks }}
- --engine=http://{{ .Values.ipv6 | ternary "[::1]" "127.0.0.1" }}:{{ .Values.pods.port }}
- --engine-events=tcp://127.0.0.1:5557
- --engine-replay=tcp://127.0.0.1:5657
{{- if eq .Values.events.mode "central" }}
- --events-to={{ include "warmpod.centralEvents" . }}
{{- else }}
- --events=tcp://{{ $any }}:5757
{{- end }}
- --replay=tcp://{{ $any }}:5857
- --state-dir=/state
{{- if .Values.secrets.engineApiKey.name }}
- --engine-api-key-file=/secrets/engineApiKey
{{- end }}
{{- if .Values.secrets.curveKey.name }}
- --curve-key-file=/secrets/curveKey
{{- end }}
{{- end -}}

{{/* The workloads that KEDA scales. */}}
{{- define "warmpod.scaleTargets" -}}
{{- $keda := .Values.scaling.keda -}}
{{- $name := include "warmpod.name" . -}}
{{- $hasRoles := .Values.serving.prefill.enabled -}}
{{- $own := list (dict "name" (printf "%s-serving" $name) "role" ($hasRoles | ternary "decode" "both")) -}}
{{- if $hasRoles }}{{ $own = append $own (dict "name" (printf "%s-prefill" $name) "role" "prefill") }}{{ end -}}
{{ $keda.enabled | ternary ($keda.targets | default $own) list | toYaml }}
{{- end -}}
