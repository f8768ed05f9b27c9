//! The audit trail of the SVIDs that apps get.

use borough_api::text::printable;
use borough_config::AUDIT_TARGET;
use borough_pki::{
    Issued, SpiffeId,
    jwt::{Audiences, JwtSvid},
};
use humantime::format_rfc3339_seconds as rfc3339;
use serde_json::Value;

use super::{Audit, Origin, address_of, code_name};
use crate::{attest::Attested, error::RequestError};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum SvidKind {
    X509,
    Jwt,
}

impl SvidKind {
    pub(crate) const ALL: [Self; 2] = [Self::X509, Self::Jwt];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::X509 => "x509",
            Self::Jwt => "jwt",
        }
    }
}

impl Audit {
    /// The certificate names no pod, so only this line ties its serial number to one.
    pub(crate) fn issued_x509_svid(&self, origin: Option<&Origin>, pod: &Attested, leaf: &Issued) {
        self.count_svid(pod, SvidKind::X509);
        tracing::info!(
            target: AUDIT_TARGET,
            event = "svid",
            outcome = "issued",
            kind = SvidKind::X509.as_str(),
            namespace = pod.account().namespace.as_str(),
            identity = %leaf.id,
            podUid = pod.uid().as_str(),
            serial = leaf.serial,
            expires = %rfc3339(leaf.not_after),
            source = origin.map(address_of),
        );
    }

    pub(crate) fn issued_jwt_svid(
        &self,
        origin: Option<&Origin>,
        pod: &Attested,
        id: &SpiffeId,
        audiences: &Audiences,
        svid: &JwtSvid,
    ) {
        self.count_svid(pod, SvidKind::Jwt);
        // An audience can hold any separator, so the list is written as JSON.
        let audiences = Value::from_iter(audiences.as_slice().iter().map(|text| printable(text)));
        tracing::info!(
            target: AUDIT_TARGET,
            event = "svid",
            outcome = "issued",
            kind = SvidKind::Jwt.as_str(),
            namespace = pod.account().namespace.as_str(),
            identity = %id,
            podUid = pod.uid().as_str(),
            audiences = %audiences,
            keyId = svid.key_id,
            expires = %rfc3339(svid.expiry),
            source = origin.map(address_of),
        );
    }

    /// `caller` is `None` if it showed no certificate.
    pub(crate) fn refused_svid(
        &self,
        origin: Option<&Origin>,
        kind: SvidKind,
        caller: Option<&SpiffeId>,
        error: &RequestError,
    ) {
        *self.counts.lock().svids_refused.entry(code_name(error.kind())).or_default() += 1;
        let Some(skipped) = self.room_for_refusal(caller.is_some()) else { return };
        tracing::info!(
            target: AUDIT_TARGET,
            event = "svid",
            outcome = "refused",
            kind = kind.as_str(),
            caller = caller.map(ToString::to_string),
            source = origin.map(address_of),
            code = code_name(error.kind()),
            reason = printable(error.message()),
            skipped = (skipped > 0).then_some(skipped),
        );
    }

    fn count_svid(&self, pod: &Attested, kind: SvidKind) {
        let mut counts = self.counts.lock();
        let member = counts.members.entry(pod.account().namespace.clone()).or_default();
        *member.svids_issued.entry(kind).or_default() += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{audit::fixtures::audited, directory::fixtures::*};

    #[tokio::test]
    async fn the_line_of_a_jwt_svid_has_its_pod_and_audiences_and_never_the_token() {
        let pod = Attested::assume(&directory(vec![pod("web-1")], vec![], vec![]), "web-1");
        let id = "spiffe://main.shop.borough/ns/shop/sa/web".parse().unwrap();
        let audiences = Audiences::new(vec!["vault".into(), "a,b\u{202e}".into()]).unwrap();
        let svid =
            JwtSvid { token: "secret".into(), key_id: "k1".into(), expiry: SystemTime::now() };
        let issue = async { Audit::default().issued_jwt_svid(None, &pod, &id, &audiences, &svid) };
        let [line] = &audited(issue).await[..] else { panic!("not one line") };
        let fields = ["event", "kind", "podUid", "audiences", "keyId"].map(|name| &line[name]);
        assert_eq!(fields, ["svid", "jwt", "web-1", r#"["vault","a,b"]"#, "k1"]);
        assert!(!line.to_string().contains("secret"));
    }
}
