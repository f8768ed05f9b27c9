//! Converts one route's rules to the form that proxies apply.

use std::collections::BTreeSet;

use borough_api::{
    peer_access::names_peer,
    routes::WHOLE_SHARE,
    v1::{self, route_filter::Kind, route_match::Path},
};
use borough_config::{
    Capability, client_id,
    document::route::{
        Duration, ExtensionRef, FaultSpec, FieldMatch, Filter, GrpcMatch, Header, HeaderModifier,
        HttpMatch, Match, Mirror, PathMatchType, PathModifier, Redirect, Rule, ServiceRef,
    },
};
use serde_json::Number;

use super::{
    admitted::AdmittedRoutes,
    services::{Problem, Resolver},
};

pub(super) trait CompiledMatch: Match {
    fn compile(&self) -> v1::RouteMatch;
}

/// A backend or a mirror that is a peer's Service.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NamedImport {
    /// Where the route names it.
    pub(super) path: String,
    pub(crate) key: String,
    pub(super) port: u32,
}

pub(super) struct RuleCompiler<'a> {
    pub(super) resolver: Resolver<'a>,
    pub(super) routes: &'a AdmittedRoutes,
    /// The first reference that could not be resolved.
    pub(super) unresolved: Option<Problem>,
    /// Each port of a peer's Service that the rules name, once.
    pub(super) imports: Vec<NamedImport>,
}

impl RuleCompiler<'_> {
    /// The result's name has only the rule's own part.
    pub(super) fn rule<M: CompiledMatch>(&mut self, index: usize, rule: &Rule<M>) -> v1::RouteRule {
        let path = format!("spec.rules[{index}]");
        let name = rule.name.as_ref().map_or_else(|| index.to_string(), ToString::to_string);
        let filters = self.filters(&rule.filters, &path);
        let backends = rule.backend_refs.iter().enumerate().map(|(index, backend)| {
            let path = format!("{path}.backendRefs[{index}]");
            let (service, port) = self.backend(&backend.target(), &path).unwrap_or_default();
            let filters = self.filters(&backend.filters, &path);
            v1::RouteBackend { service, port, weight: backend.weight(), filters }
        });
        let timeouts = rule.timeouts.clone().unwrap_or_default();
        let mut compiled = v1::RouteRule {
            name: Some(v1::RouteName { rule: name, ..Default::default() }),
            requires: Vec::new(),
            matches: rule.matches.iter().map(M::compile).collect(),
            filters,
            backends: backends.collect(),
            request_timeout_millis: timeouts.request.as_ref().map(Duration::millis),
            backend_timeout_millis: timeouts.backend_request.as_ref().map_or(0, Duration::millis),
            retry: rule.retry.as_ref().map(|retry| v1::RouteRetry {
                retries: retry.retries(),
                statuses: retry.codes.clone(),
                backoff_millis: retry.backoff.as_ref().map_or(0, Duration::millis),
            }),
        };
        // An older proxy would not ask whether its pod's calls may go there.
        if names_peer(&compiled) {
            compiled.requires.push(Capability::Failover.name().to_owned());
        }
        compiled
    }

    fn backend(&mut self, backend: &ServiceRef, path: &str) -> Option<(String, u32)> {
        let resolved = self.resolver.backend(backend);
        let (key, port) = self.or_note(resolved, path)?;
        let is_known = |known: &NamedImport| known.key == key && known.port == port;
        if backend.import().is_some() && !self.imports.iter().any(is_known) {
            self.imports.push(NamedImport { path: path.to_owned(), key: key.clone(), port });
        }
        Some((key, port))
    }

    fn or_note<T>(&mut self, resolved: Result<T, Problem>, path: &str) -> Option<T> {
        if let Err(problem) = &resolved {
            self.unresolved.get_or_insert_with(|| problem.clone().at(path));
        }
        resolved.ok()
    }

    fn filters(&mut self, filters: &[Filter], path: &str) -> Vec<v1::RouteFilter> {
        let compile = |(index, filter)| self.filter(filter, &format!("{path}.filters[{index}]"));
        filters.iter().enumerate().filter_map(compile).collect()
    }

    /// As the specification asks, a mirror that cannot be resolved is dropped, and an extension that
    /// cannot be fails its requests.
    fn filter(&mut self, filter: &Filter, path: &str) -> Option<v1::RouteFilter> {
        let kind = if let Some(changes) = &filter.request_header_modifier {
            Some(Kind::RequestHeaders(request_header_changes(changes)))
        } else if let Some(changes) = &filter.response_header_modifier {
            Some(Kind::ResponseHeaders(header_changes(changes)))
        } else if let Some(rewrite) = &filter.url_rewrite {
            let hostname = rewrite.hostname.clone().unwrap_or_default();
            Some(Kind::Rewrite(v1::Rewrite {
                hostname,
                path: rewrite.path.as_ref().map(path_change),
            }))
        } else if let Some(written) = &filter.request_redirect {
            Some(Kind::Redirect(redirect(written)))
        } else if let Some(mirror) = &filter.request_mirror {
            Some(Kind::Mirror(self.mirror(mirror, path)?))
        } else {
            let resolved = self.fault(filter.extension_ref.as_ref());
            self.or_note(resolved, &format!("{path}.extensionRef")).map(Kind::Fault)
        };
        Some(v1::RouteFilter { kind })
    }

    fn mirror(&mut self, mirror: &Mirror, path: &str) -> Option<v1::Mirror> {
        let path = format!("{path}.requestMirror.backendRef");
        let (service, port) = self.backend(&mirror.backend_ref, &path)?;
        let (numerator, denominator) = mirror.share();
        Some(v1::Mirror { service, port, share: share(numerator.into(), denominator.into()) })
    }

    fn fault(&self, named: Option<&ExtensionRef>) -> Result<v1::Fault, Problem> {
        let name = named.and_then(ExtensionRef::fault).ok_or_else(|| {
            Problem::new("InvalidKind", "the one extension is a Fault of the group borough.mesh")
        })?;
        let FaultSpec { delay, abort } = self.routes.fault(name).ok_or_else(|| {
            let message = format!("{} has no valid Fault {name:.63}", self.resolver.namespace);
            Problem::new("BackendNotFound", message)
        })?;
        let of_percent = |percent: &Number| share(percent.as_f64().unwrap_or_default(), 100.0);
        let mut fault = v1::Fault::default();
        if let Some(delay) = delay {
            fault.delay_millis = delay.duration.millis();
            fault.delay_share = of_percent(&delay.percent);
        }
        if let Some(abort) = abort {
            fault.abort_status = abort.status();
            fault.abort_grpc_status = abort.grpc_status.unwrap_or_default() as u32;
            fault.abort_share = of_percent(&abort.percent);
        }
        Ok(fault)
    }
}

