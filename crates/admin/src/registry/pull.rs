//! Reads one image's config, with one credential.

use std::{io::Cursor, net::Ipv4Addr};

use borough_api::text::printable;
use borough_manifest::ImageConfig;
use futures::future;
use http::HeaderValue;
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
        OCI_IMAGE_MEDIA_TYPE, OciImageIndex, OciImageManifest, OciManifest,
    },
    secrets::RegistryAuth,
};
use serde::Deserialize;

use super::failure::Failure;

const MEDIA_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
/// The size limit of a manifest, and of a config.
const MAX_BYTES: usize = 4 << 20;
/// The command is recorded in an annotation, and those of one object hold 256 KiB in all.
const MAX_COMMAND_BYTES: usize = 32 << 10;
const MAX_PLATFORMS: usize = 16;
/// Those that Borough is released for, and so the ones that a pod with its proxy runs on.
const RELEASED_ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];

/// `architecture` is the one that the pod asks for.
pub(super) async fn config(
    reference: &Reference,
    architecture: Option<&str>,
    credential: &RegistryAuth,
) -> Result<ImageConfig, Failure> {
    let session = match Session::open(reference, credential, ClientConfig::default()).await {
        Err(Failure::Unreachable(_)) if is_loopback(reference.registry()) => {
            Session::open(reference, credential, plaintext(reference.registry())).await?
        }
        opened => opened?,
    };
    let (manifest, digest) = session.manifest(reference).await?;
    let (platform_digests, file) = match manifest {
        OciManifest::Image(manifest) => {
            let file = session.config_file(&manifest).await?;
            if file.os != "linux" || architecture.is_some_and(|wanted| wanted != file.architecture)
            {
                return Err(no_platform(architecture));
            }
            (Vec::new(), file)
        }
        OciManifest::ImageIndex(index) => session.platforms(&index, architecture).await?,
    };
    let (entrypoint, cmd) = file.command();
    if entrypoint.iter().chain(&cmd).map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(Failure::TooLarge);
    }
    Ok(ImageConfig { digest, platform_digests, entrypoint, cmd })
}

/// A client keeps the first credential that it is given for a registry, so each has its own.
struct Session<'a> {
    client: Client,
    reference: &'a Reference,
    credential: &'a RegistryAuth,
}

/// The part of an image's config that matters here.
#[derive(Deserialize)]
struct ConfigFile {
    os: String,
    architecture: String,
    config: Option<Process>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

impl<'a> Session<'a> {
    async fn open(
        reference: &'a Reference,
        credential: &'a RegistryAuth,
        config: ClientConfig,
    ) -> Result<Self, Failure> {
        let client = Client::try_from(config)?;
        let token = client.auth(reference, credential, RegistryOperation::Pull).await?;
        // The client would panic at a token that no header can hold.
        if token.is_some_and(|token| HeaderValue::from_str(&token).is_err()) {
            return Err(Failure::Malformed);
        }
        Ok(Self { client, reference, credential })
    }

    /// Returns the manifest with its digest, which the client has checked.
    async fn manifest(&self, reference: &Reference) -> Result<(OciManifest, String), Failure> {
        let (bytes, digest) =
            self.client.pull_manifest_raw(reference, self.credential, &MEDIA_TYPES).await?;
        if bytes.len() > MAX_BYTES {
            return Err(Failure::TooLarge);
        }
        Ok((serde_json::from_slice(&bytes).map_err(|_| Failure::Malformed)?, digest))
    }

    async fn config_file(&self, manifest: &OciImageManifest) -> Result<ConfigFile, Failure> {
        let size = usize::try_from(manifest.config.size).ok().filter(|size| *size <= MAX_BYTES);
        let mut bytes = vec![0; size.ok_or(Failure::TooLarge)?];
        // By its digest alone: the descriptor may also list URLs on any host.
        let digest = manifest.config.digest.as_str();
        self.client.pull_blob(self.reference, digest, Cursor::new(bytes.as_mut_slice())).await?;
        serde_json::from_slice(&bytes).map_err(|_| Failure::Malformed)
    }

    /// The digests of the platforms that the pod may run on, and the config that they agree on.
    async fn platforms(
        &self,
        index: &OciImageIndex,
        architecture: Option<&str>,
    ) -> Result<(Vec<String>, ConfigFile), Failure> {
        let digests = fitting_digests(index, architecture);
        if digests.len() > MAX_PLATFORMS {
            return Err(Failure::TooLarge);
        }
        let files = digests.iter().map(async |digest| {
            match self.manifest(&self.reference.clone_with_digest(digest.clone())).await?.0 {
                OciManifest::Image(manifest) => self.config_file(&manifest).await,
                OciManifest::ImageIndex(_) => Err(Failure::Malformed),
            }
        });
        let mut files = future::try_join_all(files).await?.into_iter();
        let first = files.next().ok_or_else(|| no_platform(architecture))?;
        match files.find(|file| file.command() != first.command()) {
            Some(other) => Err(Failure::PlatformsDiffer(
                printable(&first.architecture),
                printable(&other.architecture),
            )),
            None => Ok((digests, first)),
        }
    }
}

impl ConfigFile {
    /// ENTRYPOINT and CMD.
    fn command(&self) -> (Vec<String>, Vec<String>) {
        let Process { entrypoint, cmd } = self.config.clone().unwrap_or_default();
        // `ENTRYPOINT [""]` is a way to unset that of a base image.
        let entrypoint = entrypoint.filter(|words| *words != [""]);
        (entrypoint.unwrap_or_default(), cmd.unwrap_or_default())
    }
}

/// No more are read than can matter, since a registry may count each as a pull.
fn fitting_digests(index: &OciImageIndex, architecture: Option<&str>) -> Vec<String> {
    let digests = |fits: &dyn Fn(&str) -> bool| {
        let entries = index.manifests.iter().filter(|entry| {
            let platform = entry.platform.as_ref();
            platform.is_some_and(|platform| {
                platform.os.to_string() == "linux" && fits(&platform.architecture.to_string())
            })
        });
        Vec::from_iter(entries.map(|entry| entry.digest.clone()))
    };
    if let Some(wanted) = architecture {
        return digests(&|built_for| built_for == wanted);
    }
    let released = digests(&|built_for| RELEASED_ARCHITECTURES.contains(&built_for));
    if released.is_empty() { digests(&|_| true) } else { released }
}

fn no_platform(architecture: Option<&str>) -> Failure {
    Failure::NoPlatform(
        architecture.map_or("Linux".into(), |wanted| format!("linux/{}", printable(wanted))),
    )
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse::<Ipv4Addr>().is_ok_and(|address| address.is_loopback())
}

/// For a registry on this machine. Naming a proxy that is never used keeps the client from taking
/// `HTTP_PROXY`, which would carry credentials off the machine in the clear.
fn plaintext(registry: &str) -> ClientConfig {
    ClientConfig {
        protocol: ClientProtocol::Http,
        http_proxy: Some(format!("http://{registry}")),
        no_proxy: Some("*,0.0.0.0/0,::/0".into()),
        ..ClientConfig::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_registry_on_this_machine_may_speak_plain_http() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "127.3.2.1"] {
            assert!(is_loopback(registry), "{registry}");
        }
        for registry in ["localhost.example.test", "127.0.0.1.example.test:80", "192.0.2.1:5000"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
