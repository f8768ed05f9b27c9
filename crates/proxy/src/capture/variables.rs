//! The HTTP and CONNECT proxy that the proxy variables name, for a pod that asks for them. It carries
//! the calls of a Go program outside the launcher, by address and through a port clash too.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use borough_api::listen;
use borough_config::ports;
use borough_takeover::lookups::Resolved;
use http::{Method, Request, Response, StatusCode, Uri, header, uri::Scheme};
use http_body_util::Either;
use hyper::{
    body::{Bytes, Incoming},
    client::conn::http1::{self as client, SendRequest},
    server::conn::http1 as server,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream, lookup_host},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;

use super::{Answer, Asker, names::Names};
use crate::{
    egress::Forbidden,
    io::{IDLE_LIMIT, Replay, reset, tune_for_pod},
    memory::{Account, Caller},
    outbound::Outbound,
    pipeline::LocalReply,
    relay::{self, Plan},
    view::{Destination, is_named},
    workers::{Assigned, Work},
};

const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_HEADERS: usize = 256;
/// Servers that one client's connection keeps open.
const MAX_KEPT: usize = 32;
const PIPE_BYTES: usize = 64 * 1024;
/// hyper does not tell how large its buffers are, so each of its connections is charged their first size.
/// If they or the pipes grow, the budget shrinks by what the process holds on no account.
const HYPER_BYTES: usize = 16 * 1024;

type Reply = Response<Either<Incoming, String>>;

/// One connection of the app.
struct Client {
    outbound: Arc<Outbound>,
    names: Arc<Names>,
    account: Account,
    kept: Mutex<HashMap<(String, u16), SendRequest<Incoming>>>,
}

pub(crate) async fn serve(listener: TcpListener, names: Arc<Names>) -> ! {
    let dispatcher = &names.capture.outbound.dispatcher;
    loop {
        let (stream, _) = listen::accept(&listener).await;
        let names = names.clone();
        dispatcher.place(Work::Connection).hand_over(stream, move |stream, assigned| {
            spawn(stream, &names, assigned);
        });
    }
}

