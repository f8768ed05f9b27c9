//! Manifests, and the checks that every injection must pass.

use borough_manifest::{Image, ImageConfig, Inject, Outcome, Rewritten, inject, uninject};
use serde_json::{Value, json};

pub const DEPLOYMENT: &str = r#"# The shop's front.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web   # as in DNS
spec:
  x-unknown: {kept: 'as is'}
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels:
        app: "web"
    spec:
      initContainers:
      # Runs first.
      - name: migrate
        image: web:1
      containers:
      - name: web
        image: web:1
        args:
        - |
          # not a comment
          serve
"#;

/// The images `web:1` and `app:1` have been read.
pub fn options() -> Inject {
    let mut options = offline();
    read(&mut options, "web:1", &["/entry"], &["web", "--port=80"]);
    read(&mut options, "app:1", &["app"], &[]);
    options
}

/// No image has been read.
pub fn offline() -> Inject {
    Inject::new("team-a/main".parse().unwrap(), "example.test/borough:dev".parse().unwrap())
}

/// As if a registry had said this of an image.
pub fn read(options: &mut Inject, image: &str, entrypoint: &[&str], cmd: &[&str]) {
    let words = |words: &[&str]| words.iter().map(|word| (*word).to_owned()).collect();
    let config = ImageConfig {
        digest: "sha256:1".into(),
        platform_digests: Vec::new(),
        entrypoint: words(entrypoint),
        cmd: words(cmd),
    };
    options.image_configs.insert(Image { name: image.into(), architecture: None }, config);
}

/// Differs from [`options`] in every field but the images that were read.
pub fn other_options() -> Inject {
    let image = format!("example.test/borough@sha256:{}", "0".repeat(64));
    let mut options = Inject::new("0123/on".parse().unwrap(), image.parse().unwrap());
    options.image_pull_policy = "Never".parse().ok();
    options.image_pull_secrets = vec!["registry".into(), "no".into()];
    options.resources.cpu_limit = "2".parse().ok();
    options.log_level = "debug".parse().ok();
    options.image_configs = self::options().image_configs;
    options
}

/// A Pod with one container, `app`, and these fields merged in.
pub fn pod(fields: Value) -> String {
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p"},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    });
    merge(&mut pod, fields);
    borough_manifest::to_yaml(&[pod])
}

fn merge(into: &mut Value, from: Value) {
    match from {
        Value::Object(fields) => fields.into_iter().for_each(|(k, v)| merge(&mut into[k], v)),
        other => *into = other,
    }
}

/// A Pod whose spec is this text.
pub fn pod_with_spec(spec: &str) -> String {
    format!("apiVersion: v1\nkind: Pod\nmetadata:\n  name: p\nspec:\n{spec}")
}

/// Injects, and holds the result to the rules that apply to every manifest.
#[track_caller]
pub fn round_trip(original: &str) -> Rewritten {
    round_trip_with(original, &options())
}

#[track_caller]
pub fn round_trip_with(original: &str, options: &Inject) -> Rewritten {
    let once = inject(original.as_bytes(), options).unwrap_or_else(|e| panic!("{e}\n{original}"));
    assert!(outcomes(&once).contains(&Outcome::Injected), "{:?}", once.notes);
    let text = once.text.as_bytes();
    assert_eq!(inject(text, options).unwrap().text, once.text, "twice differs from once");
    assert_eq!(uninject(text).unwrap().text, original, "uninject differs:\n{}", once.text);
    let others = Inject { image_configs: options.image_configs.clone(), ..other_options() };
    let other = |input| inject(input, &others).unwrap().text;
    assert_eq!(other(text), other(original.as_bytes()), "an update differs from a fresh start");
    once
}

pub fn first_object(rewritten: &Rewritten) -> Value {
    rewritten.objects().unwrap().remove(0)
}

pub fn outcomes(rewritten: &Rewritten) -> Vec<Outcome> {
    rewritten.notes.iter().map(|note| note.outcome.clone()).collect()
}

pub fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

pub fn refusal(manifest: impl AsRef<[u8]>) -> String {
    inject(manifest.as_ref(), &options()).unwrap_err().to_string()
}
