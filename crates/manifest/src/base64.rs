//! Base64 as Kubernetes reads and writes it.

use data_encoding::BASE64;

pub(crate) fn encode(text: &str) -> String {
    BASE64.encode(text.as_bytes())
}

pub(crate) fn decode(text: &str) -> Option<Vec<u8>> {
    // The library takes padding in the middle, as of two texts that were joined. Kubernetes does not.
    if text.trim_end_matches('=').contains('=') {
        return None;
    }
    BASE64.decode(text.as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_needed_at_the_end_and_refused_elsewhere() {
        assert_eq!(decode(&encode("a")).unwrap(), b"a");
        assert_eq!(decode("YQ"), None);
        assert_eq!(decode("YQ==YQ=="), None);
    }
}
