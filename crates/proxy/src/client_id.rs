//! Tells the app who is calling, and lets nobody else tell it.
//!
//! `http1` and `http2` remove the header from each request that they read, in both directions, and add
//! the proxy's own on the way in. A [`Watch`] looks at the bytes that neither of them reads.

mod first_line;
mod lines;
mod watch;

use borough_api::v1::HeaderChanges;
use borough_config::client_id::{HEADER, is_header};
use borough_pki::SpiffeId;

pub(crate) use self::watch::Watch;

/// Where a client's connection comes from.
#[derive(Default)]
pub(crate) enum Origin {
    #[default]
    Pod,
    Plaintext,
    /// It has the header as a line of HTTP/1, so that a request only has to copy that.
    Meshed {
        line: Box<str>,
    },
}

/// The bytes have the header, or could hide it.
#[derive(Debug, PartialEq)]
pub(crate) struct Forged;

impl Origin {
    /// For a caller from outside the pod, which has an identity if it came under mutual TLS.
    pub(crate) fn of_caller(id: Option<&SpiffeId>) -> Self {
        id.map_or(Self::Plaintext, |id| Self::Meshed { line: format!("{HEADER}: {id}\r\n").into() })
    }

    pub(crate) fn is_inbound(&self) -> bool {
        !matches!(self, Self::Pod)
    }

    /// The header with its line end.
    pub(crate) fn line(&self) -> Option<&str> {
        match self {
            Self::Meshed { line } => Some(line),
            Self::Pod | Self::Plaintext => None,
        }
    }

    /// The header's value.
    pub(crate) fn id(&self) -> Option<&str> {
        self.line()?.split_once(' ').map(|(_, id)| id.trim_end())
    }
}

/// A plane of an earlier release lets a route set the header.
pub(crate) fn is_set_by(changes: &HeaderChanges) -> bool {
    changes.set.iter().chain(&changes.add).any(|header| is_header(header.name.as_bytes()))
}

/// What some server takes for white space. Python does so for the last six, in a head read as Latin-1.
fn is_blank(byte: u8) -> bool {
    matches!(byte, b'\t'..=b'\r' | b' ' | 0x1c..=0x1f | 0x85 | 0xa0)
}
