//! The list of planes, as it is stored. `apiVersion` is the version of its format.

use std::str::FromStr;

use anyhow::{Result, ensure};
use borough_api::{fleet::Entry, text::without_controls};
use borough_config::{
    InvalidName,
    document::{API_VERSION, Flaw, HostPort},
};
use serde_json::Value;

const KIND: &str = "Fleet";
const MAX_BYTES: usize = 1 << 20;
const MAX_PLANES: usize = 500;
const MAX_CONTEXT_BYTES: usize = 253;

/// A value, and the way to it.
struct Field<'a> {
    value: &'a Value,
    path: Vec<String>,
}

/// An empty file lists nothing.
pub fn parse(bytes: &[u8]) -> Result<Vec<Entry>> {
    ensure!(bytes.len() <= MAX_BYTES, "a list may have {} MiB at most", MAX_BYTES >> 20);
    let value = borough_manifest::read_own_file(bytes)?;
    if value.is_null() {
        return Ok(Vec::new());
    }
    let root = Field { value: &value, path: Vec::new() };
    check_kind(&root)?;
    Ok(entries(&root)?)
}

fn check_kind(root: &Field) -> Result<(), Flaw> {
    if !root.value.is_object() {
        Err(root
            .flaw(format!("expected a mapping with apiVersion: {API_VERSION} and kind: {KIND}")))
    } else if root.value["kind"] != KIND {
        Err(root.get("kind").flaw(format!("a list of planes is of the kind {KIND}")))
    } else if root.value["apiVersion"] != API_VERSION {
        Err(root.get("apiVersion").flaw(format!("this release reads {API_VERSION} only")))
    } else {
        Ok(())
    }
}

fn entries(root: &Field) -> Result<Vec<Entry>, Flaw> {
    root.has_only(&["apiVersion", "kind", "metadata", "spec"])?;
    let metadata = root.get("metadata");
    let spec = root.get("spec");
    metadata.has_only(&["name"])?;
    metadata.get("name").text()?;
    spec.has_only(&["planes"])?;
    let planes = spec.get("planes");
    let items = planes.items()?;
    if items.len() > MAX_PLANES {
        return Err(planes.flaw(format!("a list may have {MAX_PLANES} planes at most")));
    }
    let mut entries = Vec::<Entry>::new();
    for item in items {
        let entry = entry(&item)?;
        let is_same = |other: &Entry| other.context == entry.context && other.plane == entry.plane;
        if let Some(first) = entries.iter().position(is_same) {
            return Err(
                item.flaw(format!("it has the context and the plane of spec.planes[{first}]"))
            );
        }
        entries.push(entry);
    }
    Ok(entries)
}

fn entry(item: &Field) -> Result<Entry, Flaw> {
    item.has_only(&["context", "plane", "namespace", "address"])?;
    let context = item.get("context");
    let plane = item.get("plane");
    let name = context.text()?.filter(|name| !name.trim().is_empty());
    let name = name.ok_or_else(|| context.flaw("name a context of your kubeconfig"))?;
    if name.len() > MAX_CONTEXT_BYTES || without_controls(name) != name {
        let rule =
            format!("it may have {MAX_CONTEXT_BYTES} bytes at most, and no control characters");
        return Err(context.flaw(rule));
    }
    let plane = plane.parsed()?.ok_or_else(|| plane.flaw("name a plane, as NAMESPACE/NAME"))?;
    let usual = Entry::new(name, plane);
    Ok(Entry {
        namespace: item.get("namespace").parsed()?.unwrap_or(usual.namespace),
        address: item.get("address").parsed::<HostPort>()?.map(|address| address.to_string()),
        ..usual
    })
}

impl<'a> Field<'a> {
    fn get(&self, key: &str) -> Self {
        self.below(key.to_owned(), &self.value[key])
    }

    fn below(&self, step: String, value: &'a Value) -> Self {
        Self { value, path: [&self.path[..], &[step]].concat() }
    }

    fn flaw(&self, problem: impl Into<String>) -> Flaw {
        Flaw { path: self.path.clone(), problem: problem.into() }
    }

    /// The value of an unknown field is never quoted: it may be a credential.
    fn has_only(&self, known: &[&str]) -> Result<(), Flaw> {
        let fields = match self.value {
            Value::Null => return Ok(()),
            Value::Object(fields) => fields,
            _ => return Err(self.flaw(format!("expected a mapping of {}", known.join(", ")))),
        };
        match fields.iter().find(|(key, _)| !known.contains(&key.as_str())) {
            Some((key, value)) => {
                let field = self.below(without_controls(key).chars().take(40).collect(), value);
                Err(field.flaw(format!("unknown field; use one of {}", known.join(", "))))
            }
            None => Ok(()),
        }
    }

