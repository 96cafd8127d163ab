//! Models and their state: [`Cell`], [`Parameter`], and the walk over a value's fields that finds them.

mod affine;
mod cast;
mod containers;
pub(crate) mod conversion;
mod event;
mod flag;
mod generator;
mod gradient_call;
mod gradients;
pub(crate) mod hooks;
mod mode;
mod optional;
mod output;
mod parameter;
mod records;
mod settings;
mod shards;
mod sparse;
pub(crate) mod state;
mod summary;
mod tuple;
mod walk;

use crate::backend::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::operation_with;
pub(crate) use affine::{AffineOptions, affine, select_in_part};
pub(crate) use containers::for_tuples;
pub(crate) use event::Event;
pub(crate) use flag::{FlagWord, Holder, WeakHolder};
pub(crate) use generator::Drawing;
pub use generator::Generator;
pub(crate) use gradient_call::{Call as GradientCall, Suspended};
pub use gradient_call::{value_and_grad, value_and_grad_at, value_and_grad_aux};
pub(crate) use gradients::BatchWeight;
pub use gradients::Gradients;
pub use hooks::{HookHandle, HookResult};
pub use mode::Mode;
pub(crate) use optional::unrounded;
pub(crate) use output::Piece;
pub use output::{Output, Parts, Return};
pub use parameter::Parameter;
use rustc_hash::FxHashSet;
pub use settings::CellSettings;
pub use summary::Summary;
pub use tuple::ParameterTuple;
pub use walk::{Argument, Walk};
pub(crate) use walk::{Item, identity, walk, walk_portably, walk_with_paths};

/// A model or a part of one: a value that holds [`Parameter`]s, perhaps in other cells.
///
/// Derive it, or put [`#[jit]`](macro@crate::jit) on the type, and implement [`Construct`](crate::Construct) to make
/// it callable. Every field must be an [`Argument`], or be marked `#[cell(skip)]`. A parameter, and a tuple, `Vec`,
/// `Option`, `Box` or map of cells are cells too. The methods all follow from the fields, so a cell of your own overrides none.
///
/// ```
/// # use sporecast::prelude::*;
/// #[derive(Cell)]
/// struct Net {
///     layers: Vec<nn::Dense>,
///     scale: Parameter,
///     residual: bool,
/// }
///
/// let net = Net { layers: vec![nn::Dense::new(4, 4)], scale: Parameter::new(Tensor::ones([])), residual: true };
/// let names: Vec<_> = net.parameters_and_names().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias", "scale"]);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a cell",
    note = "put `#[derive(Cell)]` on the type, or `#[jit]` to compile its `call` as well"
)]
pub trait Cell: Argument + Send + Sync {
    /// Every parameter with its path of fields, such as `fc1.weight`. A tied one is listed once, under its first.
    fn parameters_and_names(&self) -> Vec<(String, Parameter)> {
        let mut seen = FxHashSet::default();
        paths(&self).into_iter().filter(|(_, parameter)| seen.insert(parameter.identity())).collect()
    }

    /// Every parameter, once.
    fn get_parameters(&self) -> ParameterTuple {
        ParameterTuple::unchecked(self.parameters_and_names())
    }

    /// The parameters that require gradients: what an optimizer takes.
    fn trainable_params(&self) -> ParameterTuple {
        self.get_parameters().filter(|_, parameter| parameter.requires_grad())
    }

    /// Freezes the trainable parameters, and gives them: [`set_requires_grad`](ParameterTuple::set_requires_grad) thaws
    /// them again.
    #[track_caller]
    fn freeze(&self) -> ParameterTuple {
        let parameters = self.trainable_params();
        parameters.set_requires_grad(false);
        parameters
    }

    /// A table of the cells inside and their numbers of parameters, to print.
    fn summary(&self) -> Summary {
        Summary::of(&self)
    }

    /// Switches every [`Mode`] inside to training or to evaluation. Cells start in evaluation.
    #[track_caller]
    fn set_train(&self, training: bool) {
        let _operation = crate::error::Operation::enter("set_train");
        walk(&self, &mut |item| {
            if let Item::Mode(mode) = item {
                mode.0.set(training, || Holder::Mode(mode.clone()));
            }
        });
    }

