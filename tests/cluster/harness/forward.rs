//! A port of a pod, on loopback, and plain HTTP to such a port.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result};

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

impl Tenant {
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

/// The status and the body. HTTP/1.0 keeps the body in one piece.
pub fn get(address: &str, path: &str, headers: &[&str]) -> Result<(u16, String)> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the answer is not HTTP")?;
    Ok((head.split(' ').nth(1).context("it has no status")?.parse()?, body.to_owned()))
}
