//! Which releases work together.

use crate::v1::{HealthResponse, ProxyHealth};

/// Whether a proxy is of another image or release than its plane would give it now.
pub fn is_outdated(proxy: &ProxyHealth, plane: &HealthResponse) -> bool {
    proxy.image != plane.proxy_image
        || !(proxy.version.is_empty() || proxy.version == plane.version)
}

/// Adjacent minor versions work together, and so does a major version's first with what came before.
pub fn are_too_far_apart(one: &str, other: &str) -> bool {
    let (Some(one), Some(other)) = (major_and_minor(one), major_and_minor(other)) else {
        return false;
    };
    let older = one.min(other);
    let newer = one.max(other);
    match newer.0 - older.0 {
        0 => newer.1 - older.1 > 1,
        1 => newer.1 > 0,
        _ => true,
    }
}

fn major_and_minor(version: &str) -> Option<(u64, u64)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_neighbours_work_together() {
        let apart = |other| are_too_far_apart("0.2.1", other);
        assert_eq!(["0.1.0", "0.2.9", "0.3.0", "1.0.4", "", "dev"].map(apart), [false; 6]);
        assert_eq!(["0.0.9", "0.4.0", "1.1.0", "2.0.0"].map(apart), [true; 4]);
    }
}
