//! The one mutable thing: a place that holds a tensor.

use super::conversion::convert_lazily;
use super::flag::{Flag, Holder};
use super::records::Stamp;
use super::shards::Splits;
use super::{Argument, Cell, Item, Walk, state};
use crate::error::{Operation, Result, ensure};
use crate::ops::{Operand, Side};
use crate::shape::Shard;
use crate::shape::guards::{all_equal, show};
use crate::tensor::{Tensor, operation, operation_with};
use parking_lot::RwLock;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// A weight or a statistic of a model: a tensor that can be replaced by another of its shape. Only
/// [`cast`](Cell::cast), [`quantize`](Cell::quantize) and their kin change its type. A quantised one is frozen.
///
/// A clone is the *same* parameter, which is how weights are tied. Compiled code reads the present value on every
/// call, and what it assigns takes effect when the call succeeds.
///
/// ```
/// # use sporecast::prelude::*;
/// let count = Parameter::new(Tensor::zeros([]));
/// let before = count.value();
/// count.assign(&(count.value() + 1.0))?;
/// assert_eq!((before.item::<f32>()?, count.value().item::<f32>()?), (0.0, 1.0));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone)]
pub struct Parameter(pub(super) Arc<Shared>, pub(super) Stamp);

pub(crate) struct Shared {
    /// Stored and row-major, or failed.
    value: RwLock<Tensor>,
    requires_grad: Flag,
    layout: Option<Box<Shard>>,
    pub(super) splits: Splits,
    pub(super) kind: Kind,
    /// Whether the value has half precision, which can be asked without a lock and without a trace noticing.
    is_half: AtomicBool,
    is_quantized: AtomicBool,
    /// How often the value has been replaced.
    version: AtomicUsize,
}

pub(super) enum Kind {
    Plain,
    /// That of an optimizer or a loss scaler, which keeps its type when a cell is cast.
    State,
    /// As `State`, but a checkpoint may lack it, and it is zeros then.
    Optional,
    /// The state of a generator.
    Random(Box<super::generator::Stream>),
}

