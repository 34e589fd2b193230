{{- include "warmpod.restoreDefaults" . -}}
{{- if .Values.valkey.enabled }}
{{- $this := list . "valkey" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmpod.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two at once would split the routers between them. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "warmpod.selectorLabels" $this | nindent 6 }}
  template:
    metadata:
      {{- include "warmpod.podMetadata" (list . "valkey" dict dict) | nindent 6 }}
    spec:
      {{- include "warmpod.podBasics" (list . .Values.valkey) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ .Values.valkey.image | quote }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          command:
            - sh
            - -c
            - >-
              exec valkey-server --bind {{ include "warmpod.anyHost" . | trimAll "[]" }} --protected-mode no --save ''
              --maxmemory {{ .Values.valkey.maxMemory }} --maxmemory-policy volatile-ttl
              {{- if .Values.secrets.redisPassword.name }}
              {{- /* The password as warmpod reads it: without comments, unless it is all there is. Kubernetes turns $$ into $. */}}
              --requirepass "$$(sed -E 's/(^|[[:space:]])#.*//; s/^[[:space:]]+//; s/[[:space:]]+$$//' /secrets/redisPassword
              | grep -m 1 . || tr -d '[:space:]' < /secrets/redisPassword)"
              {{- end }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: valkey}
            failureThreshold: 6
          resources:
            {{- toYaml .Values.valkey.resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        {{- include "warmpod.secretsVolume" (list . "redisPassword") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "warmpod.selectorLabels" $this | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379, targetPort: valkey}
{{- end }}
