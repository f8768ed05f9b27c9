//! The callers that a change of Policies allows or refuses. Policies add up, so adding or removing a
//! rule changes nothing if another rule allows the same.

use std::{collections::BTreeSet, num::NonZeroU16};

use borough_config::{
    Namespace,
    document::{Document, Labels, PolicyMode, PolicySpec, Route, RoutePath, Rule, Source},
    policy::normal_path,
};

use super::{Direction, Effect, Topic, documents::Documents};

/// Who may call a pod that no Policy selects.
const ANYONE: &str = "every member's workloads, and callers in plaintext";

/// The limit on a namespace's changed selectors times its Policies. Each such pair is compared with all
/// Policies, so the work grows quickly.
const MAX_PAIRS: usize = 10_000;

/// A change for one caller: its direction, the caller, and the ports and routes.
type CallerChange = (Direction, String, String);

pub(super) fn of(before: &Documents, after: &Documents) -> Vec<Effect> {
    let all = before.held.iter().chain(&after.held);
    let mut effects = Vec::new();
    for home in all.map(|held| &held.namespace).collect::<BTreeSet<_>>() {
        let old = policies(before, home);
        let new = policies(after, home);
        let added = || new.iter().filter(|policy| !old.contains(policy));
        for policy in added().filter(|policy| policy.mode == PolicyMode::Audit) {
            let target = target(&policy.selector, home);
            let message =
                format!("a Policy in audit refuses nothing at {target}, and shows what it would");
            effects.push(Effect::new(Topic::Callers, Direction::Changed, target, message));
        }
        let changed = added().chain(old.iter().filter(|policy| !new.contains(policy)));
        let selectors: BTreeSet<_> = changed.map(|policy| &policy.selector).collect();
        if selectors.len() * (old.len() + new.len()) > MAX_PAIRS {
            let message = format!(
                "which callers of {home} change, as too many of its Policies do: preview them in parts"
            );
            effects.push(Effect::new(Topic::Callers, Direction::Unknown, home, message));
            continue;
        }
        let mut reported = BTreeSet::new();
        for selector in selectors {
            let general = caller_changes(selector, &old, &new, home);
            // Pods that another Policy selects too are reported separately, if their callers change differently.
            let narrower = old
                .iter()
                .chain(&new)
                .filter_map(|policy| intersection(selector, &policy.selector));
            for labels in [selector.clone()].into_iter().chain(narrower) {
                if reported.contains(&labels) {
                    continue;
                }
                let own = caller_changes(&labels, &old, &new, home);
                if labels == *selector || own != general {
                    effects.extend(to_effects(own, &target(&labels, home), labels != *selector));
                    reported.insert(labels);
                }
            }
        }
    }
    effects
}

fn to_effects(
    caller_changes: BTreeSet<CallerChange>,
    target: &str,
    is_exception: bool,
) -> Vec<Effect> {
    if caller_changes.is_empty() && is_exception {
        let message = format!("the callers of {target} stay as they are");
        return vec![Effect::new(Topic::Callers, Direction::Kept, target, message)];
    }
    let effect = |(change, caller, how): CallerChange| {
        let message = format!("calls to {target} from {caller}{how}");
        Effect::new(Topic::Callers, change, caller, message)
    };
    caller_changes.into_iter().map(effect).collect()
}

fn policies<'a>(documents: &'a Documents, home: &Namespace) -> Vec<&'a PolicySpec> {
    let here = documents.held.iter().filter(|held| held.namespace == *home);
    here.filter_map(|held| match &held.document {
        Document::Policy(policy) => Some(&policy.spec),
        _ => None,
    })
    .collect()
}

/// The labels that a pod needs to match both selectors. `None` if no pod can.
fn intersection(one: &Labels, other: &Labels) -> Option<Labels> {
    let agree = other.iter().all(|(key, value)| one.get(key).is_none_or(|own| own == value));
    agree.then(|| one.clone().into_iter().chain(other.clone()).collect())
}

fn caller_changes(
    labels: &Labels,
    old: &[&PolicySpec],
    new: &[&PolicySpec],
    home: &Namespace,
) -> BTreeSet<CallerChange> {
    let others =
        |change| (change, ANYONE.to_owned(), ", but for those that a Policy lists".to_owned());
    match (rules(old, labels), rules(new, labels)) {
        (None, None) => BTreeSet::new(),
        (None, Some(new)) => {
            let mut caller_changes = allowed_only_by(&new, &[], home, Direction::Kept);
            caller_changes.insert(others(Direction::Lost));
            caller_changes
        }
        (Some(_), None) => [(Direction::Gained, ANYONE.to_owned(), String::new())].into(),
        (Some(old), Some(new)) => {
            &allowed_only_by(&new, &old, home, Direction::Gained)
                | &allowed_only_by(&old, &new, home, Direction::Lost)
        }
    }
}

/// The rules that apply to a pod with these labels. `None` if no enforcing Policy selects it.
fn rules<'a>(policies: &[&'a PolicySpec], labels: &Labels) -> Option<Vec<&'a Rule>> {
    let enforcing =
        |policy: &&&PolicySpec| policy.mode == PolicyMode::Enforce && policy.selects(labels);
    let mut selecting = policies.iter().filter(enforcing).peekable();
    selecting.peek()?;
    Some(selecting.flat_map(|policy| &policy.allow).collect())
}

