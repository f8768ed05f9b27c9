//! One plane for tests that run at the same time and do not disturb it.

use std::{
    mem,
    ops::Deref,
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
};

use super::tenant::Tenant;

static IN_USE: Mutex<Weak<Tenant>> = Mutex::new(Weak::new());

/// A tenant with a plane, which goes when its last test ends. Each test needs app names of its own.
pub struct SharedTenant(Arc<Tenant>);

impl SharedTenant {
    pub fn join() -> Self {
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        let tenant = in_use.upgrade().unwrap_or_else(|| Arc::new(Tenant::with_plane("shared")));
        *in_use = Arc::downgrade(&tenant);
        Self(tenant)
    }
}

impl Deref for SharedTenant {
    type Target = Tenant;

    fn deref(&self) -> &Tenant {
        &self.0
    }
}

impl Drop for SharedTenant {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The namespace {} is kept.", self.namespace);
            // Or the last test to pass would delete it.
            mem::forget(Arc::clone(&self.0));
        }
    }
}
