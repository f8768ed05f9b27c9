//! Dials a proxy or a plane from inside a pod, with the certificate that this pod can get.

use std::{
    io::{self, Read, Write},
    mem,
    process::Child,
    sync::Arc,
    time::SystemTime,
};

use borough_config::{TrustRecord, ports};
use borough_pki::{
    Credential, PendingKey, Trust,
    tls::{self, Expected, Keyring},
};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, StreamOwned};

use super::{
    grpc::{self, Call},
    tenant::{Tenant, text},
};

/// A tenant, and the name of one of its apps.
pub type End<'a> = (&'a Tenant, &'a str);

/// Asks for `port` of the server's pod, and returns the proxy's verdict, where 0 accepts.
pub fn open_tunnel(caller: End<'_>, (owner, server): End<'_>, port: u16) -> io::Result<u8> {
    let pod_uid = Some(text(&owner.pod(server)["metadata"]["uid"]).parse().unwrap());
    let expected = Expected { id: owner.spiffe_id(server).parse().unwrap(), pod_uid };
    let config = keyring(caller, owner).client_config(expected, tls::TUNNEL);
    let no_service = [0];
    let open = [&port.to_be_bytes()[..], &no_service].concat();
    first_byte(caller, config, (&owner.pod_ip(server), ports::TUNNEL), &open)
}

/// Succeeds if the plane starts to speak HTTP/2 on its control port.
pub fn open_control(caller: End<'_>, owner: &Tenant) -> io::Result<()> {
    let expected = Expected::plane(owner.trust_domain().parse().unwrap());
    let config = keyring(caller, owner).client_config(expected, tls::H2);
    let host = format!("borough-main.{}.svc", owner.namespace);
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    first_byte(caller, config, (&host, ports::CONTROL), preface).map(drop)
}

/// Whether the server turned the handshake down, as opposed to any other failure.
pub fn is_alert(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::AlertReceived(_)))
}

/// A port-forward would not do: it reaches loopback, and a proxy listens on its pod's address.
fn first_byte(
    (tenant, app): End<'_>,
    config: Arc<ClientConfig>,
    (host, port): (&str, u16),
    request: &[u8],
) -> io::Result<u8> {
    let nc = format!("exec -i deploy/{app} -c app -- timeout 30 nc {host} {port}");
    let mut stream = StreamOwned::new(
        ClientConnection::new(config, tls::unused_server_name()).unwrap(),
        Pipe { child: tenant.admin.kubectl(&nc).spawn_piped(), unsent: Vec::new() },
    );
    stream.write_all(request)?;
    let mut answer = [0];
    stream.read_exact(&mut answer)?;
    Ok(answer[0])
}

fn keyring((tenant, app): End<'_>, trusted: &Tenant) -> Arc<Keyring> {
    let keyring = Keyring::anonymous(trust(trusted));
    keyring.credential.store(Some(Arc::new(credential(tenant, app))));
    keyring
}

fn credential(tenant: &Tenant, app: &str) -> Credential {
    let (key, token) =
        (PendingKey::generate().unwrap(), tenant.pod_token(app, &tenant.audience("identity")));
    let answer = Call::certify(tenant, key.csr()).token(&token).answer().unwrap();
    let chain = grpc::chain(&answer).into_iter().map(Into::into).collect();
    key.certified(chain, &trust(tenant), SystemTime::now()).unwrap()
}

fn trust(tenant: &Tenant) -> Trust {
    let map = tenant.admin.get(&format!("configmap {}", tenant.object("trust")));
    let record = TrustRecord::read(|key| map["data"][key].as_str().map(str::to_owned)).unwrap();
    Trust::of_record(&record, [tenant.namespace.parse().unwrap()]).unwrap()
}

/// Sends each flight in one piece, as nc would die of a write after the refusal and not pass it on.
struct Pipe {
    child: Child,
    unsent: Vec<u8>,
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.child.stdin.as_mut().unwrap().write_all(&mem::take(&mut self.unsent))?;
        self.child.stdout.as_mut().unwrap().read(buffer)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.unsent.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
