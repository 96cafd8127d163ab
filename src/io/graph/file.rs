//! The safetensors file that holds a graph of our own, with its version and its checksum.

use super::format;
use crate::error::{Result, ensure};
use crate::io::stored::{Contents, Unread, Unwritten};
use crate::io::{Options, files, safetensors};
use std::path::Path;

/// Whether there is a graph beside the weights.
pub(in crate::io) fn is_among<T>(contents: &Contents<T>) -> bool {
    contents.texts.get(format::GRAPH).is_some_and(|graph| !graph.is_empty())
}

/// If the file has a graph, it is of our version and not damaged.
pub(in crate::io) fn read_file(path: &Path, options: &Options) -> Result<Contents<Unread>> {
    let contents = safetensors::read(files::open(path, options)?)?;
    let text = |key: &str| contents.texts.get(key).map_or("", String::as_str);
    if is_among(&contents) {
        let version = text(format::GRAPH_VERSION);
        ensure!(
            version == format::VERSION.to_string(),
            Format,
            "it has graph format version {version}; update sporecast to read it"
        );
    }
    if is_among(&contents) || contents.texts.contains_key(format::CHECKSUM) {
        let is_whole = text(format::CHECKSUM) == format::checksum(&contents)?;
        ensure!(is_whole, Format, "it is damaged: its checksum does not match");
    }
    Ok(contents)
}

pub(in crate::io) fn write_file(mut contents: Contents<Unwritten>, path: &Path, options: &Options) -> Result<()> {
    contents.texts.insert(format::CHECKSUM.into(), format::checksum(&contents)?);
    files::write(path, options, |sink| safetensors::write(&contents, sink))
}
