//! Between paths and bytes: the format of a name, encryption, and what a file is when it is not what was expected.

use super::Options;
use super::extent::{Extent, Sink};
use super::replacement::Replacement;
use crate::error::{Error, Result, ensure, error};
use std::path::{Component, Path, PathBuf};

/// The start of a file that we have encrypted.
pub(super) const SEALED: &[u8] = b"SPORECAST-AES-GCM";
/// The starts of the blocks that MindSpore encrypts with each of its ciphers.
pub(super) const GCM_BLOCK: [u8; 4] = 0x7F3A_5ED8u32.to_le_bytes();
pub(super) const CBC_BLOCK: [u8; 4] = 0x7F3A_5ED9u32.to_le_bytes();
const SM4_BLOCK: [u8; 4] = 0x7F3A_5EDAu32.to_le_bytes();

/// So many of a file's first bytes tell what it is.
const SIGNATURE_LEN: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Safetensors,
    /// A safetensors file with a graph of our own.
    Sporecast,
    /// The index of several safetensors files.
    Index,
    Checkpoint,
    Gguf,
    MindIr,
    Npy,
    Npz,
    Onnx,
}

impl Format {
    pub fn of(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("sporecast") => Self::Sporecast,
            Some("json") => Self::Index,
            Some("ckpt") => Self::Checkpoint,
            Some("gguf") => Self::Gguf,
            Some("mindir") => Self::MindIr,
            Some("npy") => Self::Npy,
            Some("npz") => Self::Npz,
            Some("onnx") => Self::Onnx,
            _ => Self::Safetensors,
        }
    }

    /// As [`of`](Self::of), for a file to be read. One named `.json` is an index only if it is not one of our binary files.
    pub fn of_existing(path: &Path) -> Self {
        let is_binary =
            |start: Vec<u8>| matches!(start[..], [_, _, _, _, 0, 0, 0, 0, b'{', ..]) || start.starts_with(SEALED);
        let start = || Extent::open(path)?.slice(0, SIGNATURE_LEN).to_vec();
        match Self::of(path) {
            Self::Index if start().is_ok_and(is_binary) => Self::Sporecast,
            format => format,
        }
    }

    /// The error for a file of a format that cannot be used here.
    pub fn refusal(self, wanted: &str) -> Error {
        match (self, wanted) {
            (Self::Checkpoint, "weights") | (Self::MindIr, "a graph" | "an export") => {
                error!(Format, "it needs sporecast's feature `mindspore`")
            }
            (Self::Onnx, "a graph" | "an export") => error!(Format, "it needs sporecast's feature `onnx`"),
            (Self::Checkpoint, _) => error!(Format, "a `.ckpt` holds weights and no graph; use `io::Weights`"),
            (Self::Gguf, _) => error!(Format, "a `.gguf` holds weights and no graph; use `io::Weights`"),
            (Self::Npy | Self::Npz, _) => error!(Format, "NumPy's files hold tensors and no graph; use `io::Weights`"),
            (Self::Index, _) => {
                error!(Format, "the name is that of an index of shards, which only `io::Weights::open` reads")
            }
            _ => error!(Format, "the name is that of a graph, not of weights; use `io::load` or `io::export`"),
        }
    }
}

/// Puts the file's name before the message of an error.
pub(super) fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.prefixed(&path.display()))
}

fn own_cipher(options: &Options) -> Result<Option<&[super::options::Transform; 2]>> {
    ensure!(options.key.is_none() || options.cipher.is_none(), Value, "give a key or a cipher of your own, not both");
    Ok(options.cipher.as_ref())
}

/// The bytes of a file as they are, or those that stand for it.
pub(super) fn open_raw(path: &Path, options: &Options) -> Result<Extent> {
    options.contents.clone().map_or_else(|| Extent::open(path), |bytes| Ok(bytes.into()))
}

/// Refuses to follow a name that bytes in memory have for another file.
pub(super) fn check_on_disk(options: &Options) -> Result<()> {
    ensure!(options.contents.is_none(), Format, "it has parts in other files, which `contents` cannot stand for");
    Ok(())
}

/// The contents of a file, decrypted if the options say so.
pub(super) fn open(path: &Path, options: &Options) -> Result<Extent> {
    let mut file = open_raw(path, options)?;
    if let Some([_, decrypt]) = own_cipher(options)? {
        file = bytes::Bytes::from(decrypt(&file.to_vec()?)?).into();
    }
    let start = file.slice(0, SIGNATURE_LEN).to_vec()?;
    ensure!(
        !start.starts_with(&SM4_BLOCK),
        Format,
        "it is encrypted with SM4-CBC, which is not supported; save it with AES-GCM or AES-CBC"
    );
    let is_encrypted = [SEALED, &GCM_BLOCK, &CBC_BLOCK].iter().any(|signature| start.starts_with(signature));
    match (&options.key, is_encrypted) {
        (None, false) => wrong_content(&start).map_or(Ok(file), Err),
        (None, true) => Err(error!(Format, "it is encrypted; give its key with `io::Options::key`")),
        (Some(_), false) => {
            Err(wrong_content(&start)
                .unwrap_or_else(|| error!(Format, "a key was given, but the file is not encrypted")))
        }
        (Some(key), true) => decrypt(file, start.starts_with(SEALED), key),
    }
}

