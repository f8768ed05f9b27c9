//! The credentials that a pull Secret has for an image, by the kubelet's rules.
//!
//! Docker's own reader is not used for these, since it would run any credential helper that a
//! Secret names.

use data_encoding::{BASE64, BASE64_NOPAD};
use oci_client::{Reference, secrets::RegistryAuth};
use serde_json::Value;

/// The most specific first. `None` if the Secret holds no Docker config.
pub(super) fn credentials(secret: &Value, image: &Reference) -> Option<Vec<RegistryAuth>> {
    let entries = match json_at(secret, ".dockerconfigjson") {
        Some(mut config) => config.get_mut("auths")?.take(),
        None => json_at(secret, ".dockercfg")?,
    };
    let mut matching =
        Vec::from_iter(entries.as_object()?.iter().filter(|(key, _)| is_for(key, image)));
    matching.sort_by(|a, b| without_scheme(b.0).cmp(without_scheme(a.0)));
    Some(matching.into_iter().filter_map(|(_, entry)| credential(entry)).collect())
}

fn json_at(secret: &Value, key: &str) -> Option<Value> {
    let bytes = match secret["stringData"][key].as_str() {
        Some(text) => text.into(),
        None => BASE64
            .decode(secret["data"][key].as_str()?.replace(['\r', '\n'], "").as_bytes())
            .ok()?,
    };
    serde_json::from_slice(&bytes).ok()
}

fn credential(entry: &Value) -> Option<RegistryAuth> {
    let Some(auth) = entry["auth"].as_str().filter(|auth| !auth.is_empty()) else {
        let user = entry["username"].as_str()?;
        return Some(RegistryAuth::Basic(user.into(), entry["password"].as_str()?.into()));
    };
    let bytes = BASE64_NOPAD.decode(auth.trim().trim_end_matches('=').as_bytes()).ok()?;
    let (user, password) = str::from_utf8(&bytes).ok()?.split_once(':')?;
    Some(RegistryAuth::Basic(user.into(), password.into()))
}

/// A key is a host, in which `*` stands for part of one label, with a port and the start of a path.
fn is_for(key: &str, image: &Reference) -> bool {
    let key = without_scheme(key);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    // Docker writes the API's version there.
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    let is_host =
        [image.registry(), image.resolve_registry()].iter().any(|registry| names(host, registry));
    is_host && image.repository().starts_with(path)
}

fn names(pattern: &str, registry: &str) -> bool {
    let (pattern, wanted_port) = pattern.split_once(':').unwrap_or((pattern, ""));
    let (host, port) = registry.split_once(':').unwrap_or((registry, ""));
    let fits = |(pattern, label): (&str, &str)| match pattern.split_once('*') {
        Some((start, end)) => label.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == label,
    };
    port == wanted_port
        && pattern.split('.').count() == host.split('.').count()
        && pattern.split('.').zip(host.split('.')).all(fits)
}

fn without_scheme(key: &str) -> &str {
    key.split_once("://").map_or(key, |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn users(secret: &Value, image: &str) -> Vec<String> {
        let found = credentials(secret, &image.parse().unwrap()).unwrap();
        let users = found.into_iter().map(|credential| match credential {
            RegistryAuth::Basic(user, _) => user,
            _ => unreachable!(),
        });
        users.collect()
    }

    #[test]
    fn a_key_is_for_its_own_host_port_and_path_only() {
        for (key, image, expected) in [
            ("r.example.test", "r.example.test/a", true),
            ("https://r.example.test/v2/", "r.example.test/a", true),
            ("*.example.test", "r.example.test/a", true),
            ("r.example.test/team", "r.example.test/team/a", true),
            ("https://index.docker.io/v1/", "redis", true),
            ("r.example.test/team", "r.example.test/other/a", false),
            ("r.example.test", "r.example.test:5000/a", false),
            ("r.example.test", "r.example.test.other.test/a", false),
            ("*.example.test", "a.b.example.test/a", false),
            ("r.example.test", "redis", false),
        ] {
            assert_eq!(is_for(key, &image.parse().unwrap()), expected, "{key} for {image}");
        }
    }

    #[test]
    fn the_most_specific_key_comes_first_in_either_type_of_secret() {
        let entries = json!({
            "*.example.test": {"auth": BASE64.encode(b"any:a:b")},
            "r.example.test/team": {"username": "team", "password": "c"},
        });
        let config = json!({"auths": entries}).to_string();
        for secret in [
            json!({"stringData": {".dockerconfigjson": config}}),
            json!({"data": {".dockercfg": BASE64.encode(entries.to_string().as_bytes())}}),
        ] {
            assert_eq!(users(&secret, "r.example.test/team/a"), ["team", "any"]);
        }
    }

    #[test]
    fn a_secret_that_names_a_helper_or_holds_no_config_gives_nothing() {
        for text in [r#"{"credsStore": "x"}"#, "[]", "{"] {
            let secret = json!({"stringData": {".dockerconfigjson": text}});
            assert!(credentials(&secret, &"r.example.test/a".parse().unwrap()).is_none());
        }
    }
}
