//! The shape of the source: imports point one way, and what exists for a kubelet stays in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use holdfast_tests::repository;

type Module = Vec<String>;

fn files(directory: &Path) -> Vec<PathBuf> {
    let inside = |path: PathBuf| if path.is_dir() { files(&path) } else { vec![path] };
    directory.read_dir().unwrap().flat_map(|entry| inside(entry.unwrap().path())).collect()
}

fn module_of(root: &Path, file: &Path) -> Module {
    let names = file.strip_prefix(root).unwrap().with_extension("");
    let names = names.iter().map(|name| name.to_str().unwrap().to_owned());
    names.filter(|name| !["mod", "lib", "main"].contains(&name.as_str())).collect()
}

/// The paths within its crate that a module's code names. rustfmt leaves at most one level of braces in them.
fn paths_in(module: &Module, source: &str) -> Vec<Module> {
    let code =
        source.split("#[cfg(test)]\nmod ").next().unwrap().lines().filter(|it| !it.trim_start().starts_with("//"));
    let code = code.collect::<String>().replace(", ", ",").replace("{    ", "{");
    let mut paths = Vec::new();
    for word in code.split(|it: char| !it.is_alphanumeric() && !"_:{,".contains(it)) {
        let (prefix, leaves) = word.split_once('{').unwrap_or((word, ""));
        for leaf in leaves.split(',') {
            let path = format!("{prefix}{leaf}");
            let mut names = path.split("::").peekable();
            let mut resolved = match names.next() {
                Some("crate") => Vec::new(),
                Some("super") => module[..module.len() - 1].to_vec(),
                _ => continue,
            };
            while names.next_if_eq(&"super").is_some() {
                resolved.pop();
            }
            resolved.extend(names.map(String::from));
            paths.push(resolved);
        }
    }
    paths
}

/// For each module, the siblings that it or anything inside it uses.
fn imports(root: &Path) -> BTreeMap<Module, BTreeSet<Module>> {
    let sources: Vec<_> = files(root).into_iter().filter(|it| it.extension().is_some_and(|it| it == "rs")).collect();
    let modules: BTreeSet<_> = sources.iter().map(|file| module_of(root, file)).collect();
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for file in &sources {
        let module = module_of(root, file);
        for path in paths_in(&module, &fs::read_to_string(file).unwrap()) {
            let shared = module.iter().zip(&path).take_while(|(ours, theirs)| ours == theirs).count();
            if let (Some(from), Some(to)) = (module.get(..=shared), path.get(..=shared))
                && modules.contains(to)
            {
                imports.entry(from.to_vec()).or_default().insert(to.to_vec());
            }
        }
    }
    imports
}

#[test]
fn no_imports_go_in_a_circle() {
    for name in ["proto", "common", "cloud", "edge/agent", "edge/host", "edge/replica"] {
        let mut imports = imports(&repository().join(name).join("src"));
        assert!(!imports.is_empty());
        // Takes away each module that uses none of those that are left.
        while let Some(leaf) = imports.iter().find(|(_, used)| !used.iter().any(|it| imports.contains_key(it))) {
            imports.remove(&leaf.0.clone());
        }
        assert!(imports.is_empty(), "{name} has a circle among these: {imports:?}");
    }
}

#[test]
fn only_the_agents_start_knows_of_node_and_of_the_features() {
    let imports = imports(&repository().join("edge/agent/src"));
    for part in ["node", "features"] {
        let users = imports.iter().filter(|(_, used)| used.contains(&vec![part.to_owned()]));
        assert_eq!(users.map(|(module, _)| module.join("::")).collect::<Vec<_>>(), ["run"]);
    }
}