impl CompiledMatch for HttpMatch {
    fn compile(&self) -> v1::RouteMatch {
        let value = self.path_value().to_owned();
        v1::RouteMatch {
            path: Some(match self.path_type() {
                PathMatchType::Exact => Path::ExactPath(value),
                PathMatchType::PathPrefix => Path::PathPrefix(value),
                PathMatchType::RegularExpression => Path::PathPattern(value),
            }),
            method: self.method.map(|method| method.as_str().to_owned()).unwrap_or_default(),
            headers: fields(&self.headers, str::to_ascii_lowercase),
            query: fields(&self.query_params, str::to_owned),
        }
    }
}

impl CompiledMatch for GrpcMatch {
    fn compile(&self) -> v1::RouteMatch {
        let method = self.method.as_ref().map(|method| {
            let is_pattern = method.is_pattern();
            // Protobuf may start a full name with a dot, which a call's path never has.
            let without_dot = method.service.strip_prefix('.').filter(|_| !is_pattern);
            v1::GrpcMethodMatch {
                service: without_dot.unwrap_or(&method.service).to_owned(),
                method: method.method.clone(),
                is_pattern,
            }
        });
        v1::RouteMatch {
            path: method.map(Path::GrpcMethod),
            headers: fields(&self.headers, str::to_ascii_lowercase),
            ..Default::default()
        }
    }
}

/// Of several with one name, only the first counts.
fn fields(matches: &[FieldMatch], normal_name: fn(&str) -> String) -> Vec<v1::FieldMatch> {
    let mut seen = BTreeSet::new();
    let compiled = matches.iter().map(|field| v1::FieldMatch {
        name: normal_name(&field.name),
        value: field.value.clone(),
        is_pattern: field.is_pattern(),
    });
    compiled.filter(|field| seen.insert(field.name.clone())).collect()
}

/// A version that an earlier release stored may set the caller's identity, which its proxies would do.
fn request_header_changes(changes: &HeaderModifier) -> v1::HeaderChanges {
    let mut compiled = header_changes(changes);
    for headers in [&mut compiled.set, &mut compiled.add] {
        headers.retain(|header| !client_id::is_header(header.name.as_bytes()));
    }
    compiled
}

fn header_changes(changes: &HeaderModifier) -> v1::HeaderChanges {
    let header =
        |header: &Header| v1::Header { name: header.name.clone(), value: header.value.clone() };
    v1::HeaderChanges {
        set: changes.set.iter().map(header).collect(),
        add: changes.add.iter().map(header).collect(),
        remove: changes.remove.clone(),
    }
}

fn redirect(redirect: &Redirect) -> v1::Redirect {
    v1::Redirect {
        status: redirect.status(),
        scheme: redirect.scheme.map(|scheme| scheme.as_str().to_owned()).unwrap_or_default(),
        hostname: redirect.hostname.clone().unwrap_or_default(),
        port: redirect.port.map_or(0, |port| port.get().into()),
        path: redirect.path.as_ref().map(path_change),
    }
}

fn path_change(change: &PathModifier) -> v1::PathChange {
    v1::PathChange {
        replacement: change.replacement().to_owned(),
        is_for_prefix: change.is_for_prefix(),
    }
}

fn share(part: f64, whole: f64) -> u32 {
    (part / whole * f64::from(WHOLE_SHARE)).round() as u32
}
