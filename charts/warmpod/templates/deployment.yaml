{{- include "warmpod.restoreDefaults" . -}}
{{- range $component := include "warmpod.servers" . | splitList " " }}
{{- $this := list $ $component }}
{{- $own := index $.Values $component }}
{{- $isRouter := eq $component "router" }}
{{- $central := and (not $isRouter) (eq $.Values.events.mode "central") }}
{{- $probe := dict "port" ($isRouter | ternary "admin" "http") "scheme" (include "warmpod.scheme" $ | upper) }}
{{- $secrets := list $ "adminToken" "engineApiKey" "curveKey" "redisPassword" "tls" }}
{{- $routerSecrets := concat $secrets (list "apiKeys" "saltSecret" "pickerToken" "pickerClientCa") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmpod.metadata" $this | nindent 2 }}
spec:
  {{- if not (and $isRouter $own.autoscaling.enabled) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    {{- if $central }}
    {{- /* The old indexer leaves the events Service before the new one joins it. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "warmpod.selectorLabels" $this | nindent 6 }}
  template:
    metadata:
      {{- /* A server reloads these keys, so they must not replace its pod. */}}
      {{- $fixed := omit (include "warmpod.config" $this | fromYaml) "adapter-source" "alias" "pod" }}
      {{- $checksum := dict "checksum/config" (toYaml $fixed | sha256sum) }}
      {{- include "warmpod.podMetadata" (list $ $component dict $checksum) | nindent 6 }}
    spec:
      {{- include "warmpod.podBasics" (list $ $own) | nindent 6 }}
      serviceAccountName: {{ include "warmpod.serviceAccount" $ | quote }}
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: {{ add ($own.drainSeconds | default 0) 30 }}
      topologySpreadConstraints:
        {{- with $own.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warmpod.selectorLabels" $this | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ $component }}
          {{- include "warmpod.containerBasics" $ | nindent 10 }}
          command: [warmpod, {{ $component }}, --config, /etc/warmpod/config.yaml]
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            {{- if $.Values.tokenizers.offline }}
            - {name: HF_HUB_OFFLINE, value: "1"}
            {{- end }}
            {{- with include "warmpod.secretVariable" (list "HF_TOKEN" $.Values.secrets.hubToken) }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with $own.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- if $isRouter }}
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            {{- if $.Values.picker.enabled }}
            - {name: picker, containerPort: 9002}
            {{- end }}
            {{- else }}
            - {name: http, containerPort: 8090}
            - {name: grpc, containerPort: 50051}
            {{- end }}
          startupProbe:
            httpGet: {{ merge (dict "path" "/healthz") $probe | toJson }}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:
            httpGet: {{ merge (dict "path" "/readyz") $probe | toJson }}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {{ merge (dict "path" "/healthz") $probe | toJson }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if not $central }}
          lifecycle:
            {{- /* Goes on serving until Services and DNS have stopped sending to this pod. */}}
            preStop:
              exec:
                command: [sleep, "{{ $isRouter | ternary 5 15 }}"]
          {{- end }}
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/warmpod, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- if $own.capture }}
            - {name: capture, mountPath: /capture}
            {{- end }}
            {{- if and $isRouter $.Values.tenants }}
            - {name: tenant-keys, mountPath: /tenant-keys, readOnly: true}
            {{- end }}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if $.Values.tokenizers.volume }}
            - {name: tokenizers, mountPath: /tokenizers, readOnly: true}
            {{- end }}
            {{- with $own.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "warmpod.name" $ }}-{{ $component }}
        {{- include "warmpod.secretsVolume" ($isRouter | ternary $routerSecrets $secrets) | nindent 8 }}
        {{- if and $isRouter $.Values.tenants }}
        {{- include "warmpod.tenantKeysVolume" $ | nindent 8 }}
        {{- end }}
        {{- if $own.capture }}
        - name: capture
          emptyDir: {}
        {{- end }}
        - name: cache
          {{- include "warmpod.volumeOrEmptyDir" $.Values.tokenizers.cacheVolume | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- with $.Values.tokenizers.volume }}
        - name: tokenizers
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $own.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
