//! A Service's annotations for timeouts and retries.

use std::collections::BTreeMap;

use borough_api::{catalog::rules::*, v1::CallRules};
use borough_config::keys;

/// Returns the rules, and a sentence for each annotation that cannot be used. A flaw in an
/// annotation about retries turns retries off, because the default might repeat a request that must
/// not be repeated.
pub(super) fn read(annotations: &BTreeMap<String, String>) -> (Option<CallRules>, Vec<String>) {
    let mut reader = Reader { annotations, flaws: Vec::new() };
    let timeout_millis =
        reader.read(keys::TIMEOUT, "", "a time from 1ms to 1h, such as 5s", |text| {
            if text.is_empty() {
                return Some(0);
            }
            let time = humantime::parse_duration(text).ok()?;
            u32::try_from(time.as_millis())
                .ok()
                .filter(|millis| (1..=MAX_TIMEOUT_MILLIS).contains(millis))
        });
    let retries = reader.read(keys::RETRIES, "0", "a number from 0 to 5", |text| {
        text.parse().ok().filter(|count| *count <= MAX_RETRIES)
    });
    let methods = reader.read(
        keys::RETRY_METHODS,
        "GET,HEAD,OPTIONS",
        "up to 16 methods, such as GET,POST",
        |text| {
            list(text, |method| {
                Some(method.to_ascii_uppercase()).filter(|method| is_method(method))
            })
        },
    );
    let statuses = reader.read(
        keys::RETRY_STATUSES,
        "502,503,504",
        "up to 16 statuses from 400 to 599",
        |text| {
            list(text, |status| status.parse().ok().filter(|status| (400..600).contains(status)))
        },
    );
    let budget = reader.read(keys::RETRY_BUDGET, "20%", "a percentage from 0% to 100%", |text| {
        text.strip_suffix('%')?.parse().ok().filter(|percent| *percent <= MAX_BUDGET_PERCENT)
    });

    let mut rules = match (retries, methods, statuses, budget) {
        (
            Some(retries @ 1..),
            Some(retry_methods),
            Some(retry_statuses),
            Some(retry_budget_percent),
        ) => CallRules {
            timeout_millis: 0,
            retries,
            retry_methods,
            retry_statuses,
            retry_budget_percent,
        },
        _ => CallRules::default(),
    };
    rules.timeout_millis = timeout_millis.unwrap_or_default();
    (Some(rules).filter(|rules| *rules != CallRules::default()), reader.flaws)
}

struct Reader<'a> {
    annotations: &'a BTreeMap<String, String>,
    flaws: Vec<String>,
}

impl Reader<'_> {
    fn read<T>(
        &mut self,
        key: &str,
        default: &str,
        rule: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = parse(self.annotations.get(key).map_or(default, |text| text.trim()));
        if value.is_none() {
            self.flaws.push(format!("its annotation {key} must be {rule}"));
        }
        value
    }
}

fn list<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items: Vec<_> =
        text.split_terminator(',').map(|item| parse(item.trim())).collect::<Option<_>>()?;
    (items.len() <= MAX_LISTED).then_some(items)
}

/// `text` is the value of each annotation in turn. Returns whether one of them takes it.
#[cfg(feature = "fuzz")]
pub fn fuzz(text: &str) -> bool {
    let takes = |key: &str| {
        let annotations =
            [(keys::RETRIES, "1"), (key, text)].map(|pair| (pair.0.into(), pair.1.into()));
        let (rules, flaws) = read(&annotations.into());
        let rules = rules.unwrap_or_default();
        assert!(rules.retries <= MAX_RETRIES && rules.timeout_millis <= MAX_TIMEOUT_MILLIS);
        assert!(flaws.is_empty() || key == keys::TIMEOUT || rules.retries == 0);
        flaws.is_empty()
    };
    [keys::TIMEOUT, keys::RETRIES, keys::RETRY_METHODS, keys::RETRY_STATUSES, keys::RETRY_BUDGET]
        .map(takes)
        .contains(&true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(pairs: &[(&str, &str)]) -> (Option<CallRules>, Vec<String>) {
        read(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }

    #[test]
    fn nothing_is_retried_unless_asked_and_then_only_safe_methods() {
        assert_eq!(with(&[(keys::RETRY_METHODS, "POST")]), (None, vec![]));
        let rules = with(&[(keys::RETRIES, " 2 "), (keys::TIMEOUT, "1s 500ms")]).0.unwrap();
        assert!(are_sound(&rules) && (rules.retries, rules.timeout_millis) == (2, 1500));
        assert_eq!(rules.retry_methods, ["GET", "HEAD", "OPTIONS"]);
    }

    #[test]
    fn a_bad_value_is_named_and_turns_retries_off() {
        for (key, value) in [
            (keys::RETRIES, "6"),
            (keys::RETRY_METHODS, "GET POST"),
            (keys::RETRY_STATUSES, "200"),
            (keys::RETRY_STATUSES, &"500,".repeat(17)),
            (keys::RETRY_BUDGET, "0.2"),
        ] {
            let (rules, flaws) = with(&[(keys::RETRIES, "1"), (key, value)]);
            assert!(rules.is_none() && flaws.len() == 1 && flaws[0].contains(key), "{value}");
        }
        assert!(["5", "0s", "2h"].iter().all(|value| with(&[(keys::TIMEOUT, value)]).1.len() == 1));
    }
}
