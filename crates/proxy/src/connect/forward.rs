//! `--forward`: a local port that leads to a Service, for this user's programs only.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    process::{Command, Stdio},
    str::FromStr,
    sync::Arc,
};

use borough_api::listen;
use tokio::net::{TcpListener, TcpStream};

use super::names::Names;
use crate::{
    io::reset,
    kernel::sockets,
    outbound::Outbound,
    view::{Destination, SharedView},
};

/// Written `[LOCAL_PORT:]NAME:PORT`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Forward {
    /// 0 stands for any that is free.
    pub local_port: u16,
    pub name: String,
    pub port: u16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const RULE: &str = "write [LOCAL_PORT:]NAME:PORT, such as 8080:api:80";
        let (local_port, name, port) = match text.split(':').collect::<Vec<_>>()[..] {
            [name, port] => (port, name, port),
            [local_port, name, port] => (local_port, name, port),
            _ => return Err(RULE),
        };
        match (local_port.parse(), port.parse()) {
            (Ok(local_port), Ok(port @ 1..)) if !name.is_empty() => {
                Ok(Self { local_port, name: name.to_owned(), port })
            }
            _ => Err(RULE),
        }
    }
}

impl Forward {
    pub(super) fn destination(&self, names: &Names, view: &SharedView) -> io::Result<Destination> {
        let Self { name, port, .. } = self;
        let destination = names.by_name(name, *port).ok_or_else(|| {
            io::Error::other(format!("no meshed Service, nor a pod of one, is named {name:?}"))
        })?;
        let view = view.load_full().unwrap_or_default();
        if let Some(service) = view.catalog.get(destination.service())
            && !service.spec.headless
            && !service.spec.ports.contains(&u32::from(*port))
        {
            let ports = &service.spec.ports;
            return Err(io::Error::other(format!("{name} has no TCP port {port}, only {ports:?}")));
        }
        Ok(destination)
    }

    pub(super) fn bind(&self) -> io::Result<TcpListener> {
        let Self { local_port, name, port } = self;
        listen::bind((Ipv4Addr::LOCALHOST, *local_port).into()).map_err(|error| {
            io::Error::other(format!("{error}. Name another, as in --forward 0:{name}:{port}"))
        })
    }
}

pub(super) async fn serve(
    listener: TcpListener,
    destination: Destination,
    outbound: Arc<Outbound>,
) {
    loop {
        let (stream, caller) = listen::accept(&listener).await;
        match is_from_own_user(&stream, caller).await {
            Ok(true) => outbound.spawn(stream, destination.clone()),
            Ok(false) => {
                tracing::warn!(%caller, "refusing a connection that is not this user's");
                reset(stream);
            }
            Err(error) => {
                tracing::warn!(%caller, %error, "refusing a connection whose user is not known");
                reset(stream);
            }
        }
    }
}

/// Every user of a machine can dial its loopback ports, and would get the session's identity.
async fn is_from_own_user(stream: &TcpStream, caller: SocketAddr) -> io::Result<bool> {
    let called = stream.local_addr()?;
    let user = rustix::process::geteuid().as_raw();
    let look = move || {
        if cfg!(target_os = "linux") {
            Ok(sockets::owner_of(caller, called)? == Some(user))
        } else {
            is_listed_by_lsof(user, caller, called)
        }
    };
    tokio::task::spawn_blocking(look).await?
}

/// macOS has no call that gives the owner of a TCP socket, but every Mac has this program.
fn is_listed_by_lsof(user: u32, caller: SocketAddr, called: SocketAddr) -> io::Result<bool> {
    let mut command = Command::new("/usr/sbin/lsof");
    command.args(["-nP", "-a", "-Fn", "-u", &user.to_string()]);
    let listing = command.arg(format!("-iTCP:{}", caller.port())).stdin(Stdio::null()).output()?;
    let wanted = format!("n{caller}->{called}");
    Ok(String::from_utf8_lossy(&listing.stdout).lines().any(|line| line == wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_port_is_the_services_unless_it_is_given() {
        let local_port = |text: &str| text.parse::<Forward>().unwrap().local_port;
        assert_eq!(["db:5432", "8080:api.bank:80", "0:api:80"].map(local_port), [5432, 8080, 0]);
    }

    #[test]
    fn a_forward_that_lacks_a_part_or_has_a_bad_port_is_refused() {
        for text in ["", "api", ":80", "api:0", "api:65536", "x:api:80", "0.0.0.0:1:api:80"] {
            assert!(text.parse::<Forward>().is_err(), "{text}");
        }
    }

    /// A socket that is closed may show as root's, whoever made it.
    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_connection_counts_as_this_users_only_while_its_caller_holds_it() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (stream, caller) = listener.accept().await.unwrap();
        assert!(is_from_own_user(&stream, caller).await.unwrap());
        drop(client);
        assert!(!is_from_own_user(&stream, caller).await.unwrap());
    }
}
