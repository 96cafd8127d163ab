//! A tensor as a file holds it: in memory, still in the file, or on its way there.

use super::extent::{self, Extent, Sink};
use super::files::about;
use crate::backend::{Array, Device};
use crate::cell::conversion::{convert, convert_lazily, is_quantizable};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::shape::Shard;
use crate::shape::guards::{self, current_trace, example};
use crate::tensor::Tensor;
use crate::tensor::lazy::Backing;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

const _: () = assert!(cfg!(target_endian = "little"), "elements are written as they lie in memory");

/// Of a tensor that a file holds as a broadcast.
const MAX_REPEATED_BYTES: u64 = 1 << 31;

/// What a file of weights holds.
pub(super) struct Contents<T> {
    pub tensors: BTreeMap<String, T>,
    pub texts: BTreeMap<String, String>,
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        Self { tensors: BTreeMap::new(), texts: BTreeMap::new() }
    }
}

fn shape_of(ty: &Type) -> Vec<usize> {
    ty.shape.iter().map(|size| example(size) as usize).collect()
}

fn byte_len(ty: &Type) -> u64 {
    ty.bytes() as u64
}

/// The element type that a tensor gets, where its file is opened or saved with a type for the floats.
pub(super) fn converted_type(ty: &Type, floats: Option<DType>) -> DType {
    floats
        .filter(|&to| if to.is_quantized() { is_quantizable(ty, to) } else { ty.dtype.is_float() })
        .unwrap_or(ty.dtype)
}

/// The type that a file declares, if so many bytes suit it.
fn checked_type<S: Copy>(name: &str, dtype: DType, shape: &[S], len: u64) -> Result<Type>
where
    i64: TryFrom<S>,
{
    let size = |size: &S| i64::try_from(*size).ok().filter(|size| *size >= 0).map(Into::into);
    let sizes = shape.iter().map(size).collect::<Option<_>>();
    let ty =
        Type { dtype, shape: sizes.ok_or_else(|| error!(Format, "`{name}` has an impossible size in its shape"))? };
    ty.check_limits().map_err(|error| error.prefixed(&format_args!("`{name}`")))?;
    let wanted = byte_len(&ty);
    ensure!(len == wanted, Format, "`{name}` is {ty}, which takes {wanted} bytes, but the file has {len}");
    Ok(ty)
}

fn check_elements(name: &str, dtype: DType, bytes: &[u8]) -> Result<()> {
    let is_valid = dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
    ensure!(is_valid, Format, "`{name}` has bools that are neither 0 nor 1");
    Ok(())
}

/// The bytes are exactly the valid elements of the type.
#[derive(Clone)]
pub(super) struct Stored {
    pub ty: Type,
    pub bytes: Bytes,
}

#[cfg(any(feature = "mindspore", feature = "onnx"))]
impl Stored {
    pub fn new<S: Copy>(name: &str, dtype: DType, shape: &[S], bytes: Bytes) -> Result<Self>
    where
        i64: TryFrom<S>,
    {
        let ty = checked_type(name, dtype, shape, bytes.len() as u64)?;
        check_elements(name, dtype, &bytes).map(|()| Self { ty, bytes })
    }

    /// With bytes of its own, so that it does not keep those of a whole file.
    pub fn detached(self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), ..self }
    }
}

impl Stored {
    #[cfg(any(feature = "mindspore", feature = "onnx"))]
    pub fn of(tensor: &Tensor) -> Result<Self> {
        tensor.elements()?.to_literal().map(|literal| Self { ty: literal.ty, bytes: literal.bytes.into() })
    }

    #[cfg(feature = "onnx")]
    pub fn shape(&self) -> Vec<usize> {
        shape_of(&self.ty)
    }

    /// A copy on the default device.
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_bytes(self.ty.clone(), &self.bytes)
    }
}

/// A tensor whose bytes are not held, but handed on when they are asked for.
pub(super) trait Elements {
    fn ty(&self) -> &Type;

    fn stream(&self, sink: Sink) -> Result<()>;

    fn shape(&self) -> Vec<usize> {
        shape_of(self.ty())
    }

    fn byte_len(&self) -> usize {
        byte_len(self.ty()) as usize
    }
}

