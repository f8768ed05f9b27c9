//! Borough on the path, as shipped: the release proxy, a real plane, an enforced Policy, a route,
//! the identity header and statistics. Each turn shows that those were on.

use std::{cell::Cell, ffi::OsString, net::IpAddr, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use borough_api::v1::{Resource, StatRequest, TapRequest, tap_response::Message};
use borough_config::{Mode, pod, ports};

use super::{
    BULK_PORT, GRPC_PORT, HTTP1_PORT, HTTP2_PORT, Pair, grpc,
    load::Load,
    network::{CLIENT, SERVER, Side},
    routes, volumes,
};
use crate::{
    bench::{Bench, Options},
    cluster::Pod,
    figures::{BOROUGH, BOROUGH_TAPPED, RELEASED, RELEASED_TAPPED},
    plane::{Installation, Running},
    process::{self, Daemon},
};

const PORTS: [u16; 4] = [HTTP1_PORT, HTTP2_PORT, GRPC_PORT, BULK_PORT];

pub struct Mesh<'a> {
    bench: &'a Bench,
    pub installation: Installation<'a>,
    plane: Running,
    client: Pod,
    server: Pod,
    turn_began: Cell<Instant>,
}

/// A build of the proxy, and its columns in the results. The plane is always the current one.
#[derive(Clone, Copy)]
pub struct Build<'a> {
    program: &'a Path,
    /// The words that come before the program's own.
    wrapper: &'a [OsString],
    name: &'static str,
    pub tapped_name: &'static str,
    pub applies_routes: bool,
}

impl<'a> Build<'a> {
    pub fn current(options: &'a Options) -> Self {
        Self {
            program: &options.borough_proxy,
            wrapper: &[],
            name: BOROUGH,
            tapped_name: BOROUGH_TAPPED,
            applies_routes: true,
        }
    }

    /// The current one, and the last release's if the run has it.
    pub fn all(options: &'a Options) -> Vec<Self> {
        let released = options.released_proxy.as_ref().map(|program| Self {
            program,
            wrapper: &[],
            name: RELEASED,
            tapped_name: RELEASED_TAPPED,
            applies_routes: false,
        });
        [Self::current(options)].into_iter().chain(released).collect()
    }

    pub fn under(self, wrapper: &'a [OsString]) -> Self {
        Self { wrapper, ..self }
    }
}

