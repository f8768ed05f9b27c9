//! The short names by which a proxy tells its plane what it holds and what it uses.

use prost::Message;
use ring::digest::{Context, Digest, SHA256, digest};

use super::Service;

/// With both lists at their limits, a request still has under the 4 KiB that a plane takes.
pub const MAX_HELD_DIGESTS: usize = 120;
pub const MAX_SERVICES_IN_USE: usize = 256;

/// Stands for one state of a namespace's Services. A member that found two states with one digest could
/// leave proxies with addresses that have since passed to another member. That takes 2^80 hashes.
pub type StateDigest = [u8; 20];

/// Two keys may have one hash. A proxy then hears of a Service that it does not use sooner than it must.
pub fn key_hash(key: &str) -> u32 {
    u32::from_be_bytes(first_bytes(&digest(&SHA256, key.as_bytes())))
}

/// Stands for a Service's key and all its content. Every replica gets the same one, since the
/// messages' maps are ordered.
#[derive(Clone, Copy)]
pub struct ServiceDigest(Digest);

impl ServiceDigest {
    pub fn of(key: &str, service: &Service) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(&(key.len() as u64).to_be_bytes());
        context.update(key.as_bytes());
        context.update(&service.spec.encode_length_delimited_to_vec());
        for endpoint in service.endpoints.values() {
            context.update(&endpoint.encode_length_delimited_to_vec());
        }
        Self(context.finish())
    }
}

/// Of a namespace's Services, in the order of their keys.
pub fn of_namespace<'a>(services: impl Iterator<Item = &'a ServiceDigest>) -> StateDigest {
    let mut context = Context::new(&SHA256);
    for ServiceDigest(service) in services {
        context.update(service.as_ref());
    }
    first_bytes(&context.finish())
}

fn first_bytes<const N: usize>(digest: &Digest) -> [u8; N] {
    *digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keys_hash_is_the_start_of_its_sha256() {
        assert_eq!(key_hash("abc"), 0xba78_16bf);
    }
}
