{{- /* The plane fills these. They have no `data` field, so that no upgrade owns or resets it. */ -}}
apiVersion: v1
kind: Secret
{{ include "borough.metadata" (list . "ca") }}
  annotations:
    {{- include "borough.keep" $ | nindent 4 }}
type: Opaque
{{- range $role := list "ca" "trust" "state" "imports" "policies" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "borough.metadata" (list $ $role) }}
  annotations:
    {{- include "borough.keep" $ | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: Secret
{{ include "borough.metadata" (list . "metrics") }}
type: Opaque
