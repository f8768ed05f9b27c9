//! Reads the `ExecCredential` that a plugin prints.

use std::time::SystemTime;

use data_encoding::BASE64;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::config::AuthInfo;
use serde::Deserialize;

use super::PluginError;

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    expiration_timestamp: Option<Time>,
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

/// Puts the credential into `user`, and returns when it expires.
pub(super) fn apply(output: &[u8], user: &mut AuthInfo) -> Result<Option<SystemTime>, PluginError> {
    // kubectl takes YAML as well as JSON.
    let ExecCredential { status } =
        serde_saphyr::from_slice(output).or(Err(PluginError::NoCredential))?;
    let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
    let token = filled(status.token);
    let identity = filled(status.client_certificate_data).zip(filled(status.client_key_data));
    if token.is_none() && identity.is_none() {
        return Err(PluginError::NoCredential);
    }
    user.token = token.map(Into::into);
    if let Some((certificate, key)) = identity {
        user.client_certificate_data = Some(BASE64.encode(certificate.as_bytes()));
        user.client_key_data = Some(BASE64.encode(key.as_bytes()).into());
    }
    Ok(status.expiration_timestamp.map(|time| time.0.into()))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn an_expiry_is_read_in_any_time_zone() {
        let output = b"status: {token: t, expirationTimestamp: '1970-01-01T01:01:00.5+01:00'}";
        let expires = apply(output, &mut AuthInfo::default()).unwrap();
        assert_eq!(expires, Some(UNIX_EPOCH + Duration::from_millis(60_500)));
    }

    #[test]
    fn output_with_no_whole_credential_is_refused() {
        for output in ["", "{}", "status: {token: ''}", "status: {clientCertificateData: c}"] {
            let refused = apply(output.as_bytes(), &mut AuthInfo::default());
            assert!(matches!(refused, Err(PluginError::NoCredential)), "{output}");
        }
    }
}
