//! The small parsers: names, paths, addresses, annotations and the files of a pod.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use borough_api::{Token, release, resource, text};
use borough_config::{document::*, policy::normal_path, *};
use borough_manifest::{ImageRef, Quantity};
use borough_pki::{Fingerprint, SpiffeId};
use borough_takeover::channel::{self, Question};

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        "team-a/main",
        "spiffe://main.a.borough/ns/a/sa/web.v1",
        "/v1/a%20b;x=y/.well?q=/../",
        "example.test:5000/a/borough:1.0",
        "borough.a.main.federation.b",
        "[fd00::1]:7444",
        "10.0.0.0/8",
        r#"{"Dial":"10.0.0.1:80"}"#,
        "1.5Gi",
        "90d",
        "https://[fd00::1]:4318/otlp",
        "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
        "bank/sa/teller@peer",
        "window=15m&target=a/Deployment/web&status=5xx&path=/a&limit=10",
        "search a.svc.cluster.local svc.cluster.local\nnameserver 10.0.0.1\n#\tweb-0.web.a",
    ])
}

pub fn run(input: &[u8]) -> bool {
    if let Ok(question) = serde_json::from_slice::<Question>(input) {
        let line = channel::encode(&question).expect("a question is plain data");
        assert_eq!(serde_json::from_slice(&line).ok(), Some(question));
        return true;
    }
    let Ok(word) = str::from_utf8(input) else { return false };
    assert!(!text::printable(word).contains(char::is_control));
    assert!(Token::new(word).is_none_or(|token| token.header().is_sensitive()));
    let _ = (
        InjectRequest::read(word),
        ServiceKey::split(word),
        release::are_too_far_apart(word, "0.1.0"),
    );
    let parsers: [fn(&str) -> bool; _] = [
        reads_back::<Namespace>,
        reads_back::<AccountName>,
        reads_back::<PodUid>,
        reads_back::<TrustDomain>,
        reads_back::<PublicHost>,
        reads_back::<PlaneRef>,
        reads_back::<Revocation>,
        reads_back::<Lifetime>,
        reads_back::<SpiffeId>,
        reads_back::<Fingerprint>,
        reads_back::<Cidr>,
        reads_back::<RoutePath>,
        reads_back::<Export>,
        reads_back::<HostPort>,
        reads_back::<CollectorUrl>,
        reads_back::<TemplateRef>,
        reads_back::<ImageRef>,
        reads_back::<Quantity>,
        path,
        |word| {
            DocumentRef::of_config_map(word)
                .inspect(|parsed| assert_eq!(parsed.to_string(), word))
                .is_some()
        },
        |word| resource::parse(word).is_ok(),
        borough_dashboard::fuzz_query,
        borough_proxy::fuzz::pod_files,
        borough_proxy::fuzz::traceparent,
        borough_cluster::model::fuzz_annotations,
    ];
    parsers.map(|parse| parse(word)).contains(&true)
}

fn reads_back<T: FromStr + Display + PartialEq + Debug>(word: &str) -> bool {
    let Ok(value) = word.parse::<T>() else { return false };
    let printed = value.to_string();
    assert!(!printed.contains(char::is_control), "{printed:?}");
    assert_eq!(printed.parse::<T>().ok(), Some(value));
    true
}

/// No path that a route may match leads elsewhere, however often a server decodes it.
fn path(target: &str) -> bool {
    let Some(path) = normal_path(target) else { return false };
    let lower = path.to_lowercase();
    assert!(
        path.starts_with('/')
            && !["%2e", "%2f", "%5c", "\\"].iter().any(|escape| lower.contains(escape))
    );
    assert!(path.split('/').all(|segment| ![".", ".."].contains(&segment)));
    true
}
