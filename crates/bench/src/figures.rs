//! What is measured, and of whom.

use serde::Serialize;

pub const BOROUGH: &str = "Borough";
pub const BOROUGH_TAPPED: &str = "Borough, tapped";
pub const BOROUGH_ROUTED: &str = "Borough, 50 rules";
pub const RELEASED: &str = "Released";
pub const RELEASED_TAPPED: &str = "Released, tapped";
pub const HAPROXY_TCP: &str = "HAProxy tcp";
pub const HAPROXY_HTTP: &str = "HAProxy http";
pub const HAPROXY_H2: &str = "HAProxy h2";
pub const NGINX_STREAM: &str = "nginx stream";
pub const NGINX_HTTP: &str = "nginx http";
pub const CFSSL: &str = "cfssl";
pub const NOT_LAUNCHED: &str = "No launcher";
pub const LAUNCHED: &str = "Launcher";
pub const FEW_SERVICES: &str = "No others";
pub const MANY_SERVICES: &str = "5,000 others";
pub const PLAIN_TCP: &str = "Plain TCP";
pub const COLD_TUNNEL: &str = "Borough, cold tunnel";
pub const WARM_TUNNEL: &str = "Borough, warm tunnel";
pub const ENDPOINT_REMOVED: &str = "Endpoint removed";
pub const APP_KILLED: &str = "App killed";
pub const POD_CUT_OFF: &str = "Pod cut off";

/// The plane at scale is measured with so many proxies.
pub const NO_PROXIES: &str = "No proxies";
pub const SIZES: [(usize, &str); 3] = [(100, "100"), (1000, "1,000"), (10_000, "10,000")];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Figure {
    Http1Rate,
    Http2Rate,
    GrpcRate,
    CpuPerRequest,
    Http2CpuPerRequest,
    LatencyP50,
    LatencyP99,
    ConnectionRate,
    Bulk,
    IdleMemory,
    BusyMemory,
    CertificateRate,
    Http1Instructions,
    Http2Instructions,
    CatalogMemory,
    GoRate,
    GoConnectionRate,
    GoDialRate,
    FirstAnswer,
    RoundTrips,
    LinkBulk,
    ChainRate,
    Failover,
    PlaneMemory,
    PlanePeakMemory,
    PlaneCpu,
    EndpointChange,
    Stat,
    Reconnect,
    ApiRequests,
    ApiWatches,
}

impl Figure {
    pub fn title(self) -> &'static str {
        match self {
            Self::Http1Rate => "HTTP/1.1, requests/s",
            Self::Http2Rate => "HTTP/2, requests/s",
            Self::GrpcRate => "Unary gRPC, calls/s",
            Self::CpuPerRequest => "CPU per HTTP/1.1 request, µs",
            Self::Http2CpuPerRequest => "CPU per HTTP/2 request, µs",
            Self::CatalogMemory => "Its memory, MiB",
            Self::ChainRate => "HTTP/1.1 through the chain, requests/s",
            Self::LatencyP50 => "p50, µs",
            Self::LatencyP99 => "p99, µs",
            Self::ConnectionRate => "New connections/s",
            Self::Bulk => "Bulk TCP, Gbit/s",
            Self::IdleMemory => "Idle, MiB",
            Self::BusyMemory => "1,000 connections, MiB",
            Self::CertificateRate => "Certificates/s",
            Self::Http1Instructions => "HTTP/1.1",
            Self::Http2Instructions => "HTTP/2",
            Self::GoRate => "Open connections, requests/s",
            Self::GoConnectionRate => "New connections/s",
            Self::GoDialRate => "Dials/s, with the launcher on the client",
            Self::FirstAnswer => "New connection to its first answer, ms",
            Self::RoundTrips => "The same, in round trips",
            Self::LinkBulk => "Bulk TCP, Mbit/s",
            Self::Failover => "Until the fallback answers, s",
            Self::PlaneMemory => "Plane's memory, MiB",
            Self::PlanePeakMemory => "Plane's peak memory, MiB",
            Self::PlaneCpu => "Plane's CPU, millicores",
            Self::EndpointChange => "Endpoint change at p99, ms",
            Self::Stat => "stat of all namespaces, ms",
            Self::Reconnect => "All reconnect at once, s",
            Self::ApiRequests => "API requests a minute per member",
            Self::ApiWatches => "API watches per member",
        }
    }

    pub fn is_more_better(self) -> bool {
        matches!(
            self,
            Self::Http1Rate
                | Self::Http2Rate
                | Self::GrpcRate
                | Self::ChainRate
                | Self::ConnectionRate
                | Self::Bulk
                | Self::CertificateRate
                | Self::GoRate
                | Self::GoConnectionRate
                | Self::GoDialRate
                | Self::LinkBulk
        )
    }

    /// Figures of one table have the same columns.
    pub fn table(self) -> &'static str {
        match self {
            _ if self < Self::CertificateRate => "Two proxies",
            Self::CertificateRate => "One core",
            Self::Http1Instructions | Self::Http2Instructions => "Instructions for a request",
            Self::GoRate | Self::GoConnectionRate | Self::GoDialRate => "A Go server",
            Self::FirstAnswer | Self::RoundTrips | Self::LinkBulk => "A round trip of 50 ms",
            Self::CatalogMemory => "A proxy that calls 10 Services",
            Self::ChainRate => "Four proxies",
            Self::Failover => "Failover",
            _ => "Proxies",
        }
    }

    pub fn is_beside_peers(self) -> bool {
        self <= Self::CertificateRate
    }
}
