//! What `inject` puts in a pod and the proxy expects to find there.

/// The proxy's container.
pub const PROXY_CONTAINER: &str = "borough-proxy";
/// The proxy's program in the image.
pub const PROXY_PROGRAM: &str = "/usr/local/bin/borough-proxy";
/// The CLI's program in the image, which also runs the plane.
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
/// Variable: the pod's `status.podIP`.
pub const POD_IP_VARIABLE: &str = "BOROUGH_POD_IP";
/// Variable: the log level, from `error` to `trace`.
pub const LOG_VARIABLE: &str = "BOROUGH_LOG";
/// Variable: `json` for an access log on standard output.
pub const ACCESS_LOG_VARIABLE: &str = "BOROUGH_ACCESS_LOG";
