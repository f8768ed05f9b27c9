//! What each kind of certificate says, by the X.509-SVID standard.

use std::time::{Duration, SystemTime};

use borough_config::TrustDomain;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyIdMethod, KeyUsagePurpose, SanType, SerialNumber,
};
use ring::rand::SystemRandom;

use super::{Subject, certificate::Certificate};
use crate::{Issued, SpiffeId, peer};

/// Certificates start this early, for peers whose clocks are behind.
pub(super) const BACKDATING: Duration = Duration::from_secs(5 * 60);

/// The bound that RFC 5280 sets.
const MAX_COMMON_NAME_BYTES: usize = 64;

type Params = Result<CertificateParams, rcgen::Error>;

/// With no limit on its path's length, which each later root adds to.
pub(super) fn root(domain: &TrustDomain, now: SystemTime, until: SystemTime) -> Params {
    ca(domain, "root", BasicConstraints::Unconstrained, now, until)
}

pub(super) fn issuer(domain: &TrustDomain, now: SystemTime, until: SystemTime) -> Params {
    ca(domain, "issuer", BasicConstraints::Constrained(0), now, until)
}

/// The profile of a bridge: a certificate for the key and the name of the root `successor`.
pub(super) fn bridge(
    domain: &TrustDomain,
    successor: &Certificate,
    now: SystemTime,
    until: SystemTime,
) -> Params {
    let mut bridge = root(domain, now, until.min(successor.not_after))?;
    if let Some(id) = &successor.key_id {
        bridge.key_identifier_method = KeyIdMethod::PreSpecified(id.clone());
    }
    Ok(bridge)
}

pub(super) fn leaf(
    domain: &TrustDomain,
    subject: &Subject,
    now: SystemTime,
    until: SystemTime,
) -> Result<(CertificateParams, Issued), rcgen::Error> {
    let serial = new_serial()?;
    let mut leaf = base(serial, now, until);
    leaf.is_ca = IsCa::ExplicitNoCa;
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    if !matches!(subject, Subject::Dashboard { .. }) {
        leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
    }
    if let Subject::Plane { dns_names }
    | Subject::App { dns_names, .. }
    | Subject::Dashboard { dns_names, .. } = subject
    {
        for name in dns_names {
            leaf.subject_alt_names.push(SanType::DnsName(name.as_str().try_into()?));
        }
    }
    if let Subject::Pod { uid, .. }
    | Subject::Dashboard { uid, .. }
    | Subject::Gateway { uid, .. } = subject
    {
        leaf.distinguished_name.push(DnType::from_oid(&peer::POD_UID_OID), uid.as_str());
    }
    if let Subject::Pod { epoch: Some(epoch), .. } = subject {
        leaf.distinguished_name.push(DnType::from_oid(&peer::EPOCH_OID), epoch.as_str());
    }
    if let Subject::App { namespace, account, .. } = subject {
        // Databases and Vault take their user from this. With the colon, nobody takes it for a host.
        let name = format!("{namespace}:{account}");
        if name.len() <= MAX_COMMON_NAME_BYTES {
            leaf.distinguished_name.push(DnType::CommonName, name);
        }
    }
    if let Subject::Gateway { plane, .. } = subject {
        leaf.distinguished_name.push(DnType::from_oid(&peer::PLANE_OID), plane.to_string());
    }
    let id = match subject {
        Subject::Gateway { .. } => SpiffeId::gateway(domain.clone()),
        Subject::Plane { .. } => SpiffeId::plane(domain.clone()),
        Subject::Pod { namespace, account, .. }
        | Subject::App { namespace, account, .. }
        | Subject::Dashboard { namespace, account, .. } => {
            SpiffeId::workload(domain.clone(), namespace.clone(), account.clone())
        }
    };
    leaf.subject_alt_names.push(SanType::URI(id.to_string().try_into()?));
    let not_after = until - Duration::from_nanos(leaf.not_after.nanosecond().into());
    Ok((leaf, Issued { id, serial: format!("{serial:x}"), not_after }))
}

fn ca(
    domain: &TrustDomain,
    role: &str,
    below: BasicConstraints,
    now: SystemTime,
    until: SystemTime,
) -> Params {
    let mut ca = base(new_serial()?, now, until);
    ca.distinguished_name.push(DnType::CommonName, format!("Borough {role}"));
    // CAs with one name would look to a verifier like candidates for each other's chains.
    let serial = ca.serial_number.as_ref().map(|serial| serial.to_string().replace(':', ""));
    ca.distinguished_name.push(DnType::OrganizationalUnitName, serial.unwrap_or_default());
    ca.subject_alt_names = vec![SanType::URI(format!("spiffe://{domain}").try_into()?)];
    ca.is_ca = IsCa::Ca(below);
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(ca)
}

fn new_serial() -> Result<u128, rcgen::Error> {
    let serial = ring::rand::generate(&SystemRandom::new());
    Ok(u128::from_be_bytes(serial.or(Err(rcgen::Error::RingUnspecified))?.expose()))
}

fn base(serial: u128, now: SystemTime, until: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(&serial.to_be_bytes()));
    params.not_before = (now - BACKDATING).into();
    params.not_after = until.into();
    params.use_authority_key_identifier_extension = true;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Borough");
    params
}
