//! Files as people save them, and files that are too much.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

const INJECT: &str = "inject --offline --plane a/main --image example.test/borough:1";
const RENDER: &str = "render -n shop";

/// What it prints, or its complaint. It has 256 MiB of memory.
fn run(words: &str, file: &Path) -> Result<String, String> {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 262144 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_borough")]);
    let output = command.args(words.split(' ')).arg(file).env("KUBECONFIG", "/dev/null").output();
    let output = output.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    match output.status.code() {
        Some(0) => Ok(text(output.stdout)),
        Some(1) => Err(text(output.stderr)),
        _ => panic!("{}: {}", output.status, text(output.stderr)),
    }
}

fn run_on(words: &str, content: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    run(words, file.path())
}

#[test]
fn however_a_file_was_saved_it_gives_the_same_objects() {
    let objects = |yaml: &str| -> Vec<Value> {
        serde_saphyr::from_multiple(yaml.trim_start_matches('\u{feff}')).unwrap()
    };
    for (words, clean) in [
        (INJECT, include_str!("../../examples/app.yaml")),
        (RENDER, include_str!("../../examples/policy.yaml")),
    ] {
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let json = Vec::from_iter(objects(clean).iter().map(|it| format!("{it:#}")));
        let saved: [(_, Vec<u8>); _] = [
            ("a mark", format!("\u{feff}{clean}").into()),
            ("CRLF", clean.replace('\n', "\r\n").into()),
            ("UTF-16", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("UTF-16 BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
            ("JSON", json.join("\n---\n").into()),
            ("empty documents", format!("---\n# none\n---\n{clean}---\n---\n").into()),
            ("no last newline", clean.trim_end().into()),
        ];
        let expected = objects(&run_on(words, clean).unwrap());
        assert!(!expected.is_empty());
        for (how, bytes) in saved {
            assert_eq!(objects(&run_on(words, bytes).unwrap()), expected, "{words}, with {how}");
        }
    }
}

#[test]
fn a_file_past_a_limit_is_refused_by_that_limit_within_a_cap_on_memory() {
    let tenfold =
        |level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(10));
    let files = [
        (format!("a0: &a0 x\n{}", String::from_iter((1..30).map(tenfold))), "alias"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(5000)), "alias"),
        (format!("a: {}", "[".repeat(1 << 20)), "nest"),
        ("- ".repeat(1 << 20), "nest"),
    ];
    for words in [INJECT, RENDER, "uninject"] {
        for (content, cause) in &files {
            let complaint = run_on(words, content).unwrap_err();
            assert!(complaint.contains(cause), "{words}: {complaint}");
        }
        let endless = run(words, Path::new("/dev/zero")).unwrap_err();
        assert!(endless.contains("16 MiB"), "{words}: {endless}");
    }
}
