//! An image as one tar that is both an OCI layout and what `docker save` writes.

use std::io;

use serde_json::{Value, json};

use super::layer::{self, Entry, Layer, sha256};
use super::reference::Reference;

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";

/// An image of one layer, which has no name yet.
pub struct Image {
    manifest: Blob,
    config: Blob,
    layer: Blob,
}

impl Image {
    pub fn new(architecture: &str, runtime_config: Value, layer: Layer) -> Self {
        let config = json!({
            "created": "1970-01-01T00:00:00Z",
            "architecture": architecture,
            "os": "linux",
            "config": runtime_config,
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", layer.diff_id)]},
        });
        let config = Blob::new(CONFIG_TYPE, canonical(config));
        let layer = Blob::new(layer.media_type, layer.bytes);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor(),
            "layers": [layer.descriptor()],
        });
        Self { manifest: Blob::new(MANIFEST_TYPE, canonical(manifest)), config, layer }
    }

    /// A hash of the image's files and settings, in hexadecimal.
    pub fn id(&self) -> &str {
        &self.config.sha256
    }

    pub fn archive(&self, name: &Reference) -> io::Result<Vec<u8>> {
        let mut descriptor = self.manifest.descriptor();
        descriptor["annotations"] = json!({
            "io.containerd.image.name": name.to_string(),
            "org.opencontainers.image.ref.name": name.tag(),
        });
        let index = json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [descriptor]});
        let docker_manifest = json!([{
            "Config": self.config.path(),
            "RepoTags": [name.to_string()],
            "Layers": [self.layer.path()],
        }]);
        layer::tar(&[
            Entry::File("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#),
            Entry::File("index.json", &canonical(index)),
            Entry::File("manifest.json", &canonical(docker_manifest)),
            Entry::File(&self.manifest.path(), &self.manifest.bytes),
            Entry::File(&self.config.path(), &self.config.bytes),
            Entry::File(&self.layer.path(), &self.layer.bytes),
        ])
    }
}

struct Blob {
    media_type: &'static str,
    sha256: String,
    bytes: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, bytes: Vec<u8>) -> Self {
        Self { media_type, sha256: sha256(&bytes), bytes }
    }

    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.sha256)
    }

    fn descriptor(&self) -> Value {
        let digest = format!("sha256:{}", self.sha256);
        json!({"mediaType": self.media_type, "digest": digest, "size": self.bytes.len()})
    }
}

/// Sorted, so that the bytes do not depend on serde_json's features.
fn canonical(mut value: Value) -> Vec<u8> {
    value.sort_all_objects();
    value.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::Read;

    use flate2::read::GzDecoder;

    use super::*;

    type Files = BTreeMap<String, Vec<u8>>;

    fn image(program: &[u8], user: &str) -> Image {
        let layer = Layer::gzipped(&[Entry::Program("/bin/a", program)]).unwrap();
        Image::new("amd64", json!({"User": user}), layer)
    }

    fn archive() -> Vec<u8> {
        image(b"code", "1:1").archive(&"example.test/borough:dev".parse().unwrap()).unwrap()
    }

    fn unpack(tar: &[u8]) -> Files {
        let mut files = Files::new();
        for member in tar::Archive::new(tar).entries().unwrap() {
            let mut member = member.unwrap();
            let path = member.path().unwrap().display().to_string();
            member.read_to_end(files.entry(path).or_default()).unwrap();
        }
        files
    }

    fn parse(bytes: &[u8]) -> Value {
        serde_json::from_slice(bytes).unwrap()
    }

    /// Finds a blob and checks it as a runtime would.
    fn follow<'a>(files: &'a Files, descriptor: &Value) -> &'a [u8] {
        let hash = descriptor["digest"].as_str().unwrap().strip_prefix("sha256:").unwrap();
        let bytes = &files[&format!("blobs/sha256/{hash}")];
        assert_eq!(sha256(bytes), hash);
        assert_eq!(descriptor["size"], bytes.len());
        bytes
    }

    #[test]
    fn digests_lead_from_the_index_to_the_program() {
        let files = unpack(&archive());
        assert_eq!(parse(&files["oci-layout"])["imageLayoutVersion"], "1.0.0");
        let entry = &parse(&files["index.json"])["manifests"][0];
        assert_eq!(entry["annotations"]["io.containerd.image.name"], "example.test/borough:dev");
        let manifest = parse(follow(&files, entry));
        let config = parse(follow(&files, &manifest["config"]));
        assert_eq!(config["config"]["User"], "1:1");

        let mut tar = Vec::new();
        GzDecoder::new(follow(&files, &manifest["layers"][0])).read_to_end(&mut tar).unwrap();
        assert_eq!(config["rootfs"]["diff_ids"], json!([format!("sha256:{}", sha256(&tar))]));
        assert_eq!(unpack(&tar)["bin/a"], b"code");
    }

    #[test]
    fn docker_finds_the_same_image() {
        let files = unpack(&archive());
        let docker = &parse(&files["manifest.json"])[0];
        let oci = parse(follow(&files, &parse(&files["index.json"])["manifests"][0]));
        assert_eq!(docker["RepoTags"], json!(["example.test/borough:dev"]));
        assert_eq!(files[docker["Config"].as_str().unwrap()], follow(&files, &oci["config"]));
        assert_eq!(files[docker["Layers"][0].as_str().unwrap()], follow(&files, &oci["layers"][0]));
    }

    #[test]
    fn the_same_input_gives_the_same_bytes() {
        assert_eq!(archive(), archive());
        let gzip_time = &image(b"code", "1:1").layer.bytes[4..8];
        assert_eq!(gzip_time, [0; 4]);
    }

    #[test]
    fn the_id_changes_with_a_file_or_a_setting() {
        assert_ne!(image(b"code", "1:1").id(), image(b"edoc", "1:1").id());
        assert_ne!(image(b"code", "1:1").id(), image(b"code", "2:2").id());
    }
}
