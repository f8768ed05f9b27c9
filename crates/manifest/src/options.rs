//! The settings that the plane's container and the proxy's have in common.

use std::{fmt, str::FromStr};

use borough_config::AccountName;

/// Text that is not the kind of setting that was asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {what}: use {rule}")]
pub struct InvalidOption {
    text: String,
    what: &'static str,
    rule: &'static str,
}

impl InvalidOption {
    pub(crate) fn new(text: &str, what: &'static str, rule: &'static str) -> Self {
        Self { text: text.chars().take(160).collect(), what, rule }
    }
}

/// A container image, named with a tag, a digest or both.
///
/// A bare name is refused: it means `latest`, with which plane and proxies drift apart unseen.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageRef(String);

impl ImageRef {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ImageRef {
    type Err = InvalidOption;

    fn from_str(text: &str) -> Result<Self, InvalidOption> {
        let (tagged, digest) = match text.split_once('@') {
            Some((tagged, digest)) => (tagged, Some(digest)),
            None => (text, None),
        };
        // A colon before a slash starts the registry's port.
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (tagged, None),
        };
        let broken_rule = if !is_repository(name) {
            "[REGISTRY/]NAME:TAG with a lower-case name, such as example.test/borough:dev"
        } else if tag.is_none() && digest.is_none() {
            "a tag or a digest after the name, as in NAME:TAG or NAME@sha256:DIGEST"
        } else if !tag.is_none_or(is_tag) {
            "a tag of 1 to 128 letters, digits, underscores, dots and hyphens"
        } else if !digest.is_none_or(is_digest) {
            "a digest of sha256: and 64 lower-case hexadecimal digits"
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(InvalidOption::new(text, "image", broken_rule))
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

fn is_repository(name: &str) -> bool {
    let path = match name.split_once('/') {
        Some((registry, path)) if is_registry(registry) => path,
        _ => name,
    };
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 255
        && path.split('/').all(|part| {
            part.starts_with(plain)
                && part.ends_with(plain)
                && part.chars().all(|c| plain(c) || "._-".contains(c))
        })
}

fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => is_object_name(&host.to_ascii_lowercase()),
    }
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn is_digest(digest: &str) -> bool {
    digest.split_once(':').is_some_and(|(algorithm, hex)| {
        matches!((algorithm, hex.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
            && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// Secrets and ServiceAccounts follow one rule, that of DNS names.
fn is_object_name(text: &str) -> bool {
    text.parse::<AccountName>().is_ok()
}

/// The names of pull Secrets, checked, and each only once.
pub(crate) fn pull_secrets(names: &[String]) -> Result<Vec<&str>, InvalidOption> {
    let mut unique = Vec::new();
    for name in names {
        if !is_object_name(name) {
            let rule = "up to 253 lower-case letters, digits, inner hyphens and dots";
            return Err(InvalidOption::new(name, "pull Secret name", rule));
        }
        if !unique.contains(&name.as_str()) {
            unique.push(name.as_str());
        }
    }
    Ok(unique)
}

macro_rules! choice {
    ($(#[$doc:meta])* $type:ident, $what:literal, $rule:literal, $($case:ident = $text:literal),+) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $type {
            $($case),+
        }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$case),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$case => $text),+
                }
            }
        }

        impl FromStr for $type {
            type Err = InvalidOption;

            fn from_str(text: &str) -> Result<Self, InvalidOption> {
                let found = Self::ALL.iter().find(|case| case.as_str().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| InvalidOption::new(text, $what, $rule))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

pub(crate) use choice;

choice!(
    /// When the kubelet pulls the image.
    PullPolicy,
    "pull policy",
    "Always, IfNotPresent or Never",
    Always = "Always",
    IfNotPresent = "IfNotPresent",
    Never = "Never"
);

choice!(
    /// How much a plane or a proxy logs.
    LogLevel,
    "log level",
    "error, warn, info, debug or trace",
    Error = "error",
    Warn = "warn",
    Info = "info",
    Debug = "debug",
    Trace = "trace"
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_has_a_tag_a_digest_or_both() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for good in [
            "borough:dev",
            "localhost:5000/a/b_c:V1.0-rc",
            "[fd00::1]:5000/borough:1",
            &format!("example.test/borough@{digest}"),
            &format!("Example.test:443/borough:dev@{digest}"),
        ] {
            assert_eq!(good.parse::<ImageRef>().unwrap().to_string(), good);
        }
    }

    #[test]
    fn a_bad_image_is_told_which_part_is_wrong() {
        for (bad, advice) in [
            ("", "lower-case name"),
            ("Borough:dev", "lower-case name"),
            ("https://example.test/borough:dev", "lower-case name"),
            ("$(HOME):dev", "lower-case name"),
            ("localhost:5000/borough", "a tag or a digest"),
            ("borough:", "a tag of"),
            ("borough:a b", "a tag of"),
            ("borough@sha256:abc", "a digest of"),
        ] {
            let message = bad.parse::<ImageRef>().unwrap_err().to_string();
            assert!(message.contains(advice), "{message}");
        }
    }

    #[test]
    fn a_choice_is_read_in_any_case_and_written_in_one() {
        assert_eq!("ifnotpresent".parse::<PullPolicy>().unwrap().to_string(), "IfNotPresent");
        assert_eq!("WARN".parse::<LogLevel>().unwrap().to_string(), "warn");
        assert!("loud".parse::<LogLevel>().unwrap_err().to_string().contains("debug or trace"));
    }
}