/// A tensor that is still in its file.
pub(super) struct Unread {
    name: String,
    ty: Type,
    extent: Extent,
}

impl Unread {
    pub fn new<S: Copy>(name: &str, dtype: DType, shape: &[S], extent: Extent) -> Result<Self>
    where
        i64: TryFrom<S>,
    {
        let ty = checked_type(name, dtype, shape, extent.len())?;
        if dtype == DType::Bool {
            extent.stream(&mut |bytes| check_elements(name, dtype, bytes))?;
        }
        Ok(Self { name: name.into(), ty, extent })
    }

    /// One that starts where the extent does, and whose axes have these strides, in elements.
    pub fn strided(name: &str, dtype: DType, shape: &[u64], strides: &[u64], extent: Extent) -> Result<Self> {
        let (size, len) =
            (dtype.size() as u64, shape.iter().fold(dtype.size() as u64, |len, &size| len.saturating_mul(size)));
        checked_type(name, dtype, shape, len)?;
        ensure!(strides.len() == shape.len(), Format, "`{name}` does not have a stride for each axis");
        let moving = shape
            .iter()
            .zip(strides)
            .filter(|(len, _)| **len > 1)
            .map(|(&len, stride)| (len, stride.saturating_mul(size)));
        let axes = Vec::from_iter(moving.chain([(size, 1)]));
        if len == 0 || axes.windows(2).all(|pair| pair[0].1 == pair[1].0.saturating_mul(pair[1].1)) {
            return Self::new(name, dtype, shape, extent.slice(0, len));
        }
        let span = axes.iter().fold(1u64, |span, (len, stride)| span.saturating_add((len - 1).saturating_mul(*stride)));
        ensure!(span <= extent.len(), Format, "`{name}` reaches beyond its elements");
        ensure!(
            len <= span.max(MAX_REPEATED_BYTES),
            Format,
            "`{name}` repeats its elements to more than the limit of 2 GiB"
        );
        Self::new(name, dtype, shape, extent.slice(0, span).strided(axes, len))
    }

    pub fn read(&self) -> Result<Stored> {
        self.checked(self.ty.clone(), self.extent.to_vec()?)
    }

    /// All of it or one part, as elements of this type.
    fn read_as(&self, dtype: DType, part: Option<&Shard>) -> Result<Stored> {
        let shape =
            part.map_or_else(|| self.ty.clone(), |part| self.ty.resized(part.axis, part.range.len().into())).shape;
        let (ty, size) = (Type { dtype, shape }, self.ty.dtype.size() as u64);
        let run = |run: Range<usize>| self.extent.slice(run.start as u64 * size, run.len() as u64 * size);
        let whole = part.is_none().then(|| self.extent.clone());
        let extents = whole.into_iter().chain(part.into_iter().flat_map(Shard::runs).map(run));
        let mut bytes = extent::zeroed(byte_len(&ty))?;
        let mut reader = Runs { extents, current: None };
        if dtype == self.ty.dtype {
            reader.fill(&mut bytes)?;
            return self.checked(ty, bytes);
        }
        let piece_len = extent::BUFFER_LEN / self.ty.dtype.size();
        let mut buffer = extent::zeroed(piece_len.min(bytes.len() / dtype.size()) as u64 * size)?;
        for target in bytes.chunks_mut(piece_len * dtype.size()) {
            let len = target.len() / dtype.size();
            let source = &mut buffer[..len * self.ty.dtype.size()];
            reader.fill(source)?;
            let piece = Array::from_bytes(Device::CPU, Type::new(self.ty.dtype, &[len.into()]), source)?;
            convert(&self.name, &Tensor::stored(piece), dtype)?.array()?.read(|converted| {
                target.copy_from_slice(converted);
                Ok(())
            })?;
        }
        self.checked(ty, bytes)
    }

    /// Kernels rely on valid bools, so those are checked as they are read, whatever the file held before.
    fn checked(&self, ty: Type, bytes: Vec<u8>) -> Result<Stored> {
        check_elements(&self.name, ty.dtype, &bytes).map(|()| Stored { ty, bytes: bytes.into() })
    }

