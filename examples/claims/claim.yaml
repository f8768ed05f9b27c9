# borough render -n shop-dev claim.yaml | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Claim
metadata: {name: orders}
spec:
  template: store/postgres
  parameters: {connections: 50}
