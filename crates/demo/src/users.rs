//! Where each of the demo's users works, as a kubeconfig would say.

use borough_api::fleet::Entry;
use borough_config::{Namespace, PlaneRef};

use crate::{ADMIN, BANKER, Bank, RESEARCHER, Shop};

/// The namespace of a command that names none.
pub fn default_namespace(user: &str) -> Namespace {
    match user {
        BANKER => Bank::plane().namespace,
        RESEARCHER => Bank::lab(),
        _ => Shop::plane().namespace,
    }
}

pub fn plane_of(namespace: &Namespace) -> PlaneRef {
    if [Bank::plane().namespace, Bank::lab()].contains(namespace) {
        Bank::plane()
    } else {
        Shop::plane()
    }
}

/// The user's list of planes, in which users stand for contexts. The admin has the banker's login
/// too, and anyone else has only their own.
pub fn fleet(user: &str) -> Vec<Entry> {
    let mut bank = Entry::new(if user == ADMIN { BANKER } else { user }, Bank::plane());
    if user == RESEARCHER {
        bank.namespace = Bank::lab();
    }
    vec![Entry::new(user, Shop::plane()), bank]
}