/// As [`open`], for the external data of a graph. That has no header, and its elements may start with any few bytes.
#[cfg(any(feature = "mindspore", feature = "onnx"))]
pub(super) fn open_external(path: &Path, options: &Options) -> Result<Extent> {
    if options.is_encrypted() {
        return open(path, options);
    }
    let file = Extent::open(path)?;
    let start = file.slice(0, SIGNATURE_LEN).to_vec()?;
    let is_block = |(signature, iv_len_at): ([u8; 4], usize)| {
        start.starts_with(&signature) && start.get(iv_len_at..iv_len_at + 4) == Some(&16u32.to_le_bytes())
    };
    let is_encrypted =
        start.starts_with(SEALED) || [(GCM_BLOCK, 24), (CBC_BLOCK, 8), (SM4_BLOCK, 8)].into_iter().any(is_block);
    ensure!(!is_encrypted, Format, "it is encrypted, and cannot be decrypted for this graph");
    failed_download(&start).map_or(Ok(file), Err)
}

/// As [`open`], and reads it all.
pub(super) fn read(path: &Path, options: &Options) -> Result<bytes::Bytes> {
    open(path, options)?.to_vec().map(Into::into)
}

#[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
fn decrypt(file: Extent, is_sealed: bool, key: &[u8]) -> Result<Extent> {
    match is_sealed {
        #[cfg(feature = "encryption")]
        true => super::cipher::unseal(file, key),
        #[cfg(feature = "mindspore")]
        false => super::mindspore::decrypt(file, key),
        #[cfg(not(feature = "mindspore"))]
        is_ours => {
            Err(error!(Format, "it needs sporecast's feature `{}`", if is_ours { "encryption" } else { "mindspore" }))
        }
    }
}

/// The error for a file that starts as a Git LFS pointer does.
pub(crate) fn lfs_pointer(start: &[u8]) -> Option<Error> {
    let is_pointer = start.starts_with(b"version https://git-lfs");
    is_pointer.then(|| error!(Format, "it is a Git LFS pointer, not the file itself; run `git lfs pull`"))
}

/// What people get in the place of any file.
fn failed_download(start: &[u8]) -> Option<Error> {
    let starts_with = |text: &str| start.to_ascii_lowercase().starts_with(text.as_bytes());
    let is_page = ["<!doctype ", "<html>", "<html lang", "<?xml version"].into_iter().any(starts_with);
    is_page.then(|| error!(Format, "it is a web page, as a failed download leaves")).or_else(|| lfs_pointer(start))
}

/// What people get in the place of a model.
fn wrong_content(start: &[u8]) -> Option<Error> {
    let cause = match start {
        [] => "it is empty",
        // A safetensors file can start like the others, with the length of its header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return None,
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it is a pickle or a zip archive, as PyTorch saves, which only `io::Weights` reads, and without a key"
        }
        [b'<', b'!' | b'h' | b'?', ..] => "it is a web page, as a failed download leaves",
        _ => return failed_download(start),
    };
    Some(error!(Format, "{cause}"))
}

/// Writes a file of our own with what `produce` hands on, encrypted if there is a key.
pub(super) fn write(path: &Path, options: &Options, produce: impl FnOnce(Sink) -> Result<()>) -> Result<()> {
    ensure!(!options.is_cbc && !options.has_crc, Value, "the options `cbc` and `crc` are only for a `.ckpt`");
    match &options.key {
        None => write_without_key(path, options, produce),
        #[cfg(feature = "encryption")]
        Some(key) => write_without_key(path, options, |sink| super::cipher::seal(key, produce, sink)),
        #[cfg(not(feature = "encryption"))]
        Some(_) => Err(error!(Format, "a key needs sporecast's feature `encryption`")),
    }
}

/// Replaces a file by what `produce` hands on, if that succeeds, or by what the user's cipher makes of that.
pub(super) fn write_without_key(
    path: &Path,
    options: &Options,
    produce: impl FnOnce(Sink) -> Result<()>,
) -> Result<()> {
    ensure!(options.contents.is_none(), Value, "the option `contents` is only for reading");
    let Some([encrypt, _]) = own_cipher(options)? else { return write_plain(path, produce) };
    let mut plain = Vec::new();
    produce(&mut |bytes| {
        plain
            .try_reserve(bytes.len())
            .map_err(|_| error!(Memory, "there is no memory for the whole file, which a cipher takes"))?;
        plain.extend_from_slice(bytes);
        Ok(())
    })?;
    write_plain(path, |sink| sink(&encrypt(&plain)?))
}

fn write_plain(path: &Path, produce: impl FnOnce(Sink) -> Result<()>) -> Result<()> {
    let unwritten = |cause| Error::io("cannot write it", cause);
    let mut replacement = Replacement::begin(path).map_err(unwritten)?;
    produce(&mut |bytes| replacement.write(bytes).map_err(unwritten))?;
    replacement.commit().map_err(unwritten)
}

/// The path of a file that another names, which must be within that one's folder. It may be a link to anywhere.
pub(super) fn beside(file: &Path, name: &str) -> Result<PathBuf> {
    let stays = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(stays, Format, "it names the file `{name}`, which is outside its folder");
    Ok(file.with_file_name(name))
}

/// As [`beside`], with links resolved. Any file would pass for external data, so a link must not lead out of the graph's
/// folder, but for one into the `blobs` of a model hub's cache.
#[cfg(any(feature = "mindspore", feature = "onnx"))]
pub(super) fn external_path(graph: &Path, name: &str) -> Result<PathBuf> {
    let real = beside(graph, name)?.canonicalize();
    let real = real.map_err(|cause| Error::io(format_args!("cannot read `{name}`, which it names"), cause))?;
    let folders = [graph.with_file_name(".").canonicalize(), graph.canonicalize().map(|real| real.with_file_name(""))];
    let is_inside = folders.iter().flatten().any(|folder| real.starts_with(folder));
    // A cache may spread its blobs over folders named after the start of their hashes.
    let is_blob = real.ancestors().skip(1).take(3).any(|folder| folder.ends_with("blobs"));
    ensure!(is_inside || is_blob, Format, "it names the file `{name}`, which is a link to one outside its folder");
    Ok(real)
}
