//! Finds the circles of imports among a crate's modules.
//!
//! The nodes are the children of one module, each with all that is below it. At the top, the root
//! file's own items are one more node. Further down, a module may use the items of its parent,
//! since a type's methods are often spread over the files of one folder.

use std::collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry};
use std::path::Path;

use super::modules::{self, Modules, Segments};

/// Stops a search among modules that import `*` from each other.
const MAX_REEXPORTS: usize = 8;

/// For each module, the siblings that it imports, each with one place where it does.
type Graph = BTreeMap<Segments, BTreeMap<Segments, String>>;

/// Describes the shortest circle through each module that is in one, in the crate at `root`.
pub fn find(root: &Path) -> Vec<String> {
    let graph = graph(&modules::read(root));
    let mut seen = BTreeSet::new();
    let circles = graph.keys().filter_map(|start| shortest_circle(&graph, start));
    circles
        .filter(|circle| seen.insert(BTreeSet::from_iter(circle.iter().copied())))
        .map(|circle| describe(&graph, &circle))
        .collect()
}

fn graph(modules: &Modules) -> Graph {
    let mut graph = Graph::new();
    for (user, module) in modules {
        // The root's `use` lines are mostly re-exports. They count only where its code uses them.
        let declared = module.imports.iter().map(|(_, path)| path).chain(&module.globs);
        let declared = declared.filter(|_| !user.is_empty()).map(|path| (path, true));
        let mentioned = module.mentions.iter().map(|path| (path, false));
        for (path, is_declared) in declared.chain(mentioned) {
            let resolver = Resolver { modules, user };
            // A lone word in code can be a variable, and is never a module.
            let can_be_module = is_declared || path.len() > 1;
            let Some(used) = resolver.resolve(user, path, can_be_module, 0) else { continue };
            let shared = user.iter().zip(&used).take_while(|(one, other)| one == other).count();
            let is_between_siblings = shared < user.len() && shared < used.len();
            if is_between_siblings || (shared == 0 && *user != used) {
                let node = |path: &Segments| path.iter().take(shared + 1).cloned().collect();
                let place = format!("{} uses {}", module.file.display(), path.join("::"));
                graph.entry(node(user)).or_default().entry(node(&used)).or_insert(place);
            }
        }
    }
    graph
}

/// Follows the paths that the module `user` names.
struct Resolver<'a> {
    modules: &'a Modules,
    user: &'a [String],
}

impl Resolver<'_> {
    /// The module that `path` leads to from `scope`, or `None` if it leads to no item of the crate.
    ///
    /// It follows the re-exports of the user's ancestors, and stops at the first other module: what
    /// that one re-exports is an import of its own.
    fn resolve(
        &self,
        scope: &[String],
        path: &[String],
        can_be_module: bool,
        depth: usize,
    ) -> Option<Segments> {
        if !self.user.starts_with(scope) {
            return Some(scope.to_vec());
        }
        let (name, rest) = path.split_first().filter(|_| depth <= MAX_REEXPORTS)?;
        let module = &self.modules[scope];
        let child = [scope, std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => return self.resolve(&[], rest, can_be_module, depth),
            "self" => return self.resolve(scope, rest, can_be_module, depth),
            "super" => return self.resolve(scope.split_last()?.1, rest, can_be_module, depth),
            _ => {}
        }
        if rest.is_empty() && module.items.contains(name) {
            return Some(scope.to_vec());
        }
        if self.modules.contains_key(&child) && (can_be_module || !rest.is_empty()) {
            return self.resolve(&child, rest, true, depth);
        }
        if module.items.contains(name) {
            return Some(scope.to_vec());
        }
        if let Some((_, import)) = module.imports.iter().find(|(bound, _)| bound == name) {
            return self.resolve(scope, &[import, rest].concat(), can_be_module, depth + 1);
        }
        module.globs.iter().filter(|glob| !glob.starts_with(std::slice::from_ref(name))).find_map(
            |glob| {
                let found =
                    self.resolve(scope, &[glob, path].concat(), can_be_module, depth + 1)?;
                // Only an ancestor's names were looked up on the way; any other module's were not.
                let is_ancestors = ["super", "crate"].contains(&glob.last()?.as_str());
                (is_ancestors || self.exports(&found, name)).then_some(found)
            },
        )
    }

    fn exports(&self, path: &[String], name: &str) -> bool {
        let module = &self.modules[path];
        module.items.contains(name) || module.imports.iter().any(|(bound, _)| bound == name)
    }
}

fn shortest_circle<'a>(graph: &'a Graph, start: &'a Segments) -> Option<Vec<&'a Segments>> {
    let mut reached_from = BTreeMap::new();
    let mut queue = VecDeque::from([start]);
    while let Some(node) = queue.pop_front() {
        for next in graph.get(node).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                let back = std::iter::successors(Some(node), |at| reached_from.get(at).copied());
                let mut circle = Vec::from_iter(back);
                circle.reverse();
                return Some(circle);
            }
            if let Entry::Vacant(entry) = reached_from.entry(next) {
                entry.insert(node);
                queue.push_back(next);
            }
        }
    }
    None
}

fn describe(graph: &Graph, circle: &[&Segments]) -> String {
    let name = |path: &Segments| if path.is_empty() { "(root)".into() } else { path.join("::") };
    let mut names = name(circle[0]);
    let mut places = String::new();
    for (from, to) in circle.iter().zip(circle.iter().cycle().skip(1)) {
        names += &format!(" -> {}", name(to));
        places += &format!("\n    {}", graph[*from][*to]);
    }
    names + &places
}
