//! The tensor handle. A primitive applied to tensors runs now, or is recorded by the thread's [`trace`]; either way
//! the thread's gradient [`tape`]s see it.

mod apply;
pub(crate) mod body;
mod display;
pub(crate) mod heavy;
pub(crate) mod lazy;
mod nested;
mod quantized;
mod read;
pub(crate) mod replay;
pub(crate) mod section;
pub(crate) mod tape;
pub(crate) mod trace;
pub(crate) mod watch;

use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::{Type, Value};
use crate::shape::guards::{TraceId, current_trace};
use crate::shape::{Axis, Dim, ProcessGroup, Shape, resolve_axis};
pub(crate) use apply::{apply, apply_all, is_unobserved, make, operation, operation_with};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// An immutable array of numbers. Its rank, element type and device are values, and a clone is a second handle on
/// the same elements.
///
/// An operation that fails gives a tensor that carries the error. Later operations pass the first error on, and it
/// comes out as `Err` wherever data leaves or state changes.
///
/// Numbers go on either side of an operator. Before a method call, Rust needs the type of a literal on the left:
/// `(1f32 - &x).log()`.
///
/// ```
/// # use sporecast::prelude::*;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// assert_eq!((x.matmul(&x) + 1.0).to_vec::<f32>()?, [8.0, 11.0, 16.0, 23.0]);
///
/// let wrong = x.matmul(&Tensor::ones([3, 3])).relu().sum_all();
/// assert!(wrong.item::<f32>().unwrap_err().to_string().contains("2 columns but the right one has 3 rows"));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

pub(crate) type Tensors = SmallVec<[Tensor; 1]>;

/// Keeps a tensor's identity its own, without keeping its elements.
pub(crate) struct Remembered(std::sync::Weak<Inner>);

impl Remembered {
    pub fn is(&self, tensor: &Tensor) -> bool {
        self.0.as_ptr().addr() == tensor.identity()
    }

    pub fn recall(&self) -> Option<Tensor> {
        self.0.upgrade().map(Tensor)
    }
}

struct Inner {
    body: Body,
    /// The latest tape that this tensor was computed for, or 0.
    mark: AtomicU64,
    /// If it comes from this rank's part of a split parameter, with no collective since, the ranks that differ in it.
    split: AtomicU64,
    quantized_source: OnceLock<Tensor>,
}

enum Body {
    Stored(Array),
    Lazy(Box<lazy::Lazy>),
    /// A trace runs on one device; `device` is where eager code would have this value.
    Traced {
        trace: TraceId,
        value: Value,
        ty: Type,
        device: Device,
        /// What a compiled call leaves here if its code has kept the handle.
        elements: OnceLock<Box<Result<Array>>>,
    },
    Failed(Error),
}

impl Tensor {
    #[inline(never)]
    fn new(body: Body) -> Self {
        Self(Arc::new(Inner {
            body,
            mark: AtomicU64::new(0),
            split: AtomicU64::new(0),
            quantized_source: OnceLock::new(),
        }))
    }

    pub(crate) fn stored(array: Array) -> Self {
        Self::new(Body::Stored(array))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn failed(error: Error) -> Self {
        Self::new(Body::Failed(error))
    }

    /// Tells this handle and its clones from every other that is alive.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    pub(crate) fn is_split(&self) -> bool {
        self.split_among().is_some()
    }

    #[inline]
    pub(crate) fn split_among(&self) -> Option<ProcessGroup> {
        ProcessGroup::from_word(self.0.split.load(Relaxed))
    }

    /// Marks this handle and its clones as split, if there is a group.
    #[inline]
    pub(crate) fn marked_split(self, group: Option<ProcessGroup>) -> Self {
        if group.is_some() {
            self.0.split.store(ProcessGroup::to_word(group), Relaxed);
        }
        self
    }

    /// Whether it bears no mark that results computed from it must get.
    #[inline]
    pub(crate) fn is_unmarked(&self) -> bool {
        tape::mark(self) == 0 && !self.is_split()
    }

    pub(crate) fn remember(&self) -> Remembered {
        Remembered(Arc::downgrade(&self.0))
    }

