//! What becomes of a system call that the filter holds.

use std::{io, thread};

use super::sys::Call;

const STACK_BYTES: usize = 256 << 10;

/// With an error instead the call fails. If it has had its answer already, nothing more happens.
pub(super) enum Outcome {
    /// The kernel makes it as the app asked.
    Resume,
    Succeed,
    /// It may have to wait, and so goes on in a thread of its own.
    Later(Work),
}

type Work = Box<dyn FnOnce(&Call) -> io::Result<Outcome> + Send>;

impl Outcome {
    pub(super) fn later(work: impl FnOnce(&Call) -> io::Result<Self> + Send + 'static) -> Self {
        Self::Later(Box::new(work))
    }
}

pub(super) fn conclude(call: Call, outcome: io::Result<Outcome>) {
    match outcome {
        Ok(Outcome::Resume) => call.resume(),
        Ok(Outcome::Succeed) => call.succeed(),
        Ok(Outcome::Later(work)) => {
            // With no thread the call is dropped, and so fails.
            let _ = spawn(move || {
                let outcome = work(&call);
                conclude(call, outcome);
            });
        }
        Err(error) => call.fail(error.raw_os_error().unwrap_or(libc::EIO)),
    }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
}
