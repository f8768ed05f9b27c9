{{/* The chart renders the same objects as `borough install`. Change the two together. */}}

{{/* The start of the name of every object but the Service and the StatefulSet. */}}
{{- define "borough.prefix" -}}
borough.{{ .Release.Namespace }}.{{ .Values.name }}
{{- end }}

{{/* Takes the root context and a role. */}}
{{- define "borough.labels" -}}
{{- $root := index . 0 -}}
borough.mesh/plane-namespace: {{ quote $root.Release.Namespace }}
borough.mesh/plane-name: {{ quote $root.Values.name }}
borough.mesh/role: {{ index . 1 }}
{{- end }}

{{/* Takes the root context, a role and, if it is not the usual one, a name. */}}
{{- define "borough.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  {{- if gt (len .) 2 }}
  name: {{ index . 2 }}
  {{- else }}
  name: {{ include "borough.prefix" $root }}.{{ index . 1 }}
  {{- end }}
  namespace: {{ quote $root.Release.Namespace }}
  labels:
    {{- include "borough.labels" . | nindent 4 }}
{{- end }}

{{/* The annotations that ask Helm, Argo CD and Flux not to delete an object. */}}
{{- define "borough.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false,Replace=false
argocd.argoproj.io/compare-options: IgnoreExtraneous
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}
