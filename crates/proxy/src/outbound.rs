//! Carries the app's connections to the pods of a Service.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    net::IpAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use borough_api::{
    listen,
    v1::{Direction, Endpoint, SeriesKey},
};
use borough_config::ServiceKey;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    Mesh, View,
    observe::Link,
    relay::{self, Handling},
    tunnel::{self, Open, Tunnel},
};

/// How many endpoints one connection tries. Nothing has been sent when an attempt fails.
const MAX_ATTEMPTS: usize = 3;
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Nothing proves who answers in plaintext, and a pod's address soon passes to another. So such an
/// endpoint is dialled for only this long after the plane was lost.
const PLAINTEXT_GRACE: Duration = Duration::from_secs(30);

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
    let (upstream, link, handling) = Box::pin(connect(mesh, name, port)).await?;
    match upstream {
        Upstream::Plaintext(mut server) => relay::relay(app, &mut server, link, handling)
            .await
            .inspect_err(|_| relay::reset(server)),
        Upstream::Meshed(mut tunnel) => {
            let admission = tunnel.admission(None);
            let whole = {
                let carry = pin!(
                    tunnel.carry(async |session| relay::relay(app, session, link, handling).await)
                );
                mesh.while_admitted(admission, carry).await?
            };
            if whole && tunnel.await_done().await.is_ok() {
                mesh.pool.put(tunnel);
            }
            Ok(())
        }
    }
}

async fn connect(mesh: &Mesh, name: &str, port: u32) -> io::Result<(Upstream, Link, Handling)> {
    let key = |endpoint: Option<&Endpoint>| SeriesKey {
        direction: Direction::Outbound.into(),
        peer_pod_uid: endpoint.map(|endpoint| endpoint.pod_uid.clone()).unwrap_or_default(),
        peer_spiffe_id: endpoint.map(|endpoint| endpoint.spiffe_id.clone()).unwrap_or_default(),
        service: name.to_owned(),
    };
    let view = mesh.view.load_full().unwrap_or_default();
    let no_endpoint = match view.unconfirmed_since {
        Some(_) => "the plane is away, and no endpoint that is known can be used without it",
        None => "the Service has no ready endpoint",
    };
    let service = ServiceKey::split(name).map(|key| key.at_home().to_string()).unwrap_or_default();
    let mut failure = (None, io::Error::other(no_endpoint));
    for (endpoint, target_port) in candidates(&view, name, port, mesh.pod_ip) {
        match dial(mesh, endpoint, Open { port: target_port, service: service.clone() }).await {
            Ok(upstream) => {
                let handling = match upstream {
                    _ if endpoint.opaque_ports.contains(&target_port.into()) => Handling::Opaque,
                    Upstream::Meshed(_) => Handling::ToProxy,
                    Upstream::Plaintext(_) => Handling::ToApp,
                };
                return Ok((upstream, mesh.observer.opened(key(Some(endpoint))), handling));
            }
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
        relay::tune_for_network(&server)?;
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
fn candidates<'a>(
    view: &'a View,
    name: &str,
    port: u32,
    caller: IpAddr,
) -> Vec<(&'a Endpoint, u16)> {
    let Some(service) = view.catalog.0.get(name) else { return Vec::new() };
    let is_current = view.unconfirmed_since.is_none_or(|since| since.elapsed() < PLAINTEXT_GRACE);
    let mut serving: Vec<_> = service
        .endpoints
        .values()
        .filter(|endpoint| is_current || !endpoint.spiffe_id.is_empty())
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

    use borough_api::catalog::Service;

    use super::*;

    /// `a` and `b` are meshed, `plain` is not, and `other` lacks the port.
    fn view(sticky: bool) -> View {
        let mut service = Service::default();
        service.spec.sticky = sticky;
        for (uid, spiffe_id, port) in
            [("a", "id", 80), ("b", "id", 80), ("plain", "", 80), ("other", "id", 81)]
        {
            let (pod_uid, spiffe_id, target_ports) =
                (uid.into(), spiffe_id.into(), [(port, 8080)].into());
            service.endpoints.insert(
                uid.into(),
                Endpoint { pod_uid, spiffe_id, target_ports, ..Default::default() },
            );
        }
        let mut view = View::default();
        view.catalog.0.insert("shop/api".into(), service.into());
        view
    }

    fn first_choices(view: &View) -> BTreeSet<&str> {
        (0..200)
            .map(|_| candidates(view, "shop/api", 80, [10, 0, 0, 1].into())[0].0.pod_uid.as_str())
            .collect()
    }

    #[test]
    fn callers_spread_over_the_endpoints_with_the_port_unless_the_service_is_sticky() {
        assert_eq!(first_choices(&view(false)), ["a", "b", "plain"].into());
        assert_eq!(first_choices(&view(true)).len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn without_the_plane_only_endpoints_that_can_prove_who_they_are_stay_in_use() {
        let mesh = Mesh::new([10, 0, 0, 1].into(), None);
        mesh.view.store(Some(view(false).into()));
        for expected in [&["a", "b", "plain"][..], &["a", "b"]] {
            mesh.note_plane_lost();
            assert_eq!(Vec::from_iter(first_choices(&mesh.view.load_full().unwrap())), expected);
            tokio::time::advance(PLAINTEXT_GRACE).await;
        }
    }
}
