//! Lists of errors, for people.

/// More errors would bury the first one, which is often the cause of the others.
const ERRORS_SHOWN: usize = 20;

/// Keeps the first of the errors that were found in input, and counts the rest.
pub fn shorten(errors: &mut Vec<String>) {
    if errors.len() > ERRORS_SHOWN {
        let more = errors.split_off(ERRORS_SHOWN).len();
        errors.push(format!("and {more} more"));
    }
}
