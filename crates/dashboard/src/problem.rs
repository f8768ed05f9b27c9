//! Why a page or a tap cannot be shown, and what to do about it.

use borough_api::{ClientError, text};
use http::StatusCode;
use tonic::Code;

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub title: &'static str,
    pub advice: String,
}

impl Problem {
    pub fn new(status: StatusCode, title: &'static str, advice: impl AsRef<str>) -> Self {
        Self { status, title, advice: capitalised(&text::without_controls(advice.as_ref())) }
    }

    pub fn bad_address(advice: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "This address is not valid", advice)
    }

    pub fn no_page() -> Self {
        Self::new(StatusCode::NOT_FOUND, "There is no such page", "Start from the first page.")
    }

    pub fn no_fleet() -> Self {
        let advice = "The fleet is asked with your own logins. On your own machine, run: borough dashboard --fleet";
        Self::new(StatusCode::NOT_FOUND, "This dashboard has no fleet", advice)
    }

    pub fn refused(advice: impl AsRef<str>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "You lack the right to see this", advice)
    }
}

impl From<ClientError> for Problem {
    fn from(error: ClientError) -> Self {
        let code = match &error {
            _ if error.is_refusal() => return Self::refused(error.to_string()),
            ClientError::Plane(status) => status.code(),
            ClientError::NoPlane { .. } => {
                return Self::new(
                    StatusCode::NOT_FOUND,
                    "There is no plane here",
                    error.to_string(),
                );
            }
            _ => Code::Unavailable,
        };
        let (status, title, next) = match code {
            Code::InvalidArgument => return Self::bad_address(error.to_string()),
            Code::Unauthenticated => (
                StatusCode::UNAUTHORIZED,
                "Your login is not accepted",
                "Sign in again, and reload this page",
            ),
            Code::NotFound => (
                StatusCode::NOT_FOUND,
                "There is no such workload",
                "The overview lists those that have pods",
            ),
            Code::ResourceExhausted => {
                (StatusCode::TOO_MANY_REQUESTS, "The plane is busy", "Try again in a moment")
            }
            Code::Unimplemented => (
                StatusCode::BAD_GATEWAY,
                "The plane is older than this dashboard",
                "Install it again with this release's image",
            ),
            _ => (
                StatusCode::BAD_GATEWAY,
                "The plane cannot be reached",
                "Calls between pods go on without it",
            ),
        };
        Self::new(status, title, format!("{error}. {next}"))
    }
}

/// Errors are written in lower case.
pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// Advice, with its last stop, and the command that it ends with.
pub fn split_command(advice: &str) -> (String, Option<&str>) {
    let advice = advice.trim_end_matches('.');
    match advice.find(": borough ") {
        Some(at) => (advice[..=at].to_owned(), Some(&advice[at + 2..])),
        None => (format!("{advice}."), None),
    }
}
