//! What a route may put into a request or a response. Documents are refused by these checks, and
//! proxies make them again, since a line break in a head would let a route forge a whole request.

use regex_lite::{Regex, RegexBuilder};

pub const MAX_HEADER_NAME_BYTES: usize = 256;
pub const MAX_HEADER_VALUE_BYTES: usize = 4096;
pub const MAX_PATH_BYTES: usize = 1024;
pub const MAX_PATTERN_BYTES: usize = 1024;
/// The sizes that a compiled expression is counted as. Its work for each byte of a text grows with its size.
const PATTERN_KIBIBYTES: [usize; 5] = [1, 2, 4, 8, 16];
const MAX_PATTERN_NESTING: u32 = 20;
/// The sum, over all expressions that are tried for one request, of their sizes times their texts' lengths.
const MAX_MATCHING_WORK: usize = 256 << 10;

/// These frame a message or belong to one connection, so a change would split the proxy's reading of
/// the bytes from the server's. `host` has a filter of its own.
const FIXED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// A regular expression that has to match the whole of a text.
#[derive(Debug, Clone)]
pub struct Pattern {
    regex: Regex,
    kibibytes: usize,
}

/// What is left of the work that expressions may do for one request. One member writes the expressions and
/// another the text, and a proxy has one thread.
pub struct MatchingBudget(usize);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadPattern {
    #[error("an expression may have {MAX_PATTERN_BYTES} bytes at most")]
    TooLong,
    #[error("the expression cannot be used: {0}")]
    Invalid(String),
}

impl Pattern {
    pub fn new(expression: &str) -> Result<Self, BadPattern> {
        if expression.len() > MAX_PATTERN_BYTES {
            return Err(BadPattern::TooLong);
        }
        let compile = |expression: &str, kibibytes: usize| {
            RegexBuilder::new(expression)
                .size_limit(kibibytes << 10)
                .nest_limit(MAX_PATTERN_NESTING)
                .build()
                .map(|regex| Self { regex, kibibytes })
                .map_err(|error| BadPattern::Invalid(error.to_string()))
        };
        let [smaller @ .., largest] = PATTERN_KIBIBYTES;
        // It is first compiled alone, or one such as `a)|(b` could escape the anchors.
        compile(expression, largest)?;
        let anchored = format!(r"\A(?:{expression})\z");
        let fitting = smaller.into_iter().find_map(|kibibytes| compile(&anchored, kibibytes).ok());
        fitting.map_or_else(|| compile(&anchored, largest), Ok)
    }

    /// A text that the budget cannot pay for does not match.
    pub fn matches(&self, text: &[u8], budget: &mut MatchingBudget) -> bool {
        let Some(rest) = budget.0.checked_sub(self.kibibytes * text.len()) else { return false };
        budget.0 = rest;
        self.regex.is_match(&String::from_utf8_lossy(text))
    }
}

impl Default for MatchingBudget {
    fn default() -> Self {
        Self(MAX_MATCHING_WORK)
    }
}

/// A token of RFC 9110.
pub fn is_header_name(name: &str) -> bool {
    (1..=MAX_HEADER_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_token_byte)
}

pub fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// Whether a route may set, add or remove the header.
pub fn is_changeable_header(name: &str) -> bool {
    is_header_name(name) && !FIXED_HEADERS.iter().any(|fixed| name.eq_ignore_ascii_case(fixed))
}

pub fn is_header_value(value: &str) -> bool {
    value.len() <= MAX_HEADER_VALUE_BYTES
        && value.trim_ascii() == value
        && value.bytes().all(|byte| byte == b'\t' || !byte.is_ascii_control())
}

/// A path of RFC 3986 that starts with a slash. It has no query.
pub fn is_path(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES
        && path.starts_with('/')
        && path
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/-._~!$&'()*+,;=:@%".contains(&byte))
}

/// A DNS name in lower case, with no port.
pub fn is_hostname(hostname: &str) -> bool {
    crate::names::is_subdomain(hostname)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_only_the_whole_text() {
        let pattern = Pattern::new("a|b+").unwrap();
        let matches = |text: &str| pattern.matches(text.as_bytes(), &mut MatchingBudget::default());
        assert_eq!(["a", "bb", "ab", "a\n"].map(matches), [true, true, false, false]);
    }

    #[test]
    fn a_larger_pattern_uses_a_requests_budget_up_sooner() {
        let matches = |expression| {
            let pattern = Pattern::new(expression).unwrap();
            let mut budget = MatchingBudget::default();
            (0..1000).filter(|_| pattern.matches(&[b'a'; 1024], &mut budget)).count()
        };
        assert_eq!(["a*", "(?:.*){100}"].map(matches), [256, 16]);
    }

    #[test]
    fn a_pattern_that_is_unbalanced_long_or_costly_is_refused() {
        for expression in ["a)|(b", &"a".repeat(1025), "(a{100}){100}", r"(a)\1"] {
            assert!(Pattern::new(expression).is_err(), "{expression}");
        }
    }

    #[test]
    fn nothing_that_could_end_a_line_or_reframe_a_message_passes() {
        assert!(is_changeable_header("X-Env") && is_header_value("a, b") && is_path("/a%20b"));
        assert!(
            !["Content-Length", "a b", "a:", ":path", ""].into_iter().any(is_changeable_header)
        );
        assert!(!["a\r\nb: c", "a\nb", "a\0", " a"].into_iter().any(is_header_value));
        assert!(!["/a b", "/a\r\n", "/a?b", "a"].into_iter().any(is_path));
    }
}
