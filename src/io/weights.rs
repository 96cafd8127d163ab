//! Tensors with names, on their way from or to a file of any format.

use super::Options;
use super::files::{self, Format, about};
use super::parameters::{LoadReport, Matching};
use super::safetensors::{self, Contents};
use super::stored::Stored;
use crate::backend::Device;
use crate::cell::Cell;
use crate::cell::state::read_together;
use crate::error::{Result, ensure, error};
use crate::tensor::{Tensor, operation, operation_with, trace};
use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Tensors with names, to be arranged and then loaded into a cell or saved.
///
/// A file that is opened is mapped into memory, and each tensor is read when it is first used. Saving over that file with
/// this library is safe. Nothing else may change it until the weights and their unread tensors have been dropped.
///
/// ```
/// # use sporecast::prelude::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// # io::save_tensors([("head.kernel", Tensor::ones([4, 2])), ("head.bias", Tensor::ones([2]))], &path)?;
/// let net = nn::Dense::new(4, 2);
/// let weights = io::Weights::open(&path)?.rename(&[("head.", ""), ("kernel", "weight")])?.transpose(|name| name == "weight");
/// assert!(weights.load_into(&net)?.unused.is_empty());
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
#[must_use]
pub struct Weights {
    /// The tensors by name. A number that MindSpore has stored beside the parameters is one without axes.
    pub tensors: BTreeMap<String, Tensor>,
    /// The metadata of a safetensors file, or the strings of a `.ckpt`.
    pub texts: BTreeMap<String, String>,
}

impl Weights {
    /// Opens a safetensors file, the JSON index of several, a folder with `model.safetensors` or its index, or MindSpore's
    /// `.ckpt`. The tensors are on the default device.
    ///
    /// # Errors
    /// If a file cannot be read, is damaged, or has an element type that tensors do not.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &Options::new())
    }

    /// As [`open`](Self::open), with a key.
    ///
    /// # Errors
    /// As for [`open`](Self::open), or if the key is wrong.
    #[track_caller]
    pub fn open_with(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        operation_with("Weights::open", &[], || {
            let Contents { tensors, texts } = read(path.as_ref(), options)?;
            Ok(Self {
                tensors: tensors.into_iter().map(|(name, own)| Ok((name, own.lazy()?))).collect::<Result<_>>()?,
                texts,
            })
        })
    }

    /// The present values of a cell's parameters. If some are split, every rank must ask, and gets them whole.
    pub fn of(cell: &(impl Cell + ?Sized)) -> Self {
        Self::kept(cell, true)
    }

    /// A rank that does not keep them only helps the others to get theirs.
    pub(super) fn kept(cell: &(impl Cell + ?Sized), keeps: bool) -> Self {
        let parameters = cell.get_parameters();
        let values = parameters.iter().zip(read_together(&parameters)).map(|(own, value)| match own.layout() {
            Some(_) => own.gathered(value).to(Device::CPU),
            None => value,
        });
        let mut tensors = BTreeMap::new();
        for (name, value) in parameters.names().iter().zip(values).filter(|(_, own)| keeps || own.error().is_some()) {
            let clash = |own: &mut Tensor| *own = Tensor::failed(error!(Value, "two parameters are named `{name}`"));
            tensors.entry(name.clone()).and_modify(clash).or_insert(value);
        }
        Self { tensors, texts: BTreeMap::new() }
    }

    /// Replaces the first text of each pair by the second in every name, one pair after another.
    ///
    /// # Errors
    /// As for [`rename_with`](Self::rename_with).
    #[track_caller]
    pub fn rename(self, pairs: &[(&str, &str)]) -> Result<Self> {
        self.rename_with(|name| pairs.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new)))
    }

    /// Gives each tensor the name that a function makes of its own.
    ///
    /// # Errors
    /// If two get the same.
    #[track_caller]
    pub fn rename_with(self, mut new_name: impl FnMut(&str) -> String) -> Result<Self> {
        let renamed = Vec::from_iter(self.tensors.into_iter().map(|(name, tensor)| (new_name(&name), tensor)));
        operation_with("Weights::rename", &[], || Ok(Self { tensors: by_name(renamed)?, texts: self.texts }))
    }

    /// Swaps the last two axes of the tensors whose names pass a test.
    #[track_caller]
    pub fn transpose(mut self, mut test: impl FnMut(&str) -> bool) -> Self {
        for (name, tensor) in self.tensors.iter_mut().filter(|(name, _)| test(name)) {
            *tensor = operation("Weights::transpose", &[], || {
                tensor.t().into_checked().map_err(|error| error.prefixed(name))
            });
        }
        self
    }

    /// Joins along the first axis each set of tensors whose names differ only in having one of `parts`, and names it with
    /// `whole` there: separate queries, keys and values become one projection.
    ///
    /// # Errors
    /// If a set is not complete, or its shapes do not fit.
    #[track_caller]
    pub fn join(mut self, parts: &[&str], whole: &str) -> Result<Self> {
        operation_with("Weights::join", &[], || {
            let first = *parts.first().ok_or_else(|| error!(Value, "there must be a part to join"))?;
            for name in Vec::from_iter(self.tensors.keys().filter(|name| name.contains(first)).cloned()) {
                let take = |part: &&str| {
                    let own = name.replace(first, part);
                    self.tensors.remove(&own).ok_or_else(|| error!(Format, "there is `{name}`, but no `{own}`"))
                };
                let joined = crate::ops::concat(&parts.iter().map(take).collect::<Result<Vec<_>>>()?, 0).into_checked();
                self.tensors.insert(name.replace(first, whole), joined.map_err(|error| error.prefixed(&name))?);
            }
            Ok(self)
        })
    }

    /// Gives every parameter of the cell the tensor of its name, as [`load_param_into_net`](super::load_param_into_net)
    /// does. The report has the tensors that were not used.
    ///
    /// # Errors
    /// If any parameter has no tensor or one of another shape; the error lists them. Then none changes.
    #[track_caller]
    pub fn load_into(&self, cell: &(impl Cell + ?Sized)) -> Result<LoadReport> {
        operation_with("Weights::load_into", &[], || {
            Matching::new(&cell, &self.tensors)?.complete("the weights")?.assign()
        })
    }

    /// Loads those that fit and reports the rest, as is wanted for a model with a new head.
    ///
    /// # Errors
    /// If a tensor carries one. Then no parameter changes.
    #[track_caller]
    pub fn load_matching(&self, cell: &(impl Cell + ?Sized)) -> Result<LoadReport> {
        operation_with("Weights::load_matching", &[], || Matching::new(&cell, &self.tensors)?.assign())
    }

    /// Saves them as safetensors, or as MindSpore's checkpoint if the name ends in `.ckpt`. The file is written beside
    /// `path` and then renamed, so whatever happens, `path` holds either what it held before or the whole new file.
    ///
    /// # Errors
    /// If a tensor carries an error, or the file cannot be written.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Options::new())
    }

    /// As [`save`](Self::save), with a key or a CRC.
    ///
    /// # Errors
    /// As for [`save`](Self::save), or if the options do not suit the format.
    #[track_caller]
    pub fn save_with(&self, path: impl AsRef<Path>, options: &Options) -> Result<()> {
        let path = path.as_ref();
        operation_with("Weights::save", &[], || {
            trace::depend_on_call("it writes a file");
            // The code runs again, step by step, and gets here only if it should.
            if trace::is_in_body() {
                return Ok(());
            }
            let tensors = self.tensors.iter().map(|(name, tensor)| Ok((name.clone(), Stored::of(tensor)?)));
            let contents = Contents { tensors: tensors.collect::<Result<_>>()?, texts: self.texts.clone() };
            about(path, || match Format::of(path) {
                Format::Safetensors => files::write(path, safetensors::encode(&contents)?, options),
                #[cfg(feature = "mindspore")]
                Format::Checkpoint => {
                    files::write_plain(path, &super::mindspore::encode_checkpoint(&contents, options)?)
                }
                other => Err(other.refusal("weights")),
            })
        })
    }
}

