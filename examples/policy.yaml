# For examples/app.yaml: borough render -n team-a examples/policy.yaml | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Policy
metadata:
  name: api
spec:
  selector: {app: api}
  mode: enforce
  allow:
  - from: [{serviceAccount: web}]
    ports: [8080]
    routes: [{methods: [GET], path: /index.html}]
