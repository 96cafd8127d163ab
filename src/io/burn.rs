//! Tensors to and from Burn. The elements are copied through the host, and gradients do not cross.

use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::Type;
use crate::shape::guards::example;
use crate::tensor::{Tensor, operation, operation_with};
use burn_tensor::kind::{Basic, Kind};
use burn_tensor::{BoolStore, DType as Theirs, TensorData};

const DTYPES: [(DType, Theirs); 13] = [
    (DType::F64, Theirs::F64),
    (DType::F32, Theirs::F32),
    (DType::F16, Theirs::F16),
    (DType::BF16, Theirs::BF16),
    (DType::I8, Theirs::I8),
    (DType::I16, Theirs::I16),
    (DType::I32, Theirs::I32),
    (DType::I64, Theirs::I64),
    (DType::U8, Theirs::U8),
    (DType::U16, Theirs::U16),
    (DType::U32, Theirs::U32),
    (DType::U64, Theirs::U64),
    (DType::Bool, Theirs::Bool(BoolStore::Native)),
];

impl Tensor {
    /// The elements of a Burn tensor, with their type, on the default device. It needs the feature `burn`.
    #[track_caller]
    pub fn from_burn<const D: usize, K: Basic>(tensor: burn_tensor::Tensor<D, K>) -> Tensor {
        operation("from_burn", &[], || {
            let data =
                tensor.try_into_data().map_err(|cause| error!(Device, "Burn cannot read the tensor: {cause}"))?;
            Ok(data.into())
        })
    }

    /// The elements, with their type, as a Burn tensor on `device`. One of rank 0 becomes a vector of one element,
    /// as Burn's own scalars are. It needs the feature `burn`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::from_vec(vec![1.0f32, 2.0], [1, 2]);
    /// let theirs: burn_tensor::Tensor<2> = x.to_burn(&burn_tensor::Device::flex())?;
    /// assert_eq!(Tensor::from_burn(theirs * 2.0).to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensor carries one, its rank is not `D`, its elements are not of the kind `K`, or `device` lacks their
    /// type.
    #[track_caller]
    pub fn to_burn<const D: usize, K: Basic>(&self, device: &burn_tensor::Device) -> Result<burn_tensor::Tensor<D, K>> {
        operation_with("to_burn", &[self], || {
            let (rank, dtype) = self.ty().map(|ty| (ty.rank().max(1), ty.dtype))?;
            ensure!(rank == D, Shape, "the Burn tensor must have rank {rank}, not {D}");
            let kind = [Kind::Bool, Kind::Int, Kind::Float][usize::from(dtype.category())];
            ensure!(
                kind == K::KIND,
                DType,
                "{dtype} elements need a Burn tensor of the kind {kind:?}, not {:?}",
                K::KIND
            );
            let data = TensorData::try_from(&if self.ty()?.rank() == 0 { self.reshape([1]) } else { self.clone() })?;
            // Each of Burn's devices has its own way to store bools.
            if dtype == DType::Bool {
                return Ok(burn_tensor::Tensor::from_data(data, device));
            }
            let theirs = data.dtype();
            ensure!(device.supports_dtype(theirs), DType, "Burn's device has no {dtype} elements; cast them first");
            Ok(burn_tensor::Tensor::from_data(data, (device, theirs)))
        })
    }
}

impl From<TensorData> for Tensor {
    #[track_caller]
    fn from(data: TensorData) -> Self {
        operation("from_burn", &[], || {
            let shape: Vec<_> = data.shape().iter().map(|&size| size.into()).collect();
            let theirs = if data.dtype() == Theirs::Flex32 { Theirs::F32 } else { data.dtype() };
            if let Theirs::Bool(_) = theirs {
                let truths =
                    data.as_bytes().chunks(theirs.size()).map(|bytes| bytes.iter().any(|&byte| byte != 0).into());
                return Self::from_bytes(Type::new(DType::Bool, &shape), &truths.collect::<Vec<u8>>());
            }
            let known = DTYPES.iter().find(|(_, dtype)| *dtype == theirs);
            let (dtype, _) =
                known.ok_or_else(|| error!(DType, "the tensor is quantised; dequantise it in Burn first"))?;
            Self::from_bytes(Type::new(*dtype, &shape), data.as_bytes())
        })
    }
}

impl TryFrom<&Tensor> for TensorData {
    type Error = Error;

    #[track_caller]
    fn try_from(tensor: &Tensor) -> Result<Self> {
        operation_with("to_burn", &[tensor], || {
            let literal = tensor.elements()?.to_literal()?;
            let shape: Vec<_> = literal.ty.shape.iter().map(|size| example(size) as usize).collect();
            let theirs =
                DTYPES.iter().find(|(dtype, _)| *dtype == literal.ty.dtype).map_or(Theirs::U8, |(_, dtype)| *dtype);
            Self::try_from_bytes_vec(literal.bytes, shape, theirs)
                .map_err(|cause| error!(Format, "Burn refuses the data: {cause}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, ErrorKind};
    use burn_tensor::{Bool, Float, Int};

    #[test]
    fn every_type_crosses_with_its_shape_and_its_elements() {
        let flex = burn_tensor::Device::flex();
        for &dtype in DType::ALL {
            let x = Tensor::arange(6).reshape([2, 3]).to(Device::CPU).cast(dtype).transpose(0, 1);
            let back = match dtype.category() {
                0 => Tensor::from_burn(x.to_burn::<2, Bool>(&flex).unwrap()),
                1 => Tensor::from_burn(x.to_burn::<2, Int>(&flex).unwrap()),
                _ => Tensor::from_burn(x.to_burn::<2, Float>(&flex).unwrap()),
            };
            assert_eq!(back.elements().unwrap().to_literal().unwrap(), x.elements().unwrap().to_literal().unwrap());
        }
        let wide = TensorData::from_bytes_vec(vec![0, 0, 0, 0, 0, 1, 0, 0], [2], Theirs::Bool(BoolStore::U32));
        assert_eq!(Tensor::from(wide).to_vec::<bool>().unwrap(), [false, true]);
        assert_eq!(Tensor::ones([]).to_burn::<1, Float>(&flex).unwrap().dims(), [1]);
        assert_eq!(
            Tensor::from_burn(Tensor::ones([2, 0]).to_burn::<2, Float>(&flex).unwrap()).shape().to_vec(),
            [2, 0]
        );
    }

    #[test]
    fn the_wrong_rank_or_kind_is_an_error() {
        let (x, flex) = (Tensor::ones([2, 3]), burn_tensor::Device::flex());
        assert_eq!(x.to_burn::<3, Float>(&flex).unwrap_err().kind(), ErrorKind::Shape);
        assert_eq!(x.to_burn::<2, Int>(&flex).unwrap_err().kind(), ErrorKind::DType);
    }
}
