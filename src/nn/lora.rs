//! Low-rank adapters.

use super::{Construct, Dense, Init, by_fan_in, initializer};
use crate::cell::affine;
use crate::cell::state::Transaction;
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation_with};
use crate::{Cell, CellSettings, HookHandle, Parameter};

/// A low-rank change to a [`Dense`] layer, which trains while that stays frozen or quantised. The layer then gives
/// `layer(x) + x · aᵀ · bᵀ * alpha / rank`.
///
/// It is a forward hook of the layer, so the model's code and its checkpoints stay as they are. Train and save the adapters themselves.
/// To use saved ones, attach adapters of that rank to the same layers and [`restore`](crate::io::restore) them.
///
/// ```
/// # use sporecast::prelude::*;
/// let net = nn::Dense::new(64, 10);
/// net.freeze();
/// net.quantize(DType::Q4_0)?;
/// let adapter = nn::LoRA::attach(&net, 4, 8.0)?;
/// let opt = optim::Adam::new(adapter.trainable_params(), 1e-3);
/// let (_, grads) = value_and_grad(&adapter, || net.call(&Tensor::randn([8, 64])).square().mean_all())?;
/// opt.step(&grads)?;
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Cell, Debug)]
#[must_use]
pub struct LoRA {
    /// `[rank, inputs]`, which starts as a [`Dense`] weight does.
    pub a: Parameter,
    /// `[outputs, rank]`, which starts at 0.
    pub b: Parameter,
    /// A frozen number, so that a checkpoint has it.
    pub alpha: Parameter,
    #[cell(skip)]
    weight: Parameter,
    #[cell(skip)]
    hook: HookHandle,
    settings: CellSettings,
}

impl LoRA {
    /// Adapts a layer and its clones from now on. The adapter is `f32`, on the layer's device.
    ///
    /// # Errors
    /// If the rank is 0, or the layer's weight carries an error or is split.
    #[track_caller]
    pub fn attach(layer: &Dense, rank: usize, alpha: f64) -> Result<Self> {
        let weight = layer.weight.value();
        operation_with("LoRA::attach", &[&weight], || {
            ensure!(
                rank > 0 && alpha.is_finite(),
                Value,
                "the rank must be above 0 and alpha finite, not {rank} and {alpha}"
            );
            ensure!(layer.weight.layout().is_none(), Value, "a split layer takes no adapter");
            let (outputs, inputs) = (weight.dim(0).try_get()?, weight.dim(1).try_get()?);
            let parameter = |init, shape: [usize; 2]| {
                initializer(init, shape).to(weight.device()).into_checked().map(Parameter::new)
            };
            let (a, b) =
                (parameter(by_fan_in(inputs), [rank, inputs])?, parameter(Init::Constant(0.0), [outputs, rank])?);
            let alpha = Parameter::frozen(Tensor::full([], alpha as f32).to(weight.device()).into_checked()?);
            let (down, up, strength) = (a.clone(), b.clone(), alpha.clone());
            let hook = layer.register_forward_hook(move |x: &Tensor, y: &Tensor| {
                let change = affine(&(affine(x, &down.value(), None) * (strength.value() / rank)), &up.value(), None);
                y + change.cast(y.dtype())
            })?;
            Ok(Self { a, b, alpha, weight: layer.weight.clone(), hook, settings: CellSettings::new() })
        })
    }

    /// Adds its change to the layer's weight, and detaches it. The layer then computes the same at its old speed.
    ///
    /// # Errors
    /// If the weight is quantised, as rounding would lose the change. The adapter stays attached.
    #[track_caller]
    pub fn merge(&self) -> Result<()> {
        let ([a, b, alpha], weight) =
            ([&self.a, &self.b, &self.alpha].map(|part| part.value().widened()), self.weight.value());
        operation_with("LoRA::merge", &[&weight], || {
            ensure!(!weight.is_quantized(), DType, "the weight is {}; `dequantize` the layer first", weight.dtype());
            let merged = weight.widened() + b.matmul(&a) * (alpha / a.dim(0));
            let transaction = Transaction::open();
            self.weight.assign(&merged.cast(weight.dtype()))?;
            self.b.assign(&self.b.value().zeros_like())?;
            transaction.commit().map(|()| self.hook.remove())
        })
    }

    /// Ends its effect on the layer. Dropping it does not.
    pub fn detach(self) {
        self.hook.remove();
    }
}
