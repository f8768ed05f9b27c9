//! Which endpoint a request goes to, and whether it is sent again. No I/O.

mod attempts;
mod balancer;
mod host;
mod load;
mod reuse;
mod settings;
mod tier;

pub(crate) use self::{
    attempts::{Attempts, MAX_REPLAY_BYTES, Outcome},
    balancer::{Balancer, Balancers, NO_ENDPOINT_MESSAGE, Rank, better_of},
    host::Host,
    reuse::{KEEP_TIME, Purpose},
    settings::Settings,
};
