{{- include "warmpod.restoreDefaults" . -}}
{{- range $component := include "warmpod.servers" . | splitList " " }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmpod.metadata" (list $ $component) | nindent 2 }}
data:
  config.yaml: |
    {{- include "warmpod.config" (list $ $component) | nindent 4 }}
  {{- if and $.Values.tenants (eq $component "router") }}
  tenants.yaml: |
    {{- include "warmpod.tenantsFile" $ | nindent 4 }}
  {{- end }}
{{- end }}
