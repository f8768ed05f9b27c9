//! Carries the app's connections to the pods of a Service.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use borough_api::{
    catalog::Service,
    listen,
    v1::{Direction, Endpoint, SeriesKey},
};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    Mesh, relay,
    tunnel::{self, Open, Tunnel},
};

/// How many endpoints one connection tries. Nothing has been sent when an attempt fails.
const MAX_ATTEMPTS: usize = 3;
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(5);

enum Upstream {
    Meshed(Box<Tunnel>),
    Plaintext(TcpStream),
}

/// Serves one port of one Service.
pub(crate) async fn serve(listener: TcpListener, mesh: Arc<Mesh>, service: Arc<str>, port: u32) {
    loop {
        let (app, _) = listen::accept(&listener).await;
        let (carrier, service) = (mesh.clone(), service.clone());
        mesh.relays.spawn(async move {
            let mut app = app;
            if let Err(error) = carry(&mut app, &carrier, &service, port).await {
                tracing::debug!(%service, port, %error, "an outbound connection failed");
                relay::reset(app);
            }
        });
    }
}

async fn carry(app: &mut TcpStream, mesh: &Mesh, name: &str, port: u32) -> io::Result<()> {
    // Boxed, so that an open connection does not keep the memory of a handshake.
    let (upstream, key) = Box::pin(connect(mesh, name, port)).await?;
    let link = mesh.observer.opened(key);
    match upstream {
        Upstream::Plaintext(mut server) => {
            relay::relay(app, &mut server, link).await.inspect_err(|_| relay::reset(server))
        }
        Upstream::Meshed(mut tunnel) => {
            if tunnel.carry(async |session| relay::relay(app, session, link).await).await? {
                mesh.pool.put(tunnel);
            }
            Ok(())
        }
    }
}

async fn connect(mesh: &Mesh, name: &str, port: u32) -> io::Result<(Upstream, SeriesKey)> {
    let key = |endpoint: Option<&Endpoint>| SeriesKey {
        direction: Direction::Outbound.into(),
        peer_pod_uid: endpoint.map(|endpoint| endpoint.pod_uid.clone()).unwrap_or_default(),
        peer_spiffe_id: endpoint.map(|endpoint| endpoint.spiffe_id.clone()).unwrap_or_default(),
        service: name.to_owned(),
    };
    let service = mesh
        .view
        .load()
        .as_ref()
        .and_then(|view| view.catalog.0.get(name).cloned())
        .unwrap_or_default();
    let mut failure = (None, io::Error::other("the Service has no ready endpoint"));
    for (endpoint, target_port) in candidates(&service, port, mesh.pod_ip) {
        match dial(mesh, endpoint, Open { port: target_port, service: name.to_owned() }).await {
            Ok(upstream) => return Ok((upstream, key(Some(endpoint)))),
            Err(error) => failure = (Some(endpoint), error),
        }
    }
    let (endpoint, error) = failure;
    mesh.observer.failed(key(endpoint), &error);
    Err(error)
}

/// An endpoint that has an identity is only ever dialled under it.
async fn dial(mesh: &Mesh, endpoint: &Endpoint, open: Open) -> io::Result<Upstream> {
    let address: IpAddr = endpoint.address.parse().map_err(io::Error::other)?;
    if endpoint.spiffe_id.is_empty() {
        let server =
            tokio::time::timeout(CONNECT_TIME_LIMIT, TcpStream::connect((address, open.port)))
                .await??;
        server.set_nodelay(true)?;
        return Ok(Upstream::Plaintext(server));
    }
    let expected = borough_pki::tls::Expected {
        id: endpoint.spiffe_id.parse().map_err(io::Error::other)?,
        pod_uid: Some(endpoint.pod_uid.parse().map_err(io::Error::other)?),
    };
    tunnel::open(&mesh.keyring, &mesh.pool, address, expected, &open).await.map(Upstream::Meshed)
}

/// The endpoints to try, with their own port: in random order, or for a sticky Service in an order
/// that depends only on the two pods.
fn candidates(service: &Service, port: u32, caller: IpAddr) -> Vec<(&Endpoint, u16)> {
    let mut serving: Vec<_> = service
        .endpoints
        .values()
        .filter_map(|endpoint| {
            Some((endpoint, u16::try_from(*endpoint.target_ports.get(&port)?).ok()?))
        })
        .collect();
    if service.spec.sticky {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        serving.sort_by_cached_key(|(endpoint, _)| hasher.hash_one((caller, &endpoint.pod_uid)));
    } else {
        fastrand::shuffle(&mut serving);
    }
    serving.truncate(MAX_ATTEMPTS);
    serving
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn callers_spread_over_the_endpoints_with_the_port_unless_the_service_is_sticky() {
        let mut service = Service::default();
        for (uid, port) in [("a", 80), ("b", 80), ("c", 80), ("other", 81)] {
            let endpoint = Endpoint {
                pod_uid: uid.into(),
                target_ports: [(port, 8080)].into(),
                ..Default::default()
            };
            service.endpoints.insert(uid.into(), endpoint);
        }
        let firsts = |service: &Service| -> BTreeSet<String> {
            (0..200)
                .map(|_| candidates(service, 80, [10, 0, 0, 1].into())[0].0.pod_uid.clone())
                .collect()
        };
        assert_eq!(firsts(&service), ["a", "b", "c"].map(String::from).into());
        service.spec.sticky = true;
        assert_eq!(firsts(&service).len(), 1);
    }
}
