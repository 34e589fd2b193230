{{- include "warmpod.restoreDefaults" . -}}
{{- $labels := include "warmpod.labels" (list . "discovery") -}}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "warmpod.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- nindent 4 $labels }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- include "warmpod.textMap" . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- /* Releases of one name, from several namespaces, may watch the same one. */}}
{{- $name := printf "%s.%s" (include "warmpod.name" .) .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ include "warmpod.podsNamespace" . | quote }}
  labels:
    {{- nindent 4 $labels }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if .Values.scaling.podDeletionCost }}, patch{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ include "warmpod.podsNamespace" . | quote }}
  labels:
    {{- nindent 4 $labels }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "warmpod.serviceAccount" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
