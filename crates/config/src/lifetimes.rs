//! How long a plane's certificates live. `charts/borough` checks the same bounds.

use std::{fmt, str::FromStr, time::Duration};

use crate::InvalidName;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = MINUTE.saturating_mul(60);
const DAY: Duration = HOUR.saturating_mul(24);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lifetimes {
    pub leaf: Duration,
    pub issuer: Duration,
    pub root: Duration,
}

/// A whole number of minutes, hours or days, such as `90d`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lifetime {
    text: String,
    duration: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadLifetimes {
    #[error("the leaf lifetime must be from 10m to 7d")]
    Leaf,
    #[error("the issuer lifetime must be at least three times the leaf lifetime")]
    Issuer,
    #[error("the root lifetime must be from 1d to 7300d, and at least twice the issuer lifetime")]
    Root,
}

impl Lifetimes {
    pub const DEFAULT: Self =
        Self { leaf: DAY, issuer: DAY.saturating_mul(90), root: DAY.saturating_mul(1825) };

    /// An issuer is replaced with a third of its life left, which must hold a whole leaf.
    pub fn new(
        leaf: Option<&Lifetime>,
        issuer: Option<&Lifetime>,
        root: Option<&Lifetime>,
    ) -> Result<Self, BadLifetimes> {
        let or =
            |given: Option<&Lifetime>, default| given.map_or(default, |lifetime| lifetime.duration);
        let leaf = or(leaf, Self::DEFAULT.leaf);
        let issuer = or(issuer, Self::DEFAULT.issuer);
        let root = or(root, Self::DEFAULT.root);
        if !(10 * MINUTE..=7 * DAY).contains(&leaf) {
            Err(BadLifetimes::Leaf)
        } else if issuer < 3 * leaf {
            Err(BadLifetimes::Issuer)
        } else if !(DAY.max(2 * issuer)..=7300 * DAY).contains(&root) {
            Err(BadLifetimes::Root)
        } else {
            Ok(Self { leaf, issuer, root })
        }
    }
}

impl FromStr for Lifetime {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let duration =
            [('m', MINUTE), ('h', HOUR), ('d', DAY)].into_iter().find_map(|(suffix, unit)| {
                let count =
                    text.strip_suffix(suffix).filter(|digits| !digits.starts_with(['0', '+']))?;
                Some(unit * count.parse::<u32>().ok()?)
            });
        let rule = "a whole number of minutes, hours or days, such as 30m, 24h or 90d";
        let duration = duration.ok_or_else(|| InvalidName::new(text, "lifetime", rule))?;
        Ok(Self { text: text.to_owned(), duration })
    }
}

impl fmt::Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bound_refuses_what_is_just_past_it() {
        let check = |given: [&str; 3]| {
            let [leaf, issuer, root] = given.map(|text| text.parse().ok());
            Lifetimes::new(leaf.as_ref(), issuer.as_ref(), root.as_ref()).err()
        };
        for good in [["", "", ""], ["10m", "30m", "1d"], ["7d", "3650d", "7300d"]] {
            assert_eq!(check(good), None);
        }
        for (bad, error) in [
            (["9m", "", ""], BadLifetimes::Leaf),
            (["169h", "", ""], BadLifetimes::Leaf),
            (["", "71h", ""], BadLifetimes::Issuer),
            (["", "", "179d"], BadLifetimes::Root),
            (["10m", "30m", "23h"], BadLifetimes::Root),
            (["", "4294967295d", "7301d"], BadLifetimes::Root),
        ] {
            assert_eq!(check(bad), Some(error));
        }
    }

    #[test]
    fn a_lifetime_is_one_number_and_one_unit() {
        for bad in ["", "h", "0h", "+1h", "-1h", "1.5h", "1h30m", "60s", "1 d", "99999999999d"] {
            assert!(bad.parse::<Lifetime>().is_err(), "{bad}");
        }
    }
}