/// What `rules` allow and `others` do not.
fn allowed_only_by(
    rules: &[&Rule],
    others: &[&Rule],
    home: &Namespace,
    change: Direction,
) -> BTreeSet<CallerChange> {
    let mut caller_changes = BTreeSet::new();
    for rule in rules.iter().filter(|rule| !others.contains(rule)) {
        let ports: Vec<_> = or_all(&rule.ports).collect();
        let requests: Vec<_> = or_all(&rule.routes).flat_map(by_method).collect();
        for source in &rule.from {
            let lists = |rule: &&&Rule| rule.from.iter().any(|wide| includes(wide, source, home));
            let listing: Vec<_> = others.iter().filter(lists).collect();
            // Ports at which the same requests are newly allowed are reported together.
            let mut groups = Vec::<(Vec<Option<&NonZeroU16>>, Vec<&Option<Route>>)>::new();
            for port in &ports {
                let has_port = |rule: &Rule| {
                    rule.ports.is_empty() || port.is_some_and(|port| rule.ports.contains(port))
                };
                let is_new = |request: &&Option<Route>| {
                    !listing
                        .iter()
                        .any(|rule| has_port(rule) && allows(&rule.routes, request.as_ref()))
                };
                let new: Vec<_> = requests.iter().filter(is_new).collect();
                match groups.iter_mut().find(|(_, same)| *same == new) {
                    Some((ports, _)) => ports.push(*port),
                    None if new.is_empty() => {}
                    None => groups.push((vec![*port], new)),
                }
            }
            let caller = caller(source, home);
            caller_changes.extend(groups.iter().map(|(ports, new)| {
                (change, caller.clone(), describe_ports_and_routes(ports, new))
            }));
        }
    }
    caller_changes
}

/// Yields each item, or one `None` for an empty list, which in a Policy means all.
fn or_all<T>(list: &[T]) -> impl Iterator<Item = Option<&T>> {
    list.iter().map(Some).chain(list.is_empty().then_some(None))
}

fn by_method(route: Option<&Route>) -> Vec<Option<Route>> {
    let Some(route) = route else { return vec![None] };
    let one = |method: Option<_>| Route {
        methods: method.into_iter().cloned().collect(),
        ..route.clone()
    };
    or_all(&route.methods).map(one).map(Some).collect()
}

fn includes(wide: &Source, narrow: &Source, home: &Namespace) -> bool {
    let namespace =
        |source: &Source| source.namespace.clone().or(source.peer.is_none().then(|| home.clone()));
    match (&wide.plaintext, &narrow.plaintext) {
        (Some(wide), Some(narrow)) => wide.0.contains(&narrow.0),
        (None, None) => {
            wide.peer == narrow.peer
                && (namespace(wide).is_none() || namespace(wide) == namespace(narrow))
                && (wide.service_account.is_none()
                    || wide.service_account == narrow.service_account)
        }
        _ => false,
    }
}

fn allows(routes: &[Route], request: Option<&Route>) -> bool {
    let Some(request) = request.filter(|_| !routes.is_empty()) else { return routes.is_empty() };
    let normal = |path: &RoutePath| normal_path(&path.to_string()).unwrap_or_default().into_owned();
    let start = request.path.as_ref().or(request.path_prefix.as_ref()).map(normal);
    routes.iter().any(|route| {
        let has_method = route.methods.is_empty()
            || request.methods.first().is_some_and(|method| route.methods.contains(method));
        let is_under = |prefix: String| {
            let rest = start.as_ref().and_then(|path| path.strip_prefix(&prefix));
            rest.is_some_and(|rest| {
                prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/')
            })
        };
        has_method
            && route
                .path
                .as_ref()
                .is_none_or(|path| request.path.is_some() && start == Some(normal(path)))
            && route.path_prefix.as_ref().map(normal).is_none_or(is_under)
    })
}

pub(super) fn target(labels: &Labels, home: &Namespace) -> String {
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    match labels.join(",") {
        none if none.is_empty() => format!("the pods of {home}"),
        labels => format!("the pods of {home} with {labels}"),
    }
}

fn caller(source: &Source, home: &Namespace) -> String {
    let namespace = source.namespace.as_ref().unwrap_or(home);
    let of_peer = source.peer.as_ref().map(|peer| format!(" of peer {peer}")).unwrap_or_default();
    match source {
        Source { plaintext: Some(network), .. } => format!("plaintext {network}"),
        Source { peer: Some(peer), namespace: None, .. } => format!("peer {peer}"),
        Source { service_account: Some(account), .. } => {
            format!("account {namespace}/{account}{of_peer}")
        }
        _ => format!("namespace {namespace}{of_peer}"),
    }
}

fn describe_ports_and_routes(ports: &[Option<&NonZeroU16>], requests: &[&Option<Route>]) -> String {
    let ports: Vec<_> = ports.iter().flatten().map(ToString::to_string).collect();
    let request = |route: &Route| {
        let method = route.methods.first().map_or("any method".to_owned(), ToString::to_string);
        match (&route.path, &route.path_prefix) {
            (Some(path), _) => format!("{method} {path}"),
            (_, Some(prefix)) => format!("{method} under {prefix}"),
            _ => method,
        }
    };
    let requests: Vec<_> = requests.iter().copied().flatten().map(request).collect();
    let ports = match ports.len() {
        0 => ", at every port".to_owned(),
        1 => format!(", at port {}", ports[0]),
        _ => format!(", at ports {}", ports.join(", ")),
    };
    if requests.is_empty() { ports } else { format!("{ports}, for {}", requests.join(", ")) }
}
