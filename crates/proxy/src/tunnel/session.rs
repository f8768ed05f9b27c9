//! One connection inside a tunnel, as a plain stream of bytes.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

const HEADER: usize = 2;

/// A write announces its whole length, so a writer must go on to write the rest, as `write_all`
/// does. One that gives up cannot end the session cleanly.
pub(crate) struct Session<T> {
    pub(super) tunnel: T,
    reading: Frame,
    writing: Frame,
}

/// How far one direction is through its current frame.
#[derive(Default)]
struct Frame {
    header: [u8; HEADER],
    header_done: usize,
    /// Bytes of data still to come.
    left: usize,
    /// A header is being written. It cannot change any more.
    begun: bool,
    ended: bool,
}

impl<T> Session<T> {
    pub(super) fn new(tunnel: T) -> Self {
        Self { tunnel, reading: Frame::default(), writing: Frame::default() }
    }

    /// For the tunnel's next connection.
    pub(super) fn restart(&mut self) {
        (self.reading, self.writing) = Default::default();
    }

    /// Whether the connection has ended both ways.
    pub(crate) fn is_finished(&self) -> bool {
        self.reading.ended && self.writing.ended
    }
}

impl<T: AsyncBufRead + Unpin> AsyncRead for Session<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { tunnel, reading: frame, .. } = self.get_mut();
        let room = out.remaining();
        while !frame.ended && out.remaining() > 0 {
            let available = match Pin::new(&mut *tunnel).poll_fill_buf(cx) {
                Poll::Ready(Ok(available)) if !available.is_empty() => available,
                // A tunnel that has failed fails the next read too.
                _ if out.remaining() < room => break,
                Poll::Ready(Ok(_)) => {
                    return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
                }
                other => return other.map_ok(drop),
            };
            if frame.left > 0 {
                let count = available.len().min(frame.left).min(out.remaining());
                out.put_slice(&available[..count]);
                Pin::new(&mut *tunnel).consume(count);
                frame.left -= count;
                continue;
            }
            frame.header[frame.header_done] = available[0];
            Pin::new(&mut *tunnel).consume(1);
            frame.header_done = (frame.header_done + 1) % HEADER;
            if frame.header_done == 0 {
                frame.left = u16::from_be_bytes(frame.header).into();
                frame.ended = frame.left == 0;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> Session<T> {
    /// Writes the rest of the header and some of `data`. Empty `data` is the end.
    fn poll_frame(&mut self, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let frame = &mut self.writing;
        loop {
            if !frame.begun {
                let length = u16::try_from(data.len()).unwrap_or(u16::MAX);
                *frame =
                    Frame { header: length.to_be_bytes(), left: length.into(), ..Frame::default() };
            }
            let (header, data) =
                (&frame.header[frame.header_done..], &data[..data.len().min(frame.left)]);
            let slices = [IoSlice::new(header), IoSlice::new(data)];
            let written = ready!(Pin::new(&mut self.tunnel).poll_write_vectored(cx, &slices))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            let of_data = written.saturating_sub(header.len());
            frame.header_done += written - of_data;
            frame.left -= of_data;
            frame.begun = frame.header_done < HEADER || frame.left > 0;
            if of_data > 0 || !frame.begun {
                return Poll::Ready(Ok(of_data));
            }
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Session<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        match (self.writing.ended, data.is_empty()) {
            (true, _) => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            (_, true) => Poll::Ready(Ok(0)),
            _ => self.poll_frame(cx, data),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tunnel).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.writing.begun && self.writing.left > 0 {
            return Poll::Ready(Err(io::Error::other(
                "the connection ended in the middle of a write",
            )));
        }
        if !self.writing.ended {
            ready!(self.poll_frame(cx, &[]))?;
            self.writing.ended = true;
        }
        self.poll_flush(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, duplex};

    use super::*;

    #[tokio::test]
    async fn sessions_follow_each_other_on_one_tunnel_however_the_bytes_are_split() {
        for pipe_size in [1, 2, 3, 7, 4096, 1 << 20] {
            let (mut near, far) = duplex(pipe_size);
            let mut far = BufReader::new(far);
            for length in [0, 1, 5, 65_535, 70_000] {
                let (sent, mut received): (Vec<u8>, _) =
                    ((0..length).map(|n| n as u8).collect(), Vec::new());
                let (mut writer, mut reader) = (Session::new(&mut near), Session::new(&mut far));
                let write = async {
                    writer.write_all(&sent).await?;
                    writer.shutdown().await
                };
                tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
                assert!(received == sent, "{length} bytes through a pipe of {pipe_size}");
            }
        }
    }

    #[tokio::test]
    async fn a_tunnel_that_closes_before_the_end_is_a_reset_and_not_an_end() {
        for cut in [&b""[..], b"\0", b"\0\x03ab", b"\0\x02ab"] {
            let error = Session::new(&mut &*cut).read_to_end(&mut Vec::new()).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        }
    }

    #[tokio::test]
    async fn a_writer_that_gave_up_cannot_end_cleanly() {
        let (mut near, _far) = duplex(8);
        let mut session = Session::new(&mut near);
        assert!(session.write(&[0; 100]).await.unwrap() < 100);
        assert!(session.shutdown().await.is_err());
    }
}
