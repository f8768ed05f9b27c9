//! A pod of the sandbox, and the network as its app sees it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use borough_config::{Namespace, PodUid, ports};
use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use tokio::net::{TcpStream, UdpSocket};

use super::{CLUSTER_DOMAIN, PodSpec, Process};

const DNS_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Pod {
    pub name: String,
    pub uid: PodUid,
    pub namespace: Namespace,
    pub address: Ipv4Addr,
    pub spec: PodSpec,
    pub proxy: borough_proxy::Config,
}

impl Pod {
    /// Starts the proxy and, as the kubelet would, waits until it is ready.
    pub async fn start_proxy(&self) -> Result<Process> {
        let mut process = self.spawn_proxy()?;
        process.wait_until_ready(self.health_address()).await?;
        Ok(process)
    }

    pub fn spawn_proxy(&self) -> Result<Process> {
        let config = self.proxy.clone();
        Process::spawn(&self.name, async move |stop| {
            Ok(borough_proxy::run(config, async { drop(stop.await) }).await?)
        })
    }

    pub fn health_address(&self) -> SocketAddr {
        (self.address, ports::HEALTH).into()
    }

    /// The question that a resolver in this pod asks for `NAME`, `[POD.]NAME.NAMESPACE` or a peer's name.
    pub fn question(&self, service: &str, kind: RecordType) -> Result<Vec<u8>> {
        let name = Name::from_ascii(match service.matches('.').count() {
            1 | 2 => format!("{service}.svc.{CLUSTER_DOMAIN}."),
            _ => format!("{service}.{}.svc.{CLUSTER_DOMAIN}.", self.namespace),
        })?;
        Ok(Message::query().add_query(Query::query(name, kind)).to_vec()?)
    }

    pub async fn ask(&self, service: &str, kind: RecordType) -> Result<Message> {
        let socket = UdpSocket::bind((self.address, 0)).await?;
        socket.connect(self.proxy.dns_address).await?;
        socket.send(&self.question(service, kind)?).await?;
        let mut answer = Vec::with_capacity(512);
        tokio::time::timeout(DNS_TIME_LIMIT, socket.recv_buf(&mut answer)).await??;
        Ok(Message::from_vec(&answer)?)
    }

    pub async fn resolve(&self, service: &str) -> Result<std::net::IpAddr> {
        let answer = self.ask(service, RecordType::A).await?;
        let address = answer.answers.first().and_then(|record| record.data.ip_addr());
        address.with_context(|| {
            format!("{service} does not resolve: {}", answer.metadata.response_code)
        })
    }

    /// Connects to a Service by name.
    pub async fn connect(&self, service: &str, port: u16) -> Result<TcpStream> {
        let stream = TcpStream::connect((self.resolve(service).await?, port)).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
