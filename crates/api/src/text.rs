//! Text that came from traffic or from another program.

use std::error::Error;

const MAX_BYTES: usize = 512;

/// `text` as it is safe to show, cut at 512 bytes.
pub fn printable(text: &str) -> String {
    without_controls(&text[..text.floor_char_boundary(MAX_BYTES)])
}

/// `text` without the characters that steer a terminal or reorder a line.
pub fn without_controls(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().filter(|&c| !c.is_control() && !reorders(c)).collect()
}

/// The innermost cause of an error. The layers above it mostly say "transport error".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
    let innermost = innermost.unwrap_or(error);
    match innermost.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().to_owned(),
        None => innermost.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_overrides_are_stripped() {
        assert_eq!(printable("/a\x1b[2J\u{9b}0m\r\n\x07\u{202e}/é"), "/a[2J0m/é");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(printable(&"€".repeat(1000)), "€".repeat(170));
    }
}
