//! A port of a pod, on loopback, and HTTP to such a port.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::Arc,
};

use anyhow::{Context, Result};
use borough_config::ports;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{
    command::Running,
    tenant::Tenant,
    wait::{PATIENCE, eventually},
};

/// kubectl ends a port-forward at the first reset, so do not share one between clients.
pub struct Forward {
    pub address: String,
    _kubectl: Running,
}

/// The way to a shared dashboard that a login proxy has.
pub struct DashboardLink {
    pub forward: Forward,
    service: String,
    config: Arc<ClientConfig>,
}

pub type Https = StreamOwned<ClientConnection, TcpStream>;

impl DashboardLink {
    /// Verifies the dashboard by the plane's roots, and by the name of its Service.
    pub fn connect(&self) -> Result<Https> {
        let name = self.service.clone().try_into()?;
        let connection = ClientConnection::new(self.config.clone(), name)?;
        Ok(StreamOwned::new(connection, dial(&self.forward.address)?))
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Result<(u16, String)> {
        exchange(self.connect()?, path, headers)
    }
}

impl Tenant {
    #[track_caller]
    pub fn dashboard(&self) -> DashboardLink {
        let mut roots = RootCertStore::empty();
        for root in CertificateDer::pem_slice_iter(self.roots().as_bytes()) {
            roots.add(root.unwrap()).unwrap();
        }
        #[expect(deprecated, reason = "ring is the one backend")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let config = builder.with_root_certificates(roots).with_no_client_auth();
        DashboardLink {
            forward: self.forward("service/borough-main-dashboard", ports::DASHBOARD),
            service: format!("borough-main-dashboard.{}.svc", self.namespace),
            config: Arc::new(config),
        }
    }

    #[track_caller]
    pub fn forward(&self, resource: &str, port: u16) -> Forward {
        let kubectl = self
            .admin
            .kubectl(&format!("port-forward --address 127.0.0.1 {resource} :{port}"))
            .spawn();
        let address = eventually("kubectl forwards a port", || {
            let said = kubectl.stdout();
            let address =
                said.strip_prefix("Forwarding from ").and_then(|rest| rest.split_once(" ->"));
            Ok(address.with_context(|| kubectl.to_string())?.0.to_owned())
        });
        Forward { address, _kubectl: kubectl }
    }
}

/// The status and the body, in plain HTTP.
pub fn get(address: &str, path: &str, headers: &[&str]) -> Result<(u16, String)> {
    exchange(dial(address)?, path, headers)
}

fn dial(address: &str) -> Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// HTTP/1.0 keeps the body in one piece.
fn exchange(mut stream: impl Read + Write, path: &str, headers: &[&str]) -> Result<(u16, String)> {
    let mut response = String::new();
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the answer is not HTTP")?;
    Ok((head.split(' ').nth(1).context("it has no status")?.parse()?, body.to_owned()))
}
