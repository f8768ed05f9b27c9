# A Postgres server for each Claim, with a password of its own.
# borough provide postgres.yaml -n store | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Template
metadata: {name: postgres}
spec:
  claimants: {namespaces: [shop-dev], maxEach: 2}
  parameters:
    connections: {type: integer, minimum: 10, maximum: 200, default: 20}
    gigabytes: {type: integer, minimum: 1, maximum: 20, default: 1, description: It can only grow}
  generated: [password]
  objects:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: "${instance}"}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: "${params.gigabytes}Gi"}}
  - apiVersion: v1
    kind: Service
    metadata: {name: "${instance}"}
    spec:
      selector: {app: "${instance}"}
      ports: [{name: postgres, port: 5432}]
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: "${instance}"}
    spec:
      strategy: {type: Recreate}
      selector: {matchLabels: {app: "${instance}"}}
      template:
        metadata: {labels: {app: "${instance}"}}
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            fsGroup: 999
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
          - name: postgres
            image: postgres:17
            command:
            - sh
            - -ec
            - |
              if [ ! -s "$PGDATA/PG_VERSION" ]; then
                initdb --username postgres --pwfile /login/password --auth scram-sha-256
                echo 'host all all all scram-sha-256' >> "$PGDATA/pg_hba.conf"
              fi
              chmod 700 "$PGDATA"
              exec postgres -c 'listen_addresses=*' -c unix_socket_directories=/tmp -c "max_connections=$CONNECTIONS"
            env:
            - {name: PGDATA, value: /data/postgres}
            - {name: CONNECTIONS, value: "${params.connections:text}"}
            ports: [{containerPort: 5432}]
            readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 2}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
            - {name: data, mountPath: /data}
            - {name: login, mountPath: /login}
          volumes:
          - {name: data, persistentVolumeClaim: {claimName: "${instance}"}}
          - {name: login, secret: {secretName: "${instance}-generated"}}
  outputs:
    host: {value: "${instance}.store"}
    user: {value: postgres}
    password: {secret: "${instance}-generated", key: password}
