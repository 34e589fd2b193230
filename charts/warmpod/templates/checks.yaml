{{- include "warmpod.restoreDefaults" . -}}
{{- /* Refuses values that are each valid and do not go together. Renders nothing. */ -}}
{{- $elsewhere := ne (include "warmpod.podsNamespace" .) .Release.Namespace -}}
{{- with .Values -}}

{{- if eq .events.mode "central" -}}
{{- if or (not .indexer.enabled) (gt (int .indexer.replicas) 1) -}}
{{- fail "events.mode=central needs indexer.enabled=true and indexer.replicas=1: a Service would give each pod's events to only one of several indexers. For more replicas, use events.mode=dial" -}}
{{- end -}}
{{- if .ipv6 -}}
{{- fail "ipv6 needs events.mode=dial: publishers look up a Service's name in IPv4 only" -}}
{{- end -}}
{{- if .pods.eventsPort -}}
{{- fail "pods.eventsPort is where indexers dial pods, and with events.mode=central they do not. Unset one of the two" -}}
{{- end -}}
{{- end -}}

{{- if and .valkey.enabled .redis.url -}}
{{- fail "Set valkey.enabled or redis.url, not both" -}}
{{- end -}}
{{- if and .secrets.redisPassword.name (not (or .valkey.enabled .redis.url)) -}}
{{- fail "secrets.redisPassword needs valkey.enabled or redis.url" -}}
{{- end -}}
{{- if regexMatch "^[^/]*//[^/@]*:[^@]*@|[?&]password=" .redis.url -}}
{{- fail "redis.url goes into a ConfigMap, so it must not hold a password. Use secrets.redisPassword" -}}
{{- end -}}

{{- range $name, $tenant := .tenants -}}
{{- if and ($tenant | default dict).isolateCache (not $.Values.secrets.saltSecret.name) -}}
{{- fail (printf "tenants.%s.isolateCache needs secrets.saltSecret, which all routers share" $name) -}}
{{- end -}}
{{- end -}}

{{- if gt (int .router.autoscaling.minReplicas) (int .router.autoscaling.maxReplicas) -}}
{{- fail "router.autoscaling.minReplicas is above maxReplicas" -}}
{{- end -}}
{{- with .scaling.keda -}}
{{- if and .enabled (not .prometheusUrl) -}}
{{- fail "scaling.keda.enabled needs scaling.keda.prometheusUrl" -}}
{{- else if and .enabled (not (or .targets $.Values.serving.enabled)) -}}
{{- fail "scaling.keda.enabled needs serving.enabled, or scaling.keda.targets" -}}
{{- else if and .enabled (not (or .metricLabels $.Values.monitoring.serviceMonitor.enabled)) -}}
{{- fail "KEDA reads the routers' metrics from Prometheus: set monitoring.serviceMonitor.enabled, or scaling.keda.metricLabels if you scrape them another way" -}}
{{- end -}}
{{- range $target := include "warmpod.scaleTargets" $ | fromYamlArray -}}
{{- $limits := pick $.Values.scaling.keda "minReplicas" "maxReplicas" -}}
{{- range $key, $value := $target }}{{ $_ := set $limits $key $value }}{{ end -}}
{{- if gt (int $limits.minReplicas) (int $limits.maxReplicas) -}}
{{- fail (printf "scaling.keda: minReplicas is above maxReplicas for %s" $target.name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with .router.service -}}
{{- if and (or .nodePort .externalTrafficPolicy) (eq .type "ClusterIP") -}}
{{- fail "router.service.nodePort and externalTrafficPolicy need router.service.type=NodePort or LoadBalancer" -}}
{{- else if and (or .loadBalancerClass .loadBalancerSourceRanges) (ne .type "LoadBalancer") -}}
{{- fail "router.service.loadBalancerClass and loadBalancerSourceRanges need router.service.type=LoadBalancer" -}}
{{- end -}}
{{- end -}}
{{- if and (not .serviceAccount.create) (not .serviceAccount.name) -}}
{{- fail "serviceAccount.create=false needs serviceAccount.name" -}}
{{- end -}}

{{- range $name, $models := .aliases -}}
{{- $total := 0.0 -}}
{{- range $models }}{{ $total = addf $total . }}{{ end -}}
{{- if not $total }}{{ fail (printf "aliases.%s needs a weight above 0" $name) }}{{ end -}}
{{- end -}}

{{- if and .picker.enabled .secrets.pickerClientCa.name (not .secrets.tls.name) -}}
{{- fail "secrets.pickerClientCa needs secrets.tls" -}}
{{- end -}}
{{- if .picker.inferencePool.enabled -}}
{{- if not .picker.enabled -}}
{{- fail "picker.inferencePool.enabled needs picker.enabled" -}}
{{- else if .pods.selector.matchExpressions -}}
{{- fail "An InferencePool selects by labels alone: use pods.selector.matchLabels without matchExpressions" -}}
{{- else if $elsewhere -}}
{{- fail "An InferencePool, its pods and its picker share a namespace: install the release in pods.namespace" -}}
{{- end -}}
{{- end -}}

{{- if and .serving.prefill.enabled (not .serving.enabled) -}}
{{- fail "serving.prefill needs serving.enabled. Give pods of your own the annotation warmpod/role" -}}
{{- end -}}
{{- if .serving.enabled -}}
{{- if not .serving.model -}}
{{- fail "serving.enabled needs serving.model" -}}
{{- else if and (eq .serving.model "demo") (ne .serving.engine "worker") -}}
{{- fail "serving.model=demo needs serving.engine=worker" -}}
{{- else if $elsewhere -}}
{{- fail "serving pods run in the release's namespace: unset pods.namespace" -}}
{{- else if and .serving.prefill.enabled (eq .serving.engine "worker") (ne .serving.model "demo") -}}
{{- fail "serving.prefill needs vLLM, or serving.model=demo: the worker transfers no real KV cache" -}}
{{- else if and .serving.prefill.enabled .picker.enabled -}}
{{- fail "Behind a gateway, decode pods need llm-d's sidecar, which serving does not run: unset serving.prefill.enabled, or bring pods of your own" -}}
{{- else if and .serving.prefill.gpus (lt (int .serving.prefill.gpus) (int .pods.ranks)) -}}
{{- fail "Each of pods.ranks needs a GPU of its own: raise serving.prefill.gpus" -}}
{{- else if and (eq .serving.engine "worker") (gt (int .pods.ranks) 1) -}}
{{- fail "serving.engine=worker has one rank: unset pods.ranks" -}}
{{- else if and .serving.gpus (lt (int .serving.gpus) (int .pods.ranks)) -}}
{{- fail "Each of pods.ranks needs a GPU of its own: raise serving.gpus" -}}
{{- else if and .secrets.curveKey.name (not .serving.sidecar.enabled) -}}
{{- fail "secrets.curveKey needs serving.sidecar.enabled: engines cannot encrypt their events" -}}
{{- else if and .ipv6 (eq .serving.engine "vllm") (not .serving.sidecar.enabled) -}}
{{- fail "ipv6 needs serving.sidecar.enabled: vLLM binds tcp://* in IPv4 only" -}}
{{- else if .pods.selector.matchExpressions -}}
{{- fail "serving pods are given the labels in pods.selector.matchLabels: unset pods.selector.matchExpressions" -}}
{{- end -}}
{{- range $label, $_ := include "warmpod.selectorLabels" (list $ "serving") | fromYaml -}}
{{- if hasKey ($.Values.pods.selector.matchLabels | default dict) $label -}}
{{- fail (printf "The chart sets %s on its serving pods: select them by another label, or by none" $label) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- end -}}
