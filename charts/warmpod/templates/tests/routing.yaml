{{- include "warmpod.restoreDefaults" . -}}
{{- /* Where only tenants have keys, the test asks as the first one. */ -}}
{{- $secrets := deepCopy .Values.secrets -}}
{{- range $tenant := .Values.tenants -}}
{{- if and $tenant $tenant.keys (not $secrets.apiKeys.name) -}}
{{- $_ := set $secrets "apiKeys" (merge dict $tenant.keys (dict "key" "keys")) -}}
{{- end -}}
{{- end -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "warmpod.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "warmpod.podBasics" (list . .Values.router) | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: test
      {{- include "warmpod.containerBasics" . | nindent 6 }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/check_routing.py" | quote }}
        - {{ include "warmpod.scheme" . }}://{{ include "warmpod.host" (list . "router") }}:{{ .Values.router.service.port }}
        - {{ include "warmpod.scheme" . }}://{{ include "warmpod.host" (list . "admin") }}:8081
        - /secrets
        - "30"
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      volumeMounts:
        - {name: secrets, mountPath: /secrets, readOnly: true}
  volumes:
    {{- include "warmpod.secretsVolume" (list (dict "Values" (dict "secrets" $secrets)) "apiKeys" "adminToken" "tls") | nindent 4 }}
