//! The manual's links lead somewhere, and the tests that it names exist.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex_lite::Regex;

fn files(folders: &[&str], extension: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pending = Vec::from_iter(folders.iter().map(|it| root.join(it)));
    let mut found = vec![];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == extension) {
            found.push((path.clone(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let slug = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    let mut broken = Vec::new();
    for (page, text) in files(&["docs", "README.md", "CONTRIBUTING.md", "SECURITY.md"], "md") {
        for found in link.captures_iter(&text) {
            let file =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_heading = found.get(2).is_none_or(|anchor| {
                let text = fs::read_to_string(&file).unwrap_or_default();
                text.lines().any(|line| line.starts_with('#') && slug(line) == anchor.as_str())
            });
            if !file.exists() || !has_heading {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_test_of_the_threat_model_exists() {
    let sources = files(&["src", "crates", "tests"], "rs");
    let page = &files(&["docs/threat-model.md"], "md")[0].1;
    let named = Regex::new(r"\| `(\w+)` \|").unwrap();
    let tests = Vec::from_iter(named.captures_iter(page).map(|it| format!("fn {}()", &it[1])));
    assert!(tests.len() > 30);
    for test in tests {
        assert!(sources.iter().any(|(_, text)| text.contains(&test)), "{test}");
    }
}
