//! Holds the rule that imports point one way: no modules of a crate import each other in a circle.

mod circles;
mod modules;

use std::fs;
use std::path::Path;

use crate::cargo;

#[test]
fn no_crate_has_a_circle_of_imports() {
    let metadata = cargo::metadata().unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let targets = packages.iter().flat_map(|package| package["targets"].as_array().unwrap());
    let roots = Vec::from_iter(
        targets
            .filter(|target| target["kind"][0] == "lib" || target["kind"][0] == "bin")
            .map(|target| Path::new(target["src_path"].as_str().unwrap())),
    );
    assert!(roots.iter().any(|root| root.ends_with("crates/proxy/src/lib.rs")), "{roots:?}");
    let circles = Vec::from_iter(roots.into_iter().flat_map(circles::find));
    assert!(circles.is_empty(), "modules import each other in a circle:\n{}", circles.join("\n"));
}

/// The first line of each circle in a crate of one file.
fn circles_in(source: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("lib.rs");
    fs::write(&root, source).unwrap();
    circles::find(&root).iter().map(|circle| circle.lines().next().unwrap().to_owned()).collect()
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let ways_back = [
        "use crate::a::A;",
        "use super::{a::{self as other}};",
        "use crate::a::*;",
        "use crate::Exported;",
        "use super::*; fn f(_: Exported) {}",
        "fn f(_: Vec<crate::a::A>) {}",
        "fn f() { use crate::a::A; }",
        "fn f() { println!(\"{:?}\", (crate::a::A)); }",
        "struct S { #[arg(default_value_t = crate::a::A)] field: u8 }",
        "mod inner { use super::super::a::A; }",
    ];
    for way_back in ways_back {
        let source = format!(
            "pub use a::A as Exported;
             mod a {{ pub struct A; use crate::b::B; }}
             mod b {{ pub struct B; {way_back} }}"
        );
        assert_eq!(circles_in(&source), ["a -> b -> a"], "{way_back}");
    }
}

#[test]
fn a_long_circle_is_found_below_the_top() {
    let source = "mod top {
        use self::a::A;
        mod a { pub struct A(super::b::B); }
        mod b { pub struct B(crate::top::c::C); }
        mod c { pub struct C(super::A); }
    }";
    assert_eq!(circles_in(source), ["top::a -> top::b -> top::c -> top::a"]);
}

#[test]
fn a_circle_through_an_item_of_the_root_is_found() {
    let source = "use a::A; struct Everything(A); mod a { pub struct A(crate::Everything); }";
    assert_eq!(circles_in(source), ["(root) -> a -> (root)"]);
}

#[test]
fn a_circle_names_the_files_that_make_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    fs::create_dir(file("b")).unwrap();
    fs::write(file("lib.rs"), "mod a; mod b;").unwrap();
    fs::write(file("a.rs"), "use crate::b::B;").unwrap();
    fs::write(file("b/mod.rs"), "use crate::a::A;").unwrap();
    let expected = format!(
        "a -> b -> a\n    {} uses crate::b::B\n    {} uses crate::a::A",
        file("a.rs").display(),
        file("b/mod.rs").display()
    );
    assert_eq!(circles::find(&file("lib.rs")), [expected]);
}

#[test]
fn imports_that_point_one_way_pass() {
    let source = "pub use a::A; pub use b::B; const LIMIT: u8 = 1;
        mod a { pub struct A([crate::B; crate::LIMIT]); }
        mod b {
            use super::*;
            pub struct B(part::Part);
            fn f(a: u8) -> u8 { a }
            mod part { pub struct Part(super::B); }
            #[cfg(test)]
            mod tests { use crate::A; }
        }";
    assert_eq!(circles_in(source), [""; 0]);
}
