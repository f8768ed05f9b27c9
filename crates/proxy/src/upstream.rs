//! The proxy's connections to servers: one connection, the making of one, and a pool of idle ones.

mod connection;
mod dialer;
mod kept;
mod pool;

pub(crate) use self::{
    connection::{Meters, Transport, Upstream},
    dialer::{Connect, Dialer, Dialling},
    pool::Pool,
};
