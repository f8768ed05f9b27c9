//! A socket under rustls, with [borrowed](crate::spare) buffers.
//!
//! tokio-rustls would keep 4 KiB for each quiet connection, and read no more than that in one system
//! call. Here writes wait for a flush, and the end of the socket is a plain end: the tunnel's own
//! frames say whether a connection was whole.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use borough_pki::tls;
use rustls::{
    ClientConfig, CommonState, ServerConfig,
    client::UnbufferedClientConnection,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus},
};
use tokio::{
    io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::io::poll_read_buf;

use crate::spare;

/// Of plaintext that waits to be sealed: a chunk, and the headers of its frames.
const MAX_STAGED: usize = spare::CHUNK + 64;

pub(crate) struct TlsStream {
    socket: TcpStream,
    engine: Engine,
    /// From the socket, and not yet a whole record or message.
    incoming: Vec<u8>,
    queues: Queues,
    /// How much of the received plaintext has been read.
    taken: usize,
    /// rustls does not remember every kind.
    failure: Option<Box<rustls::Error>>,
}

enum Engine {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

#[derive(Default)]
struct Queues {
    received: Vec<u8>,
    staged: Vec<u8>,
    /// For the socket.
    outgoing: Vec<u8>,
    has_ended: bool,
}

impl TlsStream {
    pub(super) async fn connect(socket: TcpStream, config: Arc<ClientConfig>) -> io::Result<Self> {
        let engine = UnbufferedClientConnection::new(config, tls::unused_server_name());
        Self::handshake(socket, Engine::Client(engine.map_err(io::Error::other)?)).await
    }

    pub(super) async fn accept(socket: TcpStream, config: Arc<ServerConfig>) -> io::Result<Self> {
        let engine = UnbufferedServerConnection::new(config);
        Self::handshake(socket, Engine::Server(engine.map_err(io::Error::other)?)).await
    }

    pub(super) fn state(&self) -> &CommonState {
        match &self.engine {
            Engine::Client(engine) => engine,
            Engine::Server(engine) => engine,
        }
    }

    async fn handshake(socket: TcpStream, engine: Engine) -> io::Result<Self> {
        let (incoming, queues) = Default::default();
        let mut stream = Self { socket, engine, incoming, queues, taken: 0, failure: None };
        stream.process();
        loop {
            // After a failure this is the alert, which tells the far end why.
            let sent = poll_fn(|cx| stream.poll_send(cx)).await;
            stream.check().and(sent)?;
            if !stream.state().is_handshaking() {
                return Ok(stream);
            }
            if stream.queues.has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            poll_fn(|cx| stream.poll_receive(cx)).await?;
        }
    }

    fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error.clone())),
            None => Ok(()),
        }
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A handshake message stays here until it is whole, in however many records it comes.
        if self.incoming.len() >= spare::CAPACITY {
            return Poll::Ready(Err(io::Error::other("a TLS handshake message is too large")));
        }
        ready!(self.socket.poll_read_ready(cx))?;
        spare::borrow(&mut self.incoming);
        let read = poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.incoming);
        match read {
            Poll::Ready(Ok(0)) => self.queues.has_ended = true,
            Poll::Ready(Ok(_)) => self.process(),
            _ => {}
        }
        spare::give_back(&mut self.incoming);
        read.map_ok(drop)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outgoing = &mut self.queues.outgoing;
        while !outgoing.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, outgoing))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(outgoing.drain(..count)),
            }
        }
        spare::give_back(outgoing);
        Poll::Ready(Ok(()))
    }

    /// Opens every whole record that has come, and seals what is staged.
    fn process(&mut self) {
        let mut done = 0;
        while self.failure.is_none() || self.state().wants_write() {
            let records = &mut self.incoming[done..];
            let (discard, outcome) = match &mut self.engine {
                Engine::Client(engine) => self.queues.serve(engine.process_tls_records(records)),
                Engine::Server(engine) => self.queues.serve(engine.process_tls_records(records)),
            };
            done += discard;
            match outcome {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.failure = Some(Box::new(error)),
            }
        }
        self.incoming.drain(..done);
    }
}

