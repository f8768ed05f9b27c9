//! The pod's name server: it answers for captured Services and forwards the rest unchanged.

mod datagrams;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::listen;
use borough_takeover::{lookups::Resolved, marks, upstream_dns};
use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    task::JoinSet,
    time::timeout,
};

use super::{Answer, Asker, Capture, names::Names, resolv::Resolv};
use crate::config::Config;

const TTL_SECONDS: u32 = 5;
const MAX_DATAGRAM: usize = 4096;
/// Forwarded queries and TCP connections under way. Past this they are dropped, and resolvers retry.
const MAX_PENDING: usize = 512;
/// After this the next name server is asked too, and the first answer counts.
const FAILOVER_TIME: Duration = Duration::from_secs(2);
const MAX_PATIENCE: Duration = Duration::from_secs(60);
const TCP_IDLE_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Server {
    udp: Arc<UdpSocket>,
    tcp: TcpListener,
    resolver: Arc<Resolver>,
}

struct Resolver {
    names: Arc<Names>,
    has_ipv4: bool,
    patience: Duration,
}

#[derive(Clone, Copy)]
struct Lookup {
    asker: Asker,
    transport: Transport,
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

impl Server {
    pub(crate) fn bind(config: &Config, capture: Arc<Capture>) -> io::Result<Self> {
        let tcp = listen::bind(config.dns_address)?;
        let udp = Arc::new(datagrams::bind(config.dns_address)?);
        let resolv = Resolv::take_over(config)?;
        let patience = resolv.patience.clamp(FAILOVER_TIME, MAX_PATIENCE);
        let has_ipv4 = config.pod_ips().any(|ip| ip.is_ipv4());
        let names = Arc::new(Names::new(capture, &resolv)?);
        names.capture.egress.exempt_nameservers(&names.nameservers);
        Ok(Self { udp, tcp, resolver: Arc::new(Resolver { names, has_ipv4, patience }) })
    }

    pub(crate) fn names(&self) -> Arc<Names> {
        self.resolver.names.clone()
    }

