{{- include "warmpod.restoreDefaults" . -}}
{{- if .Values.picker.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "warmpod.metadata" (list . "pool") | nindent 2 }}
spec:
  selector:
    {{- include "warmpod.podSelector" . | nindent 4 }}
  targetPorts:
    - number: {{ .Values.pods.port }}
  endpointPickerRef:
    name: {{ include "warmpod.name" . }}-picker
    port: {number: 9002}
    failureMode: {{ .Values.picker.inferencePool.failureMode }}
{{- end }}
