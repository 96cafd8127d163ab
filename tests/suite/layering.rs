//! The crate's modules depend one way, and so do those of the CubeCL back end, in the order of the tables in docs/architecture.md.

use std::path::{Path, PathBuf};

/// Test modules may use any layer.
fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that starts with `start`.
fn heads<'a>(code: &'a str, start: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(start).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        None if rest.starts_with('*') => vec!["*"],
        None => Vec::from_iter(words(rest).next()),
        Some(list) => {
            let mut depth = 0;
            let is_separator = |letter: char| {
                depth += i32::from(letter == '{') - i32::from(letter == '}');
                letter == ',' && depth == 0
            };
            list.split(';').next().unwrap().split(is_separator).filter_map(|item| words(item).next()).collect()
        }
    })
}

/// The layers of a folder, and which of them has each name that its root exports.
struct Layers {
    folder: &'static str,
    order: Vec<String>,
    root: String,
}

impl Layers {
    /// A packed suite has no sources.
    fn read(folder: &'static str) -> Option<Self> {
        let read = |path: &str| std::fs::read_to_string(path).unwrap();
        let page = Path::new("src").exists().then(|| read("docs/architecture.md"))?;
        let table = page.split(&format!("| Module in `{folder}` |")).nth(1).unwrap().split("\n\n").next().unwrap();
        let order =
            table.lines().skip(2).flat_map(|row| words(row.split('|').nth(1).unwrap())).map(String::from).collect();
        Some(Self { folder, order, root: if folder == "src" { read("src/lib.rs") } else { String::new() } })
    }

    fn of(&self, name: &str) -> Option<usize> {
        let mut exports = self.root.split("\npub use ").skip(1).map(|item| item.split(';').next().unwrap());
        let position = |name: &str| self.order.iter().position(|module| module == name);
        position(name).or_else(|| position(words(exports.find(|item| words(item).any(|word| word == name))?).next()?))
    }

    /// The number of paths from the folder's root in a file, and the heads of those that lead to later layers.
    fn check(&self, file: &Path, text: &str) -> (usize, Vec<String>) {
        let inside = file.strip_prefix(self.folder).unwrap();
        let module = words(inside.to_str().unwrap()).next().unwrap();
        let layer = self.of(module).unwrap_or_else(|| panic!("docs/architecture.md does not list `{module}`"));
        let code = String::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
        // So many steps up from the file lead to the root too.
        let upwards = "super::".repeat(inside.components().count() - usize::from(file.ends_with("mod.rs")));
        let code = code.split("#[cfg(test)]mod tests {").next().unwrap();
        let path = self.folder["src".len()..].replace('/', "::");
        let starts = [format!("crate{path}::"), format!("sporecast{path}::"), upwards];
        let names = Vec::from_iter(starts.iter().flat_map(|start| heads(code, start)));
        // All of the root, or its prelude, would bring in every layer.
        let is_later = |name: &&str| ["*", "prelude"].contains(name) || self.of(name).is_some_and(|used| used > layer);
        (names.len(), names.into_iter().filter(is_later).map(String::from).collect())
    }
}

#[test]
fn each_module_uses_only_those_before_it() {
    for (folder, root, min_uses) in [("src", "lib.rs", 500), ("src/backend/cube", "mod.rs", 100)] {
        let Some(layers) = Layers::read(folder) else { return };
        let mut uses = 0;
        for file in sources(Path::new(folder)).into_iter().filter(|file| *file != Path::new(folder).join(root)) {
            let (count, later) = layers.check(&file, &std::fs::read_to_string(&file).unwrap());
            assert!(later.is_empty(), "{} uses {later:?}, of later layers", file.display());
            uses += count;
        }
        assert!(uses > min_uses, "{uses} in {folder}");
    }
}

#[test]
fn only_the_list_of_back_ends_names_their_feature() {
    let names_it = |file: &PathBuf| std::fs::read_to_string(file).is_ok_and(|text| text.contains("__cube"));
    assert!(
        sources(Path::new("src")).iter().filter(|file| names_it(file)).all(|file| file.ends_with("backend/mod.rs"))
    );
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    let Some((layers, cube)) = Layers::read("src").zip(Layers::read("src/backend/cube")) else { return };
    let code = "use super::super::runtime::Queue; use crate::backend::cube::{code::Val, eager}; use super::rows;";
    assert_eq!(cube.check(Path::new("src/backend/cube/kernels/new.rs"), code).1, ["eager", "runtime"]);
    for (code, expected) in [
        ("use crate::nn::Dense;", &["nn"][..]),
        ("use crate::{error::{Error, Result}, optim::Adam,\n    Parameter};", &["optim", "Parameter"]),
        ("fn new() -> crate::train::History {}", &["train"]),
        ("use super::super::jit::report;", &["jit"]),
        ("use sporecast::Construct;", &["Construct"]),
        ("use crate::*;", &["*"]),
        ("use crate::prelude::*;", &["prelude"]),
        ("use crate::{Tensor, ir::Op};\n// crate::nn", &[]),
    ] {
        assert_eq!(layers.check(Path::new("src/ops/new.rs"), code).1, expected, "{code}");
    }
}
