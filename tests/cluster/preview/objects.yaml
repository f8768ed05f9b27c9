# What the changes start from. No pod runs: the workloads are idle, or Pod Security refuses them.
deployment:
  apiVersion: apps/v1
  kind: Deployment
  metadata: {labels: {team: a}}
  spec:
    replicas: 2
    paused: true
    selector: {matchLabels: {app: web}}
    template: &pod
      metadata: {labels: {app: web}}
      spec:
        containers:
        - name: app
          image: example.test/web:1
          args: [--port, "80"]
          env: [{name: A, value: "1"}, {name: B, value: "2"}]
          ports: [{containerPort: 80}]
          resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 2Gi}}
          readinessProbe: {httpGet: {port: 80}, periodSeconds: 5}
        volumes: [{name: scratch, emptyDir: {}}]
statefulset:
  apiVersion: apps/v1
  kind: StatefulSet
  spec:
    replicas: 0
    serviceName: web
    selector: {matchLabels: {app: web}}
    template: *pod
    volumeClaimTemplates:
    - metadata: {name: data}
      spec: &claim {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
daemonset:
  apiVersion: apps/v1
  kind: DaemonSet
  spec: {selector: {matchLabels: {app: web}}, template: *pod}
job:
  apiVersion: batch/v1
  kind: Job
  spec: &job
    parallelism: 0
    template: {spec: {restartPolicy: Never, containers: [{name: app, image: "example.test/job:1"}]}}
cronjob:
  apiVersion: batch/v1
  kind: CronJob
  spec: {schedule: 0 0 1 1 *, suspend: true, jobTemplate: {spec: *job}}
service:
  apiVersion: v1
  kind: Service
  spec: {selector: {app: web}, ports: [{name: http, port: 80, targetPort: 8080}]}
configmap:
  apiVersion: v1
  kind: ConfigMap
  data: {a: "1", b: "2"}
secret:
  apiVersion: v1
  kind: Secret
  data: {a: MQ==, b: Mg==}
claim:
  apiVersion: v1
  kind: PersistentVolumeClaim
  spec: *claim
role:
  apiVersion: rbac.authorization.k8s.io/v1
  kind: Role
  rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
binding:
  apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  roleRef: {kind: ClusterRole, name: view}
  subjects: [{kind: User, name: e2e-nobody}]
fence:
  apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  spec: {podSelector: {}, ingress: [{ports: [{port: 80}]}]}
ingress:
  apiVersion: networking.k8s.io/v1
  kind: Ingress
  spec:
    rules:
    - host: a.example.test
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}]}
autoscaler:
  apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  spec:
    scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: none}
    maxReplicas: 3
    metrics: [{type: Resource, resource: {name: cpu, target: {type: AverageValue, averageValue: 0.5}}}]
budget:
  apiVersion: policy/v1
  kind: PodDisruptionBudget
  spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}
widget:
  apiVersion: GROUP/v1
  kind: Widget
  spec:
    region: west
    size: 3
    parts: [{name: a, count: 1}]
    tags: [one]
    free: {nested: {x: 1}}
