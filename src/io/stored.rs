//! A tensor as a file holds it.

use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::shape::Shard;
use crate::shape::guards::example;
use crate::tensor::Tensor;
use bytes::Bytes;

const _: () = assert!(cfg!(target_endian = "little"), "elements are written as they lie in memory");

/// The bytes are exactly the valid elements of the type.
#[derive(Clone)]
pub(super) struct Stored {
    pub ty: Type,
    pub bytes: Bytes,
}

impl Stored {
    pub fn new<S: Copy>(name: &str, dtype: DType, shape: &[S], bytes: Bytes) -> Result<Self>
    where
        i64: TryFrom<S>,
    {
        let size = |size: &S| i64::try_from(*size).ok().filter(|size| *size >= 0).map(Into::into);
        let sizes = shape.iter().map(size).collect::<Option<_>>();
        let ty =
            Type { dtype, shape: sizes.ok_or_else(|| error!(Format, "`{name}` has an impossible size in its shape"))? };
        ty.check_limits().map_err(|error| error.prefixed(&format_args!("`{name}`")))?;
        let wanted = example(&ty.len()) as usize * dtype.size();
        ensure!(
            bytes.len() == wanted,
            Format,
            "`{name}` is {ty}, which takes {wanted} bytes, but the file has {}",
            bytes.len()
        );
        let is_valid = dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
        ensure!(is_valid, Format, "`{name}` has bools that are neither 0 nor 1");
        Ok(Self { ty, bytes })
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        tensor.elements()?.to_literal().map(|literal| Self { ty: literal.ty, bytes: literal.bytes.into() })
    }

    pub fn shape(&self) -> Vec<usize> {
        self.ty.shape.iter().map(|size| example(size) as usize).collect()
    }

    /// A copy on the default device.
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_bytes(self.ty.clone(), &self.bytes)
    }

    /// One that is copied when it is first used.
    pub fn lazy(self) -> Result<Tensor> {
        Ok(Tensor::lazy(self.ty.clone(), Device::default_device()?, move |part| match part {
            None => self.tensor().into(),
            Some(part) => self.part(part).into(),
        }))
    }

    fn part(&self, shard: &Shard) -> Result<Tensor> {
        let size = self.ty.dtype.size();
        let runs = Vec::from_iter(shard.runs().map(|run| &self.bytes[run.start * size..run.end * size]));
        Tensor::from_bytes(self.ty.resized(shard.axis, shard.range.len().into()), &runs.concat())
    }

    /// With bytes of its own, so that it keeps no file mapped.
    pub fn detached(self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), ..self }
    }
}
