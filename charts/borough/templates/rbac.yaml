{{- $prefix := include "borough.prefix" . }}
{{- range $role := list "plane" "agent" "stat" "tap" "protect" }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "borough.metadata" (list $ $role) }}
automountServiceAccountToken: {{ eq $role "plane" }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list . "plane") }}
rules:
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $prefix }}.ca, {{ $prefix }}.metrics]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $prefix }}.ca-copy]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ $prefix }}.ca, {{ $prefix }}.state, {{ $prefix }}.imports, {{ $prefix }}.policies]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ $prefix }}.state-copy, {{ $prefix }}.imports-copy, {{ $prefix }}.policies-copy]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ $prefix }}.agent]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ $prefix }}.plane]
  verbs: [get, create, patch]
{{- with .Values.ca.issuerSecret }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ quote . }}]
  verbs: [get]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list . "agent") }}
rules:
- apiGroups: [""]
  resources: [pods, services, configmaps]
  verbs: [get, list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [{{ quote .Release.Namespace }}]
  verbs: [get]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ $prefix }}.trust, {{ $prefix }}.policies]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [localsubjectaccessreviews]
  verbs: [create]
{{- if .Values.autoInject }}
- apiGroups: [apps]
  resources: [deployments, statefulsets, daemonsets]
  verbs: [get, list, watch, update]
- apiGroups: [batch]
  resources: [cronjobs]
  verbs: [get, list, watch, update]
{{- end }}
{{- range $role, $tickets := dict "stat" (list "stat") "tap" (list "stat" "tap") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list $ $role) }}
rules:
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames:
  {{- range $tickets }}
  - {{ $prefix }}.{{ . }}
  {{- end }}
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ $prefix }}.trust]
  verbs: [get]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list . "forward") }}
rules:
- apiGroups: [""]
  resources: [pods/portforward]
  resourceNames: [borough-{{ .Values.name }}-0, borough-{{ .Values.name }}-1]
  verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list . "protect") }}
rules:
- apiGroups: [""]
  resources: [secrets, configmaps]
  verbs: [create]
{{- $accounts := dict "plane" "plane" "agent" "agent" "forward" "stat" "protect" "protect" }}
{{- if .Values.gatewayRoutes }}
{{- $accounts = set $accounts "routes" "agent" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "borough.metadata" (list . "routes") }}
rules:
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes, grpcroutes]
  verbs: [get, list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes/status, grpcroutes/status]
  verbs: [patch]
{{- end }}
{{- range $role, $account := $accounts }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "borough.metadata" (list $ $role) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $prefix }}.{{ $role }}
subjects:
- kind: ServiceAccount
  name: {{ $prefix }}.{{ $account }}
  namespace: {{ quote $.Release.Namespace }}
{{- end }}
