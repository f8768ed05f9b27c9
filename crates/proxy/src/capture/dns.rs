//! The pod's name server: it answers for captured Services and forwards the rest unchanged.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::listen;
use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use super::{Answer, Capture, names::Names, resolv::Resolv};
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
    names: Arc<Names>,
    has_ipv4: bool,
    upstreams: Vec<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

impl Server {
    pub(crate) async fn bind(config: &Config, capture: Arc<Capture>) -> io::Result<Self> {
        let tcp = listen::bind(config.dns_address)?;
        let udp = Arc::new(UdpSocket::bind(config.dns_address).await?);
        let resolv = Resolv::take_over(config)?;
        let upstreams = resolv
            .nameservers
            .iter()
            .map(|&server| (server, config.nameserver_port).into())
            .collect();
        let has_ipv4 = capture.mesh.pod_ips().any(|ip| ip.is_ipv4());
        let names = Arc::new(Names::new(capture, &resolv)?);
        Ok(Self { udp, tcp, resolver: Arc::new(Resolver { names, has_ipv4, upstreams }) })
    }

    pub(crate) fn names(&self) -> Arc<Names> {
        self.resolver.names.clone()
    }

    pub(crate) async fn serve(self) -> ! {
        let pending = Arc::new(Semaphore::new(MAX_PENDING));
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            let (udp, resolver) = (self.udp.clone(), self.resolver.clone());
            tokio::select! {
                received = self.udp.recv_from(&mut buffer) => {
                    let Ok((length, client)) = received else { continue };
                    if let Some(answer) = resolver.own_answer(&buffer[..length], Transport::Udp) {
                        let _ = udp.send_to(&answer, client).await;
                    } else if let Ok(permit) = pending.clone().try_acquire_owned() {
                        let query = buffer[..length].to_vec();
                        tokio::spawn(async move {
                            if let Some(answer) = resolver.forward(&query, Transport::Udp).await {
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
    fn own_answer(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        self.answer_for(&query, &address_question(&query)?.name, Vec::new(), transport)
    }

    /// An ExternalName, or any other alias, of a meshed name leads to where that name does.
    fn own_answer_by_alias(
        &self,
        query: &[u8],
        answer: &[u8],
        transport: Transport,
    ) -> Option<Vec<u8>> {
        let (query, mut aliases) =
            (Message::from_vec(query).ok()?, Message::from_vec(answer).ok()?.answers);
        aliases.retain(|record| record.record_type() == RecordType::CNAME);
        let RData::CNAME(name) = aliases.last()?.data.clone() else { return None };
        self.answer_for(&query, &name, aliases, transport)
    }

    fn answer_for(
        &self,
        query: &Message,
        name: &Name,
        mut records: Vec<Record>,
        transport: Transport,
    ) -> Option<Vec<u8>> {
        let kind = address_question(query)?.query_type;
        let code = match self.names.capture.answer(&self.names.zones.meshed(name)?) {
            Answer::Real => return None,
            Answer::Withheld => ResponseCode::ServFail,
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

    async fn forward(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        for &upstream in &self.upstreams {
            let asked = async {
                match transport {
                    Transport::Udp => ask_by_udp(upstream, query).await,
                    Transport::Tcp => ask_by_tcp(upstream, query).await,
                }
            };
            if let Ok(Ok(answer)) = timeout(FORWARD_TIME_LIMIT, asked).await {
                return self.own_answer_by_alias(query, &answer, transport).or(Some(answer));
            }
        }
        reply(&Message::from_vec(query).ok()?, ResponseCode::ServFail, Vec::new(), transport)
    }

    async fn serve_stream(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let query = timeout(TCP_IDLE_LIMIT, read_message(&mut stream)).await??;
            let answer = match self.own_answer(&query, Transport::Tcp) {
                Some(answer) => answer,
                None => {
                    self.forward(&query, Transport::Tcp).await.ok_or(io::ErrorKind::InvalidData)?
                }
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

/// From a port of its own, so that answers cannot be mixed up.
async fn ask_by_udp(upstream: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr = if upstream.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(upstream).await?;
    socket.send(query).await?;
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
