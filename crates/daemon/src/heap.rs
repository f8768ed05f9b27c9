//! Gives freed memory back to the kernel.
//!
//! glibc keeps all that lies below a block which is still in use, until it is told otherwise. Only a
//! call into C can tell it, and that is the reason for the `unsafe` here.

#![allow(unsafe_code)]

/// Takes up to some milliseconds. With another C library it does nothing.
pub fn trim_heap() {
    // SAFETY: It takes no pointer, takes the allocator's own locks, and changes no block that is in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