/// It lists the types, and reads no tensor.
impl std::fmt::Debug for Weights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ty = |tensor: &Tensor| tensor.ty().map_or_else(|error| error.to_string(), |ty| ty.to_string());
        f.debug_map()
            .entries(self.tensors.iter().map(|(name, tensor)| (name, ty(tensor))))
            .entries(&self.texts)
            .finish()
    }
}

fn by_name<T>(entries: impl IntoIterator<Item = (String, T)>) -> Result<BTreeMap<String, T>> {
    let mut map = BTreeMap::new();
    for (name, value) in entries {
        ensure!(!map.contains_key(&name), Value, "two tensors are named `{name}`");
        map.insert(name, value);
    }
    Ok(map)
}

fn read(path: &Path, options: &Options) -> Result<Contents> {
    trace::break_here("it reads a file");
    if path.is_dir() {
        let index = path.join("model.safetensors.index.json");
        return read_file(&if index.is_file() { index } else { path.join("model.safetensors") }, options);
    }
    read_file(path, options)
}

fn read_file(path: &Path, options: &Options) -> Result<Contents> {
    about(path, || match Format::of(path) {
        _ if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) => read_shards(path, options),
        Format::Safetensors => safetensors::decode(&files::read(path, options)?),
        #[cfg(feature = "mindspore")]
        Format::Checkpoint => super::mindspore::decode_checkpoint(files::read(path, options)?),
        other => files::read(path, options).and(Err(other.refusal("weights"))),
    })
}

fn read_shards(index: &Path, options: &Options) -> Result<Contents> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = files::read(index, &Options::new())?;
    let parsed = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
    let Index { weight_map } =
        parsed.map_err(|cause| error!(Format, "it is not an index of safetensors files: {cause}"))?;
    let mut shards = BTreeMap::new();
    for name in BTreeSet::from_iter(weight_map.values()) {
        let path = files::beside(index, name)?;
        shards.insert(name, about(Path::new(name), || safetensors::decode(&files::read(&path, options)?))?);
    }
    let tensor = |(name, shard): (&String, &String)| {
        let stored = shards[shard]
            .tensors
            .get(name)
            .ok_or_else(|| error!(Format, "it puts `{name}` in {shard}, which lacks it"))?;
        Ok((name.clone(), stored.clone()))
    };
    let tensors = weight_map.iter().map(tensor).collect::<Result<_>>()?;
    Ok(Contents { tensors, texts: shards.into_values().flat_map(|shard| shard.texts).collect() })
}

/// Saves tensors under their names, as [`Weights::save`] does.
///
/// # Errors
/// As for that, or if two have one name.
#[track_caller]
pub fn save_tensors(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    path: impl AsRef<Path>,
) -> Result<()> {
    let tensors =
        Vec::from_iter(tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.borrow().clone())));
    operation_with("save_tensors", &[], || Weights { tensors: by_name(tensors)?, texts: BTreeMap::new() }.save(path))
}

/// Reads every tensor of what [`Weights::open`] can, and is then done with the files.
///
/// # Errors
/// As for that.
#[track_caller]
pub fn load_checkpoint(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    operation_with("load_checkpoint", &[], || {
        read(path.as_ref(), &Options::new())?.tensors.into_iter().map(|(name, own)| Ok((name, own.tensor()?))).collect()
    })
}
