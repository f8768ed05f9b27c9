//! What `inject` puts in a pod and the proxy expects to find there.

use std::net::Ipv4Addr;

/// The proxy's container.
pub const PROXY_CONTAINER: &str = "borough-proxy";
/// The proxy's program in the image.
pub const PROXY_PROGRAM: &str = "/usr/local/bin/borough-proxy";
/// The plane's program in the image.
pub const PLANE_PROGRAM: &str = "/usr/local/bin/borough-plane";
/// The CLI's program in the image, which also runs the shared dashboard.
pub const CLI_PROGRAM: &str = "/usr/local/bin/borough";

/// A projected volume with [`TOKEN_FILE`] and the keys of the trust ConfigMap.
pub const IDENTITY_DIR: &str = "/var/run/borough/identity";
/// The pod's token for the plane's identity service.
pub const TOKEN_FILE: &str = "token";

/// Where the shared dashboard has the trust ConfigMap.
pub const TRUST_DIR: &str = "/var/run/borough/trust";

/// An `emptyDir`, which outlives a restart of the proxy.
pub const STATE_DIR: &str = "/var/run/borough/state";
/// The file in [`STATE_DIR`] that the other containers mount over `/etc/resolv.conf`.
pub const RESOLV_CONF_FILE: &str = "resolv.conf";

/// Variable: the plane, as `NAMESPACE/NAME`.
pub const PLANE_VARIABLE: &str = "BOROUGH_PLANE";
/// Variable: the name of a plane's own pod.
pub const REPLICA_VARIABLE: &str = "BOROUGH_REPLICA";
/// Variable: the pod's `status.podIP`.
pub const POD_IP_VARIABLE: &str = "BOROUGH_POD_IP";
/// Variable: the log level, from `error` to `trace`.
pub const LOG_VARIABLE: &str = "BOROUGH_LOG";
/// Variable: `json` for an access log on standard output.
pub const ACCESS_LOG_VARIABLE: &str = "BOROUGH_ACCESS_LOG";

/// Variable: the pod's `status.podIPs`.
pub const POD_IPS_VARIABLE: &str = "BOROUGH_POD_IPS";
/// Variable: how the proxy captures, as [`Mode`](crate::Mode) names it.
pub const MODE_VARIABLE: &str = "BOROUGH_MODE";
/// Variable: the names of the app's containers that run for as long as the pod, with commas between
/// them. A proxy that has it opens any port at which the app listens.
pub const CONTAINERS_VARIABLE: &str = "BOROUGH_CONTAINERS";
/// Variable: the memory limit of the proxy's or the plane's container, in bytes.
pub const MEMORY_LIMIT_VARIABLE: &str = "BOROUGH_MEMORY_LIMIT";
/// Variable: the number of workers of a proxy or a gateway, if it is fixed.
pub const WORKERS_VARIABLE: &str = "BOROUGH_WORKERS";
/// Variable of each of the app's containers: its name, which the launcher tells the proxy.
pub const CONTAINER_VARIABLE: &str = "BOROUGH_CONTAINER";
/// Variable of a container whose command was read from its image: that image.
pub const ENTRYPOINT_IMAGE_VARIABLE: &str = "BOROUGH_ENTRYPOINT_IMAGE";

/// The proxy's readiness probe. Unlike its startup probe, which the app waits for, it fails while a
/// new pod's enforcing Policy would not hold.
pub const ENFORCED_PATH: &str = "/enforced";

/// Where the proxy serves its own pod: DNS, and the proxy variables.
pub const PROXY_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 127, 0, 53);
/// The init container that sets nftables up.
pub const REDIRECT_CONTAINER: &str = "borough-redirect";
/// With nftables, the proxy's own connections are known by this user, and are not redirected.
pub const REDIRECT_EXEMPT_USER: u32 = 7643;

/// The launcher in the image.
pub const LAUNCHER_PROGRAM: &str = "/usr/local/bin/borough-launcher";
/// The folder in [`STATE_DIR`] with the files below, and the socket that they ask the proxy by.
pub const TAKEOVER_FOLDER: &str = "takeover";
/// Where the other containers mount that folder.
pub const TAKEOVER_DIR: &str = "/.borough";
pub const LIBRARY_FILE: &str = "takeover.so";
pub const LAUNCHER_FILE: &str = "launcher";
pub const SOCKET_FILE: &str = "socket";

/// Variable: `true` for a proxy that serves the SPIFFE Workload API.
pub const WORKLOAD_API_VARIABLE: &str = "BOROUGH_WORKLOAD_API";
/// The folder in [`STATE_DIR`] with that API's [`SOCKET_FILE`].
pub const WORKLOAD_API_FOLDER: &str = "workload-api";
/// Where the other containers mount that folder.
pub const WORKLOAD_API_DIR: &str = "/var/run/borough/workload-api";
