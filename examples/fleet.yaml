# borough fleet -f examples/fleet.yaml
# Each context is one of your kubeconfig. The list itself holds no credential.
apiVersion: borough.mesh/v1
kind: Fleet
spec:
  planes:
  - context: prod-eu
    plane: team-a/main
  - context: prod-us
    plane: team-a/main
  # Your rights are in a member, and not in the plane's own namespace.
  - context: prod-us
    plane: platform/main
    namespace: team-a-staging
  # The plane's API is dialled, with no port-forward.
  - context: edge
    plane: team-a/main
    address: mesh.edge.example.test:7443