fn spawn(stream: TcpStream, names: &Arc<Names>, assigned: Assigned) {
    let outbound = &names.capture.outbound;
    tune_for_pod(&stream);
    let account = outbound.budget.open(Caller::App);
    let charges = (account.charge_socket(&stream), account.charge(HYPER_BYTES));
    let client = Arc::new(Client {
        outbound: outbound.clone(),
        names: names.clone(),
        account: account.clone(),
        kept: Mutex::default(),
    });
    let Ok(socket) = SockRef::from(&stream).try_clone() else { return };
    let connection = server::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(
            TokioIo::new(stream),
            service_fn(move |request| client.clone().answer(request)),
        );
    outbound.relays.spawn(async move {
        let _charges = charges;
        let _assigned = assigned;
        let serving = pin!(async {
            Ok(connection.with_upgrades().await.is_err_and(|error| error.is_user()))
        });
        // A response that ends with its connection must not seem whole when it was cut.
        if account.guard(serving).await.unwrap_or(true) {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    });
}

/// Reaches a host for a call of the proxy's own, just as for one that the app sends here.
pub(crate) async fn connect(names: &Arc<Names>, host: &str, port: u16) -> io::Result<Plan> {
    let outbound = names.capture.outbound.clone();
    let account = outbound.budget.open(Caller::App);
    let client = Client { outbound, names: names.clone(), account, kept: Mutex::default() };
    client.connect(host, port).await
}

impl Client {
    /// An error closes the connection, which is how the app would have learnt of a server that is down.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Reply> {
        let uri = request.uri();
        let is_connect = request.method() == Method::CONNECT;
        // `https://` would leave here in the clear.
        let port = if is_connect {
            uri.port_u16()
        } else {
            (uri.scheme() == Some(&Scheme::HTTP)).then(|| uri.port_u16().unwrap_or(80))
        };
        let Some((host, port)) =
            uri.host().map(|host| host.trim_matches(['[', ']']).to_owned()).zip(port)
        else {
            return Ok(reply(LocalReply::MalformedRequest));
        };
        if !is_connect {
            return match self.forward(request, (host, port)).await {
                Err(error) if Forbidden::is_cause_of(&error) => Ok(reply(LocalReply::Denied)),
                forwarded => forwarded,
            };
        }
        let plan = match self.connect(&host, port).await {
            Ok(plan) => plan,
            Err(error) if Forbidden::is_cause_of(&error) => return Ok(reply(LocalReply::Denied)),
            Err(_) => return Ok(reply(LocalReply::Unreachable)),
        };
        self.outbound.relays.spawn(carry(upgrade::on(request), plan));
        Ok(Response::new(Either::Right(String::new())))
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        authority: (String, u16),
    ) -> io::Result<Reply> {
        let mut kept = self.kept.lock().remove(&authority);
        if let Some(sender) = &mut kept
            && sender.ready().await.is_err()
        {
            kept = None;
        }
        let mut sender = match kept {
            Some(sender) => sender,
            None => self.open(&authority.0, authority.1).await?,
        };
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        request.headers_mut().remove(header::PROXY_AUTHORIZATION);
        request.headers_mut().remove("proxy-connection");
        let near = upgrade::on(&mut request);
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.outbound.relays.spawn(join(
                near,
                upgrade::on(&mut response),
                self.account.clone(),
            ));
        }
        let mut kept = self.kept.lock();
        kept.retain(|_, sender| !sender.is_closed());
        if kept.len() < MAX_KEPT {
            kept.insert(authority, sender);
        }
        Ok(response.map(Either::Left))
    }

    /// The requests go through a relay like those of any other connection.
    async fn open(&self, host: &str, port: u16) -> io::Result<SendRequest<Incoming>> {
        let plan = self.connect(host, port).await?;
        let (near, mut far) = tokio::io::duplex(PIPE_BYTES);
        let (failed, failures) = mpsc::channel::<io::Result<Bytes>>(1);
        self.outbound.relays.spawn(async move {
            let account = plan.handler.account.clone();
            let _charge = account.charge(HYPER_BYTES);
            if let Err(error) = account.guard(pin!(relay::relay(&mut far, plan))).await {
                let _ = failed.try_send(Err(error));
            }
        });
        // The pipe itself can only end in good order, so the relay's failure is read after it.
        let (reader, writer) = tokio::io::split(near);
        let reader = reader.chain(StreamReader::new(ReceiverStream::new(failures)));
        let near = tokio::io::join(reader, writer);
        let mut builder = client::Builder::new();
        builder
            .preserve_header_case(true)
            .max_headers(MAX_HEADERS)
            .allow_obsolete_multiline_headers_in_responses(true);
        let (sender, connection) =
            builder.handshake(TokioIo::new(near)).await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Plan> {
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for destination in self.destinations(host, port).await? {
            outcome = Box::pin(self.outbound.connect(&destination, None, &self.account)).await;
            // The next address of a meshed name must not be its plaintext.
            if outcome.is_ok() || !matches!(destination, Destination::Outside(_)) {
                break;
            }
        }
        outcome
    }

    async fn destinations(&self, host: &str, port: u16) -> io::Result<Vec<Destination>> {
        let Names { capture, zones, aliases, .. } = &*self.names;
        for name in zones.candidates(host).into_iter().filter(|_| {
            host.parse::<IpAddr>().is_err() && !aliases.contains(&host.to_ascii_lowercase())
        }) {
            match capture.look_up(&name, Asker::Other) {
                Ok((_, service))
                    if name.host.as_ref().is_none_or(|pod| {
                        service.endpoints.values().any(|endpoint| is_named(endpoint, pod))
                    }) =>
                {
                    return Ok(vec![name.destination(port)]);
                }
                Err(Answer::Withheld | Answer::Unsure) => {
                    return Err(io::Error::other("the name has no address for now"));
                }
                Ok(_) | Err(_) => {}
            }
        }
        let is_this_port =
            |address: &SocketAddr| address.port() == ports::OUTBOUND && address.ip().is_loopback();
        let found = lookup_host((host, port)).await?;
        let addresses = Vec::from_iter(found.map(|address| address.ip().to_canonical()));
        // The proxy has made the lookup for the app, so the name counts as one of the pod's own.
        if let Ok(name) = host.parse() {
            capture
                .egress
                .note_lookup(Resolved { names: vec![name], addresses: addresses.clone() });
        }
        let mut destinations: Vec<_> = addresses
            .into_iter()
            .map(|ip| SocketAddr::new(ip, port))
            .filter(|address| !is_this_port(address))
            .filter_map(|address| capture.destination_of(address))
            .collect();
        destinations.sort_by_key(|destination| matches!(destination, Destination::Outside(_)));
        Ok(destinations)
    }
}

async fn carry(app: OnUpgrade, plan: Plan) -> Option<()> {
    let parts = app.await.ok()?.downcast::<TokioIo<TcpStream>>().ok()?;
    let mut app = Replay { first: parts.read_buf, stream: parts.io.into_inner() };
    let account = plan.handler.account.clone();
    let _socket = account.charge_socket(&app.stream);
    let carried = account.guard(pin!(relay::relay(&mut app, plan))).await;
    carried.inspect_err(|_| reset(app.stream)).ok()
}

async fn join(near: OnUpgrade, far: OnUpgrade, account: Account) -> Option<(u64, u64)> {
    let (near, far) = tokio::try_join!(near, far).ok()?;
    let mut near = TokioIo::new(near);
    let mut far = TokioIo::new(far);
    account.guard(pin!(tokio::io::copy_bidirectional(&mut near, &mut far))).await.ok()
}

fn reply(reply: LocalReply) -> Reply {
    reply.response().map(Either::Right)
}
