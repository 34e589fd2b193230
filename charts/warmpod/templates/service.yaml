{{- include "warmpod.restoreDefaults" . -}}
{{- $router := include "warmpod.selectorLabels" (list . "router") -}}
{{- $indexer := include "warmpod.selectorLabels" (list . "indexer") -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "router") | nindent 2 }}
  {{- with .Values.router.service.annotations }}
  annotations:
    {{- include "warmpod.textMap" . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  {{- range $key, $value := pick .Values.router.service "externalTrafficPolicy" "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector:
    {{- nindent 4 $router }}
  ports:
    - name: http
      port: {{ .Values.router.service.port }}
      targetPort: http
      {{- with .Values.router.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
{{- /* Apart from the inference port, so that a LoadBalancer never exposes it. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "admin") | nindent 2 }}
    warmpod/job: {{ include "warmpod.name" . }}
spec:
  selector:
    {{- nindent 4 $router }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
{{- if .Values.picker.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "picker") | nindent 2 }}
spec:
  selector:
    {{- nindent 4 $router }}
  ports:
    - {name: grpc, port: 9002, targetPort: picker, appProtocol: http2}
{{- end }}
{{- if .Values.indexer.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "indexer") | nindent 2 }}
    warmpod/job: {{ include "warmpod.name" . }}
spec:
  selector:
    {{- nindent 4 $indexer }}
  ports:
    - {name: http, port: 8090, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
{{- /* Headless, since routers tell every replica what they have routed. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "indexer-replicas") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- nindent 4 $indexer }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
{{- end }}
{{- if eq .Values.events.mode "central" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpod.metadata" (list . "events") | nindent 2 }}
spec:
  {{- /* An indexer needs events to become ready. */}}
  publishNotReadyAddresses: true
  selector:
    {{- nindent 4 $indexer }}
  ports:
    {{- range $rank := until (int .Values.pods.ranks) }}
    - {name: tcp-rank-{{ $rank }}, port: {{ add 5557 $rank }}}
    {{- end }}
{{- end }}
