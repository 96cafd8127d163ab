//! Tensors as nested arrays and vectors, and their sizes as tuples.

use super::{Tensor, operation, operation_with};
use crate::dtype::Element;
use crate::error::{Result, ensure};
use crate::shape::Dim;

/// A matrix of these rows.
impl<T: Element, const M: usize, const N: usize> From<[[T; N]; M]> for Tensor {
    #[track_caller]
    fn from(rows: [[T; N]; M]) -> Self {
        Self::from_slice(rows.as_flattened(), [M, N])
    }
}

/// A tensor of three axes.
impl<T: Element, const L: usize, const M: usize, const N: usize> From<[[[T; N]; M]; L]> for Tensor {
    #[track_caller]
    fn from(matrices: [[[T; N]; M]; L]) -> Self {
        Self::from_slice(matrices.as_flattened().as_flattened(), [L, M, N])
    }
}

/// A tensor of four axes.
impl<T: Element, const K: usize, const L: usize, const M: usize, const N: usize> From<[[[[T; N]; M]; L]; K]>
    for Tensor
{
    #[track_caller]
    fn from(images: [[[[T; N]; M]; L]; K]) -> Self {
        Self::from_slice(images.as_flattened().as_flattened().as_flattened(), [K, L, M, N])
    }
}

/// A matrix of these rows, which must be equally long.
impl<T: Element> From<Vec<Vec<T>>> for Tensor {
    #[track_caller]
    fn from(rows: Vec<Vec<T>>) -> Self {
        operation("from", &[], || {
            let width = rows.first().map_or(0, Vec::len);
            for (index, row) in rows.iter().enumerate() {
                ensure!(row.len() == width, Shape, "row {index} has {} elements, but the first has {width}", row.len());
            }
            Ok(Self::from_vec(rows.concat(), [rows.len(), width]))
        })
    }
}

/// So many equal parts.
fn parts<T>(items: Vec<T>, count: usize) -> Vec<Vec<T>> {
    let (len, mut items) = (items.len() / count.max(1), items.into_iter());
    (0..count).map(|_| items.by_ref().take(len).collect()).collect()
}

macro_rules! dims {
    ($($name:ident $rank:literal ($($dim:ty),*);)*) => {$(
        #[doc = concat!("The sizes of a tensor of ", $rank, " axes. For another rank they carry an error.")]
        #[track_caller]
        pub fn $name(&self) -> ($($dim),*) {
            match self.sizes::<$rank>(stringify!($name)) {
                Ok(sizes) => sizes.into(),
                Err(error) => [Dim::new(Err(error)); $rank].into(),
            }
        }
    )*};
}

impl Tensor {
    #[track_caller]
    fn sizes<const RANK: usize>(&self, name: &'static str) -> Result<[Dim; RANK]> {
        operation_with(name, &[self], || {
            ensure!(self.ty()?.rank() == RANK, Shape, "the tensor must have {RANK} axes, not {}", self.rank());
            Ok(std::array::from_fn(|axis| self.dim(axis)))
        })
    }

    dims! {
        dims2 2 (Dim, Dim);
        dims3 3 (Dim, Dim, Dim);
        dims4 4 (Dim, Dim, Dim, Dim);
        dims5 5 (Dim, Dim, Dim, Dim, Dim);
    }

    /// The rows of a matrix.
    ///
    /// # Errors
    /// As for [`to_vec`](Self::to_vec), or if the tensor has another rank.
    #[track_caller]
    pub fn to_vec2<T: Element>(&self) -> Result<Vec<Vec<T>>> {
        let [rows, _] = self.sizes("to_vec2")?;
        Ok(parts(self.to_vec()?, rows.get()))
    }

    /// The rows of each matrix in a tensor of three axes.
    ///
    /// # Errors
    /// As for [`to_vec2`](Self::to_vec2).
    #[track_caller]
    pub fn to_vec3<T: Element>(&self) -> Result<Vec<Vec<Vec<T>>>> {
        let [matrices, rows, _] = self.sizes("to_vec3")?;
        Ok(parts(parts(self.to_vec()?, (matrices * rows).get()), matrices.get()))
    }
}
