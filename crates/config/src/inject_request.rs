//! A pod's request for auto-injection.

use crate::{PlaneRef, keys};

/// What the annotation [`keys::INJECT`] asks for, if it asks for a proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InjectRequest {
    AnyPlane,
    Plane(PlaneRef),
}

impl InjectRequest {
    pub fn read(annotation: &str) -> Option<Self> {
        match annotation {
            keys::ON => Some(Self::AnyPlane),
            named => named.parse().ok().map(Self::Plane),
        }
    }

    /// Whether `plane` should act, for a pod that has the proxy of `present`. Only a plane that is
    /// named takes a pod from another.
    pub fn is_for(&self, plane: &PlaneRef, present: Option<&PlaneRef>) -> bool {
        match self {
            Self::AnyPlane => present.is_none_or(|present| present == plane),
            Self::Plane(named) => named == plane,
        }
    }
}
