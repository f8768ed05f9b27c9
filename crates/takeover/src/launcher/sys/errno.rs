//! The C library's way to report an error.

use std::io;

use libc::c_long;

pub(super) fn checked(outcome: c_long) -> io::Result<c_long> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(outcome) }
}
