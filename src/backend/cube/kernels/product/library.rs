//! `cubek`'s matrix products and convolutions, as candidates on a GPU. They get their operands dense and at the start of
//! a buffer, by a copy if need be, so they never allocate.

use super::strategy::{Algorithm, Strategy};
use crate::backend::cube::capabilities::element_type;
use crate::backend::cube::kernels::region;
use crate::backend::cube::launch::{self, Launch, Launches, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Window;
use cubecl::prelude::{AddressType, Client, ElemType, LaunchError, Scalar, TensorBinding};
use cubecl::server::Handle;
use cubecl::tf32;
use cubek::convolution::components::global::args::RuntimeArgs;
use cubek::convolution::components::global::read::strategy::sync_bias::SyncBiasLoading;
use cubek::convolution::components::{ConvSetupError, ConvolutionOperation, ConvolutionProblem, Dimensionality};
use cubek::convolution::routines::{self, simple::SimpleSyncCyclicConv};
use cubek::convolution::{backward_data, backward_weight, forward};
use cubek::matmul::definition::{AccumulatorOperand, MatmulElems, MatmulGlobalElems, MatmulProblem};
use cubek::matmul::multi_level::components::global::read::sync_full_cyclic::SyncFullCyclicLoading;
use cubek::matmul::multi_level::routines::batch::simple_unit::{SimpleUnitAlgorithm, SimpleUnitSelectionArgs};
use cubek::matmul::multi_level::tile::{ColMajorTilingOrder, RowMajorTilingOrder};
use cubek::matmul::multi_level::{self, args::TensorArgs, definition::BatchMatmulBlueprint};
use cubek::matmul::routine::BlueprintStrategy;
use cubek::std::{InputBinding, MatrixLayout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

pub struct Routine {
    strategy: Strategy,
    /// Nothing for a matrix product.
    convolution: Option<(Pass, Window)>,
    /// Those of the factors and of the result.
    types: [DType; 2],
    /// The two factors and their product; or the images, the weights and the outputs, with channels last.
    arrays: [View; 3],
    before: Launches,
    after: Launches,
    /// What stands in for it if the library refuses the operands.
    pub fallback: Launches,
}

impl Routine {
    /// `arrays` are the two factors and their product.
    pub fn matmul(schedule: &mut Schedule, strategy: Strategy, arrays: [&View; 3]) -> Result<Self> {
        let rank = arrays[2].rank();
        let swap: Vec<_> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        Self::new(schedule, strategy, arrays.map(View::clone), 2, |view| view.permuted(&swap).is_dense())
    }

    /// `arrays` are the images, the weights and the outputs, or their gradients, with channels last.
    pub fn convolution(
        schedule: &mut Schedule,
        strategy: Strategy,
        pass: Pass,
        window: &Window,
        arrays: [View; 3],
    ) -> Result<Self> {
        let routine = Self::new(schedule, strategy, arrays, [2, 0, 1][pass as usize], |_| false)?;
        Ok(Self { convolution: Some((pass, window.clone())), ..routine })
    }

    fn new(
        schedule: &mut Schedule,
        strategy: Strategy,
        mut arrays: [View; 3],
        written: usize,
        is_readable: impl Fn(&View) -> bool,
    ) -> Result<Self> {
        let factors = strategy.tensor_cores.unwrap_or(DType::F32);
        let types = [factors, if arrays[written].dtype == factors { factors } else { DType::F32 }];
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for (index, view) in arrays.iter_mut().enumerate() {
            let dtype = types[usize::from(index == written)];
            if view.dtype != dtype || !view.is_dense() && (index == written || !is_readable(view)) {
                let dense = schedule.scratch(dtype, &view.shape)?;
                match index == written {
                    true => after = schedule.aside(|schedule| region::copy(schedule, &dense, view))?,
                    false => before.extend(schedule.aside(|schedule| region::copy(schedule, view, &dense))?),
                }
                *view = dense;
            }
        }
        Ok(Self { strategy, convolution: None, types, arrays, before, after, fallback: Vec::new() })
    }

    /// The sums are `f32`.
    fn elements(&self) -> MatmulElems {
        let [factors, out] = self.types.map(element_type);
        let is_tf32 = self.strategy.tensor_cores == Some(DType::F32);
        let factors = if is_tf32 { tf32::elem_type_native() } else { factors };
        MatmulElems::from_globals(&MatmulGlobalElems { lhs: factors, rhs: factors, out })
    }

    fn multiply(&self, client: &Client, [left, right, out]: [TensorBinding; 3]) -> Result<(), ConvSetupError> {
        use {BlueprintStrategy::Forced, multi_level::Strategy::*};
        let mut types = self.elements();
        let problem = MatmulProblem::from_shapes_and_strides(
            left.shape.clone(),
            right.shape.clone(),
            out.shape.clone(),
            left.strides.clone(),
            right.strides.clone(),
            out.strides.clone(),
            types.as_global_elems(),
            AddressType::U32,
            None,
            None,
        )?;
        let blueprint = self.strategy.blueprint(client, &problem)?;
        let strategy = match (self.strategy.algorithm, self.strategy.tensor_cores) {
            (Algorithm::Simple, None) => SimpleUnit(Forced(blueprint)),
            (_, None) => DoubleUnit(Forced(blueprint)),
            (Algorithm::Simple, _) => SimpleCyclicCmma(Forced(blueprint)),
            (Algorithm::DoubleBuffered, _) => DoubleCyclicCmma(Forced(blueprint)),
            (Algorithm::Ordered, _) => OrderedDoubleCmma(Forced(blueprint)),
        };
        let [left, right] = [left, right].map(|binding| InputBinding::new(binding, types.lhs_global));
        Ok(cubek::matmul::launch::launch_ref(&strategy.into(), client, left, right, out, &mut types)?)
    }
}

impl Launch for Routine {
    unsafe fn submit(&self, client: &Client, table: &[Handle]) {
        // SAFETY: the caller's promise, which covers the views too.
        let arrays = unsafe {
            launch::submit(&self.before, client, table);
            self.arrays.each_ref().map(|view| view.binding(table))
        };
        let outcome = match (&self.convolution, self.strategy.tensor_cores) {
            (None, _) => self.multiply(client, arrays),
            (Some(kind), Some(_)) => convolve::<SimpleSyncCyclicConv>(client, self, kind, arrays),
            (Some(kind), None) => convolve::<UnitConvolution>(client, self, kind, arrays),
        };
        let outcome = outcome.inspect_err(|refusal| log::debug!("`{}` refuses: {refusal:?}", self.strategy.name));
        // SAFETY: the caller's promise.
        unsafe { launch::submit(if outcome.is_ok() { &self.after } else { &self.fallback }, client, table) }
    }
}

/// `cubek`'s own entry point would instantiate all nine of its algorithms in this crate, and has none that does
/// without tensor cores.
fn convolve<R: routines::Routine<Args = TensorArgs<RuntimeArgs>, Blueprint = BatchMatmulBlueprint>>(
    client: &Client,
    routine: &Routine,
    (pass, window): &(Pass, Window),
    [images, weights, outputs]: [TensorBinding; 3],
) -> Result<(), ConvSetupError> {
    use {ConvolutionOperation::*, MatrixLayout::*};
    let (pass, types) = (*pass, || routine.elements());
    let input = |binding| InputBinding::new(binding, types().lhs_global);
    let (channels, filters, taps) = (images.shape[3], outputs.shape[3], window.kernel[0] * window.kernel[1]);
    let [inputs, pixels] = [images.size() / channels, outputs.size() / filters];
    let (operation, [m, n, k], [lhs, rhs], [lhs_layout, rhs_layout]) = match pass {
        Pass::Forward => (Forward, [pixels, filters, channels * taps], [&images, &weights], [RowMajor, ColMajor]),
        Pass::InputGradient => (BackwardData, [inputs, channels, filters * taps], [&outputs, &weights], [RowMajor; 2]),
        Pass::WeightGradient => {
            (BackwardWeight, [filters, channels * taps, pixels], [&images, &outputs], [ColMajor, RowMajor])
        }
    };
    let problem = ConvolutionProblem {
        m,
        n,
        k,
        lhs_strides: lhs.strides.clone(),
        rhs_strides: rhs.strides.clone(),
        lhs_layout,
        rhs_layout,
        kernel_size: window.kernel.iter().map(|&len| len as u32).collect(),
        stride: window.stride.iter().map(|&stride| stride as u32).collect(),
        padding: window.before.iter().map(|&padding| padding as i32).collect(),
        dilation: window.dilation.iter().map(|&dilation| dilation as u32).collect(),
        batches: images.shape[0],
        in_shape: (&images.shape[1..3]).into(),
        out_shape: (&outputs.shape[1..3]).into(),
        channels,
        out_channels: filters,
        padded_channels: if pass == Pass::InputGradient { filters } else { channels },
        operation,
        dimensionality: Dimensionality::Dim2,
        global_dtypes: types().as_global_elems(),
        address_type: AddressType::U32,
    };
    let blueprint = routine.strategy.blueprint(client, &problem.as_matmul_problem(AccumulatorOperand::Absent))?;
    let strategy = &BlueprintStrategy::Forced(blueprint);
    match pass {
        Pass::Forward => forward::launch_kernel::<R>(
            client,
            input(images),
            input(weights),
            None,
            outputs,
            problem,
            strategy,
            types(),
        ),
        Pass::InputGradient => backward_data::launch_kernel::<R>(
            client,
            input(outputs),
            input(weights),
            images,
            problem,
            strategy,
            types(),
        ),
        Pass::WeightGradient => backward_weight::launch_kernel::<R>(
            client,
            input(images),
            input(outputs),
            weights,
            problem,
            strategy,
            types(),
        ),
    }
}

/// `cubek`'s convolution over its matrix product for GPUs without tensor cores.
struct UnitConvolution;

impl routines::Routine for UnitConvolution {
    type Blueprint = BatchMatmulBlueprint;
    type Strategy = SimpleUnitSelectionArgs;
    type MatmulRoutine = SimpleUnitAlgorithm<
        SyncFullCyclicLoading<RowMajorTilingOrder>,
        SyncFullCyclicLoading<ColMajorTilingOrder>,
        SyncBiasLoading,
    >;
    type Args = TensorArgs<RuntimeArgs>;

    fn correct_layout(
        _: &Client,
        binding: TensorBinding,
        _: ElemType,
        _: ConvolutionOperation,
    ) -> Result<TensorBinding, LaunchError> {
        Ok(binding)
    }
}
