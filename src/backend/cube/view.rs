//! Operands as kernels see them: numbers, and the axes of several operands walked together.

use crate::compiler::Layout;
use crate::dtype::DType;
use crate::ir::Type;
use crate::shape::Size;
use cubecl::prelude::TensorBinding;
use cubecl::server::Handle;
use smallvec::SmallVec;
use std::cmp::Reverse;

/// Elements within one of a schedule's buffers.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub buffer: usize,
    pub dtype: DType,
    pub offset: i64,
    pub shape: SmallVec<[usize; 4]>,
    pub strides: SmallVec<[i64; 4]>,
}

impl View {
    pub fn new(buffer: usize, ty: &Type, layout: &Layout, value: impl Fn(&Size) -> i64) -> Self {
        let shape: SmallVec<[usize; 4]> = ty.shape.iter().map(|size| value(size) as usize).collect();
        let mut view = Self::dense(buffer, ty.dtype, &shape);
        if view.len() > 0 {
            view.offset = value(&layout.offset);
            if let Some(strides) = layout.explicit_strides() {
                view.strides = strides.iter().map(value).collect();
            }
        }
        view
    }

    pub fn dense(buffer: usize, dtype: DType, shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|next| shape[next..].iter().product::<usize>() as i64).collect();
        Self { buffer, dtype, offset: 0, shape: shape.into(), strides }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The most that a kernel must count for it: its elements, or those of its buffer up to its last.
    pub fn reach(&self) -> usize {
        let spans =
            self.shape.iter().zip(&self.strides).map(|(len, &stride)| len.saturating_sub(1) * stride.max(0) as usize);
        self.len().max(self.offset as usize + spans.sum::<usize>() + 1)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether it is row-major, and starts its buffer.
    pub fn is_dense(&self) -> bool {
        self.offset == 0 && self.strides == Self::dense(self.buffer, self.dtype, &self.shape).strides
    }

    /// As a tensor of CubeCL's.
    ///
    /// # Safety
    /// It starts its buffer of `table` and lies within it, and no stride is negative.
    pub unsafe fn binding(&self, table: &[Handle]) -> TensorBinding {
        let strides: Vec<_> = self.strides.iter().map(|&stride| stride as usize).collect();
        // SAFETY: the caller's promise.
        unsafe { TensorBinding::from_raw_parts(table[self.buffer].clone(), strides.into(), self.shape.to_vec().into()) }
    }

    /// `len` positions of an axis, `step` apart.
    pub fn span(&self, axis: usize, start: i64, step: i64, len: usize) -> Self {
        let mut view = self.clone();
        view.offset = self.offset.wrapping_add(start.wrapping_mul(self.strides[axis]));
        view.strides[axis] *= if len > 1 { step } else { 1 };
        view.shape[axis] = len;
        view
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        let (shape, strides) = axes.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, ..*self }
    }

    /// A vector laid along one axis of `shape`, and repeated along the others.
    pub fn along(&self, axis: usize, shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|other| if other == axis { self.strides[0] } else { 0 }).collect();
        Self { shape: shape.into(), strides, ..*self }
    }

    /// The axes from the outermost in memory to the innermost.
    pub fn order(&self) -> SmallVec<[usize; 4]> {
        let mut order: SmallVec<[usize; 4]> = (0..self.rank()).collect();
        order.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// The axis along which all of it can be read in aligned vectors of [`VECTOR`] elements.
    pub fn vector_axis(&self) -> Option<usize> {
        let is_aligned = |offset: i64| offset >= 0 && offset % VECTOR as i64 == 0;
        let axis = (0..self.rank()).find(|&axis| self.strides[axis] == 1 && self.shape[axis] > 1)?;
        let mut others = (0..self.rank()).filter(|&other| other != axis && self.shape[other] > 1);
        let suits = self.shape[axis].is_multiple_of(VECTOR) && is_aligned(self.offset);
        (suits && others.all(|other| is_aligned(self.strides[other]))).then_some(axis)
    }

    pub fn form(&self) -> Form {
        let mut order: SmallVec<[usize; 4]> = (0..self.rank()).collect();
        order.retain(|axis| self.strides[*axis] != 0 || self.shape[*axis] == 1);
        order.sort_by_key(|&axis| (self.shape[axis] > 1).then(|| Reverse(self.strides[axis].unsigned_abs())));
        Form { dtype: self.dtype, order, vector_axis: self.vector_axis() }
    }
}

/// The half-precision elements that a unit loads at once.
pub(super) const VECTOR: usize = 8;

/// What a kernel's code may depend on of a view: all but its sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub dtype: DType,
    /// The axes that are not broadcast, from the outermost in memory to the innermost.
    order: SmallVec<[usize; 4]>,
    pub vector_axis: Option<usize>,
}

impl Form {
    pub fn row_major(dtype: DType, rank: usize, has_vectors: bool) -> Self {
        Self { dtype, order: (0..rank).collect(), vector_axis: has_vectors.then(|| rank - 1) }
    }

    /// A view of this form, if `shape` has whole vectors along the axis that needs them.
    pub fn view(&self, buffer: usize, shape: &[usize]) -> View {
        let (mut strides, mut stride) = (SmallVec::from_elem(0, shape.len()), 1);
        for &axis in self.order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis] as i64;
        }
        View { buffer, dtype: self.dtype, offset: self.vector_axis.is_none().into(), shape: shape.into(), strides }
    }
}

/// One axis of a [`Space`], with a stride for each of the arrays that are walked together.
#[derive(Clone, Debug)]
pub(super) struct Axis {
    pub len: usize,
    pub strides: SmallVec<[i64; 6]>,
}

impl Axis {
    pub fn new(len: usize, strides: impl IntoIterator<Item = i64>) -> Self {
        Self { len, strides: strides.into_iter().collect() }
    }

    /// This axis of some views, the first of which gives its length.
    pub fn of(axis: usize, views: &[&View]) -> Self {
        Self::new(views[0].shape[axis], views.iter().map(|view| view.strides[axis]))
    }
}

/// Axes, the outermost first, of which none has length 1 and no two could be taken for one.
#[derive(Clone, Debug)]
pub(super) struct Space {
    pub axes: Vec<Axis>,
    pub arrays: usize,
}

impl Space {
    pub fn new(arrays: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged: Vec<Axis> = Vec::new();
        for axis in axes.into_iter().filter(|axis| axis.len != 1) {
            let spanned = || axis.strides.iter().map(|stride| stride.wrapping_mul(axis.len as i64));
            match merged.last_mut() {
                Some(outer) if spanned().eq(outer.strides.iter().copied()) => {
                    *outer = Axis { len: outer.len * axis.len, ..axis };
                }
                _ => merged.push(axis),
            }
        }
        Self { axes: merged, arrays }
    }

    /// These axes of some views, the first of which gives their lengths.
    pub fn of(axes: impl IntoIterator<Item = usize>, views: &[&View]) -> Self {
        Self::new(views.len(), axes.into_iter().map(|axis| Axis::of(axis, views)))
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// The distance between an array's neighbours on the innermost axis, if they differ.
    pub fn pace(&self, array: usize) -> u64 {
        let stride = self.axes.last().map_or(0, |axis| axis.strides[array].unsigned_abs());
        if stride == 0 { u64::MAX } else { stride }
    }

    /// One array's elements as a view like `of`.
    pub fn view(&self, array: usize, of: &View) -> View {
        let (shape, strides) = self.axes.iter().map(|axis| (axis.len, axis.strides[array])).unzip();
        View { shape, strides, ..*of }
    }
}
