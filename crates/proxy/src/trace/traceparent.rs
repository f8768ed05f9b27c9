//! The header `traceparent` of W3C Trace Context.
//!
//! The OpenTelemetry SDK's own reader takes IDs of any length and with a sign, which the standard forbids.

use std::fmt;

use opentelemetry::{SpanId, TraceFlags, TraceId};

pub(crate) const TRACEPARENT: &str = "traceparent";
pub(crate) const TRACESTATE: &str = "tracestate";

/// Of the fields that version 00 has. A later version may add more after them.
const LENGTH: usize = 55;
const FORBIDDEN_VERSION: u128 = 0xff;
/// `sampled`, and level 2's `random`. The standard has all others cleared in a header that is sent on.
const KNOWN_FLAGS: u8 = 0b11;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TraceParent {
    pub(crate) trace_id: TraceId,
    pub(crate) parent_id: SpanId,
    pub(crate) flags: TraceFlags,
}

impl TraceParent {
    /// `value` is that of all such headers of a request, joined by commas. More than one is invalid.
    pub(crate) fn parse(value: &[u8]) -> Option<Self> {
        let (known, rest) = value.split_at_checked(LENGTH)?;
        let mut fields = known.split(|&byte| byte == b'-');
        let version = hexadecimal(fields.next()?, 2)?;
        let trace_id = hexadecimal(fields.next()?, 32)?;
        let parent_id = hexadecimal(fields.next()?, 16)?;
        let flags = hexadecimal(fields.next()?, 2)?;

        let has_later_fields = version > 0 && rest.starts_with(b"-") && !rest.contains(&b',');
        let is_valid = version != FORBIDDEN_VERSION
            && trace_id != 0
            && parent_id != 0
            && (rest.is_empty() || has_later_fields);
        is_valid.then(|| Self {
            trace_id: trace_id.into(),
            parent_id: (parent_id as u64).into(),
            flags: TraceFlags::new(flags as u8 & KNOWN_FLAGS),
        })
    }

    pub(crate) fn of_new_trace(flags: TraceFlags) -> Self {
        Self { trace_id: fastrand::u128(1..).into(), parent_id: new_span_id(), flags }
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-{:02x}", self.trace_id, self.parent_id, self.flags)
    }
}

pub(crate) fn new_span_id() -> SpanId {
    fastrand::u64(1..).into()
}

/// Reads exactly so many digits, in lower case.
fn hexadecimal(field: &[u8], digits: usize) -> Option<u128> {
    let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    if field.len() != digits || !field.iter().all(is_digit) {
        return None;
    }
    u128::from_str_radix(str::from_utf8(field).ok()?, 16).ok()
}

/// Returns whether the value is valid. What is sent on for it must then have the same IDs.
#[cfg(feature = "fuzz")]
pub fn fuzz(value: &str) -> bool {
    let Some(parsed) = TraceParent::parse(value.as_bytes()) else { return false };
    let printed = parsed.to_string();
    assert_eq!(printed[2..LENGTH - 2], value[2..LENGTH - 2]);
    assert_eq!(TraceParent::parse(printed.as_bytes()), Some(parsed));
    assert_eq!(TraceParent::parse(format!("{value},{value}").as_bytes()), None);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const SPAN: &str = "00f067aa0ba902b7";

    fn sent_on(value: &str) -> Option<String> {
        TraceParent::parse(value.as_bytes()).map(|parsed| parsed.to_string())
    }

    #[test]
    fn a_valid_header_is_written_as_it_was_read() {
        for flags in ["00", "01", "03"] {
            let value = format!("00-{TRACE}-{SPAN}-{flags}");
            assert_eq!(sent_on(&value), Some(value));
        }
    }

    #[test]
    fn a_later_version_is_sent_on_as_version_00_with_the_known_flags() {
        for value in [format!("cc-{TRACE}-{SPAN}-09"), format!("cc-{TRACE}-{SPAN}-01-what-comes")] {
            assert_eq!(sent_on(&value), Some(format!("00-{TRACE}-{SPAN}-01")));
        }
    }

    #[test]
    fn a_malformed_or_repeated_header_is_invalid() {
        let valid = format!("00-{TRACE}-{SPAN}-01");
        for value in [
            String::new(),
            valid[..LENGTH - 1].to_owned(),
            valid.to_uppercase(),
            valid.replace('-', "_"),
            format!("{valid}-more"),
            format!("{valid},{valid}"),
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("cc-{TRACE}-{SPAN}-01.more"),
            format!("cc-{TRACE}-{SPAN}-01-more,{valid}"),
            format!("00-{:032}-{SPAN}-01", 0),
            format!("00-{TRACE}-{:016}-01", 0),
            format!("00-+{}-{SPAN}-01", &TRACE[1..]),
            format!("00-{}-{SPAN}0-01", &TRACE[1..]),
            format!("00-{TRACE}-{SPAN}-é"),
        ] {
            assert_eq!(sent_on(&value), None, "{value}");
        }
    }
}
