//! Finds the files of a public model.

use sporecast::{Error, Result};
use std::path::{Path, PathBuf};

/// `model` is a folder, or else a name on huggingface.co, whose files are downloaded once and kept.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Some(Path::new(model).join(name)).filter(|path| path.exists());
        return path.ok_or_else(|| Error::other(format!("the folder `{model}` has no {name}")));
    }
    let download = hf_hub::api::sync::ApiBuilder::from_env().build().and_then(|hub| hub.model(model.into()).get(name));
    download
        .map_err(|cause| Error::other(format!("`{model}` is no folder, and its {name} cannot be downloaded: {cause}")))
}
