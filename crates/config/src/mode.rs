//! How a proxy comes between its app and the network.

use std::{fmt, str::FromStr};

use crate::InvalidName;

/// All but the last need no privilege.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// The launcher stands before each container's command.
    #[default]
    Launcher,
    /// Commands are left alone, and the library restarts a program under the launcher.
    Preload,
    /// There is no launcher, so only calls by name are meshed.
    Off,
    Nftables,
}

impl Mode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Preload => "preload",
            Self::Launcher => "launcher",
            Self::Off => "off",
            Self::Nftables => "nftables",
        }
    }

    pub fn takes_ports_over(self) -> bool {
        matches!(self, Self::Preload | Self::Launcher)
    }
}

impl FromStr for Mode {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let found = [Self::Preload, Self::Launcher, Self::Off, Self::Nftables]
            .into_iter()
            .find(|mode| mode.as_str() == text);
        found.ok_or_else(|| InvalidName::new(text, "mode", "preload, launcher, off or nftables"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
