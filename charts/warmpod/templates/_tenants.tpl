{{/* The routers' tenants file. */}}
{{- define "warmpod.tenantsFile" -}}
{{- $tenants := dict -}}
{{- range $name, $given := .Values.tenants -}}
{{- $fields := dict -}}
{{- range $field, $value := $given -}}
{{- if eq $field "keys" -}}
{{- $_ := set $fields "key-file" (printf "/tenant-keys/%s/%s" $value.name ($value.key | default "keys")) -}}
{{- else -}}
{{- $_ := set $fields (kebabcase $field) $value -}}
{{- end -}}
{{- end -}}
{{- $_ := set $tenants $name $fields -}}
{{- end -}}
{{ dict "tenants" $tenants | toYaml }}
{{- end -}}

{{/* The volume with every tenant's keys. */}}
{{- define "warmpod.tenantKeysVolume" -}}
{{- $sources := list -}}
{{- range $tenant := .Values.tenants -}}
{{- with ($tenant | default dict).keys -}}
{{- $key := .key | default "keys" -}}
{{- $items := list (dict "key" $key "path" (printf "%s/%s" .name $key)) -}}
{{- $sources = append $sources (dict "secret" (dict "name" .name "items" $items)) -}}
{{- end -}}
{{- end -}}
{{- if ne (len $sources) (len (uniq $sources)) -}}
{{- fail "Two tenants name the same Secret and key in `keys`. Give each its own" -}}
{{- end -}}
- name: tenant-keys
  projected:
    defaultMode: 288 {{- /* 0440 */}}
    sources:
      {{- toYaml $sources | nindent 6 }}
{{- end -}}
