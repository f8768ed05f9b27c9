{{- /* Creates the objects for the plane's copies, which must not belong to the release. */ -}}
{{- /* A Job cannot be changed, so its name has a digest of its pod. */ -}}
{{- $pod := include "borough.protectPod" . }}
{{- $revision := fromYaml $pod | toJson | sha256sum | trunc 8 -}}
apiVersion: batch/v1
kind: Job
{{ include "borough.metadata" (list . "protect" (printf "borough-%s-protect-%s" .Values.name $revision)) }}
  annotations:
    kustomize.toolkit.fluxcd.io/force: enabled
    argocd.argoproj.io/sync-options: Force=true,Replace=true
spec:
  manualSelector: true
  selector:
    matchLabels:
      {{- include "borough.labels" (list . "protect") | nindent 6 }}
      borough.mesh/job-revision: {{ quote $revision }}
  template:
    metadata:
      labels:
        {{- include "borough.labels" (list . "protect") | nindent 8 }}
        borough.mesh/job-revision: {{ quote $revision }}
      annotations:
        borough.mesh/inject: "off"
    spec:
      {{- $pod | nindent 6 }}
