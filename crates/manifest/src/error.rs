//! Why a manifest was not read or rewritten.

use borough_config::document::Flaw;

use crate::{InvalidOption, MAX_INPUT_BYTES, RequestAboveLimit, note::printable};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ManifestError {
    #[error("the manifest is larger than {} MiB: split it", MAX_INPUT_BYTES >> 20)]
    TooLarge,
    #[error("the result would be too large to read again: split the manifest")]
    ResultTooLarge,
    /// Documents and lines count from 1, and lines from the start of the input.
    #[error("document {document}, line {line}: {}", printable(problem))]
    At { document: usize, line: usize, problem: String },
    #[error("line {line}: {}", Flaw::private_key())]
    PrivateKey { line: usize },
    #[error(transparent)]
    Option(#[from] InvalidOption),
    #[error(transparent)]
    Resources(#[from] RequestAboveLimit),
}
