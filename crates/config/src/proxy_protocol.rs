//! The value of the annotation [`PROXY_PROTOCOL_PORTS`](crate::keys::PROXY_PROTOCOL_PORTS).

use std::num::NonZeroU16;

use crate::ports;

const MAX_PORTS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPorts {
    #[error("write port numbers from 1 to 65535 with commas between them, such as \"5432,8080\"")]
    NotPorts,
    #[error("port {0} is the proxy's own")]
    OfProxy(u16),
    #[error("it lists more than {MAX_PORTS} ports")]
    TooMany,
}

/// A port that is left out by mistake would let its callers write the header, so no item may be skipped.
pub fn check_ports(list: &str) -> Result<(), InvalidPorts> {
    if list.is_empty() {
        return Ok(());
    }
    for (index, item) in list.split(',').enumerate() {
        let port = item.trim().parse::<NonZeroU16>().or(Err(InvalidPorts::NotPorts))?.get();
        if ports::OF_PROXY.contains(&port) {
            return Err(InvalidPorts::OfProxy(port));
        }
        if index == MAX_PORTS {
            return Err(InvalidPorts::TooMany);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_the_apps_ports_passes() {
        for list in ["", "5432", "80, 65535", &["80"; MAX_PORTS].join(",")] {
            assert_eq!(check_ports(list), Ok(()), "{list}");
        }
    }

    #[test]
    fn any_other_value_is_refused_with_its_cause() {
        for list in ["http", "0", "65536", "80,", "80;81", "80-90"] {
            assert_eq!(check_ports(list), Err(InvalidPorts::NotPorts), "{list}");
        }
        assert_eq!(check_ports("80,7643"), Err(InvalidPorts::OfProxy(ports::TUNNEL)));
        assert_eq!(check_ports(&["80"; MAX_PORTS + 1].join(",")), Err(InvalidPorts::TooMany));
    }
}
