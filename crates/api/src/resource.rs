//! Resources as people type them: `deploy`, `deploy/web`, `deploy web`, `shop/svc/api` or
//! `bank/sa/teller@peer`.

use borough_config::connect::SESSION_KIND;

use crate::{hosts::HOST_KIND, v1::Resource};

/// Each kind, with the short name that it is shown by and its other spellings.
const KINDS: [(&str, &str, &[&str]); 13] = [
    ("Workload", "workload", &["all"]),
    ("Namespace", "ns", &[]),
    ("Deployment", "deploy", &[]),
    ("StatefulSet", "sts", &[]),
    ("DaemonSet", "ds", &[]),
    ("ReplicaSet", "rs", &[]),
    ("ReplicationController", "rc", &[]),
    ("Job", "job", &[]),
    ("Pod", "pod", &["po"]),
    ("Service", "svc", &[]),
    ("ServiceAccount", "sa", &[]),
    (SESSION_KIND, "connect", &[]),
    (HOST_KIND, "host", &[]),
];

/// `deploy/web`, with the namespace in front if it is not `here`.
pub fn display(resource: &Resource, here: &str) -> String {
    if resource.kind == "Outside" {
        return "(outside)".to_owned();
    }
    let kind = KINDS.iter().find(|(kind, ..)| *kind == resource.kind);
    let short =
        kind.map_or_else(|| resource.kind.to_lowercase(), |(_, short, _)| (*short).to_owned());
    let Resource { namespace, name, peer, .. } = resource;
    let is_plain = (namespace == here && peer.is_empty()) || ["ns", "host"].contains(&&*short);
    let place = if is_plain { String::new() } else { format!("{namespace}/") };
    format!("{place}{short}/{name}{}{peer}", if peer.is_empty() { "" } else { "@" })
}

pub fn parse(text: &str) -> Result<Resource, String> {
    let (text, peer) = text.split_once('@').unwrap_or((text, ""));
    let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
        [kind] => ("", kind, ""),
        [kind, name] if !name.is_empty() => ("", kind, name),
        [namespace, kind, name] if !namespace.is_empty() && !name.is_empty() => {
            (namespace, kind, name)
        }
        _ => return Err("write KIND, KIND/NAME or NAMESPACE/KIND/NAME".into()),
    };
    let typed = kind.to_lowercase();
    let spells = |word: &str| typed == word.to_lowercase() || typed == word.to_lowercase() + "s";
    let known = KINDS.iter().find(|(kind, short, others)| {
        spells(kind) || spells(short) || others.iter().any(|other| spells(other))
    });
    let Some((kind, ..)) = known else {
        let kinds = KINDS.map(|(_, short, _)| short).join(", ");
        return Err(format!(
            "use one of the kinds {kinds}; a CronJob's pods show under their Jobs"
        ));
    };
    Ok(Resource {
        kind: (*kind).into(),
        namespace: namespace.into(),
        name: name.into(),
        peer: peer.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_spellings_are_understood_and_shown_short() {
        for text in ["shop/deploy/web", "shop/deployments/web", "shop/Deployment/web"] {
            let resource = parse(text).unwrap();
            assert_eq!(
                [display(&resource, "shop"), display(&resource, "bank")],
                ["deploy/web", "shop/deploy/web"]
            );
        }
        assert_eq!(parse("po").unwrap().kind, "Pod");
        assert_eq!(
            display(&parse("shop/serviceaccount/web@east").unwrap(), "shop"),
            "shop/sa/web@east"
        );
    }

    #[test]
    fn a_host_is_shown_as_it_is_typed() {
        assert_eq!(parse("hosts").unwrap().kind, HOST_KIND);
        for text in ["host/api.example.com:443", "host/[2001:db8::1]:443"] {
            assert_eq!(display(&parse(text).unwrap(), "shop"), text);
        }
    }

    #[test]
    fn an_unknown_kind_or_a_missing_part_is_refused() {
        for text in ["", "web", "deploy/", "/deploy/web", "a/b/c/d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
