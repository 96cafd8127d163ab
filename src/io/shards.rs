//! Weights in several files, with an index that says which tensor is in which.

use super::files::{self, Format, about};
use super::json::UniqueMap;
use super::weights::{by_name, python_contents};
use super::{Options, Weights, safetensors};
use crate::error::{Result, ensure, error};
use std::collections::BTreeSet;
use std::path::Path;

#[derive(serde::Deserialize)]
struct Index {
    weight_map: UniqueMap<String>,
}

/// As in transformers, a tensor that a shard has and the index does not list is there too.
pub(super) fn open(index: &Path, options: &Options) -> Result<Weights> {
    let text = files::read(index, &Options::new())?;
    let parsed = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
    let Index { weight_map: UniqueMap(places) } =
        parsed.map_err(|cause| error!(Format, "it is not an index of safetensors files: {cause}"))?;
    let (mut tensors, mut texts) = (Vec::new(), Vec::new());
    for shard in BTreeSet::from_iter(places.values()) {
        let path = files::beside(index, shard)?;
        let contents = about(Path::new(shard), || match python_contents(&path, Format::Safetensors, options)? {
            Some(contents) => Ok(contents),
            None => safetensors::read(files::open(&path, options)?),
        })?;
        let weights = Weights::lazy(contents, &path, options)?;
        tensors.extend(weights.tensors.into_iter().filter(|(name, _)| places.get(name).is_none_or(|at| at == shard)));
        texts.extend(weights.texts);
    }
    let tensors = by_name(tensors)?;
    for (name, shard) in &places {
        ensure!(tensors.contains_key(name), Format, "it puts `{name}` in {shard}, which lacks it");
    }
    Ok(Weights { tensors, texts: texts.into_iter().collect(), ..Weights::default() })
}
