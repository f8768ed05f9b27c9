# The proxies of all pods of this namespace send their spans to the Service `collector` in `monitoring`.
apiVersion: borough.mesh/v1
kind: Tracing
metadata:
  name: all
spec:
  selector: {}
  collector:
    endpoint: http://collector.monitoring:4317
    protocol: grpc
---
# The ingress also starts a trace for one request in a hundred. It has more labels, so it wins there.
apiVersion: borough.mesh/v1
kind: Tracing
metadata:
  name: ingress
spec:
  selector:
    app: ingress
  collector:
    endpoint: http://collector.monitoring:4317
    protocol: grpc
  startTraces: 1%
