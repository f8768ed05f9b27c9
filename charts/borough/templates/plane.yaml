{{- $namespace := .Release.Namespace }}
{{- if has $namespace (list "kube-system" "kube-public" "kube-node-lease") }}
{{- fail (printf "%s belongs to the cluster, not to a tenant: install the plane in your own namespace" $namespace) }}
{{- end }}
{{- include "borough.checkLifetimes" .Values.ca }}
{{- $image := required "set image, such as --set image=example.test/borough:dev" .Values.image }}
{{- $name := printf "borough-%s" .Values.name -}}
apiVersion: v1
kind: Service
{{ include "borough.metadata" (list . "plane" $name) }}
  annotations:
    borough.mesh/capture: "off"
spec:
  selector:
    {{- include "borough.labels" (list . "plane") | nindent 4 }}
  ports:
  - {name: api, port: 7443}
  - {name: control, port: 7444}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "borough.metadata" (list . "plane" $name) }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "borough.labels" (list . "plane") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "borough.labels" (list . "plane") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "borough.prefix" . }}.plane
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
      {{- range uniq . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      containers:
      - name: plane
        image: {{ quote $image }}
        {{- with .Values.imagePullPolicy }}
        imagePullPolicy: {{ . }}
        {{- end }}
        command: [/usr/local/bin/borough]
        args:
        - plane
        - --plane
        - {{ printf "%s/%s" $namespace .Values.name | quote }}
        - --trust-domain
        - {{ .Values.trustDomain | default (printf "%s.%s.borough" .Values.name $namespace) | quote }}
        - --proxy-image
        - {{ quote $image }}
        {{- range $name := list "leafLifetime" "issuerLifetime" "rootLifetime" "issuerSecret" }}
        {{- with get $.Values.ca $name }}
        - --{{ kebabcase $name }}
        - {{ quote . }}
        {{- end }}
        {{- end }}
        {{- with .Values.logLevel }}
        env:
        - {name: BOROUGH_LOG, value: {{ . }}}
        {{- end }}
        ports:
        - {name: api, containerPort: 7443}
        - {name: control, containerPort: 7444}
        - {name: health, containerPort: 7644}
        readinessProbe:
          httpGet: {path: /ready, port: 7644}
          periodSeconds: 2
        livenessProbe:
          httpGet: {path: /live, port: 7644}
          timeoutSeconds: 5
        resources:
          {{- range $bound, $figures := .Values.resources }}
          {{ $bound }}:
            {{- range $resource, $figure := $figures }}
            {{- /* toJson writes a large number in full, where toString would give an exponent. */}}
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
