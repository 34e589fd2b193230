{{/*
Helm deletes the default of a key that is left empty, and `--reuse-values` leaves out keys that are new. This puts them
back. Templates cannot read values.yaml, so files/defaults.json is a copy that `make docs` writes.
*/}}
{{- define "warmpod.restoreDefaults" -}}
{{- include "warmpod.restoreSection" (list .Values (.Files.Get "files/defaults.json" | fromJson)) -}}
{{- end -}}

{{- define "warmpod.restoreSection" -}}
{{- $values := first . -}}
{{- range $key, $default := last . -}}
{{- $missing := kindIs "invalid" (index $values $key) -}}
{{- if has $key (list "config" "labels" "resources" "securityContext" "podSecurityContext") -}}
{{- /* null is how these are switched off, as OpenShift needs for the user ids. */ -}}
{{- if $missing }}{{ $_ := set $values $key dict }}{{ end -}}
{{- else if $missing -}}
{{- /* An empty switch is off, and without replicas an outside autoscaler sets them. */ -}}
{{- if kindIs "bool" $default }}{{ $_ := set $values $key false }}
{{- else if ne $key "replicas" }}{{ $_ := set $values $key $default }}{{ end -}}
{{- else if kindIs "map" $default -}}
{{- include "warmpod.restoreSection" (list (index $values $key) $default) -}}
{{- end -}}
{{- end -}}
{{- end -}}
