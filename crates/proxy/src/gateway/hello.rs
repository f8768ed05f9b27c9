//! Reads a ClientHello before TLS may answer it, so that a stranger is sent no byte.

use std::io;

use borough_api::gateway::Protocol;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Borough's own are under 2 KiB, most of which is the hybrid key share.
pub(super) const MAX_HELLO_BYTES: usize = 8 * 1024;

/// Returns the protocol that is asked for and all bytes that were read, if the hello has a knock.
pub(super) async fn read(
    socket: &mut (impl AsyncRead + Unpin),
    knocks: &[String],
) -> io::Result<(Protocol, Vec<u8>)> {
    let mut acceptor = Acceptor::default();
    let mut bytes = Vec::with_capacity(2048);
    let mut parsed = 0;
    let accepted = loop {
        if parsed == bytes.len() {
            let room = MAX_HELLO_BYTES - bytes.len();
            if room == 0 {
                return Err(io::Error::other("the ClientHello is too long"));
            }
            if (&mut *socket).take(room as u64).read_buf(&mut bytes).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        parsed += acceptor.read_tls(&mut &bytes[parsed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            break accepted;
        }
    };
    let hello = accepted.client_hello();
    let offered = Vec::from_iter(hello.alpn().into_iter().flatten());
    let has_knocked = knocks.iter().any(|knock| offered.contains(&knock.as_bytes()));
    match Protocol::ALL.into_iter().find(|protocol| offered.contains(&protocol.alpn())) {
        Some(protocol) if has_knocked => Ok((protocol, bytes)),
        _ => Err(io::Error::other("the ClientHello has no knock, or no protocol of a gateway")),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use borough_pki::tls::{self, Expected};
    use rustls::ClientConnection;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    fn hello(protocol: Protocol, knock: &str) -> Vec<u8> {
        let gateway = Expected::gateway("a.borough".parse().unwrap(), None);
        let config = protocol.client_config(&Arc::default(), gateway, &["bk/old", knock]);
        let mut client =
            ClientConnection::new(Arc::new(config), tls::unused_server_name()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    async fn refusal(mut bytes: &[u8]) -> String {
        read(&mut bytes, &["bk/1".into()]).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_hello_with_a_knock_is_kept_whole_however_it_is_split() {
        for protocol in Protocol::ALL {
            let sent = hello(protocol, "bk/1");
            let (mut client, mut server) = duplex(7);
            let knocks = ["bk/1".to_owned()];
            let (written, read) = tokio::join!(client.write_all(&sent), read(&mut server, &knocks));
            written.unwrap();
            assert_eq!(read.unwrap(), (protocol, sent));
        }
    }

    #[tokio::test]
    async fn a_hello_with_another_knock_is_refused() {
        let refusal = refusal(&hello(Protocol::Link, "bk/2")).await;
        assert!(refusal.contains("no knock"), "{refusal}");
    }

    #[tokio::test]
    async fn a_hello_that_never_ends_is_refused_at_the_limit() {
        let endless =
            [&b"\x16\x03\x01\0\x04\x01\0\xff\xff"[..], &b"\x16\x03\x01\0\x01\0".repeat(9000)];
        assert_eq!(refusal(&endless.concat()).await, "the ClientHello is too long");
    }
}