impl Queues {
    /// How many incoming bytes are done with, and whether rustls has more to do.
    fn serve<Side>(
        &mut self,
        UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Side>,
    ) -> (usize, Result<bool, rustls::Error>) {
        let has_more = state.and_then(|state| {
            match state {
                ConnectionState::ReadTraffic(mut traffic) => {
                    spare::borrow(&mut self.received);
                    while let Some(record) = traffic.next_record().transpose()? {
                        discard += record.discard;
                        self.received.extend_from_slice(record.payload);
                    }
                }
                ConnectionState::EncodeTlsData(mut data) => {
                    append(&mut self.outgoing, |room| match data.encode(room) {
                        Err(EncodeError::InsufficientSize(lack)) => Ok(lack.required_size),
                        size => size.or(Err(rustls::Error::EncryptError)),
                    })?
                }
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.has_ended = true,
                ConnectionState::WriteTraffic(mut traffic) if !self.staged.is_empty() => {
                    append(&mut self.outgoing, |room| match traffic.encrypt(&self.staged, room) {
                        Err(EncryptError::InsufficientSize(lack)) => Ok(lack.required_size),
                        size => size.or(Err(rustls::Error::EncryptError)),
                    })?;
                    self.staged.clear();
                    spare::give_back(&mut self.staged);
                    return Ok(false);
                }
                _ => return Ok(false),
            }
            Ok(true)
        });
        (discard, has_more)
    }
}

/// `fill` gives the size of what it has, and has written that if the room sufficed.
fn append(
    bytes: &mut Vec<u8>,
    mut fill: impl FnMut(&mut [u8]) -> Result<usize, rustls::Error>,
) -> Result<(), rustls::Error> {
    spare::borrow(bytes);
    let start = bytes.len();
    loop {
        let size = fill(&mut bytes[start..]).inspect_err(|_| bytes.truncate(start))?;
        let has_fitted = start + size <= bytes.len();
        bytes.resize(start + size, 0);
        if has_fitted {
            return Ok(());
        }
    }
}

impl AsyncBufRead for TlsStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let stream = self.get_mut();
        while stream.queues.received.is_empty() && !stream.queues.has_ended {
            stream.check()?;
            ready!(stream.poll_receive(cx))?;
        }
        Poll::Ready(Ok(&stream.queues.received[stream.taken..]))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.taken += count;
        if self.taken == self.queues.received.len() {
            self.taken = 0;
            self.queues.received.clear();
            spare::give_back(&mut self.queues.received);
        }
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let available = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = available.len().min(out.remaining());
        out.put_slice(&available[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let size: usize = slices.iter().map(|slice| slice.len()).sum();
        if !self.queues.outgoing.is_empty() || self.queues.staged.len() + size > MAX_STAGED {
            ready!(self.as_mut().poll_flush(cx))?;
        }
        let staged = &mut self.queues.staged;
        spare::borrow(staged);
        let before = staged.len();
        for slice in slices {
            staged.extend_from_slice(&slice[..slice.len().min(MAX_STAGED - staged.len())]);
        }
        Poll::Ready(Ok(staged.len() - before))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.queues.staged.is_empty() {
            self.process();
        }
        self.check()?;
        if !self.queues.staged.is_empty() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use borough_pki::tls::{ClientCertificate, Keyring};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// Why a server refuses a client that sends this and no more, and what it answers.
    async fn refusal(hello: &[u8]) -> (String, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let config =
            Arc::<Keyring>::default().server_config(ClientCertificate::Required, tls::TUNNEL);
        let mut answer = Vec::new();
        let speak = async {
            client.write_all(hello).await?;
            client.shutdown().await?;
            client.read_to_end(&mut answer).await
        };
        let accept = TlsStream::accept(listener.accept().await.unwrap().0, config);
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
}
