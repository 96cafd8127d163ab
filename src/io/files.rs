//! Between paths and bytes: mapping, replacing, encryption, and what a file is when it is not what was expected.

use super::Options;
use crate::error::{Error, Result, ensure, error};
use bytes::Bytes;
use std::path::{Component, Path, PathBuf};

/// The start of a file that we have encrypted.
pub(super) const SEALED: &[u8] = b"SPORECAST-AES-GCM";
/// The starts of the blocks that MindSpore encrypts with AES-GCM and with AES-CBC.
pub(super) const BLOCKS: [[u8; 4]; 2] = [0x7F3A_5ED8u32.to_le_bytes(), 0x7F3A_5ED9u32.to_le_bytes()];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Safetensors,
    Checkpoint,
    MindIr,
    Onnx,
}

impl Format {
    pub fn of(path: &Path) -> Self {
        let has = |ending| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
        let known = [("ckpt", Self::Checkpoint), ("mindir", Self::MindIr), ("onnx", Self::Onnx)]
            .into_iter()
            .find(|own| has(own.0));
        known.map_or(Self::Safetensors, |own| own.1)
    }

    /// The error for a file of a format that cannot be used here.
    pub fn refusal(self, wanted: &str) -> Error {
        match (self, wanted) {
            (Self::Checkpoint, "weights") | (Self::MindIr, "a graph") => {
                error!(Format, "it needs sporecast's feature `mindspore`")
            }
            (Self::Onnx, "a graph" | "an export") => error!(Format, "it needs sporecast's feature `onnx`"),
            (Self::MindIr, "an export") => {
                error!(Format, "MindIR can only be read; end the name in `.sporecast` or `.onnx`")
            }
            (Self::Checkpoint, _) => error!(Format, "a `.ckpt` holds weights and no graph; use `io::Weights`"),
            _ => error!(Format, "the name is that of a graph, not of weights; use `io::load` or `io::export`"),
        }
    }
}

/// Puts the file's name before the message of an error.
pub(super) fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.prefixed(&path.display()))
}

pub(super) fn map(path: &Path) -> Result<Bytes> {
    let unread = |cause| Error::io("cannot read it", cause);
    // Opening a pipe would wait for ever.
    ensure!(path.metadata().map_err(unread)?.is_file(), Io, "cannot read it: it is not a file");
    let file = std::fs::File::open(path).map_err(unread)?;
    // SAFETY: the library replaces files and never changes one, and `Weights` asks the same of its users.
    unsafe { memmap2::Mmap::map(&file) }.map(Bytes::from_owner).map_err(unread)
}

/// The contents of a file, decrypted if there is a key.
pub(super) fn read(path: &Path, options: &Options) -> Result<Bytes> {
    let bytes = map(path)?;
    let is_encrypted = bytes.starts_with(SEALED) || BLOCKS.iter().any(|start| bytes.starts_with(start));
    let Some(key) = &options.key else {
        ensure!(!is_encrypted, Format, "it is encrypted; give its key with `io::Options::key`");
        return impostor(&bytes).map_or(Ok(bytes), Err);
    };
    ensure!(is_encrypted, Format, "a key was given, but the file is not encrypted");
    decrypt(&bytes, key).map(Bytes::from)
}

#[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
fn decrypt(bytes: &[u8], key: &[u8]) -> Result<Vec<u8>> {
    match bytes.starts_with(SEALED) {
        #[cfg(feature = "encryption")]
        true => super::cipher::unseal(bytes, key),
        #[cfg(feature = "mindspore")]
        false => super::mindspore::decrypt(bytes, key),
        #[cfg(not(feature = "mindspore"))]
        is_ours => {
            Err(error!(Format, "it needs sporecast's feature `{}`", if is_ours { "encryption" } else { "mindspore" }))
        }
    }
}

/// What people get in the place of a model.
fn impostor(bytes: &[u8]) -> Option<Error> {
    let cause = match bytes {
        [] => "it is empty",
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        // A safetensors file can start so too, with the length of its header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return None,
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it is a pickle or a zip archive, as PyTorch saves; convert it to safetensors"
        }
        [b'<', b'!' | b'h' | b'?', ..] => "it is a web page, as a failed download leaves",
        _ => return None,
    };
    Some(error!(Format, "{cause}"))
}

/// Writes a file of our own, encrypted if there is a key.
pub(super) fn write(path: &Path, bytes: Vec<u8>, options: &Options) -> Result<()> {
    ensure!(!options.is_cbc && !options.has_crc, Value, "the options `cbc` and `crc` are only for a `.ckpt`");
    match &options.key {
        None => write_plain(path, &bytes),
        #[cfg(feature = "encryption")]
        Some(key) => write_plain(path, &super::cipher::seal(bytes, key)?),
        #[cfg(not(feature = "encryption"))]
        Some(_) => Err(error!(Format, "a key needs sporecast's feature `encryption`")),
    }
}

pub(super) fn write_plain(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes).map_err(|cause| Error::io("cannot write it", cause))
}

/// A link keeps pointing at the file, and the file keeps its permissions.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let mut file =
        tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |path| std::fs::File::create_new(path))?;
    std::io::Write::write_all(&mut file, bytes)?;
    if let Ok(old) = path.metadata() {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

/// The file that another names, which must lie in that one's folder. Where the first is a link, as in a model hub's cache,
/// the second may be one to the same folder.
pub(super) fn beside(file: &Path, name: &str) -> Result<PathBuf> {
    let stays = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let outside = || error!(Format, "it names the file `{name}`, which is outside its folder");
    stays.then_some(()).ok_or_else(outside)?;
    let path = file.with_file_name(name);
    let real =
        path.canonicalize().map_err(|cause| Error::io(format_args!("cannot read `{name}`, which it names"), cause))?;
    let folders =
        [file.with_file_name(".").canonicalize().ok(), file.canonicalize().ok().map(|own| own.with_file_name(""))];
    folders.iter().flatten().any(|folder| real.starts_with(folder)).then_some(path).ok_or_else(outside)
}