    /// Whether any [`Mode`] inside is training.
    fn is_training(&self) -> bool {
        let mut training = false;
        walk(&self, &mut |item| training |= matches!(item, Item::Mode(mode) if mode.is_training()));
        training
    }

    /// Moves every parameter to `device`. Plain tensor fields stay: keep what must move in a frozen parameter.
    ///
    /// # Errors
    /// If one cannot be moved. Then none is.
    #[track_caller]
    fn to(&self, device: Device) -> Result<()> {
        operation_with("Cell::to", &[], || {
            crate::tensor::trace::break_here("it moves parameters to another device; move them before the call");
            let transaction = state::Transaction::open();
            self.get_parameters()
                .iter()
                .try_for_each(|get_parameter| state::write(get_parameter, &get_parameter.value().to(device)))?;
            transaction.commit()
        })
    }

    /// Rounds every parameter of floats to `dtype`, frozen ones and running statistics too. They stay the same parameters, so
    /// ties, hooks and optimizers hold. Integers, quantised parameters, plain tensor fields, and the state of an optimizer or a loss scaler stay as they
    /// are.
    ///
    /// Values that have not been computed or read yet are converted when they are. So a new cell that is cast and then loaded never
    /// has weights of another type. Otherwise a narrower type takes the memory of one more parameter at a time.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let net = nn::Dense::new(4, 2);
    /// net.cast(DType::BF16)?;
    /// assert_eq!(net.call(&Tensor::ones([3, 4]).cast(DType::BF16)).dtype(), DType::BF16);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `dtype` is no float, a finite number would become infinite, a parameter carries an error, or the call is inside `#[jit]` or a
    /// gradient call. Then no parameter changes. A value that has yet to be computed or read carries its own error when it is used.
    #[doc(alias = "half", alias = "bfloat16", alias = "to_dtype")]
    #[track_caller]
    fn cast(&self, dtype: DType) -> Result<()> {
        operation_with("Cell::cast", &[], || cast::cast(&self.get_parameters(), dtype))
    }

    /// [Quantises](crate::Tensor::quantize) and freezes the weights, and gives them. A weight is a parameter of floats with at least
    /// two axes and 32 elements for each position of the first. Biases, norms and split parameters stay as they are.
    ///
    /// To choose, call it on some layers, or on a [filtered](ParameterTuple::filter) list. A new cell that is quantised and then loaded never has
    /// all its weights as floats.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let net = nn::SequentialCell::new().append(nn::Dense::new(64, 32)).append(nn::Dense::new(32, 2));
    /// assert_eq!(net.quantize(DType::Q4_0)?.names(), ["0.weight", "1.weight"]);
    /// assert_eq!(net.call(&Tensor::ones([3, 64])).dtype(), DType::F32);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// # Errors
    /// If tensors cannot be quantised to `dtype`, and otherwise as for [`cast`](Self::cast).
    #[track_caller]
    fn quantize(&self, dtype: DType) -> Result<ParameterTuple> {
        operation_with("Cell::quantize", &[], || cast::quantize(&self.get_parameters(), dtype))
    }

    /// Gives the quantised parameters this type of floats, and returns them. They are still frozen:
    /// [`set_requires_grad`](ParameterTuple::set_requires_grad) thaws them.
    ///
    /// # Errors
    /// As for [`cast`](Self::cast).
    #[track_caller]
    fn dequantize(&self, dtype: DType) -> Result<ParameterTuple> {
        operation_with("Cell::dequantize", &[], || cast::dequantize(&self.get_parameters(), dtype))
    }

    /// Its [`CellSettings`] field. The derive writes this.
    #[doc(hidden)]
    #[inline]
    fn own_settings(&self) -> Option<&CellSettings> {
        None
    }

    /// Its type, even behind `dyn`.
    #[doc(hidden)]
    #[inline]
    fn cell_type(&self) -> std::any::TypeId {
        typeid::of::<Self>()
    }
}

/// Every parameter under each of its paths.
pub(crate) fn paths(cell: &dyn Argument) -> Vec<(String, Parameter)> {
    let mut found = Vec::new();
    walk_with_paths(cell, &mut |item, path| {
        if let Item::Parameter(parameter) = item {
            found.push((if path.is_empty() { "parameter" } else { path }.to_owned(), parameter.clone()));
        }
    });
    found
}
