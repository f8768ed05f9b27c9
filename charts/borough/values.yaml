# The plane's name within the release's namespace: 1 to 32 lower-case letters and digits.
name: main

# Required. Runs the plane and is the default for its proxies: NAME:TAG or NAME@sha256:DIGEST.
image: ""

# Always, IfNotPresent or Never. Empty leaves the choice to Kubernetes.
imagePullPolicy: ""

# The names of pull Secrets in the release's namespace, such as [registry].
imagePullSecrets: []

# Empty stands for <name>.<namespace>.borough.
trustDomain: ""

# 1 to 3. With two, the loss of either holds up no new pod and loses no figures.
replicas: 1

# Lets the plane add the proxy to those workloads of this namespace that ask for it.
autoInject: false

# Lets the plane follow this namespace's real HTTPRoutes and GRPCRoutes. `admin` usually cannot grant this.
gatewayRoutes: false

resources:
  requests:
    cpu: 25m
    memory: 32Mi
  limits:
    cpu: 500m
    memory: 256Mi

# error, warn, info, debug or trace. Empty stands for info.
logLevel: ""

ca:
  # Whole minutes, hours or days, such as 30m, 24h or 90d. Empty stands for 1d, 90d and 1825d.
  leafLifetime: ""
  issuerLifetime: ""
  rootLifetime: ""
  # A Secret with a CA in tls.crt and tls.key, as cert-manager writes it. Empty makes own roots.
  issuerSecret: ""
  # The https:// URL at which verifiers find the keys of JWT-SVIDs. Empty stands for the plane's Service.
  jwtIssuer: ""

dashboard:
  # Adds a shared dashboard, for a login proxy that browsers reach at this HOST or HOST:PORT.
  host: ""

gateway:
  # Adds a gateway, for peers whose pods and yours cannot reach each other.
  enabled: false
  # 1 to 8. With two or more, the loss of one stops no calls.
  replicas: 2
  # LoadBalancer or NodePort. ClusterIP opens nothing: use it behind NAT, or behind an ingress.
  serviceType: LoadBalancer
  # The Service's port.
  port: 7647
  # 0 leaves the choice to Kubernetes.
  nodePort: 0
  # Of the Service, such as those for your cloud's load balancer.
  annotations: {}
  # The networks that a LoadBalancer lets in, such as [203.0.113.0/24]. Empty lets in all.
  sourceRanges: []
  # Its threads for traffic, from 1 to 16. 0 lets them follow the load, within its CPU limit.
  workers: 0
  resources:
    requests:
      cpu: 25m
      memory: 32Mi
    limits:
      cpu: "1"
      memory: 256Mi
