//! What `tap` prints.

use borough_api::units;
use borough_api::v1::{Direction, Exchange, Party, Protocol, TapEvent};
use borough_config::connect::SESSION_KIND;
use serde_json::{Value, json};

use super::cells::{self, NOTHING, unless_empty};
use borough_api::resource;

/// Lines are printed as they come, so the columns of names widen when a longer name shows up.
#[derive(Default)]
pub struct Lines {
    client_width: usize,
    server_width: usize,
}

impl Lines {
    pub fn line(&mut self, event: &TapEvent) -> String {
        let exchange = event.exchange.clone().unwrap_or_default();
        let pod = |party: &Option<Party>| {
            let Party { pod, workload, .. } = party.clone().unwrap_or_default();
            let outsider = workload.filter(|workload| {
                ["ServiceAccount", "Namespace", "Outside", SESSION_KIND]
                    .contains(&workload.kind.as_str())
                    || workload.is_host()
            });
            let outsider = outsider.map(|workload| resource::display(&workload, ""));
            outsider.unwrap_or_else(|| unless_empty(&pod).unwrap_or("(deleted)").to_owned())
        };
        let client = pod(&event.client);
        let server = pod(&event.server);
        self.client_width = self.client_width.max(client.len());
        self.server_width = self.server_width.max(server.len());
        format!(
            "{time}  {direction:<3}  {client:<client_width$} -> {server:<server_width$}  {security:<5}  {status:<7}  {latency:>7}  {method:<4} {path}{refusal}{trace}",
            time = time(&exchange).get(11..23).unwrap_or_default(),
            direction = if event.direction() == Direction::Inbound { "in" } else { "out" },
            client_width = self.client_width,
            server_width = self.server_width,
            security = if is_mtls(event) { "mTLS" } else { "plain" },
            status = match (exchange.grpc_status, exchange.status) {
                (Some(code), _) => format!("grpc {code}"),
                (None, 0) => "none".to_owned(),
                (None, status @ ..500) if !exchange.success && exchange.refusal.is_empty() =>
                    format!("{status} cut"),
                (None, status) => status.to_string(),
            },
            latency = units::as_millis(exchange.latency)
                .map_or_else(|| NOTHING.to_owned(), units::compact_latency),
            method =
                if exchange.protocol() == Protocol::Unspecified { "TCP" } else { &exchange.method },
            refusal = match (exchange.refusal.as_str(), exchange.refusal_is_audit) {
                ("", _) => String::new(),
                (reason, false) => format!("  refused: {reason}"),
                (reason, true) => format!("  would refuse: {reason}"),
            },
            trace = unless_empty(&exchange.trace_id)
                .map(|id| format!("  trace {id}"))
                .unwrap_or_default(),
            path = unless_empty(&exchange.path).unwrap_or(&exchange.authority),
        )
    }
}

pub fn json(event: &TapEvent) -> Value {
    let exchange = event.exchange.clone().unwrap_or_default();
    let party = |party: &Option<Party>| {
        let party = party.clone().unwrap_or_default();
        let workload = cells::resource_json(party.workload.as_ref());
        json!({"pod": unless_empty(&party.pod), "workload": workload, "id": unless_empty(&party.spiffe_id)})
    };
    json!({
        "type": "request",
        "time": time(&exchange),
        "direction": if event.direction() == Direction::Inbound { "inbound" } else { "outbound" },
        "client": party(&event.client),
        "server": party(&event.server),
        "service": unless_empty(&event.service),
        "mtls": is_mtls(event),
        "protocol": match exchange.protocol() {
            Protocol::Http1 => "http1",
            Protocol::Http2 => "http2",
            Protocol::Grpc => "grpc",
            Protocol::Unspecified => "unknown",
        },
        "method": exchange.method,
        "authority": exchange.authority,
        "path": exchange.path,
        "status": (exchange.status != 0).then_some(exchange.status),
        "grpcStatus": exchange.grpc_status,
        "success": exchange.success,
        "refusal": unless_empty(&exchange.refusal).map(|reason| json!({"reason": reason, "enforced": !exchange.refusal_is_audit})),
        "latencyMs": units::as_millis(exchange.latency),
        "durationMs": units::as_millis(exchange.duration),
        "traceId": unless_empty(&exchange.trace_id),
    })
}

pub fn dropped_json(count: u64) -> Value {
    json!({"type": "dropped", "count": count})
}

pub fn unheard_json(proxies: u32) -> Value {
    json!({"type": "partial", "unheardProxies": proxies})
}

fn is_mtls(event: &TapEvent) -> bool {
    [&event.client, &event.server]
        .iter()
        .all(|party| party.as_ref().is_some_and(|party| !party.spiffe_id.is_empty()))
}

/// RFC 3339 in UTC, to the millisecond.
fn time(exchange: &Exchange) -> String {
    let started = exchange.started.unwrap_or_default();
    let time =
        k8s_openapi::jiff::Timestamp::new(started.seconds, started.nanos.clamp(0, 999_999_999));
    format!("{:.3}", time.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traces_id_is_shown_only_for_a_request_that_has_one() {
        let event = |trace_id: &str| TapEvent {
            exchange: Some(Exchange { trace_id: trace_id.into(), ..Exchange::default() }),
            ..TapEvent::default()
        };
        assert!(Lines::default().line(&event("4bf9")).ends_with("  trace 4bf9"));
        assert!(!Lines::default().line(&event("")).contains("trace"));
        assert_eq!(json(&event("4bf9"))["traceId"], "4bf9");
        assert!(json(&event(""))["traceId"].is_null());
    }
}
