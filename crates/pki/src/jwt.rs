//! JWT-SVIDs: their audiences, their keys, and the OIDC documents that lead a verifier to the keys.

mod audiences;
mod key;
pub mod oidc;
mod signer;
mod validation;

pub(crate) use self::signer::JwtSigner;
pub use self::{
    audiences::{Audiences, BadAudiences},
    key::{JwtKey, MAX_JWT_KEYS, jwk_members},
    signer::{JWT_LIFETIME, JwtSvid},
    validation::{InvalidJwt, ValidJwt},
};
