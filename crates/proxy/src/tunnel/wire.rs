//! Version 1 of the tunnel's protocol. Numbers are big-endian.
//!
//! ```text
//! caller:  open     port: u16, length: u8, the Service as NAMESPACE/NAME
//! server:  verdict  u8
//! both:    data     length: u16, bytes          (if accepted)
//! both:    end      a data frame of length 0    (the app closed its write side)
//! server:  done     0: u8                       (after an end each way)
//! ```
//!
//! After a refusal, or done, the caller may open again. Closing the tunnel in the middle of a
//! connection resets that connection.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

pub(super) const DONE: u8 = 0;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Open {
    /// The pod's own port, not the Service's.
    pub(crate) port: u16,
    pub(crate) service: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted = 0,
    PortClosed = 1,
    AppRefused = 2,
    NotExported = 3,
}

impl Open {
    pub(super) fn encode(&self) -> Vec<u8> {
        // Two DNS labels and a slash always fit. The name is only a label for statistics.
        let service = Some(self.service.as_bytes())
            .filter(|name| name.len() <= u8::MAX.into())
            .unwrap_or_default();
        [&self.port.to_be_bytes()[..], &[service.len() as u8], service].concat()
    }

    /// `None` when the caller has closed the tunnel.
    pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Self>> {
        let port = match from.read_u16().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            port => port?,
        };
        let mut service = vec![0; from.read_u8().await?.into()];
        from.read_exact(&mut service).await?;
        Ok(Some(Self { port, service: String::from_utf8(service).map_err(io::Error::other)? }))
    }
}

impl Verdict {
    pub(crate) fn to_error(self, port: u16) -> io::Error {
        let reason = match self {
            Self::PortClosed => {
                format!("the pod does not declare port {port}, and no Service targets it")
            }
            Self::NotExported => format!("port {port} is not exported to the caller's plane"),
            _ => format!("the app does not accept connections at port {port}"),
        };
        io::Error::new(io::ErrorKind::ConnectionRefused, reason)
    }

    pub(super) fn encode(self) -> [u8; 1] {
        [self as u8]
    }

    /// A code that a later release adds is a refusal too.
    pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        Ok(match from.read_u8().await? {
            0 => Self::Accepted,
            1 => Self::PortClosed,
            3 => Self::NotExported,
            _ => Self::AppRefused,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_keep_their_bytes() {
        let (open, bytes) = (Open { port: 8080, service: "a/b".into() }, b"\x1f\x90\x03a/b");
        assert_eq!(open.encode(), bytes);
        assert_eq!(Open::read(&mut &bytes[..]).await.unwrap(), Some(open));
        for (verdict, byte) in [
            (Verdict::Accepted, 0),
            (Verdict::PortClosed, 1),
            (Verdict::AppRefused, 2),
            (Verdict::NotExported, 3),
        ] {
            assert_eq!(verdict.encode(), [byte]);
            assert_eq!(Verdict::read(&mut &[byte][..]).await.unwrap(), verdict);
        }
        assert_ne!(Verdict::read(&mut &[9][..]).await.unwrap(), Verdict::Accepted);
    }

    #[tokio::test]
    async fn a_cut_or_garbled_open_is_an_error_and_no_open_is_a_close() {
        assert!(Open::read(&mut &b"\0\x50\x09abc"[..]).await.is_err());
        assert!(Open::read(&mut &b"\0\x50\x01\xff"[..]).await.is_err());
        assert_eq!(Open::read(&mut &b""[..]).await.unwrap(), None);
    }
}
