//! The pod's name server: it answers for captured Services and forwards the rest unchanged.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::listen;
use borough_config::{PEER_ZONE, ServiceKey};
use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use super::{Answer, Capture, resolv::Resolv};
use crate::Config;

const TTL_SECONDS: u32 = 5;
const MAX_DATAGRAM: usize = 4096;
/// Forwarded queries and TCP connections under way. Past this they are dropped, and resolvers retry.
const MAX_PENDING: usize = 512;
const FORWARD_TIME_LIMIT: Duration = Duration::from_secs(2);
const TCP_IDLE_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Server {
    udp: Arc<UdpSocket>,
    tcp: TcpListener,
    resolver: Arc<Resolver>,
}

struct Resolver {
    capture: Arc<Capture>,
    /// `svc.<cluster domain>`.
    zone: Name,
    /// The pod's search path.
    search: Vec<Name>,
    upstreams: Vec<SocketAddr>,
}

impl Server {
    pub(crate) async fn bind(config: &Config, capture: Arc<Capture>) -> io::Result<Self> {
        let tcp = listen::bind(config.dns_address)?;
        let udp = Arc::new(UdpSocket::bind(config.dns_address).await?);
        let Resolv { nameservers, cluster_domain, search } = Resolv::take_over(config)?;
        let zone = Name::from_ascii(format!("svc.{cluster_domain}.")).map_err(io::Error::other)?;
        let search = search
            .iter()
            .filter_map(|domain| Name::from_ascii(format!("{domain}.")).ok())
            .collect();
        let upstreams =
            nameservers.into_iter().map(|server| (server, config.nameserver_port).into()).collect();
        Ok(Self { udp, tcp, resolver: Arc::new(Resolver { capture, zone, search, upstreams }) })
    }

    pub(crate) async fn serve(self) -> ! {
        let pending = Arc::new(Semaphore::new(MAX_PENDING));
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            let (udp, resolver) = (self.udp.clone(), self.resolver.clone());
            tokio::select! {
                received = self.udp.recv_from(&mut buffer) => {
                    let Ok((length, client)) = received else { continue };
                    if let Some(answer) = resolver.own_answer(&buffer[..length]) {
                        let _ = udp.send_to(&answer, client).await;
                    } else if let Ok(permit) = pending.clone().try_acquire_owned() {
                        let query = buffer[..length].to_vec();
                        tokio::spawn(async move {
                            if let Some(answer) = resolver.forward(&query, ask_by_udp).await {
                                let _ = udp.send_to(&answer, client).await;
                            }
                            drop(permit);
                        });
                    }
                }
                (stream, _) = listen::accept(&self.tcp) => if let Ok(permit) = pending.clone().try_acquire_owned() {
                    tokio::spawn(async move {
                        let _ = resolver.serve_stream(stream).await;
                        drop(permit);
                    });
                },
            }
        }
    }
}

impl Resolver {
    /// `None` for what the cluster's DNS should answer, which includes all that cannot be parsed.
    fn own_answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        let [question] = &query.queries[..] else { return None };
        let is_address_query = query.metadata.message_type == MessageType::Query
            && query.metadata.op_code == OpCode::Query
            && question.query_class == DNSClass::IN
            && question.query_type.is_ip_addr();
        let service =
            service_key(&question.name, &self.zone, &self.search).filter(|_| is_address_query)?;
        match self.capture.answer(&service) {
            Answer::Real => None,
            Answer::Withheld => reply(&query, ResponseCode::ServFail, None),
            Answer::Loopback(address) => {
                // AAAA gets an empty success: after NXDOMAIN some resolvers drop the A answer too.
                let record = Record::from_rdata(
                    question.name.clone(),
                    TTL_SECONDS,
                    RData::A(address.into()),
                );
                reply(
                    &query,
                    ResponseCode::NoError,
                    Some(record).filter(|_| question.query_type == RecordType::A),
                )
            }
        }
    }

    async fn forward<F>(
        &self,
        query: &[u8],
        ask: impl Fn(SocketAddr, Vec<u8>) -> F,
    ) -> Option<Vec<u8>>
    where
        F: Future<Output = io::Result<Vec<u8>>>,
    {
        for &upstream in &self.upstreams {
            if let Ok(Ok(answer)) = timeout(FORWARD_TIME_LIMIT, ask(upstream, query.to_vec())).await
            {
                return Some(answer);
            }
        }
        reply(&Message::from_vec(query).ok()?, ResponseCode::ServFail, None)
    }

    async fn serve_stream(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let query = timeout(TCP_IDLE_LIMIT, read_message(&mut stream)).await??;
            let answer = match self.own_answer(&query) {
                Some(answer) => answer,
                None => self.forward(&query, ask_by_tcp).await.ok_or(io::ErrorKind::InvalidData)?,
            };
            timeout(TCP_IDLE_LIMIT, write_message(&mut stream, &answer)).await??;
        }
    }
}

/// The key of the Service that a name stands for: `<name>.<namespace>.svc.<cluster domain>`, or
/// `<name>.<namespace>.<peer>.borough`. A resolver also tries the latter under each suffix of its
/// search path, where a wildcard must not answer it.
fn service_key(name: &Name, zone: &Name, search: &[Name]) -> Option<String> {
    let labels: Vec<_> =
        name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
    let labels: Vec<_> = labels.iter().map(String::as_str).collect();
    let follows = |count: usize, suffix: &Name| {
        suffix.zone_of(name) && labels.len() == count + suffix.iter().len()
    };
    let (name, namespace, peer) = match labels[..] {
        _ if labels.iter().any(|label| label.contains(['/', '@'])) => return None,
        [name, namespace, ..] if follows(2, zone) => (name, namespace, None),
        [name, namespace, peer, PEER_ZONE, ..]
            if labels.len() == 4 || search.iter().any(|suffix| follows(4, suffix)) =>
        {
            (name, namespace, Some(peer))
        }
        _ => return None,
    };
    Some(ServiceKey { namespace, name, peer }.to_string())
}

fn reply(query: &Message, code: ResponseCode, record: Option<Record>) -> Option<Vec<u8>> {
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.response_code = code;
    reply.metadata.authoritative = code == ResponseCode::NoError;
    reply.metadata.recursion_available = true;
    reply.add_queries(query.queries.clone()).add_answers(record).to_vec().ok()
}

/// From a port of its own, so that answers cannot be mixed up.
async fn ask_by_udp(upstream: SocketAddr, query: Vec<u8>) -> io::Result<Vec<u8>> {
    let any: IpAddr = if upstream.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(upstream).await?;
    socket.send(&query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn ask_by_tcp(upstream: SocketAddr, query: Vec<u8>) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(upstream).await?;
    write_message(&mut stream, &query).await?;
    read_message(&mut stream).await
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_has_its_usual_name_and_a_peers_service_has_its_own() {
        let parse = |name| Name::from_ascii(name).unwrap();
        let key = |name| {
            service_key(&parse(name), &parse("svc.k8s."), &["shop.svc.k8s.", "corp."].map(parse))
        };
        assert_eq!(key("API.bank.svc.k8s.").unwrap(), "bank/api");
        for name in [
            "api.bank.east.borough.",
            "api.bank.east.borough.shop.svc.k8s.",
            "api.bank.east.borough.corp.",
        ] {
            assert_eq!(key(name).unwrap(), "bank/api@east");
        }
        for other in
            ["api.bank.", "api.bank.east.borough.example.", "db-0.db.borough.svc.k8s.", "svc.k8s."]
        {
            assert_eq!(key(other), None);
        }
    }
}
