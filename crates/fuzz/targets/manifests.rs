//! The YAML reader and writer, under `inject` and `uninject`.

use borough_manifest::{
    Image, ImageConfig, Inject, Outcome, inject, only_document, patches, to_yaml, uninject,
};

pub fn seeds() -> Vec<Vec<u8>> {
    let pod = "apiVersion: v1\r\nkind: Pod\r\nmetadata: &m {name: p, labels: {a: 'b'}}\r\nspec:\r\n  containers:\r\n  \
               - <<: {name: a}\r\n    command: [x]\r\n    args:\r\n    - |+\r\n      y\r\n...\r\n---\r\nb: [&x !!str 1, *x]\r\n";
    let list = r#"{"apiVersion":"v1","kind":"List","items":[{"apiVersion":"batch/v1","kind":"Job",
        "metadata":{"name":"j"},"spec":{"template":{"metadata":{"annotations":{"borough.mesh/takeover":"launcher"}},
        "spec":{"containers":[{"name":"a","command":["x"],"ports":[{"containerPort":80}]}]}}}}]}"#;
    let shared = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - &a\n    name: a\n    image: i\n    env: &e\n    \
                  - name: V\n  - {name: b, image: i, args: [], env: *e}\n  - {<<: *a, name: c}\n";
    let injected = inject(pod.as_bytes(), &options()).unwrap().text;
    super::owned(&[include_str!("../../../examples/app.yaml"), pod, list, shared, &injected])
}

pub fn run(input: &[u8]) -> bool {
    if let Ok(value) = only_document(input)
        && value.is_object()
    {
        let printed = to_yaml(std::slice::from_ref(&value));
        assert_eq!(only_document(printed.as_bytes()).unwrap(), value, "{printed}");
    }
    let (Ok(bare), Ok(once)) = (uninject(input), inject(input, &options())) else { return false };
    assert_eq!(inject(once.text.as_bytes(), &options()).unwrap().text, once.text);
    if once.notes.iter().any(|note| note.outcome == Outcome::Injected) {
        assert_eq!(uninject(once.text.as_bytes()).unwrap().text, bare.text);
    }
    let _ = patches(input, &options());
    true
}

fn options() -> Inject {
    let mut options =
        Inject::new("a/main".parse().unwrap(), "example.test/borough:1".parse().unwrap());
    let config = ImageConfig {
        entrypoint: vec!["sh".into(), "-c".into()],
        cmd: vec!["echo \"$(x)\"\n".into()],
        ..ImageConfig::default()
    };
    options.image_configs.insert(Image { name: "i".into(), architecture: None }, config);
    options
}
