//! The header in which a proxy tells its app who is calling.

pub const HEADER: &str = "Borough-Client-Id";
/// As HTTP/2 writes it.
pub const LOWER_CASE_HEADER: &str = "borough-client-id";

/// Whether a server could take `name` for the header. Besides ignoring case, CGI, PHP and WSGI turn a
/// hyphen into `_`, and some of them do the same to all other punctuation.
#[inline]
pub fn is_header(name: &[u8]) -> bool {
    name.len() == HEADER.len() && name.iter().enumerate().all(|(index, byte)| fits(index, *byte))
}

/// Whether a spelling of the header can have `byte` at this place.
#[inline]
pub fn fits(index: usize, byte: u8) -> bool {
    match LOWER_CASE_HEADER.as_bytes().get(index) {
        Some(b'-') => !byte.is_ascii_alphanumeric(),
        Some(letter) => byte.to_ascii_lowercase() == *letter,
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_case_and_any_punctuation_spell_the_header() {
        for name in [HEADER, "BOROUGH_CLIENT_ID", "borough.client~id", "Borough Client-ID"] {
            assert!(is_header(name.as_bytes()), "{name}");
        }
    }

    #[test]
    fn a_name_that_only_resembles_it_does_not() {
        for name in [
            "X-Borough-Client-Id",
            "Borough-Client-Ids",
            "Borough-Client-Ip",
            "Borough0Client0Id",
            "",
        ] {
            assert!(!is_header(name.as_bytes()), "{name}");
        }
    }
}
