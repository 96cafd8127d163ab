//! Tensors with names, on their way from or to a file of any format.

use super::files::{self, Format, about};
use super::parameters::{LoadReport, Matching};
use super::stored::{Contents, Elements, Unread, Unwritten, converted_type};
use super::{Metadata, Options, gguf, graph, safetensors, shards};
use crate::backend::{Array, Device};
use crate::cell::state::read_together;
use crate::cell::{Cell, Parameter};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::{Op, Type};
use crate::shape::Size;
use crate::tensor::{Tensor, operation, operation_with, trace};
use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// Tensors with names, to be arranged and then loaded into a cell or saved.
///
/// Each tensor of a file is read when it is first used, and has the values that the file had when it was opened. The file may
/// be saved over, renamed or removed meanwhile. If another program writes into it, as `cp` does, or changes its attributes,
/// a tensor that can no longer be read carries an error. A file of over 1 MiB holds a file descriptor until its tensors have
/// been read or dropped.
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
    /// The metadata of a GGUF file. Other formats keep it as JSON, in the text `sporecast_metadata`.
    pub metadata: BTreeMap<String, Metadata>,
}

const METADATA: &str = "sporecast_metadata";

impl Weights {
    /// Opens a safetensors file, what `torch.save` has written, the JSON index of several of either, a model's folder from Hugging
    /// Face, a GGUF file or any of its parts, NumPy's `.npy` or `.npz`, or MindSpore's `.ckpt`. The tensors are on the default
    /// device. No code in a file is ever run.
    ///
    /// # Errors
    /// If a file cannot be read, is damaged, or has an element type that tensors do not.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &Options::new())
    }

    /// As [`open`](Self::open), with a key or [a type for the floats](Options::dtype).
    ///
    /// # Errors
    /// As for [`open`](Self::open), or if the key is wrong or the type is no float.
    #[track_caller]
    pub fn open_with(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        operation_with("Weights::open", &[], || open_path(path.as_ref(), options))
    }

    /// The contents of the file at `path`.
    pub(super) fn lazy(
        Contents { tensors, mut texts }: Contents<Unread>,
        path: &Path,
        options: &Options,
    ) -> Result<Self> {
        let (path, floats) = (Arc::<Path>::from(path), options.float_type()?);
        let tensors = tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.lazy(path.clone(), floats)?)));
        let metadata = texts.remove(METADATA).map(|text| serde_json::from_str(&text)).transpose();
        let metadata =
            metadata.map_err(|cause| error!(Format, "its text `{METADATA}` is damaged: {cause}"))?.unwrap_or_default();
        Ok(Self { tensors: tensors.collect::<Result<_>>()?, texts, metadata })
    }

    /// The present values of a cell's parameters. If some are split, every rank must ask, and gets them whole.
    pub fn of(cell: &(impl Cell + ?Sized)) -> Self {
        Self::kept(cell, true)
    }

    /// A rank that does not keep them only helps the others to get theirs.
    pub(super) fn kept(cell: &(impl Cell + ?Sized), keeps: bool) -> Self {
        let parameters = cell.get_parameters();
        let whole = |(parameter, value): (&Parameter, _)| match parameter.layout() {
            Some(_) => parameter.gathered(value).to(Device::CPU),
            None => value,
        };
        let (values, mut tensors) = (parameters.iter().zip(read_together(&parameters)).map(whole), BTreeMap::new());
        for (name, value) in parameters.names().iter().zip(values).filter(|(_, value)| keeps || value.error().is_some())
        {
            let clash =
                |first: &mut Tensor| *first = Tensor::failed(error!(Value, "two parameters are named `{name}`"));
            tensors.entry(name.clone()).and_modify(clash).or_insert(value);
        }
        Self { tensors, ..Self::default() }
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
        operation_with("Weights::rename", &[], || Ok(Self { tensors: by_name(renamed)?, ..self }))
    }

    /// Swaps the last two axes of the tensors whose names pass a test.
    #[track_caller]
    pub fn transpose(mut self, mut test: impl FnMut(&str) -> bool) -> Self {
        for (name, tensor) in self.tensors.iter_mut().filter(|(name, _)| test(name)) {
            *tensor = operation("Weights::transpose", &[], || transposed(tensor).map_err(|error| error.prefixed(name)));
        }
        self
    }

    /// Joins along the first axis each set of tensors whose names differ only in having one of `parts`, and names it with
    /// `whole` there: separate queries, keys and values become one projection.
    ///
    /// # Errors
    /// If a set is not complete, its shapes do not fit, it has both floats and integers, or its new name is taken.
    #[track_caller]
    pub fn join(mut self, parts: &[&str], whole: &str) -> Result<Self> {
        operation_with("Weights::join", &[], || {
            let first = *parts.first().ok_or_else(|| error!(Value, "there must be a part to join"))?;
            let mut wholes = Vec::new();
            for name in Vec::from_iter(self.tensors.keys().filter(|name| name.contains(first)).cloned()) {
                let take = |part: &&str| {
                    let other = name.replace(first, part);
                    self.tensors.remove(&other).ok_or_else(|| error!(Format, "there is `{name}`, but no `{other}`"))
                };
                let set = parts.iter().map(take).collect::<Result<_>>()?;
                wholes.push((name.replace(first, whole), joined(set).map_err(|error| error.prefixed(&name))?));
            }
            Ok(Self { tensors: by_name(self.tensors.into_iter().chain(wholes))?, ..self })
        })
    }

    /// Gives every parameter of the cell the tensor of its name, as [`load_param_into_net`](super::load_param_into_net)
    /// does. The report has the tensors that were not used.
    ///
    /// # Errors
    /// As for that, or if any parameter has no tensor; the error lists those. Then none changes.
    #[track_caller]
    pub fn load_into(&self, cell: &(impl Cell + ?Sized)) -> Result<LoadReport> {
        operation_with("Weights::load_into", &[], || {
            Matching::new(&cell, &self.tensors)?.complete("the weights")?.assign()
        })
    }

    /// As [`load_into`](Self::load_into), but a parameter of floats takes its tensor's type. So a quantised or half-precision file is used as it
    /// is, whatever mixture of types it has. Quantised parameters are frozen, and split ones keep their type.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn load_as_stored(&self, cell: &(impl Cell + ?Sized)) -> Result<LoadReport> {
        operation_with("Weights::load_as_stored", &[], || {
            Matching::new(&cell, &self.tensors)?.complete("the weights")?.taking_types()?.assign()
        })
    }

    /// Loads those that fit and reports the rest, as is wanted for a model with a new head.
    ///
    /// # Errors
    /// As for [`load_param_into_net`](super::load_param_into_net), but for shapes. Then no parameter changes.
    #[track_caller]
    pub fn load_matching(&self, cell: &(impl Cell + ?Sized)) -> Result<LoadReport> {
        operation_with("Weights::load_matching", &[], || Matching::new(&cell, &self.tensors)?.assign())
    }

    /// Saves them as safetensors, or in the format that the name's end says: `.gguf`, `.ckpt`, `.npz` or `.npy`. The file is written beside
    /// `path` and then renamed, so whatever happens, `path` holds either what it held before or the whole new file. A link
    /// at `path` is replaced, and the file that it led to stays as it was.
    ///
    /// # Errors
    /// If a tensor carries an error, the file cannot be written, or `path` is a pipe, a device, a dangling link, or a
    /// `.sporecast` file whose graph would be lost.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Options::new())
    }

    /// As [`save`](Self::save), with a key, a CRC or [a type for the floats](Options::dtype).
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
            let format = Format::of(path);
            let contents = self.contents(format, options.float_type()?)?;
            about(path, || match format {
                Format::Gguf => files::write(path, options, |sink| gguf::write(&contents, &self.metadata, sink)),
                Format::Safetensors => files::write(path, options, |sink| safetensors::write(&contents, sink)),
                Format::Npy | Format::Npz => {
                    ensure!(!options.is_encrypted(), Value, "NumPy's files cannot be encrypted; save as safetensors");
                    files::write(path, options, |sink| super::numpy::write(&contents, format == Format::Npz, sink))
                }
                Format::Sporecast => {
                    let old = || safetensors::read(files::open(path, options)?);
                    ensure!(
                        graph::is_among(&contents) || !old().is_ok_and(|old| graph::is_among(&old)),
                        Format,
                        "it holds a graph, which weights alone would replace; use `io::export`, or another name"
                    );
                    graph::write_file(contents, path, options)
                }
                #[cfg(feature = "mindspore")]
                Format::Checkpoint => files::write_without_key(path, options, |sink| {
                    super::mindspore::write_checkpoint(&contents, options, sink)
                }),
                other => Err(other.refusal("weights")),
            })
        })
    }

    /// What a file of this format gets.
    fn contents(&self, format: Format, floats: Option<DType>) -> Result<Contents<Unwritten>> {
        let unwritten = |(name, tensor): (&String, &Tensor)| {
            let tensor = Unwritten::of(tensor)?;
            let dtype = if format == Format::Gguf { gguf::converted_type } else { converted_type }(tensor.ty(), floats);
            Ok((name.clone(), tensor.converted(name, dtype)?))
        };
        let (tensors, mut texts) = (self.tensors.iter().map(unwritten).collect::<Result<_>>()?, self.texts.clone());
        ensure!(!texts.contains_key(METADATA), Value, "a text cannot be named `{METADATA}`");
        if format != Format::Gguf && !self.metadata.is_empty() {
            let text = serde_json::json!(self.metadata).to_string();
            let is_kept = serde_json::from_str::<BTreeMap<String, Metadata>>(&text).is_ok();
            ensure!(is_kept, Value, "only GGUF holds metadata with a number that is not finite");
            texts.insert(METADATA.into(), text);
        }
        Ok(Contents { tensors, texts })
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

pub(super) fn by_name<T>(entries: impl IntoIterator<Item = (String, T)>) -> Result<BTreeMap<String, T>> {
    let mut map = BTreeMap::new();
    for (name, value) in entries {
        ensure!(!map.contains_key(&name), Value, "two tensors are named `{name}`");
        map.insert(name, value);
    }
    Ok(map)
}

fn transposed(tensor: &Tensor) -> Result<Tensor> {
    let mut ty = tensor.ty().map(|ty| Type::new(ty.dtype.dequantized(), &ty.shape))?;
    let Some(first) = ty.rank().checked_sub(2) else { return tensor.t().into_checked() };
    ty.shape.swap(first, first + 1);
    Tensor::deferred(vec![tensor.clone()], ty, tensor.device(), |tensors| tensors[0].t()).into_checked()
}

fn joined(parts: Vec<Tensor>) -> Result<Tensor> {
    let types = parts.iter().map(|part| Ok(part.ty()?.into_owned())).collect::<Result<Vec<Type>>>()?;
    let (first, device) = (&types[0], parts[0].device());
    if let Some(other) = types.iter().find(|ty| ty.dtype.is_float() != first.dtype.is_float()) {
        return Err(error!(
            DType,
            "its parts have {} and {} elements; dequantize or `cast` them", first.dtype, other.dtype
        ));
    }
    let concat = |parts: &[Tensor]| crate::ops::concat(parts, 0);
    if types
        .iter()
        .all(|ty| ty.dtype.is_quantized() && ty.dtype == first.dtype && ty.rank() > 1 && ty.row() == first.row())
    {
        let ty = first.resized(0, types.iter().fold(Size::ZERO, |rows, ty| &rows + &ty.shape[0]));
        return Tensor::deferred(parts, ty.clone(), device, move |parts| {
            joined_blocks(parts, ty.clone(), device).into()
        })
        .into_checked();
    }
    let is_uniform = !first.dtype.is_quantized()
        && parts.iter().all(|part| part.device() == device && part.dtype() == first.dtype && part.rank() > 0);
    if !is_uniform {
        return concat(&parts).into_checked();
    }
    let ty = Op::Concat(0).infer(&Vec::from_iter(&types))?.remove(0);
    Tensor::deferred(parts, ty, device, concat).into_checked()
}

/// Rows of blocks follow one another as they are.
fn joined_blocks(parts: &[Tensor], ty: Type, device: Device) -> Result<Tensor> {
    let bytes = parts.iter().map(|part| Ok(part.elements()?.to_literal()?.bytes)).collect::<Result<Vec<_>>>()?;
    Array::from_bytes(device, ty, &bytes.concat()).map(Tensor::stored)
}

fn open_path(path: &Path, options: &Options) -> Result<Weights> {
    trace::break_here("it reads a file");
    if options.contents.is_some() || !path.is_dir() {
        return open_file(path, options);
    }
    if super::parts::is_checkpoint(path) {
        ensure!(
            options.float_type()?.is_none() && !options.is_encrypted(),
            Value,
            "a checkpoint in parts takes no options"
        );
        return Ok(super::parts::open(path)?.0);
    }
    // Saving a model that once had shards can leave their index behind. Transformers takes the single file too.
    let names =
        ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
    let paths = names.map(|name| path.join(name));
    open_file(paths.iter().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&paths[0]), options)
}

