//! The candidates for a sum of products.

use super::cores::Shape;
use super::strategy::Strategy;
use crate::backend::allows_tf32;
use crate::backend::cube::capabilities::Capabilities;
use crate::backend::cube::launch::Candidate;
use crate::dtype::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Cores(Shape),
    Library(Strategy),
}

impl Method {
    /// Those that a device may have for factors of these types, with those of `strategies` that suit it.
    pub fn all(device: &Capabilities, [left, right]: [DType; 2], strategies: &[Strategy]) -> Vec<Self> {
        let is_half = left == right && left.is_half();
        let has_cores = device.has_matrix_instructions && is_half;
        let fits = |shape: &Shape| has_cores && shape.shared_bytes() <= device.max_shared_bytes;
        let factors = if is_half && device.tensor_cores.contains(&left) {
            Some(left)
        } else {
            Some(DType::F32).filter(|dtype| allows_tf32() && device.tensor_cores.contains(dtype))
        };
        let has_library = device.suits_library && left.widened() == DType::F32;
        let suits = |strategy: &&Strategy| has_library && strategy.tensor_cores == factors;
        let library = strategies.iter().filter(suits).copied().map(Self::Library);
        Shape::ALL.into_iter().filter(fits).map(Self::Cores).chain(library).collect()
    }

    pub fn candidate(&self) -> Candidate {
        match *self {
            Self::Cores(shape) => Candidate { name: shape.name, rounding: 0.0, is_preferred: true },
            Self::Library(Strategy { name, tensor_cores, .. }) => Candidate {
                name,
                // TF32 has the mantissa of `f16`.
                rounding: if tensor_cores == Some(DType::F32) { Candidate::rounding_of(DType::F16) } else { 0.0 },
                is_preferred: tensor_cores.is_some(),
            },
        }
    }
}
