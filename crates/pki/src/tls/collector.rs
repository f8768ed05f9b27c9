//! TLS to a collector of spans that is outside the mesh. It is verified as a web server is, by its name.

use rustls::{
    ClientConfig, RootCertStore,
    client::Resumption,
    pki_types::{CertificateDer, pem::PemObject},
    version::TLS13,
};

use super::SUPPORTS_TLS13;
use crate::crypto::PROVIDER;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCa {
    #[error("it has no certificate in PEM")]
    Empty,
    #[error("its certificate number {0} cannot be read")]
    Unreadable(usize),
}

/// Trusts the certificates in `ca` and no others, or with none the web's public roots. It presents no
/// certificate, so a collector learns no identity.
pub fn client_config(ca: Option<&str>, alpn: &[u8]) -> Result<ClientConfig, BadCa> {
    let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])
        .expect(SUPPORTS_TLS13)
        .with_root_certificates(ca.map_or_else(|| Ok(public_roots()), read_roots)?)
        .with_no_client_auth();
    config.alpn_protocols = vec![alpn.to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub fn read_roots(ca: &str) -> Result<RootCertStore, BadCa> {
    let mut roots = RootCertStore::empty();
    for (index, certificate) in CertificateDer::pem_slice_iter(ca.as_bytes()).enumerate() {
        let added = certificate.ok().and_then(|certificate| roots.add(certificate).ok());
        added.ok_or(BadCa::Unreadable(index + 1))?;
    }
    if roots.is_empty() {
        return Err(BadCa::Empty);
    }
    Ok(roots)
}

/// The image has no roots of its own.
fn public_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned());
    roots
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = include_str!("../tests/corporate/root.crt");

    #[test]
    fn every_public_root_can_be_read() {
        assert_eq!(public_roots().len(), webpki_root_certs::TLS_SERVER_ROOT_CERTS.len());
    }

    #[test]
    fn every_certificate_must_be_readable_and_there_must_be_one() {
        let garbled = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        assert_eq!(read_roots(ROOT).unwrap().len(), 1);
        assert_eq!(read_roots(&format!("{ROOT}{garbled}")).unwrap_err(), BadCa::Unreadable(2));
        assert_eq!(read_roots("ca.crt").unwrap_err(), BadCa::Empty);
    }
}
