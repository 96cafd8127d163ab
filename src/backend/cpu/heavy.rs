//! The host's kernels for heavy operations.

use super::custom::HostKernel;
use super::kernel::Operand;
use super::prepare::{Launch, plain};
use super::rows::{self, RowLoop};
use super::simd::Level;
use super::{
    attention, conv, cross_entropy, gemm, linear, lstm, paged_attention, pooling, quantized, resample, rotate,
};
use crate::backend::kernels::{Kernels, MIXED, MULTIPLIED, SINGLE, Table};
use crate::compiler::ElementTypes;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Attributes, Epilogue, Heavy, Window};
use crate::shape::Size;
use std::sync::Arc;

/// A heavy operation at exact sizes.
struct Call<'a> {
    level: Level,
    attributes: Attributes,
    epilogue: Epilogue,
    inputs: &'a [Operand<'a>],
    outputs: &'a [Operand<'a>],
    value: &'a dyn Fn(&Size) -> i64,
}

/// The kernels of an operation and of its gradients. Only its signature leads to them, so a program that never applies it does
/// not link them.
pub(crate) struct Family(Table<fn(&Call) -> Launch>);

macro_rules! families {
    ($($(#[$attribute:meta])* $family:ident: $kernels:expr;)*) => {
        $($(#[$attribute])* pub(crate) static $family: Family = Family(Table(&$kernels));)*
    };
}

families! {
    PRODUCT: [
        ("matmul", MULTIPLIED, |c| Launch::Product(gemm::prepare(c.level, c.epilogue, c.inputs, c.outputs[0]).into())),
    ];
    ATTENTION: [
        ("attention", MIXED, |c| plain(attention::forward(c.level, c.attention(), c.inputs, c.outputs))),
        ("attention_gradient", MIXED, |c| plain(attention::backward(c.level, c.attention(), c.inputs, c.outputs))),
    ];
    PAGED_ATTENTION: [
        ("paged_attention", MIXED, |c| plain(paged_attention::PagedAttention::new(c.level, &c.attributes, c.inputs))),
    ];
    ROTATE: [("rotate", SINGLE, |c| plain(rotate::Rotate::new(c.level, c.attributes.flag("interleaved"), c.inputs)))];
    RESAMPLE: [
        ("resample", SINGLE, |c| plain(resample::Resample::new(c.level, c.axis(), c.inputs, c.outputs[0], false))),
        ("resample_gradient", SINGLE, |c| plain(resample::Resample::new(c.level, c.axis(), c.inputs, c.outputs[0], true))),
    ];
    LINEAR: [("linear", MIXED, |c| plain(linear::Linear::new(c.level, c.inputs)))];
    QUANTIZED_LINEAR: [("quantized_linear", SINGLE, |c| plain(quantized::Product::new(c.level, c.inputs)))];
    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    INTEGER_PRODUCT: [
        ("integer_matmul", SINGLE, |c| Launch::Packing(Arc::new(quantized::ByteProduct::new(c.level, c.inputs)))),
    ];
    LSTM: [
        ("lstm", SINGLE, |c| plain(lstm::Forward(lstm::Steps::new(c.level, &c.attributes, c.inputs[0], false)))),
        ("lstm_gradient", SINGLE, |c| plain(lstm::Backward(lstm::Steps::new(c.level, &c.attributes, c.inputs[0], true)))),
    ];
    DEQUANTIZE: [("dequantize", SINGLE, |c| plain(quantized::Rows::new(c.level, c.inputs)))];
    CONVOLUTION: [
        ("conv", MIXED, |c| {
            Launch::Packing(Arc::new(conv::forward(c.level, &c.window(), c.groups(), c.epilogue, c.inputs, c.outputs[0])))
        }),
        ("conv_input_gradient", MIXED, |c| {
            plain(conv::input_gradient(c.level, &c.window(), c.groups(), c.inputs, c.outputs[0]))
        }),
        ("conv_weight_gradient", MIXED, |c| {
            plain(conv::weight_gradient(c.level, &c.window(), c.groups(), c.inputs, c.outputs[0]))
        }),
    ];
    CROSS_ENTROPY: [
        ("cross_entropy", SINGLE, |c| plain(cross_entropy::forward(c.level, c.inputs, c.outputs[0]))),
        ("cross_entropy_gradient", SINGLE, |c| plain(cross_entropy::backward(c.level, c.inputs, c.outputs[0]))),
    ];
    POOLING: [
        ("max_pool", SINGLE, |c| plain(pooling::max(c.level, &c.window(), c.inputs[0], c.outputs))),
        ("max_pool_gradient", SINGLE, |c| plain(pooling::max_gradient(c.level, &c.window(), c.inputs, c.outputs[0]))),
        ("sum_pool", SINGLE, |c| plain(pooling::sum(c.level, &c.window(), c.inputs[0], c.outputs[0]))),
        ("sum_pool_gradient", SINGLE, |c| plain(pooling::sum_gradient(c.level, &c.window(), c.inputs[0], c.outputs[0]))),
    ];
}

/// The part of a signature that names its [`Family`].
macro_rules! host_kernels {
    ($family:expr) => {
        fn host_kernels(&self) -> Option<&'static dyn std::any::Any> {
            use $crate::backend::host::*;
            Some($family)
        }
    };
}

pub(crate) use host_kernels;

/// Those that run inside regions, with the attribute that is their parameter. The casts around them join the region too.
static ROW_LOOPS: Table<(RowLoop, Option<&str>)> = Table(&[
    ("softmax", SINGLE, (rows::SOFTMAX, None)),
    ("log_softmax", SINGLE, (rows::LOG_SOFTMAX, None)),
    ("normalize", SINGLE, (rows::NORMALIZE, Some("epsilon"))),
    ("normalize_gradient", SINGLE, (rows::NORMALIZE_GRADIENT, None)),
    ("rms_normalize", SINGLE, (rows::RMS_NORMALIZE, Some("epsilon"))),
    ("rms_normalize_gradient", SINGLE, (rows::RMS_NORMALIZE_GRADIENT, Some("epsilon"))),
]);

impl Call<'_> {
    fn window(&self) -> Window {
        self.attributes.window("window").map(|padding| (self.value)(padding) as usize)
    }

    fn axis(&self) -> usize {
        self.attributes.count("axis") as usize
    }

    fn groups(&self) -> usize {
        self.attributes.count("groups") as usize
    }

    fn attention(&self) -> attention::Options {
        let (attributes, number) = (&self.attributes, |name| self.attributes.number(name) as f32);
        let dropout = attributes.find("dropout").map(|_| attention::Dropout {
            probability: number("dropout"),
            factor: number("factor"),
            stream: attributes.count("stream"),
        });
        let window =
            attributes.find("window").map(|_| usize::try_from(attributes.count("window")).unwrap_or(usize::MAX));
        attention::Options { scale: number("scale"), causal: attributes.flag("causal"), window, dropout }
    }
}

fn find(heavy: &Heavy, types: &[DType]) -> Option<&'static fn(&Call) -> Launch> {
    let Family(kernels) = heavy.signature.host_kernels()?.downcast_ref()?;
    kernels.find(heavy, types.iter().copied())
}

pub(super) fn has_kernel(heavy: &Heavy, types: &[DType]) -> bool {
    find(heavy, types).is_some()
        || ROW_LOOPS.find(heavy, types.iter().copied()).is_some()
        || Kernels::find::<HostKernel>(heavy, types).is_some()
}

pub(super) fn prepare(
    level: Level,
    heavy: &Heavy,
    [inputs, outputs]: [&[Operand]; 2],
    value: &dyn Fn(&Size) -> i64,
) -> Result<Launch> {
    let types: ElementTypes = inputs.iter().chain(outputs).map(|operand| operand.dtype).collect();
    if let Some(kernel) = find(heavy, &types) {
        return Ok(kernel(&Call {
            level,
            attributes: heavy.attributes(),
            epilogue: heavy.epilogue,
            inputs,
            outputs,
            value,
        }));
    }
    let missing = || error!(Compile, "`{}` has no kernel for {types:?} on the host", heavy.name());
    Ok(plain(Kernels::find::<HostKernel>(heavy, &types).ok_or_else(missing)?.prepare(level, inputs, outputs)))
}

/// The loop of a row-wise operation of `f32`, and its parameter.
pub(super) fn row_loop(heavy: &Heavy) -> (RowLoop, f32) {
    let (run, parameter) = *ROW_LOOPS.find(heavy, []).expect("the graph is legal");
    (run, parameter.map_or(0.0, |name| heavy.attributes().number(name) as f32))
}
