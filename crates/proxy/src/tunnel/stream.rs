//! A socket under rustls, with [borrowed](crate::io::buffers) buffers.
//!
//! tokio-rustls would read no more than 4 KiB in one system call, and copy each byte once more. The end
//! of the socket is a plain end here: the tunnel's own frames say whether a connection was whole.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustls::{
    ClientConfig, CommonState, ServerConfig,
    client::UnbufferedClientConnection,
    pki_types::ServerName,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::io::poll_read_buf;

use super::outgoing::Outgoing;
use crate::io::buffers;

/// What a tunnel can run over. The defaults suit any stream that needs no flush, and a TCP socket
/// overrides them to save work.
pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {
    /// Pending only if a read would be, so that no buffer is borrowed for it.
    fn poll_readable(&self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Writes what it can without waiting, and returns how much that was.
    fn write_now(&self, _: &[u8]) -> usize {
        0
    }

    /// Ready once the path that it takes is about to close. Only a gateway says so.
    fn poll_draining(&self, _: &Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

impl Transport for TcpStream {
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_read_ready(cx)
    }

    fn write_now(&self, bytes: &[u8]) -> usize {
        self.try_write(bytes).unwrap_or(0)
    }
}

pub(super) struct TlsStream {
    pub(super) socket: Box<dyn Transport>,
    engine: Engine,
    /// Bytes from the socket that do not make a whole record or message yet.
    incoming: Vec<u8>,
    /// The plaintext that came with the end of the handshake.
    early: Vec<u8>,
    queues: Queues,
    /// The first error. rustls does not return every kind of error again on later calls.
    failure: Option<Box<rustls::Error>>,
}

enum Engine {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

#[derive(Default)]
struct Queues {
    outgoing: Outgoing,
    has_ended: bool,
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]);

impl TlsStream {
    pub(super) async fn connect(
        socket: Box<dyn Transport>,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
    ) -> io::Result<Self> {
        let engine = UnbufferedClientConnection::new(config, name).map_err(io::Error::other)?;
        Self::handshake(socket, Vec::new(), Engine::Client(engine)).await
    }

    /// `first` has been read from the socket already.
    pub(super) async fn accept(
        socket: Box<dyn Transport>,
        first: Vec<u8>,
        config: Arc<ServerConfig>,
    ) -> io::Result<Self> {
        let engine = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
        Self::handshake(socket, first, Engine::Server(engine)).await
    }

    pub(super) fn state(&self) -> &CommonState {
        match &self.engine {
            Engine::Client(engine) => engine,
            Engine::Server(engine) => engine,
        }
    }

    /// Gives `sink` what one read brings, and has the task polled again when there is more. False
    /// once the far end has closed.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<bool> {
        let mut taken = Ok(());
        if !self.early.is_empty() {
            taken = sink(&std::mem::take(&mut self.early));
        }
        let read = self.poll_receive(cx, &mut |bytes| {
            if taken.is_ok() {
                taken = sink(bytes);
            }
        })?;
        if read.is_ready() && self.socket.poll_readable(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        taken.and(self.check()).map(|()| !self.queues.has_ended)
    }

    /// Encrypts `plaintext`, for [`poll_send`](Self::poll_send) to write.
    pub(super) fn seal(&mut self, mut plaintext: &[u8]) -> io::Result<()> {
        // Every whole record was opened when it came, so there is nothing for a sink.
        self.process(&mut plaintext, &mut |_| {});
        self.check()?;
        if plaintext.is_empty() { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    /// The memory that its buffers take.
    pub(super) fn footprint(&self) -> usize {
        self.incoming.capacity() + self.early.capacity() + self.queues.outgoing.footprint()
    }

    /// How much has come of a record that is not whole yet.
    pub(super) fn partial_bytes(&self) -> usize {
        self.incoming.len()
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.queues.outgoing.is_empty()
    }

    /// Writes what the socket takes at once, and keeps the rest for later.
    pub(super) fn try_send(&mut self) {
        let outgoing = &mut self.queues.outgoing;
        outgoing.note_sent(self.socket.write_now(outgoing.unsent()));
    }

    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outgoing = &mut self.queues.outgoing;
        while !outgoing.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, outgoing.unsent()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => outgoing.note_sent(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    async fn handshake(
        socket: Box<dyn Transport>,
        incoming: Vec<u8>,
        engine: Engine,
    ) -> io::Result<Self> {
        let mut early = Vec::new();
        let mut stream = Self {
            socket,
            engine,
            incoming,
            early: Vec::new(),
            queues: Queues::default(),
            failure: None,
        };
        stream.process(&mut &[][..], &mut |_| {});
        loop {
            // After a failure this is the alert, which tells the far end why.
            let sent = poll_fn(|cx| stream.poll_send(cx)).await;
            stream.check().and(sent)?;
            if !stream.state().is_handshaking() {
                return Ok(Self { early, ..stream });
            }
            if stream.queues.has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            poll_fn(|cx| stream.poll_receive(cx, &mut |bytes| early.extend(bytes))).await?;
        }
    }

    fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(error) => Err(io::Error::new(io::ErrorKind::InvalidData, (**error).clone())),
            None => Ok(()),
        }
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, sink: Sink<'_>) -> Poll<io::Result<()>> {
        // A handshake message stays here until it is whole, in however many records it comes.
        if self.incoming.len() >= buffers::CAPACITY {
            return Poll::Ready(Err(io::Error::other("a TLS handshake message is too large")));
        }
        ready!(self.socket.poll_readable(cx))?;
        buffers::borrow(&mut self.incoming);
        let read = poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.incoming);
        match read {
            Poll::Ready(Ok(0)) => self.queues.has_ended = true,
            Poll::Ready(Ok(_)) => self.process(&mut &[][..], sink),
            _ => {}
        }
        buffers::give_back(&mut self.incoming);
        read.map_ok(drop)
    }

    /// Opens every whole record that has come, and takes and seals `plaintext` if it can.
    fn process(&mut self, plaintext: &mut &[u8], sink: Sink<'_>) {
        let mut done = 0;
        while self.failure.is_none() || self.state().wants_write() {
            let records = &mut self.incoming[done..];
            let queues = &mut self.queues;
            let (discard, outcome) = match &mut self.engine {
                Engine::Client(engine) => {
                    queues.serve(engine.process_tls_records(records), plaintext, sink)
                }
                Engine::Server(engine) => {
                    queues.serve(engine.process_tls_records(records), plaintext, sink)
                }
            };
            done += discard;
            match outcome {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.failure = Some(Box::new(error)),
            }
        }
        if done == self.incoming.len() {
            self.incoming.clear();
        } else if done > 0 {
            self.incoming.drain(..done);
        }
    }
}

impl Queues {
    /// How many incoming bytes are done with, and whether rustls has more to do.
    fn serve<Side>(
        &mut self,
        UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Side>,
        plaintext: &mut &[u8],
        sink: Sink<'_>,
    ) -> (usize, Result<bool, rustls::Error>) {
        let has_more = state.and_then(|state| {
            match state {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record().transpose()? {
                        discard += record.discard;
                        sink(record.payload);
                    }
                }
                ConnectionState::EncodeTlsData(mut data) => {
                    self.outgoing.append(|room| match data.encode(room) {
                        Err(EncodeError::InsufficientSize(lack)) => Ok(lack.required_size),
                        size => size.or(Err(rustls::Error::EncryptError)),
                    })?
                }
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.has_ended = true,
                ConnectionState::WriteTraffic(mut traffic) if !plaintext.is_empty() => {
                    self.outgoing.append(|room| match traffic.encrypt(plaintext, room) {
                        Err(EncryptError::InsufficientSize(lack)) => Ok(lack.required_size),
                        size => size.or(Err(rustls::Error::EncryptError)),
                    })?;
                    *plaintext = &[];
                    return Ok(false);
                }
                _ => return Ok(false),
            }
            Ok(true)
        });
        (discard, has_more)
    }
}

#[cfg(test)]
mod tests {
    use borough_pki::tls::{self, ClientCertificate, Expected, Keyring};
    use rustls::ClientConnection;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// The least that every TCP can carry in one segment.
    const SEGMENT: usize = 536;

    impl Transport for DuplexStream {}

    /// Why a server refuses a client that sends this and no more, and what it answers.
    async fn refusal(hello: &[u8]) -> (String, Vec<u8>) {
        let (mut client, server) = duplex(SEGMENT);
        let config =
            Arc::<Keyring>::default().server_config(ClientCertificate::Required, tls::TUNNEL);
        let mut answer = Vec::new();
        let speak = async {
            client.write_all(hello).await?;
            client.shutdown().await?;
            client.read_to_end(&mut answer).await
        };
        let accept = TlsStream::accept(Box::new(server), Vec::new(), config);
        let (accepted, _) = tokio::join!(accept, speak);
        (accepted.err().unwrap().to_string(), answer)
    }

    #[tokio::test]
    async fn a_handshake_that_is_garbled_gets_an_alert_and_one_that_is_cut_or_endless_is_refused() {
        let (_, answer) = refusal(b"\x16\x03\x01\0\x05\x01\0\0\x01?").await;
        assert_eq!(answer[0], 0x15);

        let begun = b"\x16\x03\x01\0\x04\x01\0\xff\xff";
        assert_eq!(refusal(begun).await.0, "unexpected end of file");
        let dribbled = [&begun[..], &b"\x16\x03\x01\0\x01\0".repeat(20_000)].concat();
        assert_eq!(refusal(&dribbled).await.0, "a TLS handshake message is too large");
    }

    #[tokio::test]
    async fn a_hello_of_several_segments_is_read_whole() {
        let plane = Expected::plane("a.borough".parse().unwrap());
        let config = Arc::<Keyring>::default().client_config(plane, tls::TUNNEL);
        let mut client = ClientConnection::new(config, tls::unused_server_name()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        assert!(hello.len() > 2 * SEGMENT);
        // The server looks for its certificate only when it has the whole hello.
        let (cause, _) = refusal(&hello).await;
        assert!(cause.contains("no server certificate"), "{cause}");
    }
}