impl Parameter {
    /// A parameter that starts at `value`. It requires gradients if that holds floats.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        Self::laid_out(value, None)
    }

    /// `value` is the part that the layout names.
    #[track_caller]
    pub(crate) fn laid_out(value: Tensor, layout: Option<&Shard>) -> Self {
        Self::of_kind(value, layout, Kind::Plain)
    }

    #[track_caller]
    pub(super) fn of_kind(value: Tensor, layout: Option<&Shard>, kind: Kind) -> Self {
        let value = operation("Parameter::new", &[&value], || {
            crate::tensor::trace::break_here("it makes a parameter; make it outside and pass it in");
            // Either way the handle is new: traces and tapes tell parameters apart by their handles.
            if value.can_wait() {
                return convert_lazily("the parameter", &value, value.dtype());
            }
            Ok(Tensor::stored(value.elements()?.row_major()?.into_owned()))
        });
        let (requires_grad, layout) =
            (Flag::new(value.dtype().is_float() && !value.is_quantized()), layout.cloned().map(Box::new));
        let (is_half, is_quantized, splits) =
            (value.dtype().is_half().into(), value.is_quantized().into(), Splits::default());
        let (value, version) = (RwLock::new(value), AtomicUsize::new(0));
        Self(
            Arc::new(Shared { value, requires_grad, layout, splits, kind, is_half, is_quantized, version }),
            Stamp::default(),
        )
    }

    /// A parameter that gets no gradients, such as a running statistic or a table of constants.
    #[track_caller]
    pub fn frozen(value: Tensor) -> Self {
        let parameter = Self::new(value);
        parameter.set_requires_grad(false);
        parameter
    }

    /// The present value. Later updates leave it as it is.
    #[inline]
    pub fn value(&self) -> Tensor {
        state::read(self).marked_split(self.layout().map(|layout| layout.group).filter(|group| group.size() > 1))
    }

    /// Replaces the value by one of the same shape, cast or quantised to the parameter's type and moved to its device. No
    /// gradient flows into `value`; that of a later read counts for the parameter.
    ///
    /// # Errors
    /// If the shape differs or the tensor carries an error. The parameter then keeps its value.
    #[doc(alias = "set_data")]
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        let old = self.value();
        operation_with("assign", &[&old, value], || {
            let (ty, new) = (old.ty()?, value.ty()?);
            let fits = all_equal(&new.shape, &ty.shape);
            ensure!(fits, Shape, "the parameter has the shape {}, not {}", show(&ty.shape), show(&new.shape));
            let value = if old.is_quantized() { value.quantize(ty.dtype) } else { value.cast(ty.dtype) };
            state::write(self, &value.to(old.device()))
        })
    }

    /// Whether gradient calls and [`trainable_params`](Cell::trainable_params) include it.
    pub fn requires_grad(&self) -> bool {
        self.0.requires_grad.get(|| Holder::Parameter(self.clone()))
    }

    /// Freezes or thaws it. A quantised one stays frozen.
    #[track_caller]
    pub fn set_requires_grad(&self, requires_grad: bool) {
        let _operation = Operation::enter("set_requires_grad");
        self.0
            .requires_grad
            .set(requires_grad && !self.0.is_quantized.load(Relaxed), || Holder::Parameter(self.clone()));
    }

    /// Whether its gradient is sparse.
    pub fn has_sparse_grad(&self) -> bool {
        self.0.requires_grad.load().is_sparse()
    }

    /// Makes this matrix a table of rows. The gradient of looking some up, with `index_select` along axis 0, then has only
    /// those rows, and the optimizers leave a row and its moments as they are in a step in which its gradient is zero.
    #[track_caller]
    pub fn set_sparse_grad(&self, is_sparse: bool) {
        let _operation = Operation::enter("set_sparse_grad");
        crate::tensor::trace::break_here("it changes whether a gradient is sparse; change it before the call");
        self.0.requires_grad.set_sparse(is_sparse);
    }

    /// Which part of the whole it is, if it has been [split](Self::shard).
    #[inline]
    pub fn layout(&self) -> Option<&Shard> {
        self.0.layout.as_deref()
    }

    #[inline]
    pub(crate) fn is_half(&self) -> bool {
        self.0.is_half.load(Relaxed)
    }

    /// It grows by one whenever a new value is committed.
    pub(crate) fn version(&self) -> usize {
        self.0.version.load(Relaxed)
    }

    /// Keeps what is known of it true to the value that is being put in its slot, which is locked.
    #[inline]
    pub(super) fn note_new_value(&self, value: &Tensor) {
        self.0.version.store(self.version().wrapping_add(1), Relaxed);
        self.0.is_half.store(value.dtype().is_half(), Relaxed);
        self.0.is_quantized.store(value.is_quantized(), Relaxed);
        if value.is_quantized() {
            self.0.requires_grad.turn_off();
        }
    }

    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    pub(crate) fn slot(&self) -> &RwLock<Tensor> {
        &self.0.value
    }

    #[inline]
    pub(crate) fn flag(&self) -> &Flag {
        &self.0.requires_grad
    }
}

impl Argument for Parameter {
    #[inline]
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.item(Item::Parameter(self));
        self.layout().into_iter().for_each(|layout| walk.local(|walk| walk.key(layout)));
        self.flag().records.walk(&self.1, walk);
    }
}

impl Cell for Parameter {}

// Its value is replaced whole or not at all.
impl std::panic::UnwindSafe for Parameter {}
impl std::panic::RefUnwindSafe for Parameter {}

impl Operand for Parameter {
    fn side(&self) -> Side<'_> {
        Side::Tensor(Cow::Owned(self.value()))
    }
}

/// Whether both are the same parameter, not whether their values are equal.
impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Parameter {}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value().ty() {
            Ok(ty) => write!(f, "Parameter({ty})"),
            Err(error) => write!(f, "Parameter(failed: {error})"),
        }
    }
}