    /// MindSpore's `qint4x2` has two integers in each byte of its last axis, the first in the low bits. They become `i8`s.
    pub fn of_nibbles<S: Copy>(name: &str, shape: &[S], extent: Extent) -> Result<Self>
    where
        i64: TryFrom<S>,
    {
        let mut shape = shape_of(&checked_type(name, DType::I8, shape, extent.len())?);
        shape.extend(shape.is_empty().then_some(1));
        shape.last_mut().into_iter().for_each(|size| *size *= 2);
        Self::new::<usize>(name, DType::I8, &shape, extent.nibbles())
    }

    /// A tensor on the default device that is read from the file at `path` when it is first used. Floats get the type
    /// `floats`, if there is one.
    pub fn lazy(self, path: Arc<Path>, floats: Option<DType>) -> Result<Tensor> {
        let files = Vec::from_iter(self.extent.file().map(|file| file.clone() as Arc<dyn Backing>));
        let (name, wanted, element_type) = (self.name.clone(), converted_type(&self.ty, floats), self.ty.dtype);
        let dtype = if element_type.is_quantized() || wanted.is_quantized() { element_type } else { wanted };
        let (ty, device) = (Type::new(dtype, &self.ty.shape), Device::default_device()?);
        let tensor = Tensor::lazy_from_files(ty, device, files, move |part| {
            let read = |offset, buffer: &mut [u8]| self.extent.read_at(offset as u64, buffer);
            let whole = || Array::read_from(device, self.ty.clone(), &read).map(Tensor::stored);
            let tensor = about(&path, || match part {
                None if dtype == element_type && element_type != DType::Bool => whole(),
                Some(part) if element_type.is_quantized() => Ok(whole()?.shard_of(part)),
                _ => self
                    .read_as(dtype, part)
                    .and_then(|stored| Array::from_bytes(device, stored.ty, &stored.bytes))
                    .map(Tensor::stored),
            });
            tensor.into()
        });
        if wanted == dtype { Ok(tensor) } else { guards::paused(|| convert_lazily(&name, &tensor, wanted)) }
    }
}

/// Reads extents as though they were one.
struct Runs<I> {
    extents: I,
    /// What is left of the latest.
    current: Option<Extent>,
}

impl<I: Iterator<Item = Extent>> Runs<I> {
    fn fill(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let extent = self.current.take().filter(|extent| extent.len() > 0).or_else(|| self.extents.next());
            let extent = extent.ok_or_else(|| error!(Format, "it is cut short"))?;
            let (front, rest) = buffer.split_at_mut(extent.len().min(buffer.len() as u64) as usize);
            extent.read_at(0, front)?;
            (self.current, buffer) = (Some(extent.slice(front.len() as u64, u64::MAX)), rest);
        }
        Ok(())
    }
}

impl Elements for Unread {
    fn ty(&self) -> &Type {
        &self.ty
    }

    fn stream(&self, sink: Sink) -> Result<()> {
        self.extent.stream(sink)
    }
}

/// A tensor that is to be written. One that has not been computed or read yet is so only for as long as that takes.
#[derive(Clone)]
pub(super) struct Unwritten {
    ty: Type,
    /// It is no part of a trace.
    tensor: Tensor,
}

impl Unwritten {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        if tensor.is_lazy() && current_trace().is_none() {
            return Ok(Self { ty: tensor.ty()?.into_owned(), tensor: tensor.clone() });
        }
        Ok(tensor.elements()?.into_owned().into())
    }

    /// Its floats get this type while they are written.
    pub fn converted(self, name: &str, dtype: DType) -> Result<Self> {
        if dtype == self.ty.dtype {
            return Ok(self);
        }
        let tensor = guards::paused(|| convert_lazily(name, &self.tensor, dtype))?;
        Ok(Self { ty: Type { dtype, ..self.ty }, tensor })
    }

    /// Shows `reader` all its bytes at once.
    pub fn read(&self, reader: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        guards::paused(|| self.tensor.uncached()?.array()?.read(reader))
    }
}

impl From<Array> for Unwritten {
    fn from(array: Array) -> Self {
        Self { ty: array.ty().clone(), tensor: Tensor::stored(array) }
    }
}

impl Elements for Unwritten {
    fn ty(&self) -> &Type {
        &self.ty
    }

    fn stream(&self, sink: Sink) -> Result<()> {
        self.read(sink)
    }
}
