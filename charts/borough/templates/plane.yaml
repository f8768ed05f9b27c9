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
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "borough.metadata" (list . "plane") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "borough.labels" (list . "plane") | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "borough.metadata" (list . "plane" $name) }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.replicas }}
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
      topologySpreadConstraints:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - topologyKey: {{ . }}
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            {{- include "borough.labels" (list $ "plane") | nindent 12 }}
      {{- end }}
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
        command: [/usr/local/bin/borough-plane]
        args:
        - --plane
        - {{ printf "%s/%s" $namespace .Values.name | quote }}
        - --trust-domain
        - {{ .Values.trustDomain | default (printf "%s.%s.borough" .Values.name $namespace) | quote }}
        - --proxy-image
        - {{ quote $image }}
        {{- range $name := list "leafLifetime" "issuerLifetime" "rootLifetime" "issuerSecret" "jwtIssuer" }}
        {{- with get $.Values.ca $name }}
        - --{{ kebabcase $name }}
        - {{ quote . }}
        {{- end }}
        {{- end }}
        {{- with .Values.imagePullPolicy }}
        - --image-pull-policy
        - {{ quote . }}
        {{- end }}
        {{- range .Values.imagePullSecrets }}
        - {{ printf "--image-pull-secret=%s" . | quote }}
        {{- end }}
        env:
        - name: BOROUGH_REPLICA
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: metadata.name}
        - name: BOROUGH_MEMORY_LIMIT
          valueFrom:
            resourceFieldRef: {resource: limits.memory, divisor: "1"}
        - {name: MIMALLOC_PURGE_DELAY, value: "0"}
        {{- with .Values.logLevel }}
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
