//! Lets a client present any certificate that kubectl would, such as MicroK8s' of X.509 version 1.
//!
//! Only the server has to read a client's certificate. rustls parses it as well, to compare it with
//! the key, and refuses any that is not of version 3. kube has no setting for that, but it loads
//! keys with the process's default provider, and rustls compares no key that withholds its public
//! half.

use std::{cell::Cell, sync::Arc};

use kube::{Client, Config, client::RustlsTlsError};
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider},
    pki_types::PrivateKeyDer,
    sign::{Signer, SigningKey},
};

thread_local! {
    /// Set only while a client is made with a certificate that rustls cannot parse. At any other
    /// time the provider is ring's own, so a key that does not fit its certificate is still named.
    static SKIPS_COMPARISON: Cell<bool> = const { Cell::new(false) };
}

/// As `Client::try_from`. The server's certificate is verified in the same way.
pub(super) fn client_of(config: &Config) -> kube::Result<Client> {
    // This fails if the program has a provider already, and that one stays.
    let _ = CryptoProvider { key_provider: &Keys, ..ring_provider() }.install_default();
    match Client::try_from(config.clone()) {
        Err(kube::Error::RustlsTls(RustlsTlsError::InvalidPrivateKey(
            rustls::Error::InvalidCertificate(_),
        ))) => {
            SKIPS_COMPARISON.set(true);
            let client = Client::try_from(config.clone());
            SKIPS_COMPARISON.set(false);
            client
        }
        client => client,
    }
}

#[expect(deprecated, reason = "ring is the one backend, though it has no post-quantum group")]
fn ring_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Debug)]
struct Keys;

impl KeyProvider for Keys {
    fn load_private_key(
        &self,
        der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        let key = ring_provider().key_provider.load_private_key(der)?;
        Ok(if SKIPS_COMPARISON.get() { Arc::new(WithoutPublicKey(key)) } else { key })
    }
}

#[derive(Debug)]
struct WithoutPublicKey(Arc<dyn SigningKey>);

impl SigningKey for WithoutPublicKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