/// The contents of a file that PyTorch or NumPy has written.
pub(super) fn python_contents(path: &Path, format: Format, options: &Options) -> Result<Option<Contents<Unread>>> {
    let may_be = !options.is_encrypted() && !matches!(format, Format::Index | Format::Gguf | Format::Sporecast);
    if may_be { super::python::read(files::open_raw(path, options)?) } else { Ok(None) }
}

fn open_file(path: &Path, options: &Options) -> Result<Weights> {
    about(path, || {
        let format = Format::of_existing(path);
        if let Some(contents) = python_contents(path, format, options)? {
            return Weights::lazy(contents, path, options);
        }
        let contents = match format {
            Format::Index => return files::check_on_disk(options).and_then(|()| shards::open(path, options)),
            // Some tools keep GGUF files under the hash of their contents.
            Format::Safetensors | Format::Gguf | Format::Npy | Format::Npz => match files::open(path, options)? {
                file if gguf::is_gguf(&file) => return gguf::open(file, path, options),
                // Checkpoints of version 1 are safetensors under any of these names.
                file => match safetensors::read(file.clone()) {
                    Err(_) if format == Format::Gguf => return gguf::open(file, path, options),
                    contents => contents?,
                },
            },
            Format::Sporecast => graph::read_file(path, options)?,
            #[cfg(feature = "mindspore")]
            Format::Checkpoint => super::mindspore::read_checkpoint(files::open(path, options)?)?,
            other => return files::open(path, options).and(Err(other.refusal("weights"))),
        };
        Weights::lazy(contents, path, options)
    })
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
    operation_with("save_tensors", &[], || Weights { tensors: by_name(tensors)?, ..Weights::default() }.save(path))
}

/// Reads every tensor of what [`Weights::open`] can, and is then done with the files.
///
/// # Errors
/// As for that.
#[track_caller]
pub fn load_checkpoint(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    operation_with("load_checkpoint", &[], || {
        let tensors = open_path(path.as_ref(), &Options::new())?.tensors;
        tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.uncached()?))).collect()
    })
}
