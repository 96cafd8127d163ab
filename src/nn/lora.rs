//! Low-rank adapters.

use super::{Construct, Dense, Init, by_fan_in, initializer};
use crate::cell::affine;
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation_with};
use crate::{Cell, CellSettings, HookHandle, Parameter};

/// A low-rank change to a [`Dense`] layer, which trains while that stays frozen or quantised. The layer then gives
/// `layer(x) + x · aᵀ · bᵀ * alpha / rank`.
///
/// It is a forward hook of the layer, so the model's code and its checkpoints stay as they are. Train and save the adapters themselves.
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
            let (down, up) = (a.clone(), b.clone());
            let hook = layer.register_forward_hook(move |x: &Tensor, y: &Tensor| {
                let change = affine(&(affine(x, &down.value(), None) * (alpha / rank as f64)), &up.value(), None);
                y + change.cast(y.dtype())
            })?;
            Ok(Self { a, b, hook, settings: CellSettings::new() })
        })
    }

    /// Ends its effect on the layer. Dropping it does not.
    pub fn detach(self) {
        self.hook.remove();
    }
}
