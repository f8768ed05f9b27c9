# Each change is tried server-side and client-side, on an object of objects.yaml.
#   first   edits before it is first applied; `absent` if it never is
#   other   what another manager then applies, by force
#   then    the edits to preview. Null takes a field out
#   gives   the action or the reason of the failure, or the two for server-side and client-side
# POD is /spec/template/spec, and APP is its first container.
- {name: nothing, of: deployment, then: {}, gives: unchanged}
- {name: new, of: deployment, absent: true, then: {}, gives: create}
- {name: image, of: deployment, then: {APP/image: "example.test/web:2"}, gives: update}
- {name: image-latest, of: deployment, then: {APP/image: example.test/web}, gives: update}
- {name: scale, of: deployment, then: {/spec/replicas: 3}, gives: update}
- {name: replicas-dropped, of: deployment, then: {/spec/replicas: null}, gives: update}
- {name: default-dropped, of: deployment, first: {/spec/replicas: 1}, then: {/spec/replicas: null}, gives: unchanged}
- {name: default-written, of: deployment, then: {POD/dnsPolicy: ClusterFirst, APP/ports/0/protocol: TCP}, gives: unchanged}
- {name: zeroes-written, of: deployment, then: {POD/hostNetwork: false, POD/tolerations: [], POD/nodeSelector: {}, APP/workingDir: ""}, gives: unchanged}
- {name: false-that-counts, of: deployment, then: {POD/automountServiceAccountToken: false}, gives: update}
- {name: equal-quantities, of: deployment, then: {APP/resources/requests: {cpu: 0.5, memory: 1024Mi}}, gives: unchanged}
- {name: quantity, of: deployment, then: {APP/resources/requests/memory: 1.5Gi}, gives: update}
- {name: bytes-for-gibibytes, of: deployment, then: {APP/resources/requests/memory: 1073741824}, gives: update}
- {name: above-limit, of: deployment, then: {APP/resources/requests/memory: 3Gi}, gives: invalid}
- {name: no-quantity, of: deployment, then: {APP/resources/requests/memory: 1GB}, gives: invalid}
- {name: resources-dropped, of: deployment, then: {APP/resources: null}, gives: update}
- {name: variable-dropped, of: deployment, then: {APP/env: [{name: B, value: "2"}]}, gives: update}
- {name: variables-reordered, of: deployment, then: {APP/env: [{name: B, value: "2"}, {name: A, value: "1"}]}, gives: update}
- {name: variable-from-field, of: deployment, then: {APP/env/0: {name: A, valueFrom: {fieldRef: {fieldPath: metadata.name}}}}, gives: update}
- {name: variable-unquoted, of: deployment, then: {APP/env/0/value: 1}, gives: invalid}
- {name: arguments, of: deployment, then: {APP/args: [--verbose]}, gives: update}
- {name: port, of: deployment, then: {APP/ports: [{containerPort: 81}]}, gives: update}
- {name: probe-added, of: deployment, then: {APP/livenessProbe: {tcpSocket: {port: 80}}}, gives: update}
- {name: probe-dropped, of: deployment, then: {APP/readinessProbe: null}, gives: update}
- {name: probe-handler, of: deployment, then: {APP/readinessProbe: {grpc: {port: 80}}}, gives: update}
- {name: container-added, of: deployment, then: {POD/initContainers: [{name: setup, image: example.test/setup}]}, gives: update}
- {name: volume-source, of: deployment, then: {POD/volumes: [{name: scratch, configMap: {name: c}}]}, gives: update}
- {name: volume-missing, of: deployment, then: {APP/volumeMounts: [{name: none, mountPath: /x}]}, gives: invalid}
- {name: account, of: deployment, then: {POD/serviceAccountName: web}, gives: update}
- {name: account-dropped, of: deployment, first: {POD/serviceAccountName: web}, then: {POD/serviceAccountName: null}, gives: unchanged}
- {name: recreate, of: deployment, then: {/spec/strategy: {type: Recreate}}, gives: [invalid, update]}
- {name: selector, of: deployment, then: {/spec/selector/matchLabels/app: api, /spec/template/metadata/labels/app: api}, gives: immutable}
- {name: labels-unselected, of: deployment, then: {/spec/template/metadata/labels/app: api}, gives: invalid}
- {name: misspelt, of: deployment, then: {/spec/replica: 3}, gives: invalid}
- {name: bad-choice, of: deployment, then: {APP/imagePullPolicy: Sometimes}, gives: invalid}
- {name: bad-label, of: deployment, then: {/metadata/labels/team: a b}, gives: invalid}
- {name: stale, of: deployment, then: {/metadata/resourceVersion: "1", /spec/replicas: 3}, gives: stale}
- {name: scaled-by-other, of: deployment, other: {spec: {replicas: 5}}, then: {}, gives: [conflict, update]}
- {name: left-to-other, of: deployment, other: {spec: {replicas: 5}}, then: {/spec/replicas: null}, gives: [unchanged, update]}
- {name: shared-dropped, of: deployment, other: {metadata: {labels: {team: a}}}, then: {/metadata/labels/team: null}, gives: [unchanged, update]}
- {name: others-label, of: deployment, other: {metadata: {labels: {own: b}}}, then: {/metadata/labels: null}, gives: update}
- name: others-quantity
  of: deployment
  other: {spec: {template: {spec: {containers: [{name: app, resources: {requests: {cpu: 500m}}}]}}}}
  then: {APP/resources/requests/cpu: "0.5"}
  gives: [conflict, unchanged]
