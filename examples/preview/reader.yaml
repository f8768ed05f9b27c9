# The account of a CI job that anyone with a branch can run. As the namespace's admin:
#   kubectl apply -n team-a -f reader.yaml
#   kubectl create token preview -n team-a --duration 720h
apiVersion: v1
kind: ServiceAccount
metadata:
  name: preview
automountServiceAccountToken: false
---
# List the kinds that your manifests hold. Leave out Secrets: the job's author could read them
# with kubectl. --base compares those.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: preview
rules:
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, list]
- apiGroups: [""]
  resources: [services, serviceaccounts, persistentvolumeclaims]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments, statefulsets, daemonsets]
  verbs: [get]
- apiGroups: [batch]
  resources: [jobs, cronjobs]
  verbs: [get]
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [get]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get]
- apiGroups: [networking.k8s.io]
  resources: [ingresses, networkpolicies]
  verbs: [get]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: preview
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: preview
subjects:
- kind: ServiceAccount
  name: preview
