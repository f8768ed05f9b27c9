//! The TLS of a shared dashboard, whose every request carries a visitor's token.

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_pki::tls::{ClientCertificate, Keyring};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{certificate, shared::SharedConfig};

const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 22;
const MAX_DISCARDED_BYTES: u64 = 64 * 1024;
const PLAINTEXT_REFUSAL: &str = "HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n\
    This dashboard speaks only HTTPS. Give the login proxy its https:// address: \
    a token that was sent here has crossed the network in the clear.\n";

pub struct Https {
    config: Arc<SharedConfig>,
    keyring: Arc<Keyring>,
    acceptor: TlsAcceptor,
}

impl Https {
    pub fn new(config: Arc<SharedConfig>) -> Arc<Self> {
        let keyring = Arc::<Keyring>::default();
        let acceptor = keyring.server_config(ClientCertificate::NotAsked, b"http/1.1").into();
        Arc::new(Self { config, keyring, acceptor })
    }

    pub async fn keep_certified(&self) -> ! {
        certificate::keep_certified(&self.config, &self.keyring).await
    }

    pub fn has_valid_certificate(&self) -> bool {
        let credential = self.keyring.credential.load();
        credential.as_ref().is_some_and(|own| SystemTime::now() < own.holder().not_after)
    }

    /// A client that speaks plain HTTP is told why it fails. Its request is never parsed.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let handshake = async {
            let mut first = [0];
            stream.peek(&mut first).await?;
            if first == [HANDSHAKE_RECORD] {
                return self.acceptor.accept(stream).await;
            }
            refuse_plaintext(stream).await?;
            Err(io::Error::other("the client does not speak TLS"))
        };
        timeout(HANDSHAKE_TIME_LIMIT, handshake).await?
    }
}

async fn refuse_plaintext(mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(PLAINTEXT_REFUSAL.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing a socket that has unread bytes resets it, and the client could lose the answer.
    tokio::io::copy(&mut stream.take(MAX_DISCARDED_BYTES), &mut tokio::io::sink()).await.map(drop)
}
