{{- include "warmpod.restoreDefaults" . -}}
{{- define "warmpod.serversPeer" -}}
namespaceSelector:
  matchLabels:
    kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
podSelector:
  matchLabels:
    {{- omit (include "warmpod.selectorLabels" (list . "router") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 4 }}
  matchExpressions:
    - {key: app.kubernetes.io/component, operator: In, values: [router, indexer]}
{{- end -}}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "warmpod.name" . }}-serving.{{ .Release.Namespace }}
  namespace: {{ include "warmpod.podsNamespace" . | quote }}
  labels:
    {{- include "warmpod.labels" (list . "serving") | nindent 4 }}
spec:
  podSelector:
    {{- include "warmpod.podSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Any port, since a pod may name its own event ports. Engines reach each other to move KV. */}}
    - from:
        - {{ include "warmpod.serversPeer" . | nindent 10 | trim }}
        - podSelector:
            {{- include "warmpod.podSelector" . | nindent 12 }}
    - ports:
        - port: {{ .Values.pods.port }}
      {{- with .Values.networkPolicy.httpFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if eq .Values.events.mode "central" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmpod.metadata" (list . "indexer") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmpod.selectorLabels" (list . "indexer") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 5557, endPort: {{ add 5556 .Values.pods.ranks }}}
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ include "warmpod.podsNamespace" . | quote }}
          podSelector:
            {{- include "warmpod.podSelector" . | nindent 12 }}
    - ports:
        - port: http
        - port: grpc
{{- end }}
{{- if and .Values.picker.enabled .Values.networkPolicy.pickerFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmpod.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmpod.selectorLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: picker
      from:
        {{- toYaml .Values.networkPolicy.pickerFrom | nindent 8 }}
    - ports:
        - port: http
        - port: admin
{{- end }}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmpod.metadata" (list . "valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmpod.selectorLabels" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{ include "warmpod.serversPeer" . | nindent 10 | trim }}
{{- end }}
{{- end }}
