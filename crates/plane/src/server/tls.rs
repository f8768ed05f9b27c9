//! The server's end of a TLS connection, which holds no buffer while it is quiet.
//!
//! tokio-rustls keeps 4 KiB for each connection, and reads no more than that in one system call. The
//! end of the socket is a plain end here, as HTTP's own framing says whether a request was whole.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::rustls::{
    self, CommonState, ServerConfig,
    server::{ServerConnectionData, UnbufferedServerConnection},
    unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus, WriteTraffic},
};

/// The most that is read, or encrypted, in one go.
const CHUNK_BYTES: usize = 32 * 1024;
/// A handshake message waits here until it is whole, in however many records it comes.
const MAX_INCOMING_BYTES: usize = 64 * 1024;

pub(super) struct TlsStream {
    socket: TcpStream,
    engine: Box<UnbufferedServerConnection>,
    /// Bytes from the socket that do not make a whole record or message yet.
    incoming: Vec<u8>,
    queues: Queues,
    /// The first error. rustls does not return every kind of error again on later calls.
    failure: Option<Box<rustls::Error>>,
}

#[derive(Default)]
struct Queues {
    /// Decrypted bytes that the reader has not taken yet.
    plaintext: Vec<u8>,
    /// Encrypted bytes that the socket has not taken yet.
    outgoing: Vec<u8>,
    has_ended: bool,
}

#[derive(Clone, Copy)]
enum Message<'a> {
    Data(&'a [u8]),
    Close,
}

impl TlsStream {
    pub(super) async fn accept(socket: TcpStream, config: Arc<ServerConfig>) -> io::Result<Self> {
        let engine = Box::new(UnbufferedServerConnection::new(config).map_err(io::Error::other)?);
        let mut stream =
            Self { socket, engine, incoming: Vec::new(), queues: Queues::default(), failure: None };
        while stream.engine.is_handshaking() {
            if stream.queues.has_ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            poll_fn(|cx| stream.poll_receive(cx)).await?;
            // After a failure this is the alert, which tells the client why.
            let sent = poll_fn(|cx| stream.poll_send(cx)).await;
            stream.check().and(sent)?;
        }
        Ok(stream)
    }

    pub(super) fn state(&self) -> &CommonState {
        &self.engine
    }

    fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(error) => Err(io::Error::new(io::ErrorKind::InvalidData, (**error).clone())),
            None => Ok(()),
        }
    }

    /// Reads once, and decrypts every record that is whole then.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.incoming.len() >= MAX_INCOMING_BYTES {
            return Poll::Ready(Err(io::Error::other("a TLS handshake message is too large")));
        }
        let mut room = [MaybeUninit::uninit(); CHUNK_BYTES];
        let mut read = ReadBuf::uninit(&mut room);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut read))?;
        self.queues.has_ended |= read.filled().is_empty();
        self.incoming.extend_from_slice(read.filled());
        self.process(&mut None);
        Poll::Ready(Ok(()))
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outgoing = &mut self.queues.outgoing;
        while !outgoing.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, outgoing))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => consume(outgoing, count),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn encrypt(&mut self, message: Message<'_>) -> io::Result<()> {
        let mut unsent = Some(message);
        self.process(&mut unsent);
        self.check()?;
        if unsent.is_some() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    /// Runs rustls until it waits for more bytes. It takes and encrypts `unsent` if it can.
    fn process(&mut self, unsent: &mut Option<Message<'_>>) {
        let mut done = 0;
        while self.failure.is_none() || self.state().wants_write() {
            let UnbufferedStatus { mut discard, state } =
                self.engine.process_tls_records(&mut self.incoming[done..]);
            let has_more = state.and_then(|state| self.queues.serve(state, &mut discard, unsent));
            done += discard;
            match has_more {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.failure = Some(Box::new(error)),
            }
        }
        consume(&mut self.incoming, done);
    }
}

impl Queues {
    /// Does what rustls asks for, and returns whether it may have more to do.
    fn serve(
        &mut self,
        state: ConnectionState<'_, '_, ServerConnectionData>,
        discard: &mut usize,
        unsent: &mut Option<Message<'_>>,
    ) -> Result<bool, rustls::Error> {
        match state {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    *discard += record.discard;
                    self.plaintext.extend_from_slice(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut data) => {
                self.append(|room| match data.encode(room) {
                    Err(EncodeError::InsufficientSize(lack)) => Ok(lack.required_size),
                    size => size.or(Err(rustls::Error::EncryptError)),
                })?;
            }
            ConnectionState::TransmitTlsData(data) => data.done(),
            ConnectionState::PeerClosed => self.has_ended = true,
            ConnectionState::WriteTraffic(mut traffic) => {
                if let Some(message) = unsent.take() {
                    self.append(|room| message.encrypt(&mut traffic, room))?;
                }
                return Ok(false);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Queues the output of `fill`, which returns the size that it needs, and writes only if it has that
    /// much room.
    fn append(
        &mut self,
        mut fill: impl FnMut(&mut [u8]) -> Result<usize, rustls::Error>,
    ) -> Result<(), rustls::Error> {
        let bytes = &mut self.outgoing;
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
}

impl Message<'_> {
    fn encrypt(
        self,
        traffic: &mut WriteTraffic<'_, ServerConnectionData>,
        room: &mut [u8],
    ) -> Result<usize, rustls::Error> {
        let written = match self {
            Self::Data(bytes) => traffic.encrypt(bytes, room),
            Self::Close => traffic.queue_close_notify(room),
        };
        match written {
            Err(EncryptError::InsufficientSize(lack)) => Ok(lack.required_size),
            size => size.or(Err(rustls::Error::EncryptError)),
        }
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.queues.plaintext.is_empty() && !self.queues.has_ended {
            self.check()?;
            ready!(self.poll_receive(cx))?;
        }
        let plaintext = &mut self.queues.plaintext;
        let count = plaintext.len().min(buffer.remaining());
        buffer.put_slice(&plaintext[..count]);
        consume(plaintext, count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    /// It takes nothing while the socket has not taken all that came before.
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let count = bytes.len().min(CHUNK_BYTES);
        self.encrypt(Message::Data(&bytes[..count]))?;
        let _ = self.poll_send(cx)?;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // rustls sends one alert however often it is asked. If it can send none, the socket still closes.
        let _ = self.encrypt(Message::Close);
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Removes the first `count` bytes, and frees the buffer if none are left.
fn consume(bytes: &mut Vec<u8>, count: usize) {
    if count == bytes.len() {
        *bytes = Vec::new();
    } else {
        bytes.drain(..count);
    }
}
