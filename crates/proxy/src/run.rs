//! Puts a proxy together from its parts, and runs them.

use std::{io, net::Ipv4Addr, pin::pin, sync::Arc, time::Duration};

use borough_api::{listen, probes, v1::Direction};
use borough_config::ports;
use borough_pki::tls::Keyring;
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Admissions,
    authz::Authorizer,
    balance::Balancers,
    capture::{self, Capture},
    config::Config,
    control,
    egress::Egress,
    inbound::{self, App, Inbound},
    memory::{Budget, Caller},
    metrics::{Metrics, inbound_key, plaintext_key},
    outbound::Outbound,
    ports::Ports,
    readiness::Readiness,
    span_export,
    takeover::{Takeover, bypass::BypassCounter},
    tunnel,
    view::SharedView,
    workers::Dispatcher,
    workload_api,
};

/// The kubelet stops a sidecar after the app, so only the last bytes are still under way.
const DRAIN_TIME_LIMIT: Duration = Duration::from_secs(3);
const LAST_SPANS_TIME_LIMIT: Duration = Duration::from_secs(2);
const LAST_REPORT_TIME_LIMIT: Duration = Duration::from_secs(2);

/// Runs a proxy until `stop`, then lets the last bytes, spans and report out.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let config = Arc::new(config);
    let (dispatcher, supervisor) = Dispatcher::start(&config.workers);
    let keyring = Arc::<Keyring>::default();
    let view = SharedView::default();
    let app_ports = Arc::<Ports>::default();
    let metrics = Arc::new(Metrics::new(config.access_log.clone()));
    let authorizer = Authorizer::new(config.pod_ip, config.owns_network);
    let admissions = Arc::new(Admissions::new(keyring.clone(), view.clone()));
    let budget = budget(&config, &keyring, &metrics);
    let resources = tunnel::Resources::new(budget.clone());
    let relays = resources.relays.clone();

    let readiness = Arc::new(Readiness::new(&config, &keyring, &view, &authorizer, &app_ports));
    let egress = Egress::open(&config, &view, &app_ports, &metrics);
    let outbound = Arc::new(Outbound {
        egress: Some(egress.clone()),
        keyring: keyring.clone(),
        view: view.clone(),
        tunnels: tunnel::Pool::new(resources.clone()),
        balancers: Balancers::new(view.clone(), config.pod_ip),
        pools: Default::default(),
        keep_time: config.keep_time,
        dispatcher: dispatcher.clone(),
        admissions: admissions.clone(),
        ports: app_ports.clone(),
        metrics: metrics.clone(),
        budget: budget.clone(),
        relays: relays.clone(),
    });
    let inbound = Arc::new(Inbound {
        config: config.clone(),
        keyring: keyring.clone(),
        view: view.clone(),
        app: App::new(config.clone(), app_ports.clone()),
        app_ports: Default::default(),
        dispatcher,
        admissions: admissions.clone(),
        authorizer: authorizer.clone(),
        metrics: metrics.clone(),
        budget: budget.clone(),
        relays: relays.clone(),
    });

    let tunnels = listen::bind((config.pod_ip, ports::TUNNEL).into())?;
    let health = listen::bind((config.pod_ip, ports::HEALTH).into())?;
    let capture =
        Capture::open(&config, &keyring, &view, &app_ports, &readiness, &outbound, &egress)?;
    let dns = capture::dns::Server::bind(&config, capture.clone())?;
    let names = dns.names();
    let variables = listen::bind((config.dns_address.ip(), ports::OUTBOUND).into())?;
    let _redirected = capture::redirected::listen(&capture, &inbound)?;
    let takeover =
        Takeover::open(&config, &view, &app_ports, &capture, &inbound, &outbound).await?;
    let workload_api = workload_api::start(&config)?;
    let bypass = BypassCounter {
        config: &config,
        view: &view,
        ports: &app_ports,
        metrics: &metrics,
        egress: &egress,
    };
    let passes_probe = move |path: &str, prober| readiness.passes_probe(path, prober);

    let settings = control::Settings {
        plane_address: &config.plane_address,
        token_file: &config.token_file,
        trust_dir: &config.trust_dir,
    };
    let handles = control::Handles {
        keyring: &keyring,
        view: &view,
        authorizer: &authorizer,
        metrics: &metrics,
        capture: &capture,
        admissions: &admissions,
        workload_api: workload_api.as_deref(),
    };
    let drained = CancellationToken::new();
    let mut control = pin!(control::run(settings, handles, &drained));
    let until_drained = async {
        tokio::select! {
            () = stop => {}
            never = inbound::tunnels::serve(tunnels, &inbound, resources) => never,
            never = dns.serve() => never,
            never = outbound.tunnels.keep_tidy() => never,
            never = outbound.balancers.keep_tidy() => never,
            never = capture::variables::serve(variables, names.clone()) => never,
            never = capture::snapshot::keep_current(&names) => never,
            never = takeover.serve() => never,
            never = bypass.keep_counting() => never,
            never = probes::serve_paths(health, passes_probe) => never,
        }
        tracing::info!(connections = relays.len(), "stopping");
        relays.close();
        metrics.tracer.hurry();
        let _ = tokio::time::timeout(DRAIN_TIME_LIMIT, relays.wait()).await;
        let _ = tokio::time::timeout(LAST_SPANS_TIME_LIMIT, metrics.tracer.until_flushed()).await;
        drained.cancel();
        tokio::time::sleep(LAST_REPORT_TIME_LIMIT).await;
    };
    tokio::select! {
        () = until_drained => {}
        () = &mut control => {}
        error = supervisor.run() => return Err(error),
        never = budget.keep_reviewing() => never,
        never = span_export::run(&metrics.tracer, &names) => never,
    }
    Ok(())
}

/// What it refuses counts among the calls that the pod receives, where the app is a caller of its own pod.
fn budget(config: &Config, keyring: &Arc<Keyring>, metrics: &Arc<Metrics>) -> Budget {
    let keyring = keyring.clone();
    let metrics = metrics.clone();
    Budget::new(config.memory.clone(), move |caller| {
        metrics.refused_for_memory(match caller {
            Caller::Meshed(peer) => inbound_key(peer),
            Caller::Plaintext(address) => plaintext_key(Direction::Inbound, *address),
            Caller::App => match &*keyring.credential.load() {
                Some(own) => inbound_key(own.holder()),
                None => plaintext_key(Direction::Inbound, Ipv4Addr::LOCALHOST.into()),
            },
        });
    })
}