    pub(crate) fn handles(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Its value in the trace that made it, unless it has elements.
    #[inline]
    pub(crate) fn traced_value(&self) -> Option<Value> {
        match &self.0.body {
            Body::Traced { value, elements, .. } if elements.get().is_none() => Some(*value),
            _ => None,
        }
    }

    /// Gives a traced tensor that outlives its trace its elements, unless it has them.
    pub(crate) fn fill(&self, array: Result<Array>) {
        if let Body::Traced { elements, device, .. } = &self.0.body {
            let moved = |array: Array| if array.device() == *device { Ok(array) } else { array.to(*device) };
            elements.get_or_init(|| Box::new(array.and_then(moved)));
        }
    }

    /// The error that is known by now. A kernel that has yet to run may find one later.
    #[inline]
    pub(crate) fn error(&self) -> Option<&Error> {
        match &self.0.body {
            Body::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Itself, or the error that is known by now.
    pub(crate) fn into_checked(self) -> Result<Self> {
        self.error().cloned().map_or(Ok(self), Err)
    }

    /// The elements of a tensor that is not part of a trace.
    #[inline]
    pub(crate) fn array(&self) -> Result<&Array> {
        match &self.0.body {
            Body::Stored(array) => Ok(array),
            Body::Lazy(lazy) => lazy.array(),
            Body::Traced { elements, .. } => {
                elements.get().ok_or_else(escaped)?.as_ref().as_ref().map_err(Error::clone)
            }
            Body::Failed(error) => Err(error.clone()),
        }
    }

    #[inline(never)]
    pub(crate) fn ty(&self) -> Result<Cow<'_, Type>> {
        match (&self.0.body, current_trace()) {
            (Body::Traced { trace, ty, .. }, Some(current)) if *trace == current => Ok(Cow::Borrowed(ty)),
            (Body::Stored(_) | Body::Lazy(_) | Body::Traced { .. }, Some(_)) => trace::type_of(self).map(Cow::Owned),
            (Body::Lazy(lazy), None) => Ok(Cow::Borrowed(&lazy.ty)),
            _ => self.array().map(|array| Cow::Borrowed(array.ty())),
        }
    }

    /// Whether it is a matrix that is stored, or will be, column by column.
    pub(crate) fn is_transposed(&self) -> bool {
        match &self.0.body {
            Body::Stored(array) => current_trace().is_none() && array.is_column_major(),
            Body::Traced { trace, value, .. } if current_trace() == Some(*trace) => trace::is_permutation(*value),
            Body::Traced { .. } | Body::Lazy(_) | Body::Failed(_) => false,
        }
    }

    /// The type of the elements; `f32` for a failed tensor.
    #[inline(never)]
    pub fn dtype(&self) -> DType {
        self.ty().map_or(DType::F32, |ty| ty.dtype)
    }

    /// The number of axes; 0 for a failed tensor.
    #[inline(never)]
    pub fn rank(&self) -> usize {
        self.ty().map_or(0, |ty| ty.rank())
    }

    /// The size of every axis.
    pub fn shape(&self) -> Shape {
        Shape::new(self.ty().as_ref().map(|ty| &ty.shape[..]).map_err(Error::clone))
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(&self, axis: impl Axis) -> Dim {
        let size = || {
            let ty = self.ty()?;
            Ok(ty.shape[resolve_axis(axis.index(), ty.rank())?].clone())
        };
        Dim::new(operation_with("dim", &[self], size))
    }

    /// The number of elements.
    pub fn numel(&self) -> Dim {
        Dim::new(self.ty().map(|ty| ty.len()))
    }

    /// Where the elements are; the CPU for a failed tensor.
    #[inline(never)]
    pub fn device(&self) -> Device {
        match &self.0.body {
            Body::Stored(array) => array.device(),
            Body::Lazy(lazy) => lazy.device,
            Body::Traced { device, .. } => *device,
            Body::Failed(_) => Device::CPU,
        }
    }

    /// The same elements on `device`. Gradients flow back through the move.
    #[track_caller]
    pub fn to(&self, device: Device) -> Tensor {
        operation("to", &[self], || {
            let from = self.device();
            if from == device {
                return Ok(self.clone());
            }
            let moved = match current_trace() {
                Some(_) => trace::relabel(self, device)?,
                None => Self::stored(self.array()?.to(device)?),
            };
            let back =
                move |gradients: &[Option<Tensor>]| Ok(vec![gradients[0].as_ref().map(|tensor| tensor.to(from))]);
            tape::record(|| tape::Rule::Custom(Arc::new(back)), &[self], std::slice::from_ref(&moved))?;
            Ok(moved.marked_split(self.split_among()))
        })
    }
}

// A tensor never changes, so a panic cannot leave it half changed.
impl UnwindSafe for Tensor {}
impl RefUnwindSafe for Tensor {}

fn escaped() -> Error {
    error!(
        Compile,
        "this tensor was made inside a #[jit] function, and is used on another thread during the call, or outside the \
         branch or loop that made it; return it from there, or assign it to a Parameter"
    )
}

/// An error becomes a failed tensor.
impl From<Result<Tensor>> for Tensor {
    fn from(result: Result<Tensor>) -> Self {
        result.unwrap_or_else(Self::failed)
    }
}
