//! One line of `check`.

use std::fmt;

use borough_api::text::without_controls;
use serde::Serialize;

/// A failure or a warning cannot be made without a remedy.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub(super) check: &'static str,
    pub(super) status: Status,
    pub detail: String,
    pub(super) remedy: Option<String>,
    /// Further fields of the JSON, such as the pods that the finding is about.
    #[serde(flatten)]
    pub(super) extra: Option<serde_json::Value>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// The caller may not look.
    Skipped,
    Warning,
    Failed,
}

impl Finding {
    pub(super) fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, detail: detail.into(), remedy: None, extra: None }
    }

    pub(super) fn skipped(check: &'static str, detail: impl Into<String>) -> Self {
        Self { status: Status::Skipped, ..Self::ok(check, detail) }
    }

    pub(super) fn warning(
        check: &'static str,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { status: Status::Warning, remedy: Some(remedy.into()), ..Self::ok(check, detail) }
    }

    pub(super) fn failed(
        check: &'static str,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { status: Status::Failed, ..Self::warning(check, detail, remedy) }
    }

    pub fn has_failed(&self) -> bool {
        self.status == Status::Failed
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Skipped => "skipped",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        writeln!(f, "{status:<8} {:<8} {}", self.check, without_controls(&self.detail))?;
        if let Some(remedy) = &self.remedy {
            writeln!(f, "{:<17} {}", "", without_controls(remedy))?;
        }
        Ok(())
    }
}
