//! Whom a JWT-SVID may be made for.

use borough_config::AUDIENCE_PREFIX;

/// Together they fit into the smallest request that the plane reads.
const MAX_AUDIENCES: usize = 8;
const MAX_AUDIENCE_BYTES: usize = 256;

/// The audiences of one token, in the order that they were asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Audiences(Vec<String>);

/// No case quotes an audience, which is an app's own text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadAudiences {
    #[error("a JWT-SVID needs an audience")]
    Missing,
    #[error("a JWT-SVID can have {MAX_AUDIENCES} audiences")]
    TooMany,
    #[error("an audience is empty")]
    Empty,
    #[error("an audience is longer than {MAX_AUDIENCE_BYTES} bytes")]
    TooLong,
    #[error("an audience has a control character")]
    Control,
    #[error("audiences that start with {AUDIENCE_PREFIX} are reserved for the planes' own tokens")]
    Reserved,
}

impl Audiences {
    pub fn new(audiences: Vec<String>) -> Result<Self, BadAudiences> {
        if audiences.is_empty() {
            return Err(BadAudiences::Missing);
        }
        if audiences.len() > MAX_AUDIENCES {
            return Err(BadAudiences::TooMany);
        }
        audiences.iter().try_for_each(|audience| check(audience))?;
        Ok(Self(audiences))
    }

    pub fn as_slice(&self) -> &[String] {
        &self.0
    }
}

fn check(audience: &str) -> Result<(), BadAudiences> {
    if audience.trim().is_empty() {
        Err(BadAudiences::Empty)
    } else if audience.len() > MAX_AUDIENCE_BYTES {
        Err(BadAudiences::TooLong)
    } else if audience.contains(char::is_control) {
        Err(BadAudiences::Control)
    } else if audience.starts_with(AUDIENCE_PREFIX) {
        Err(BadAudiences::Reserved)
    } else {
        Ok(())
    }
}
