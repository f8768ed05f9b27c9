# For examples/app.yaml: borough render -n team-a examples/egress.yaml | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Egress
metadata:
  name: web
spec:
  selector: {app: web}
  mode: enforce
  allow:
  - hosts: [api.example.com, "*.cdn.example.com"]
    ports: [443]
  - networks: [192.0.2.0/24]
    ports: [5432]
