//! What a graph knows of a value: its type, and for a constant its elements.

use crate::dtype::{Convert, DType, Element, Number, blocks, with_element};
use crate::error::{Result, ensure};
use crate::shape::{MAX_AXES, Size, Sizes, guards, product};
use smallvec::SmallVec;
use std::fmt;

/// No machine holds a larger tensor, and below this no size arithmetic overflows.
const MAX_ELEMENTS: i64 = if usize::BITS < 64 { 1 << 28 } else { 1 << 36 };

#[derive(Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Sizes,
}

pub(crate) type Types = SmallVec<[Type; 1]>;

impl Clone for Type {
    fn clone(&self) -> Self {
        Self::new(self.dtype, &self.shape)
    }
}

impl Type {
    #[inline(never)]
    pub fn new(dtype: DType, shape: &[Size]) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> Size {
        product(&self.shape)
    }

    /// The rows and columns that a quantised tensor of this type has. Its sizes are numbers.
    pub fn matrix(&self) -> [usize; 2] {
        blocks::matrix(self.shape.iter().map(|size| guards::example(size) as usize))
    }

    /// The bytes that its elements take in a file. Its sizes are numbers.
    pub fn bytes(&self) -> usize {
        let [rows, columns] = self.matrix();
        rows.saturating_mul(self.dtype.row_bytes(columns))
    }

    /// This type with another size on one axis.
    pub fn resized(&self, axis: usize, size: Size) -> Self {
        let mut resized = self.clone();
        resized.shape[axis] = size;
        resized
    }

    /// The type of so many values of this one, along a new first axis.
    pub fn stacked(&self, count: Size) -> Self {
        Self { dtype: self.dtype.dequantized(), shape: [count].into_iter().chain(self.shape.iter().cloned()).collect() }
    }

    /// The type of one position along the first axis.
    pub fn row(&self) -> Self {
        Self::new(self.dtype.dequantized(), &self.shape[1..])
    }

    pub fn map_sizes(&self, map: impl Fn(&Size) -> Size) -> Self {
        Self { dtype: self.dtype, shape: self.shape.iter().map(map).collect() }
    }

    /// Refuses a shape past the limits. One within them records no guard: a graph checks again when it gets its sizes.
    pub fn check_limits(&self) -> Result<()> {
        ensure!(self.rank() <= MAX_AXES, Shape, "a tensor has at most {MAX_AXES} axes, not {}", self.rank());
        let extent = self.shape.iter().fold(1i64, |extent, size| extent.saturating_mul(guards::example(size).max(1)));
        ensure!(
            extent <= MAX_ELEMENTS,
            Memory,
            "the shape {:?} is too large to allocate: a tensor has at most 2^{} elements",
            self.shape.iter().map(guards::pin).collect::<Vec<_>>(),
            MAX_ELEMENTS.ilog2()
        );
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, guards::show(&self.shape))
    }
}

/// The elements of a constant, in row-major order and the machine's byte order. Its sizes are numbers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Literal {
    pub ty: Type,
    pub bytes: Vec<u8>,
}

impl Literal {
    pub fn scalar(value: Number, dtype: DType) -> Self {
        let bytes = with_element!(dtype, T => bytemuck::bytes_of(&T::from_number(value)).to_vec());
        Self { ty: Type::new(dtype, &[]), bytes }
    }

    /// The element of a constant that has exactly one.
    pub fn only(&self) -> Option<Number> {
        fn read<T: Element>(bytes: &[u8]) -> Option<Number> {
            bytemuck::checked::try_pod_read_unaligned::<T>(bytes).ok().map(T::to_number)
        }
        with_element!(self.ty.dtype, T => read::<T>(&self.bytes))
    }
}
