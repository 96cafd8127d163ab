//! Finds the files of a public model.

use sporecast::{Error, Result};
use std::path::{Path, PathBuf};

/// `model` is a folder, or else a name on huggingface.co, whose files are downloaded once into `target/models`.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Some(Path::new(model).join(name)).filter(|path| path.exists());
        return path.ok_or_else(|| Error::other(format!("the folder `{model}` has no {name}")));
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/models").join(model.replace('/', "--")).join(name);
    if !path.exists() {
        download(&format!("https://huggingface.co/{model}/resolve/main/{name}"), &path).map_err(|cause| {
            Error::other(format!("`{model}` is no folder, and its {name} cannot be downloaded: {cause}"))
        })?;
    }
    Ok(path)
}

fn download(address: &str, path: &Path) -> std::result::Result<(), Box<dyn std::error::Error>> {
    let (mut body, folder) = (ureq::get(address).call()?.into_reader(), path.with_file_name(""));
    std::fs::create_dir_all(&folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut body, &mut file)?;
    file.persist(path)?;
    Ok(())
}
