{{- include "warmpod.restoreDefaults" . -}}
{{- /* One pool's Deployment. Its context is the root's, with the pool's own values as serving, and its Component. */}}
{{- define "warmpod.servingDeployment" }}
{{- $this := list . .Component }}
{{- $own := .Values.serving }}
{{- $resources := deepCopy $own.resources }}
{{- if and $own.gpus (ne $own.model "demo") }}
{{- $resources = merge $resources (dict "limits" (dict $own.gpuResource $own.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmpod.metadata" $this | nindent 2 }}
spec:
  {{- $name := (include "warmpod.metadata" $this | fromYaml).name }}
  {{- $isScaled := false }}
  {{- range include "warmpod.scaleTargets" . | fromYamlArray }}{{ $isScaled = or $isScaled (eq .name $name) }}{{ end }}
  {{- if not $isScaled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- /* There is seldom a spare GPU for an extra pod. */}}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: {{ add $own.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "warmpod.selectorLabels" $this | nindent 6 }}
  template:
    metadata:
      {{- $annotations := include "warmpod.servingAnnotations" . | fromYaml }}
      {{- include "warmpod.podMetadata" (list . .Component (.Values.pods.selector.matchLabels | default dict) $annotations) | nindent 6 }}
    spec:
      {{- include "warmpod.podBasics" (list . $own) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.router.drainSeconds 30 }}
      {{- if $own.sidecar.enabled }}
      initContainers:
        {{- /* Without probes, which would let it hold the engine's pod back. */}}
        - name: warmpod-sidecar
          restartPolicy: Always
          {{- include "warmpod.containerBasics" . | nindent 10 }}
          command:
            {{- include "warmpod.sidecarCommand" . | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            {{- toYaml $own.sidecar.resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /state}
      {{- end }}
      containers:
        - name: engine
          image: {{ include "warmpod.engineImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          command:
            {{- include (printf "warmpod.%sCommand" $own.engine) . | nindent 12 }}
          {{- with $own.args }}
          args:
            {{- range . }}
            - {{ kindIs "string" . | ternary . (toJson .) | toJson }}
            {{- end }}
          {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HOME, value: /cache}
            - {name: HF_HOME, value: /cache/huggingface}
            {{- /* torch asks for the user's name, and the image may not know this user. */}}
            - {name: USER, value: engine}
            {{- with include "warmpod.secretVariable" (list "HF_TOKEN" .Values.secrets.hubToken) }}
            {{- nindent 12 . }}
            {{- end }}
            {{- if eq $own.engine "vllm" }}
            {{- if $own.prefill.enabled }}
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, value: $(POD_IP)}
            {{- /* The default, 5600 and up, would run into the replay ports. */}}
            - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "5957"}
            {{- end }}
            {{- with include "warmpod.secretVariable" (list "VLLM_API_KEY" .Values.secrets.engineApiKey) }}
            {{- nindent 12 . }}
            {{- end }}
            {{- end }}
            {{- with $own.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.pods.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div $own.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            {{- /* Goes on serving until the routers have seen that the pod is leaving. */}}
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- with $own.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "warmpod.secretsVolume" (list . "engineApiKey" "curveKey") | nindent 8 }}
        - name: cache
          {{- include "warmpod.volumeOrEmptyDir" $own.cacheVolume | nindent 10 }}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
        {{- if $own.sidecar.enabled }}
        - name: state
          emptyDir: {}
        {{- end }}
        {{- with $own.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}

{{- if .Values.serving.enabled }}
{{- include "warmpod.servingDeployment" (dict "Values" .Values "Release" .Release "Chart" .Chart "Component" "serving") }}
{{- with .Values.serving.prefill }}
{{- if .enabled }}
{{- $own := deepCopy $.Values.serving }}
{{- range $key, $value := pick . "gpus" "resources" "nodeSelector" }}
{{- if $value }}{{ $_ := set $own $key $value }}{{ end }}
{{- end }}
{{- $_ := set (set $own "replicas" .replicas) "args" (concat $own.args .args) }}
{{- $values := set (set (deepCopy $.Values) "serving" $own) "prefill" $own }}
---
{{- include "warmpod.servingDeployment" (dict "Values" $values "Release" $.Release "Chart" $.Chart "Component" "prefill") }}
{{- end }}
{{- end }}
{{- end }}