    fn items(&self) -> Result<Vec<Self>, Flaw> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items
                .iter()
                .enumerate()
                .map(|(at, item)| self.below(at.to_string(), item))
                .collect()),
            _ => Err(self.flaw("expected a list; is a `-` missing?")),
        }
    }

    fn text(&self) -> Result<Option<&'a str>, Flaw> {
        match self.value {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text)),
            Value::Bool(_) | Value::Number(_) => Err(self.flaw("expected text: put it in quotes")),
            _ => Err(self.flaw("expected text")),
        }
    }

    fn parsed<T: FromStr<Err = InvalidName>>(&self) -> Result<Option<T>, Flaw> {
        self.text()?
            .map(str::parse)
            .transpose()
            .map_err(|error: InvalidName| self.flaw(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use borough_api::fleet::SAMPLE_LIST;

    use super::*;

    const EXAMPLE: &str = include_str!("../../../examples/fleet.yaml");

    fn list(planes: &str) -> String {
        format!("apiVersion: borough.mesh/v1\nkind: Fleet\nspec:\n  planes:\n{planes}\n")
    }

    fn error(text: &str) -> String {
        parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_list_of_the_first_version_is_read() {
        let planes = "  - {context: 'arn:aws:eks/a b', plane: shop/main}
  - {context: us, plane: shop/green, namespace: web, address: 'mesh.example.test:7443'}";
        let second = Entry {
            namespace: "web".parse().unwrap(),
            address: Some("mesh.example.test:7443".into()),
            ..Entry::new("us", "shop/green".parse().unwrap())
        };
        assert_eq!(
            parse(list(planes).as_bytes()).unwrap(),
            [Entry::new("arn:aws:eks/a b", "shop/main".parse().unwrap()), second]
        );
        let lengths = [SAMPLE_LIST, EXAMPLE, "", "# to do\n", &list("")];
        assert_eq!(lengths.map(|text| parse(text.as_bytes()).unwrap().len()), [2, 4, 0, 0, 0]);
    }

    #[test]
    fn it_means_the_same_however_it_was_saved() {
        let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        let json = borough_manifest::only_document(EXAMPLE.as_bytes()).unwrap().to_string();
        let marked = format!("---\n{EXAMPLE}---\n");
        for bytes in [windows.as_bytes(), &utf16, json.as_bytes(), marked.as_bytes()] {
            assert_eq!(parse(bytes).unwrap(), parse(EXAMPLE.as_bytes()).unwrap());
        }
    }

    #[test]
    fn a_flaw_is_named_with_its_place() {
        for (planes, expected) in [
            ("  - {context: a, plane: a/b, namspace: c}", "spec.planes[0].namspace: unknown field"),
            ("  - {plane: a/b}", "spec.planes[0].context: name a context"),
            ("  - {context: a}", "spec.planes[0].plane: name a plane"),
            ("  - {context: no, plane: a/b}", "context: expected text: put it in quotes"),
            ("  - {context: \"a\\e[2J\", plane: a/b}", "no control characters"),
            ("  - {context: a, plane: A/b/c}", "spec.planes[0].plane: "),
            ("  - {context: a, plane: a/b, namespace: '*'}", "no wildcards"),
            ("  - {context: a, plane: a/b, address: 'https://x'}", "spec.planes[0].address: "),
            ("  - a/b", "spec.planes[0]: expected a mapping"),
            ("    context: a", "spec.planes: expected a list"),
            (
                "  - {context: a, plane: a/b}\n  - {context: a, plane: a/b}",
                "[1]: it has the context",
            ),
            ("  - context: a\n    plane: a/b\n    context: c", "line 7: this key is given twice"),
            ("  - {context: a, plane: a/b}\n---\nkind: Fleet", "expected one document"),
            ("  - {context: a", "line "),
        ] {
            let error = error(&list(planes));
            assert!(error.contains(expected), "{planes}: {error}");
        }
        assert!(error(&SAMPLE_LIST.replace("/v1", "/v2")).contains("reads borough.mesh/v1 only"));
        assert!(error("- a").contains("expected a mapping"));
    }

    #[test]
    fn a_credential_is_refused_and_never_quoted() {
        let kubeconfig = "apiVersion: v1\nkind: Config\nusers: [{user: {token: s3cret}}]";
        for text in [&list("  - {context: a, plane: a/b, token: s3cret}"), kubeconfig] {
            assert!(!error(text).contains("s3cret"), "{text}");
        }
    }

    #[test]
    fn a_list_past_its_limits_is_refused() {
        let planes = |count| {
            list(&String::from_iter(
                (0..count).map(|n| format!("  - {{context: c{n}, plane: a/b}}\n")),
            ))
        };
        assert_eq!(parse(planes(MAX_PLANES).as_bytes()).unwrap().len(), MAX_PLANES);
        assert!(error(&planes(MAX_PLANES + 1)).contains("500 planes at most"));
        assert!(error(&"#".repeat(MAX_BYTES + 1)).contains("1 MiB at most"));
        let long = list(&format!("  - {{context: {}, plane: a/b}}", "c".repeat(254)));
        assert!(error(&long).contains("253 bytes at most"));
    }
}
