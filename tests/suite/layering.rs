//! The crate's modules depend one way, in the order of the table in docs/architecture.md.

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

#[test]
fn each_module_uses_only_those_before_it() {
    // A packed suite has no sources.
    let Ok(page) = std::fs::read_to_string("docs/architecture.md") else { return };
    let table = page.split("| Folder in `src` |").nth(1).unwrap().split("\n\n").next().unwrap();
    let order = Vec::from_iter(table.lines().skip(2).flat_map(|row| words(row.split('|').nth(1).unwrap())));
    let root = std::fs::read_to_string("src/lib.rs").unwrap();
    let exports = Vec::from_iter(root.split("\npub use ").skip(1).map(|item| item.split(';').next().unwrap()));
    let layer = |name: &str| {
        let exporter =
            || exports.iter().find(|item| words(item).any(|word| word == name)).and_then(|item| words(item).next());
        let position = |name: &str| order.iter().position(|&module| module == name);
        position(name).or_else(|| position(exporter()?))
    };
    let mut uses = 0;
    for file in sources(Path::new("src")).into_iter().filter(|file| !file.ends_with("lib.rs")) {
        let module = words(file.to_str().unwrap()).nth(1).unwrap();
        let own = layer(module).unwrap_or_else(|| panic!("docs/architecture.md does not list `{module}`"));
        let text = std::fs::read_to_string(&file).unwrap();
        let code = String::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
        // So many steps up from the file lead to the root too.
        let upwards = "super::".repeat(file.components().count() - 1 - usize::from(file.ends_with("mod.rs")));
        let code = code.split("#[cfg(test)]mod tests {").next().unwrap();
        for name in heads(code, "crate::").chain(heads(code, &upwards)) {
            assert!(layer(name).is_none_or(|used| used <= own), "{} uses `{name}`, of a later layer", file.display());
            uses += 1;
        }
    }
    assert!(uses > 500);
}
