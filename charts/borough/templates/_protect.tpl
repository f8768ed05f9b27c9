{{/* The pod of the Job in protect.yaml. */}}
{{- define "borough.protectPod" -}}
serviceAccountName: {{ include "borough.prefix" . }}.protect
automountServiceAccountToken: true
enableServiceLinks: false
restartPolicy: OnFailure
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
{{- range uniq . }}
- name: {{ quote . }}
{{- end }}
{{- end }}
containers:
- name: protect
  image: {{ quote .Values.image }}
  {{- with .Values.imagePullPolicy }}
  imagePullPolicy: {{ . }}
  {{- end }}
  command: [/usr/local/bin/borough]
  args: [protect, --plane, {{ printf "%s/%s" .Release.Namespace .Values.name | quote }}]
  resources:
    {{- range $bound, $figures := .Values.resources }}
    {{ $bound }}:
      {{- range $resource, $figure := $figures }}
      {{ $resource }}: {{ toJson $figure | trimAll "\"" | quote }}
      {{- end }}
    {{- end }}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    readOnlyRootFilesystem: true
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
