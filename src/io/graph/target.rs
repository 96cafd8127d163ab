//! What graph files can hold, as a target of the compiler. Whatever else a graph has is widened or decomposed.

use crate::compiler::{Support, Target};
use crate::dtype::DType;
use crate::ir::Heavy;

#[derive(Clone, Copy)]
pub(super) struct Files {
    /// Our own format and ONNX hold attention, norms and the cross entropy. MindSpore has other rules for their masks and large
    /// values, or no kernel on some devices.
    pub has_layers: bool,
}

impl Target for Files {
    fn support(&self, heavy: &Heavy, types: &[DType]) -> Support {
        let is_single = heavy.precision.accumulator == DType::F32;
        let is_known = match heavy.name() {
            "matmul" => true,
            "softmax" | "log_softmax" => is_single,
            "normalize" | "cross_entropy" => is_single && self.has_layers,
            "conv" | "conv_input_gradient" | "max_pool" | "sum_pool" => is_single,
            "attention" => is_single && self.has_layers && heavy.attributes().find("dropout").is_none(),
            _ => false,
        };
        let is_held = is_known && heavy.is_built_in() && !types.iter().any(|dtype| dtype.is_half());
        if is_held { Support::Kernel } else { Support::None }
    }

    fn has_widening_reductions(&self) -> bool {
        false
    }
}