impl<'a> Mesh<'a> {
    pub async fn install(bench: &'a Bench, namespace: &str) -> Result<Self> {
        let installation = Installation::new(bench, namespace).await?;
        let plane = installation.start().await?;
        let add = async |side: Side, ports| {
            let cluster = &bench.cluster;
            let template = installation.pod_template(ports).await?;
            cluster.add_account(namespace, side.name).await?;
            cluster
                .add_pod(&installation.plane, &template, (namespace, side.name), side.address)
                .await
        };
        let client = add(CLIENT, &[]).await?;
        let server = add(SERVER, &PORTS).await?;
        for service in [SERVER.name, routes::SERVICE, routes::STABLE, routes::CANARY] {
            bench.cluster.add_service(service, std::slice::from_ref(&server), &PORTS).await?;
        }
        let policy = format!(
            "{{apiVersion: borough.mesh/v1, kind: Policy, metadata: {{name: server}}, spec: {{
                selector: {{app: server}},
                allow: [
                  {{from: [{{serviceAccount: client}}], ports: [{HTTP1_PORT}, {HTTP2_PORT}],
                    routes: [{{methods: [GET, POST], pathPrefix: /v1/}}]}},
                  {{from: [{{serviceAccount: client}}], ports: [{GRPC_PORT}],
                    routes: [{{methods: [POST], pathPrefix: {method}}}]}},
                  {{from: [{{serviceAccount: client}}], ports: [{BULK_PORT}]}}]}}}}",
            method = grpc::METHOD,
        );
        let mut documents =
            vec![policy, routes::documents(HTTP1_PORT), routes::documents(HTTP2_PORT)];
        if has_route(&bench.options) {
            documents.push(routes::of_server(&[HTTP1_PORT, HTTP2_PORT, GRPC_PORT]));
        }
        installation
            .apply(&format!("render -n {namespace} --no-network-policy -"), &documents.join("\n"))
            .await?;
        Ok(Self {
            bench,
            installation,
            plane,
            client,
            server,
            turn_began: Cell::new(Instant::now()),
        })
    }

    /// Another Service of the server's pod.
    pub async fn add_service(&self, name: &str) -> Result<()> {
        self.bench.cluster.add_service(name, std::slice::from_ref(&self.server), &PORTS).await?;
        Ok(())
    }

    /// The proxy of the `launched` side expects a launcher.
    pub async fn start(&self, build: Build<'_>, launched: Option<Side>) -> Result<Pair> {
        let mode = |side| (launched == Some(side)).then_some(Mode::Launcher);
        let proxies = [
            self.start_proxy(build, CLIENT, &self.client, mode(CLIENT))?,
            self.start_proxy(build, SERVER, &self.server, mode(SERVER))?,
        ];
        process::eventually("both proxies", async || {
            let proxies = self.installation.client.health().await?.proxies;
            ensure!(
                proxies.iter().filter(|proxy| proxy.connected).count() == 2,
                "they have not connected"
            );
            ensure!(proxies.iter().any(|proxy| proxy.is_guarded), "the Policy is not in force");
            Ok(())
        })
        .await?;
        SERVER.await_listener(ports::TUNNEL).await?;
        let entrance = self.entrance_of(SERVER.name).await?;
        self.turn_began.set(Instant::now());
        Ok(Pair { name: build.name, proxies, entrance, carries_http2: true, carries_tcp: true })
    }

    /// The address that the client's proxy gives for a Service.
    pub async fn entrance_of(&self, service: &str) -> Result<IpAddr> {
        let name = format!("{service}.{}.svc.cluster.local", self.server.namespace);
        volumes::resolve(CLIENT, &name).await
    }

    /// The canary must have had about its share of the routed load.
    pub async fn assert_split(&self, routed: &Load) -> Result<()> {
        process::eventually("the canary's share", async || {
            let to_canary = self.counted(routes::CANARY).await?;
            let to_stable = self.counted(routes::STABLE).await?;
            let percent = 100 * to_canary / (to_canary + to_stable).max(1);
            ensure!(
                to_canary + to_stable >= routed.answered.get()
                    && percent.abs_diff(routes::CANARY_PERCENT) <= 2,
                "it had {to_canary} requests, and the stable backend {to_stable}"
            );
            Ok(())
        })
        .await
    }

    pub async fn assert_route_and_identity(&self, load: &Load) -> Result<()> {
        let heard = load.get(routes::ECHO_PATH).await?;
        ensure!(heard.contains("/sa/client"), "the app was not told its caller: {heard}");
        ensure!(
            heard.contains(routes::MARK) == has_route(&self.bench.options),
            "the route is not as it was set: {heard}"
        );
        Ok(())
    }

    pub async fn assert_policy(&self, load: &Load) -> Result<()> {
        ensure!(
            load.is_refused("/admin").await?,
            "the Policy let a request off its routes through"
        );
        Ok(())
    }

    pub async fn assert_counted(&self, load: &Load) -> Result<()> {
        process::eventually("stat", async || {
            let counted = self.counted(SERVER.name).await?;
            let answered = load.answered.get();
            ensure!(counted >= answered, "it has {counted} of {answered} requests");
            Ok(())
        })
        .await
    }

    /// With both proxies tapped, as `borough tap` does by default.
    pub async fn tapped_rate(&self, load: &Load) -> Result<f64> {
        let mut tap = self.installation.client.tap(TapRequest::default()).await?;
        let mut seen = 0;
        tap.next().await?;
        let read = async {
            loop {
                match tap.next().await {
                    Ok(message) => seen += u32::from(matches!(message, Message::Event(_))),
                    Err(error) => return error,
                }
            }
        };
        let run = tokio::select! {
            run = load.http1() => run?,
            error = read => return Err(error).context("the tap ended"),
        };
        ensure!(seen > 0, "the tap showed nothing");
        Ok(run.rate)
    }

    /// The successes of calls to a Service since this turn began. `stat` rounds its window, so only a peer's turn in between
    /// keeps all of the turn before out of it.
    async fn counted(&self, service: &str) -> Result<u64> {
        let target =
            Resource { kind: "Service".into(), name: service.into(), ..Default::default() };
        let window = self.turn_began.get().elapsed().try_into().ok();
        let request = StatRequest { target: Some(target), window, ..Default::default() };
        let rows = self.installation.client.stat(request).await?.rows;
        Ok(rows.iter().map(|row| row.requests - row.failures).sum())
    }

    fn start_proxy(
        &self,
        build: Build<'_>,
        side: Side,
        pod: &Pod,
        mode: Option<Mode>,
    ) -> Result<Daemon> {
        let mut command =
            volumes::new_container(side, pod, &self.installation.plane, &self.plane.record)?;
        command.args(build.wrapper).arg(build.program);
        command.envs(mode.map(|mode| (pod::MODE_VARIABLE, mode.as_str())));
        let log = format!("log/borough-{}.log", side.name);
        Daemon::start(command, &self.bench.options.state.join(log))
    }
}

/// The last release applies no route, so a run beside it has none.
fn has_route(options: &Options) -> bool {
    options.released_proxy.is_none()
}