- name: others-variable
  of: deployment
  other: {spec: {template: {spec: {containers: [{name: app, env: [{name: THEIRS, value: t}]}]}}}}
  then: {APP/env: [{name: A, value: "1"}, {name: B, value: "3"}, {name: C, value: "4"}]}
  gives: update
- name: beside-a-sidecar
  of: deployment
  other: {spec: {template: {spec: {initContainers: [{name: proxy, image: "example.test/proxy:1"}]}}}}
  then: {POD/initContainers: [{name: setup, image: "example.test/setup:1"}]}
  gives: update
- {name: negative, of: deployment, then: {/spec/replicas: -1}, gives: invalid}
- {name: never-restarted, of: deployment, then: {POD/restartPolicy: Never}, gives: invalid}
- {name: imageless, of: deployment, then: {APP/image: null}, gives: invalid}
- {name: no-such-port, of: deployment, then: {APP/ports/0/containerPort: 70000}, gives: invalid}
- {name: two-values, of: deployment, then: {APP/env/0/valueFrom: {fieldRef: {fieldPath: metadata.name}}}, gives: invalid}
- {name: two-handlers, of: deployment, then: {APP/readinessProbe/tcpSocket: {port: 80}}, gives: invalid}
- {name: name-taken, of: deployment, then: {POD/initContainers: [{name: app, image: example.test/setup}]}, gives: invalid}
- {name: tolerated, of: deployment, then: {POD/tolerations: [{key: a, operator: Exists}], POD/nodeSelector: {disk: ssd}}, gives: update}
- {name: spread, of: deployment, then: {POD/topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]}, gives: update}
- {name: hardened, of: deployment, then: {APP/securityContext: {privileged: false, runAsUser: 0, capabilities: {drop: [ALL]}}}, gives: update}
- {name: context-dropped, of: deployment, first: {POD/securityContext: {fsGroup: 1}}, then: {POD/securityContext: null}, gives: update}
- {name: projected, of: deployment, then: {POD/volumes/0: {name: scratch, projected: {sources: [{serviceAccountToken: {path: t}}, {downwardAPI: {items: [{path: c, resourceFieldRef: {containerName: app, resource: limits.cpu}}]}}]}}}, gives: update}
- {name: host-path, of: deployment, then: {POD/volumes/0: {name: scratch, hostPath: {path: /tmp}}}, gives: update}
- {name: ephemeral, of: deployment, then: {POD/volumes/0: {name: scratch, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}}}, gives: update}
- {name: hook, of: deployment, then: {APP/lifecycle: {preStop: {sleep: {seconds: 0}}}, POD/terminationGracePeriodSeconds: 0}, gives: update}
- {name: renamed, of: deployment, then: {APP/name: main}, gives: update}
- {name: long-port-name, of: deployment, then: {APP/ports/0/name: a-rather-long-name}, gives: invalid}
- {name: same-port-twice, of: deployment, then: {APP/ports: [{containerPort: 80}, {containerPort: 80, protocol: UDP}]}, gives: update}
- {name: variable-twice, of: deployment, then: {APP/env/1/name: A}, gives: [invalid, update]}
- {name: variable-emptied, of: deployment, then: {APP/env/0/value: ""}, gives: update}
- {name: surge, of: deployment, then: {/spec/strategy: {rollingUpdate: {maxUnavailable: 0}}}, gives: update}
- {name: rolling-again, of: deployment, first: {/spec/strategy: {type: Recreate}}, then: {/spec/strategy: null}, gives: update}
- {name: on-delete, of: statefulset, then: {/spec/updateStrategy: {type: OnDelete}}, gives: invalid}
- {name: nothing, of: statefulset, then: {}, gives: unchanged}
- {name: image, of: statefulset, then: {APP/image: "example.test/web:2"}, gives: update}
- {name: storage, of: statefulset, then: {/spec/volumeClaimTemplates/0/spec/resources/requests/storage: 2Gi}, gives: immutable}
- {name: service-name, of: statefulset, then: {/spec/serviceName: other}, gives: immutable}
- {name: surge, of: daemonset, then: {/spec/updateStrategy: {rollingUpdate: {maxUnavailable: 2}}}, gives: update}
- {name: nothing, of: job, then: {}, gives: unchanged}
- {name: image, of: job, then: {APP/image: "example.test/job:2"}, gives: immutable}
- {name: limit-dropped, of: job, first: {/spec/backoffLimit: 6}, then: {/spec/backoffLimit: null}, gives: unchanged}
- {name: deadline, of: job, then: {/spec/activeDeadlineSeconds: 600}, gives: update}
- {name: schedule, of: cronjob, then: {/spec/schedule: 0 0 2 1 *}, gives: update}
- {name: always-restarted, of: cronjob, then: {/spec/jobTemplate/spec/template/spec/restartPolicy: null}, gives: invalid}
- {name: resumed, of: cronjob, then: {/spec/suspend: null}, gives: update}
- {name: bad-schedule, of: cronjob, then: {/spec/schedule: daily}, gives: invalid}
- {name: nothing, of: service, then: {}, gives: unchanged}
- {name: port-added, of: service, then: {/spec/ports: [{name: http, port: 80, targetPort: 8080}, {name: dns, port: 53, protocol: UDP}]}, gives: update}
- {name: port-unnamed, of: service, then: {/spec/ports: [{name: http, port: 80}, {port: 81}]}, gives: invalid}
- {name: target-dropped, of: service, then: {/spec/ports/0/targetPort: null}, gives: update}
- {name: selector, of: service, then: {/spec/selector: {tier: api}}, gives: update}
- {name: headless, of: service, then: {/spec/clusterIP: None}, gives: immutable}
- {name: affinity, of: service, then: {/spec/sessionAffinity: ClientIP}, gives: update}
- {name: to-node-port, of: service, then: {/spec/type: NodePort}, gives: update}
- {name: from-node-port, of: service, first: {/spec/type: NodePort}, then: {/spec/type: null}, gives: update}
- {name: to-external-name, of: service, then: {/spec: {type: ExternalName, externalName: example.test}}, gives: update}
- {name: to-balancer, of: service, first: {/spec/type: NodePort}, then: {/spec/type: LoadBalancer}, gives: update}
- {name: port-renumbered, of: service, first: {/spec/type: NodePort}, then: {/spec/ports/0/port: 81}, gives: update}
- {name: keys, of: configmap, then: {/data: {a: "3", c: "x\ny\n", empty: ""}}, gives: update}
- {name: bad-key, of: configmap, then: {/data/a b: "1"}, gives: invalid}
- {name: emptied, of: configmap, then: {/data: null}, gives: update}
- {name: others-key, of: configmap, other: {data: {c: "3"}}, then: {/data/c: "4"}, gives: [conflict, update]}
- {name: sealed, of: configmap, first: {/immutable: true}, then: {/data/a: "3"}, gives: immutable}
- {name: sealed-labelled, of: configmap, first: {/immutable: true}, then: {/metadata/labels: {a: b}}, gives: update}
- {name: finalizers, of: configmap, then: {/metadata/finalizers: [example.test/a]}, gives: update}
- {name: value, of: secret, then: {/data/a: Mw==}, gives: update}
- {name: same-as-text, of: secret, then: {/data/a: null, /stringData: {a: "1"}}, gives: unchanged}
- {name: text-dropped, of: secret, first: {/stringData: {c: "3"}}, then: {/stringData: null}, gives: unchanged}
- {name: not-base64, of: secret, then: {/data/a: "not base64"}, gives: invalid}
- {name: type, of: secret, then: {/type: example.test/own}, gives: immutable}
- {name: unbound-resized, of: claim, then: {/spec/resources/requests/storage: 2Gi}, gives: immutable}
- {name: modes, of: claim, then: {/spec/accessModes: [ReadWriteMany]}, gives: immutable}
- {name: verb, of: role, then: {/rules/0/verbs: [get, list]}, gives: update}
- {name: nothing, of: binding, first: {/roleRef/apiGroup: rbac.authorization.k8s.io}, then: {}, gives: unchanged}
- {name: subject, of: binding, then: {/subjects: [{kind: Group, name: e2e-nobody}, {kind: ServiceAccount, name: web}]}, gives: update}
- {name: role, of: binding, then: {/roleRef/name: edit}, gives: immutable}
- {name: nothing, of: fence, then: {}, gives: unchanged}
- {name: egress, of: fence, then: {/spec/egress: [{to: [{podSelector: {}}]}]}, gives: update}
- {name: host, of: ingress, then: {/spec/rules/0/host: b.example.test}, gives: update}
- {name: nothing, of: autoscaler, then: {}, gives: unchanged}
- {name: most, of: autoscaler, then: {/spec/maxReplicas: 5}, gives: update}
- {name: least, of: autoscaler, then: {/spec/minReplicas: 4}, gives: invalid}
- {name: behaviour, of: autoscaler, then: {/spec/behavior: {scaleDown: {stabilizationWindowSeconds: 60}}}, gives: update}
- {name: metrics-dropped, of: autoscaler, then: {/spec/metrics: null}, gives: update}
- {name: both, of: budget, then: {/spec/maxUnavailable: 1}, gives: invalid}
- {name: percent, of: budget, then: {/spec/minAvailable: 50%}, gives: update}
- {name: nothing, of: widget, then: {/status: {ready: true}}, gives: unchanged}
- {name: new, of: widget, absent: true, then: {/spec/size: null}, gives: create}
- {name: default, of: widget, then: {/spec/size: null, /spec/parts/0/count: null}, gives: update}
- {name: free-form, of: widget, then: {/spec/free: {nested: {z: [1, 2]}}}, gives: update}
- {name: others-items, of: widget, other: {spec: {parts: [{name: b}], tags: [two]}}, then: {/spec/parts: [{name: c}], /spec/tags: [three]}, gives: update}
- {name: others-size, of: widget, other: {spec: {size: 4}}, then: {}, gives: [conflict, update]}
- {name: region, of: widget, then: {/spec/region: east}, gives: immutable}
- {name: required, of: widget, then: {/spec/region: null}, gives: invalid}
- {name: too-large, of: widget, then: {/spec/size: 11}, gives: invalid}
- {name: colour, of: widget, then: {/spec/colour: green}, gives: invalid}
- {name: pattern, of: widget, then: {/spec/code: A1}, gives: invalid}
- {name: misspelt, of: widget, then: {/spec/color: red}, gives: invalid}
- {name: same-key, of: widget, then: {/spec/parts: [{name: a}, {name: a, count: 2}]}, gives: invalid}
- {name: rule, of: widget, then: {/spec/even: 3}, gives: update}
