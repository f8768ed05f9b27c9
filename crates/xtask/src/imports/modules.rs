//! Reads a crate's source into its modules, with the paths that each one names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

/// A path such as `crate::a::B`, by its segments.
pub type Segments = Vec<String>;

/// A crate's modules, each by its path from the root. The root's own path is empty.
pub type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// The names of the items that the module defines.
    pub items: BTreeSet<String>,
    /// The paths of its `use` declarations, by the names that they bind.
    pub imports: Vec<(String, Segments)>,
    /// The paths from which it imports `*`.
    pub globs: Vec<Segments>,
    /// The paths in the rest of its code, with those in macro calls and attributes.
    pub mentions: BTreeSet<Segments>,
}

/// Reads the crate that starts at the file `root`, and leaves out what is only built for tests.
pub fn read(root: &Path) -> Modules {
    let mut modules = Modules::new();
    let folder = root.parent().expect("a file is in a folder");
    add(&mut modules, Segments::new(), root, folder, &parse(root));
    modules
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

/// `folder` holds the files of the module's children.
fn add(modules: &mut Modules, path: Segments, file: &Path, folder: &Path, items: &[Item]) {
    let mut module = Module { file: file.to_owned(), ..Module::default() };
    for item in items {
        let (attributes, name) = attributes_and_name(item);
        if attributes.iter().any(is_for_tests) {
            continue;
        }
        match item {
            Item::Mod(child) => {
                let name = child.ident.to_string();
                let child_folder = folder.join(&name);
                let child_path = [path.clone(), vec![name]].concat();
                if let Some((_, items)) = &child.content {
                    add(modules, child_path, file, &child_folder, items);
                } else {
                    let beside = child_folder.with_extension("rs");
                    let file = if beside.exists() { beside } else { child_folder.join("mod.rs") };
                    add(modules, child_path, &file, &child_folder, &parse(&file));
                }
            }
            Item::Use(declaration) => module.add_imports(&declaration.tree, Segments::new()),
            _ => {
                module.items.extend(name.map(ToString::to_string));
                module.visit_item(item);
            }
        }
    }
    modules.insert(path, module);
}

fn attributes_and_name(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn is_for_tests(attribute: &Attribute) -> bool {
    let Ok(list) = attribute.meta.require_list() else { return false };
    let condition = list.tokens.to_string().replace(' ', "");
    list.path.is_ident("cfg")
        && ["test", "any(test,feature=\"fuzz\")", "feature=\"fuzz\""].contains(&condition.as_str())
}

impl Module {
    fn add_imports(&mut self, tree: &UseTree, mut path: Segments) {
        let (name, alias) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_imports(&tree.tree, path);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_imports(tree, path.clone());
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(tree) => (&tree.ident, None),
            UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        let bound = alias.or_else(|| path.last().cloned()).expect("`self` follows a path");
        self.imports.push((bound, path));
    }

    /// The input of a macro has no fixed syntax, so this looks for `a::b::c` among its tokens.
    fn mention_tokens(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut punctuation = String::new();
        for token in tokens {
            match token {
                TokenTree::Punct(mark) => {
                    punctuation.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name) if punctuation == "::" => path.push(name.to_string()),
                // A field or a method.
                TokenTree::Ident(_) if punctuation == "." => self.mention(&mut path),
                TokenTree::Ident(name) => {
                    self.mention(&mut path);
                    path.push(name.to_string());
                }
                TokenTree::Group(group) => {
                    self.mention(&mut path);
                    self.mention_tokens(group.stream());
                }
                TokenTree::Literal(_) => self.mention(&mut path),
            }
            punctuation.clear();
        }
        self.mention(&mut path);
    }

    fn mention(&mut self, path: &mut Segments) {
        if !path.is_empty() {
            self.mentions.insert(std::mem::take(path));
        }
    }
}

impl Visit<'_> for Module {
    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.insert(path.segments.iter().map(|part| part.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// A `use` inside a function binds no name in the module.
    fn visit_item_use(&mut self, declaration: &syn::ItemUse) {
        let mut block = Self::default();
        block.add_imports(&declaration.tree, Segments::new());
        self.mentions.extend(block.imports.into_iter().map(|(_, path)| path).chain(block.globs));
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !method.attrs.iter().any(is_for_tests) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.mention_tokens(call.tokens.clone());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.mention_tokens(list.tokens.clone());
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
