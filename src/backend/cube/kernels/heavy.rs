//! The kernels for heavy operations, by name.

use super::custom::CubeKernel;
use super::pooling::{self, Kind};
use super::product::{Convolution, Pass};
use super::row_operations::RowOperation;
use super::{attention, cross_entropy, paged_attention, product, quantized};
use crate::backend::cube::capabilities::Capabilities;
use crate::backend::cube::launch::{Schedule, check_count};
use crate::backend::cube::view::View;
use crate::backend::kernels::{Kernels, MIXED, MULTIPLIED, SINGLE, Table};
use crate::compiler::ElementTypes;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Attributes, Epilogue, Heavy, Window};
use crate::shape::Size;

/// A heavy operation at exact sizes.
struct Call<'a> {
    attributes: Attributes,
    epilogue: Epilogue,
    operands: &'a [View],
    results: &'a [View],
    value: &'a dyn Fn(&Size) -> i64,
}

type Add = fn(&mut Schedule, &Call) -> Result<()>;

static KERNELS: Table<Add> = Table(&[
    ("matmul", MULTIPLIED, |s, c| product::matmul(s, c.epilogue, c.operands, &c.results[0])),
    ("attention", MIXED, |s, c| attention::add(s, &c.attributes, c.operands, c.results)),
    ("attention_gradient", MIXED, |s, c| attention::add(s, &c.attributes, c.operands, c.results)),
    ("paged_attention", MIXED, |s, c| paged_attention::add(s, &c.attributes, c.operands, &c.results[0])),
    ("quantized_linear", SINGLE, |s, c| quantized::linear(s, &c.operands[0], &c.operands[1], &c.results[0])),
    ("conv", MIXED, |s, c| c.convolve(s, Pass::Forward)),
    ("conv_input_gradient", MIXED, |s, c| c.convolve(s, Pass::InputGradient)),
    ("conv_weight_gradient", MIXED, |s, c| c.convolve(s, Pass::WeightGradient)),
    ("max_pool", SINGLE, |s, c| c.pool(s, Kind::Max, c.results.get(1))),
    ("max_pool_gradient", SINGLE, |s, c| c.pool(s, Kind::MaxGradient, c.operands.get(1))),
    ("sum_pool", SINGLE, |s, c| c.pool(s, Kind::Sum, None)),
    ("sum_pool_gradient", SINGLE, |s, c| c.pool(s, Kind::SumGradient, None)),
]);

/// Those that can find a fault among their operands' elements.
static CHECKING_KERNELS: Table<Add> = Table(&[
    ("dequantize", SINGLE, |s, c| quantized::rows(s, &c.operands[0], c.operands.get(1), &c.results[0])),
    ("cross_entropy", MIXED, |s, c| cross_entropy::add(s, None, &c.operands[0], &c.operands[1], &c.results[0])),
    ("cross_entropy_gradient", MIXED, |s, c| {
        cross_entropy::add(s, Some(&c.operands[0]), &c.operands[1], &c.operands[2], &c.results[0])
    }),
]);

impl Call<'_> {
    fn window(&self) -> Window {
        self.attributes.window("window").map(|padding| (self.value)(padding) as usize)
    }

    fn convolve(&self, schedule: &mut Schedule, pass: Pass) -> Result<()> {
        let (window, groups) = (self.window(), self.attributes.count("groups") as usize);
        Convolution { pass, window, groups, epilogue: self.epilogue }.add(schedule, self.operands, &self.results[0])
    }

    fn pool(&self, schedule: &mut Schedule, kind: Kind, taps: Option<&View>) -> Result<()> {
        pooling::add(schedule, kind, &self.window(), &self.operands[0], taps, &self.results[0])
    }
}

fn find(heavy: &Heavy, types: &[DType]) -> Option<&'static Add> {
    [&KERNELS, &CHECKING_KERNELS].into_iter().find_map(|table| table.find(heavy, types.iter().copied()))
}

pub fn has_kernel(device: &Capabilities, heavy: &Heavy, types: &[DType]) -> bool {
    let is_stored_as_it_is = |dtype: &DType| device.stored(*dtype).is_ok_and(|stored| stored.size() == dtype.size());
    find(heavy, types).is_some()
        || RowOperation::find(heavy, types).is_some()
        || Kernels::find::<CubeKernel>(heavy, types).is_some() && types.iter().all(is_stored_as_it_is)
}

pub(super) fn checks_elements(heavy: &Heavy) -> bool {
    CHECKING_KERNELS.find(heavy, []).is_some()
}

pub(super) fn add(
    schedule: &mut Schedule,
    heavy: &Heavy,
    [operands, results]: [&[View]; 2],
    value: &dyn Fn(&Size) -> i64,
) -> Result<()> {
    let types: ElementTypes = operands.iter().chain(results).map(|view| view.dtype).collect();
    if let Some(add) = find(heavy, &types) {
        return add(
            schedule,
            &Call { attributes: heavy.attributes(), epilogue: heavy.epilogue, operands, results, value },
        );
    }
    // A user's kernel may count in 32 bits.
    operands.iter().chain(results).try_for_each(|view| check_count(view.reach()))?;
    let missing = || error!(Compile, "`{}` has no kernel for {types:?} on this device", heavy.name());
    Kernels::find::<CubeKernel>(heavy, &types).ok_or_else(missing)?.add(schedule, operands, results)
}