    pub(crate) async fn serve(self) -> ! {
        let pending = Arc::new(Semaphore::new(MAX_PENDING));
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            let udp = self.udp.clone();
            let resolver = self.resolver.clone();
            tokio::select! {
                received = datagrams::receive(&self.udp, &mut buffer) => {
                    let Ok((length, client, asker)) = received else { continue };
                    let lookup = Lookup { asker, transport: Transport::Udp };
                    if let Some(answer) = resolver.own_answer(&buffer[..length], lookup) {
                        let _ = udp.send_to(&answer, client).await;
                    } else if let Ok(permit) = pending.clone().try_acquire_owned() {
                        let query = buffer[..length].to_vec();
                        tokio::spawn(async move {
                            if let Some(answer) = resolver.forward(&query, lookup).await {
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
    fn own_answer(&self, query: &[u8], lookup: Lookup) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        self.answer_for(&query, &address_question(&query)?.name, None, lookup)
    }

    /// What to say in place of the cluster's answer. An ExternalName, or any other alias, of a meshed
    /// name leads to where that name does.
    fn correction(&self, query: &[u8], answer: &[u8], lookup: Lookup) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        let answer = Message::from_vec(answer).ok()?;
        let target = answer.answers.iter().rev().find_map(|record| match &record.data {
            RData::CNAME(name) => Some(&name.0),
            _ => None,
        });
        self.answer_for(
            &query,
            target.unwrap_or(&address_question(&query)?.name),
            Some(&answer),
            lookup,
        )
    }

    fn answer_for(
        &self,
        query: &Message,
        name: &Name,
        clusters: Option<&Message>,
        Lookup { asker, transport }: Lookup,
    ) -> Option<Vec<u8>> {
        let kind = address_question(query)?.query_type;
        let mut records = clusters.map(|answer| answer.answers.clone()).unwrap_or_default();
        records.retain(|record| record.record_type() == RecordType::CNAME);
        let capture = &self.names.capture;
        let meshed = self.names.zones.meshed(name)?;
        let code = match capture.answer(&meshed, asker) {
            Answer::Real => return None,
            // musl ends its search at a failure, so a name that does not exist must be said not to.
            Answer::Unsure
                if !clusters.is_some_and(|answer| capture.withholds(&meshed.service, answer)) =>
            {
                return None;
            }
            Answer::Unsure | Answer::Withheld => ResponseCode::ServFail,
            Answer::Missing => ResponseCode::NXDomain,
            Answer::Addresses(addresses) => {
                // The other kind gets an empty success: after NXDOMAIN some resolvers drop both answers.
                let data = addresses.into_iter().filter_map(|address| match (address, kind) {
                    (IpAddr::V4(ip), RecordType::A) => Some(RData::A(ip.into())),
                    (IpAddr::V6(ip), RecordType::AAAA) => Some(RData::AAAA(ip.into())),
                    // In a pod with no IPv4, many resolvers ask for nothing else.
                    (IpAddr::V4(ip), _) if !self.has_ipv4 => {
                        Some(RData::AAAA(ip.to_ipv6_mapped().into()))
                    }
                    _ => None,
                });
                records
                    .extend(data.map(|data| Record::from_rdata(name.clone(), TTL_SECONDS, data)));
                ResponseCode::NoError
            }
        };
        reply(query, code, records, transport)
    }

    async fn forward(&self, query: &[u8], lookup: Lookup) -> Option<Vec<u8>> {
        match timeout(self.patience, self.first_answer(query, lookup.transport)).await {
            Ok(Some(answer)) => {
                let answer = self.correction(query, &answer, lookup).unwrap_or(answer);
                self.note(&answer);
                Some(answer)
            }
            _ => {
                let query = Message::from_vec(query).ok()?;
                reply(&query, ResponseCode::ServFail, Vec::new(), lookup.transport)
            }
        }
    }

    /// An Egress knows a host's name only from the answers that the pod gets.
    fn note(&self, answer: &[u8]) {
        if let Some(resolved) = Message::from_vec(answer).ok().as_ref().and_then(Resolved::of) {
            self.names.capture.egress.note_lookup(resolved);
        }
    }

    async fn first_answer(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let mut asking = JoinSet::new();
        for &upstream in &self.names.nameservers {
            let query = query.to_vec();
            asking.spawn(async move {
                match transport {
                    Transport::Udp => ask_by_udp(upstream, &query).await,
                    Transport::Tcp => ask_by_tcp(upstream, &query).await,
                }
            });
            if let Ok(Some(Ok(Ok(answer)))) = timeout(FAILOVER_TIME, asking.join_next()).await {
                return Some(answer);
            }
        }
        loop {
            if let Ok(Ok(answer)) = asking.join_next().await? {
                return Some(answer);
            }
        }
    }

    async fn serve_stream(&self, mut stream: TcpStream) -> io::Result<()> {
        let is_launched = stream.peer_addr()?.ip() == marks::LAUNCHER_ADDRESS;
        let asker = if is_launched { Asker::Launched } else { Asker::Other };
        let lookup = Lookup { asker, transport: Transport::Tcp };
        loop {
            let query = timeout(TCP_IDLE_LIMIT, read_message(&mut stream)).await??;
            let answer = match self.own_answer(&query, lookup) {
                Some(answer) => answer,
                None => self.forward(&query, lookup).await.ok_or(io::ErrorKind::InvalidData)?,
            };
            timeout(TCP_IDLE_LIMIT, write_message(&mut stream, &answer)).await??;
        }
    }
}

fn address_question(query: &Message) -> Option<&Query> {
    let [question] = &query.queries[..] else { return None };
    let is_query = query.metadata.message_type == MessageType::Query
        && query.metadata.op_code == OpCode::Query;
    (is_query && question.query_class == DNSClass::IN && question.query_type.is_ip_addr())
        .then_some(question)
}

fn reply(
    query: &Message,
    code: ResponseCode,
    records: Vec<Record>,
    transport: Transport,
) -> Option<Vec<u8>> {
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.response_code = code;
    reply.metadata.authoritative = code == ResponseCode::NoError;
    reply.metadata.recursion_available = true;
    reply.add_queries(query.queries.clone()).add_answers(records);
    // As many as fit, for a resolver that cannot ask again over TCP.
    loop {
        let bytes = reply.to_vec().ok()?;
        if transport == Transport::Tcp
            || bytes.len() <= query.max_payload().into()
            || reply.answers.pop().is_none()
        {
            return Some(bytes);
        }
        reply.metadata.truncation = true;
    }
}

async fn ask_by_udp(upstream: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = upstream_dns::send(upstream, query)?;
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn ask_by_tcp(upstream: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(upstream).await?;
    write_message(&mut stream, query).await?;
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
