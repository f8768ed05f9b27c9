//! Small workloads that pass Pod Security `restricted`.

use std::fs;

use serde_json::{Value, json};

use super::environment;

/// The ports of [`App::shop`]'s Service.
pub const SHOP_GRPC: u16 = 90;
pub const SHOP_GREETER: u16 = 25;

/// Makes `/cgi-bin/who`, which answers with the server's pod and the address of its caller, and
/// `/cgi-bin/ticks`, whose answer never ends.
pub const SITE: &str = r#"mkdir -p /tmp/cgi-bin
printf '%s\n' '#!/bin/sh' 'echo' 'echo "$(hostname) $REMOTE_ADDR"' > /tmp/cgi-bin/who
printf '%s\n' '#!/bin/sh' 'echo' 'while echo tick; do sleep 0.5; done' > /tmp/cgi-bin/ticks
chmod +x /tmp/cgi-bin/*"#;
/// A container's first process ignores SIGTERM unless it traps it.
pub const IDLE: &str = "trap exit TERM; sleep 3600 & wait $!";

/// A Deployment or a Job, with a ServiceAccount and perhaps a Service, all of one name.
#[derive(Clone)]
pub struct App {
    pub name: String,
    pub meshed: bool,
    pub service_ports: Vec<Value>,
    template: Value,
    replicas: u32,
}

impl App {
    pub fn script(name: &str, script: &str) -> Self {
        Self::new(name, busybox("app", script))
    }

    /// Does nothing until a test runs something in it.
    pub fn idle(name: &str) -> Self {
        Self::script(name, IDLE)
    }

    /// Serves [`SITE`] at `address`.
    pub fn site(name: &str, address: &str) -> Self {
        // A probe from the kubelet could not reach a server on loopback.
        let listening = json!({"exec": {"command": ["test", "-e", "/tmp/up"]}, "periodSeconds": 1});
        Self::script(name, &format!("{SITE}\nhttpd -p {address} -h /tmp && touch /tmp/up\n{IDLE}"))
            .container("startupProbe", listening)
    }

    /// A site that only a tunnel can reach, so that any answer from it proves mTLS.
    pub fn mesh_only_site(name: &str) -> Self {
        Self::site(name, "127.0.0.1:8080").annotation("borough.mesh/loopback-ports", "8080")
    }

    /// HTTP, which echoes the path and fails `/checkout`; gRPC; and a server that speaks first.
    pub fn shop(name: &str) -> Self {
        Self::new(name, demo_app("app", "serve --http 8080 --grpc 9090 --greeter 2525"))
            .container("readinessProbe", json!({"tcpSocket": {"port": 2525}, "periodSeconds": 1}))
            .service(80, 8080)
            .service(SHOP_GRPC, 9090)
            .service(SHOP_GREETER, 2525)
    }

    pub fn new(name: &str, container: Value) -> Self {
        let template = json!({
            "metadata": {"labels": {"app": name}},
            "spec": {
                "serviceAccountName": name,
                "terminationGracePeriodSeconds": 10,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": 1000,
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "containers": [container],
            },
        });
        Self { name: name.into(), meshed: true, service_ports: Vec::new(), template, replicas: 1 }
    }

    pub fn service(mut self, port: u16, target: u16) -> Self {
        let name = format!("port-{port}");
        self.service_ports.push(json!({"name": name, "port": port, "targetPort": target}));
        self
    }

    pub fn unmeshed(self) -> Self {
        Self { meshed: false, ..self }
    }

    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas, ..self }
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.template["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Sets a field of the pod's spec.
    pub fn pod(mut self, field: &str, value: Value) -> Self {
        self.template["spec"][field] = value;
        self
    }

    /// Sets a field of the first container.
    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.template["spec"]["containers"][0][field] = value;
        self
    }

    pub fn and_container(mut self, container: Value) -> Self {
        self.template["spec"]["containers"].as_array_mut().unwrap().push(container);
        self
    }

    pub fn deployment(&self) -> Value {
        let selector = json!({"matchLabels": {"app": self.name}});
        let spec =
            json!({"replicas": self.replicas, "selector": selector, "template": self.template});
        self.with_companions(self.object("apps/v1", "Deployment", spec))
    }

    /// With a headless Service.
    pub fn stateful_set(&self) -> Value {
        let mut list = self.deployment();
        list["items"][1]["spec"]["clusterIP"] = json!("None");
        list["items"][2]["kind"] = json!("StatefulSet");
        list["items"][2]["spec"]["serviceName"] = json!(self.name);
        list
    }

    /// It gets one attempt.
    pub fn job(self) -> Value {
        let app = self.pod("restartPolicy", json!("Never"));
        let spec = json!({"backoffLimit": 0, "template": app.template});
        app.with_companions(app.object("batch/v1", "Job", spec))
    }

    fn with_companions(&self, workload: Value) -> Value {
        let mut items = vec![
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": self.name}}),
        ];
        if !self.service_ports.is_empty() {
            let spec = json!({"selector": {"app": self.name}, "ports": self.service_ports});
            items.push(self.object("v1", "Service", spec));
        }
        items.push(workload);
        json!({"apiVersion": "v1", "kind": "List", "items": items})
    }

    fn object(&self, version: &str, kind: &str, spec: Value) -> Value {
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": self.name}, "spec": spec})
    }
}

/// `examples/app.yaml`, in which `web` calls `api` once a second, with the cluster's busybox.
pub fn example() -> String {
    let text = fs::read_to_string(environment::in_repository("examples/app.yaml")).unwrap();
    text.replace("busybox:1.37", &environment::busybox())
}

pub fn busybox(name: &str, script: &str) -> Value {
    container(name, environment::busybox(), &["sh", "-c", script])
}

/// With Java, Node, Python and Postgres, and the programs of `tests/apps` in `/apps`.
pub fn runtimes(script: &str) -> Value {
    container("app", environment::runtimes(), &["sh", "-c", script])
}

/// Posts to an [`App::shop`] on one HTTP/1 connection, and ends at its first failure.
pub fn keep_alive_caller(name: &str, host: &str) -> Value {
    let script = format!(
        r#"import http.client, signal, time
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
shop = http.client.HTTPConnection("{host}")
while not stops:
    shop.request("POST", "/cart", b"item")
    assert shop.getresponse().read() == b"/cart\n"
    time.sleep(0.05)"#
    );
    container(name, environment::runtimes(), &["python3", "-c", &script])
}

pub fn demo_app(name: &str, words: &str) -> Value {
    let program = [borough_config::pod::CLI_PROGRAM, "demo-app"];
    let command: Vec<_> = program.into_iter().chain(words.split_whitespace()).collect();
    container(name, environment::image(), &command)
}

fn container(name: &str, image: String, command: &[&str]) -> Value {
    // Kubernetes expands `$(NAME)` in a command, and reads `$$` as `$`.
    let command: Vec<_> = command.iter().map(|word| word.replace('$', "$$")).collect();
    let mut container = with_own_entrypoint(name, &image);
    container["command"] = json!(command);
    container
}

/// A container with no `command`.
pub fn with_own_entrypoint(name: &str, image: &str) -> Value {
    json!({
        "name": name,
        "image": image,
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    })
}
