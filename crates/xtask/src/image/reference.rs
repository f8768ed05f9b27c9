//! An image's name and tag, by the grammar of the OCI distribution specification.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

/// Shown in full, as containerd finds an image only by the name that the kubelet expands to.
#[derive(Clone, Debug)]
pub struct Reference {
    name: String,
    tag: String,
}

impl Reference {
    pub fn tag(&self) -> &str {
        &self.tag
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.contains('@'), "a digest cannot be chosen; write NAME:TAG");
        let Some((name, tag)) = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) else {
            bail!("it has no tag; write NAME:TAG, such as example.test/borough:dev");
        };
        ensure!(
            is_tag(tag),
            "a tag is 1 to 128 letters, digits and `_.-`, and starts with neither `.` nor `-`"
        );
        let (registry, path) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => {
                (first, rest)
            }
            _ => (DEFAULT_REGISTRY, name),
        };
        ensure!(is_registry(registry), "`{registry}` is not a registry; write HOST or HOST:PORT");
        ensure!(
            path.split('/').all(is_path_component),
            "each part of a name is lower-case letters and digits, joined by `.`, `_` or `-`"
        );
        let official = registry == DEFAULT_REGISTRY && !path.contains('/');
        let name = format!("{registry}/{}{path}", if official { "library/" } else { "" });
        ensure!(name.len() <= 255, "a name has at most 255 characters");
        Ok(Self { name, tag: tag.to_owned() })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.tag)
    }
}

/// What Kubernetes takes a name with no registry to mean.
const DEFAULT_REGISTRY: &str = "docker.io";

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = registry.split_once(':').unwrap_or((registry, "443"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    host.split('.').all(is_label) && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_path_component(component: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |s: &str| matches!(s, "." | "_" | "__") || s.chars().all(|c| c == '-');
    component.starts_with(is_plain)
        && component.ends_with(is_plain)
        && component.split(is_plain).all(is_separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_expanded_as_the_kubelet_would() {
        for (text, full) in [
            ("example.test/borough:dev", "example.test/borough:dev"),
            ("localhost:5000/a/b__c--d:V1.0_x", "localhost:5000/a/b__c--d:V1.0_x"),
            ("localhost/borough:1", "localhost/borough:1"),
            ("team/borough:1", "docker.io/team/borough:1"),
            ("borough:1", "docker.io/library/borough:1"),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_bad_reference_is_told_what_is_wrong() {
        for (text, reason) in [
            ("", "no tag"),
            ("localhost:5000/borough", "no tag"),
            ("borough@sha256:00", "digest"),
            ("borough:", "a tag is"),
            ("borough:-x", "a tag is"),
            ("borough:é", "a tag is"),
            (&format!("borough:{}", "x".repeat(129)), "a tag is"),
            (":dev", "lower-case"),
            ("example.test/Borough:dev", "lower-case"),
            ("example.test//borough:dev", "lower-case"),
            ("example.test/a..b:dev", "lower-case"),
            ("https://example.test/borough:dev", "not a registry"),
            ("-x.test/borough:dev", "not a registry"),
            (&format!("{}:dev", "x".repeat(256)), "at most 255"),
        ] {
            let error = text.parse::<Reference>().unwrap_err().to_string();
            assert!(error.contains(reason), "{text}: {error}");
        }
    }
}
