apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      initContainers:
      - name: migrate
        image: web:1
        command: [migrate]
        env:
        - {name: no_proxy, value: "*"}
      containers:
      - name: web
        image: web:1
        env: []
      - name: cache
        image: cache:1
        command: [cache]
        ports:
        - containerPort: 6379
