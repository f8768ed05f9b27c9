apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web, borough.mesh/plane-namespace: team-a, borough.mesh/plane-name: main}
      annotations:
        borough.mesh/injected: '{"format":1,"sysctl":true,"paused":["web","cache"],"lookAlike":["migrate"],"empty":{"spec/containers/web/env":"[]"}}'
    spec:
      initContainers:
      - name: borough-proxy
        image: "example.test/borough:dev"
        restartPolicy: Always
        command:
        - /usr/local/bin/borough-proxy
        env:
        - name: BOROUGH_PLANE
          value: team-a/main
        - name: BOROUGH_POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: BOROUGH_POD_IPS
          valueFrom:
            fieldRef:
              fieldPath: status.podIPs
        - name: BOROUGH_MODE
          value: preload
        ports:
        - name: borough-tunnel
          containerPort: 7643
        - name: borough-health
          containerPort: 7644
        startupProbe:
          httpGet:
            path: /ready
            port: 7644
          periodSeconds: 1
          failureThreshold: 2147483647
        readinessProbe:
          httpGet:
            path: /ready
            port: 7644
          periodSeconds: 5
        livenessProbe:
          httpGet:
            path: /live
            port: 7644
          timeoutSeconds: 5
        resources:
          requests:
            cpu: "10m"
            memory: "16Mi"
          limits:
            cpu: "500m"
            memory: "128Mi"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: borough-identity
          mountPath: /var/run/borough/identity
          readOnly: true
        - name: borough-state
          mountPath: /var/run/borough/state
      - name: migrate
        image: web:1
        command: [migrate]
        env:
        - {name: no_proxy, value: "*"}
        - name: LD_PRELOAD
          value: /.borough/takeover.so
        volumeMounts:
        - name: borough-state
          mountPath: /etc/resolv.conf
          subPath: resolv.conf
          readOnly: true
        - name: borough-state
          mountPath: /.borough
          subPath: takeover
          readOnly: true
        - name: borough-state
          mountPath: /etc/ld.so.preload
          subPath: ld.so.preload
          readOnly: true
      containers:
      - name: web
        image: web:1
        env: [{name: LD_PRELOAD, value: /.borough/takeover.so}, {name: HTTP_PROXY, value: "http://127.127.0.53:7645"}, {name: HTTPS_PROXY, value: "http://127.127.0.53:7645"}, {name: NO_PROXY, value: "localhost,127.0.0.1,127.0.0.0/8,::1,169.254.169.254,kubernetes.default.svc,$(KUBERNETES_SERVICE_HOST)"}, {name: no_proxy, value: "*"}]
        volumeMounts:
        - name: borough-state
          mountPath: /etc/resolv.conf
          subPath: resolv.conf
          readOnly: true
        - name: borough-state
          mountPath: /.borough
          subPath: takeover
          readOnly: true
        - name: borough-state
          mountPath: /etc/ld.so.preload
          subPath: ld.so.preload
          readOnly: true
        lifecycle:
          preStop:
            sleep:
              seconds: 3
      - name: cache
        image: cache:1
        command: [cache]
        ports:
        - containerPort: 6379
        volumeMounts:
        - name: borough-state
          mountPath: /etc/resolv.conf
          subPath: resolv.conf
          readOnly: true
        - name: borough-state
          mountPath: /.borough
          subPath: takeover
          readOnly: true
        - name: borough-state
          mountPath: /etc/ld.so.preload
          subPath: ld.so.preload
          readOnly: true
        env:
        - name: LD_PRELOAD
          value: /.borough/takeover.so
        - name: HTTP_PROXY
          value: "http://127.127.0.53:7645"
        - name: HTTPS_PROXY
          value: "http://127.127.0.53:7645"
        - name: NO_PROXY
          value: "localhost,127.0.0.1,127.0.0.0/8,::1,169.254.169.254,kubernetes.default.svc,$(KUBERNETES_SERVICE_HOST)"
        - name: no_proxy
          value: "*"
        lifecycle:
          preStop:
            sleep:
              seconds: 3
      volumes:
      - name: borough-identity
        projected:
          sources:
          - serviceAccountToken:
              audience: borough.mesh/identity/team-a/main
              expirationSeconds: 3600
              path: token
          - configMap:
              name: borough.team-a.main.trust
              optional: true
      - name: borough-state
        emptyDir: {}
      securityContext:
        sysctls:
        - name: net.ipv4.ip_unprivileged_port_start
          value: "0"
