{{- if (.Values.gateway).enabled }}
{{- /* `helm upgrade --reuse-values` from a release with no gateway brings none of its defaults. */}}
{{- $resources := dict "requests" (dict "cpu" "25m" "memory" "32Mi") "limits" (dict "cpu" "1" "memory" "256Mi") }}
{{- $defaults := dict "replicas" 2 "serviceType" "LoadBalancer" "port" 7647 "resources" $resources }}
{{- $gateway := mergeOverwrite $defaults .Values.gateway }}
{{- if and $gateway.nodePort (eq $gateway.serviceType "ClusterIP") }}
{{- fail "the gateway's Service is of type ClusterIP, which has no node port" }}
{{- end }}
{{- if and $gateway.sourceRanges (ne $gateway.serviceType "LoadBalancer") }}
{{- fail (printf "the gateway's Service is of type %s, and only a LoadBalancer has source ranges" $gateway.serviceType) }}
{{- end }}
{{- $name := printf "borough-%s-gateway" .Values.name -}}
apiVersion: v1
kind: ServiceAccount
{{ include "borough.metadata" (list . "gateway") }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
{{ include "borough.metadata" (list . "gateway" $name) }}
  annotations:
    borough.mesh/capture: "off"
    {{- range $key, $value := $gateway.annotations }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  type: {{ $gateway.serviceType }}
  selector:
    {{- include "borough.labels" (list . "gateway") | nindent 4 }}
  ports:
  - name: tls
    port: {{ $gateway.port }}
    targetPort: 7647
    {{- with $gateway.nodePort }}
    nodePort: {{ . }}
    {{- end }}
  {{- with $gateway.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "borough.metadata" (list . "gateway") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "borough.labels" (list . "gateway") | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "borough.metadata" (list . "gateway" $name) }}
spec:
  replicas: {{ $gateway.replicas }}
  minReadySeconds: 10
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "borough.labels" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "borough.labels" (list . "gateway") | nindent 8 }}
      annotations:
        borough.mesh/inject: "off"
    spec:
      serviceAccountName: {{ include "borough.prefix" . }}.gateway
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - topologyKey: {{ . }}
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            {{- include "borough.labels" (list $ "gateway") | nindent 12 }}
        matchLabelKeys: [pod-template-hash]
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
      {{- range uniq . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      containers:
      - name: gateway
        image: {{ quote .Values.image }}
        {{- with .Values.imagePullPolicy }}
        imagePullPolicy: {{ . }}
        {{- end }}
        command: [/usr/local/bin/borough]
        args: [gateway, --plane, {{ printf "%s/%s" .Release.Namespace .Values.name | quote }}]
        env:
        - name: BOROUGH_POD_IP
          valueFrom:
            fieldRef: {apiVersion: v1, fieldPath: status.podIP}
        - name: BOROUGH_MEMORY_LIMIT
          valueFrom:
            resourceFieldRef: {resource: limits.memory, divisor: "1"}
        {{- with .Values.logLevel }}
        - {name: BOROUGH_LOG, value: {{ . }}}
        {{- end }}
        {{- with $gateway.workers }}
        - {name: BOROUGH_WORKERS, value: {{ int . | quote }}}
        {{- end }}
        ports:
        - {name: tls, containerPort: 7647}
        - {name: health, containerPort: 7644}
        volumeMounts:
        - {name: trust, mountPath: /var/run/borough/trust, readOnly: true}
        - {name: identity, mountPath: /var/run/borough/identity, readOnly: true}
        readinessProbe:
          httpGet: {path: /ready, port: 7644}
          periodSeconds: 2
        livenessProbe:
          httpGet: {path: /live, port: 7644}
          timeoutSeconds: 5
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        resources:
          {{- range $bound, $amounts := $gateway.resources }}
          {{ $bound }}:
            {{- range $resource, $amount := $amounts }}
            {{ $resource }}: {{ toJson $amount | trimAll "\"" | quote }}
            {{- end }}
          {{- end }}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        terminationMessagePolicy: FallbackToLogsOnError
      volumes:
      {{- include "borough.identityVolumes" . | nindent 6 }}
{{- end }}
