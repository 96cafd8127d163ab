//! `cubek`'s matrix products and convolutions, for large operands on a GPU. A rule chooses them; nothing is timed.
//! They get their operands as dense `f32` at the start of a buffer, by a copy if need be, so they never allocate.

use super::region;
use crate::backend::cube::capabilities::{Capabilities, Library, element_type};
use crate::backend::cube::launch::{self, Launch, Launches, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Window;
use cubecl::prelude::{AddressType, Client, ElemType, LaunchError, TensorBinding};
use cubecl::server::Handle;
use cubek::convolution::components::global::args::RuntimeArgs;
use cubek::convolution::components::global::read::strategy::sync_bias::SyncBiasLoading;
use cubek::convolution::components::{ConvSetupError, ConvolutionOperation, ConvolutionProblem, Dimensionality};
use cubek::convolution::routines::{self, simple::SimpleSyncCyclicConv};
use cubek::convolution::{backward_data, backward_weight, forward};
use cubek::matmul::definition::MatmulElems;
use cubek::matmul::multi_level::components::global::read::sync_full_cyclic::SyncFullCyclicLoading;
use cubek::matmul::multi_level::routines::batch::simple_unit::{SimpleUnitAlgorithm, SimpleUnitSelectionArgs};
use cubek::matmul::multi_level::tile::{ColMajorTilingOrder, RowMajorTilingOrder};
use cubek::matmul::multi_level::{self, args::TensorArgs, definition::BatchMatmulBlueprint};
use cubek::matmul::routine::BlueprintStrategy;
use cubek::std::{InputBinding, MatrixLayout};

/// The shortest side of a product that fills the library's tiles.
const SHORTEST_SIDE: usize = 32;
/// It never splits a sum, so it needs this many results to keep a GPU busy.
const FEWEST_RESULTS: usize = 1 << 16;

#[cfg(test)]
thread_local!(pub static LAUNCHED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

pub struct Routine {
    /// Nothing for a matrix product.
    convolution: Option<(Pass, Window)>,
    has_tensor_cores: bool,
    /// The two factors and their product; or the images, the weights and the outputs, with channels last.
    arrays: [View; 3],
    before: Launches,
    after: Launches,
    /// What stands in for it if the library refuses the operands.
    pub fallback: Launches,
}

pub fn suits_weights(device: &Capabilities, weights: &[usize], groups: usize) -> bool {
    let suits = |channels: &usize| *channels >= SHORTEST_SIDE && channels.is_multiple_of(4);
    device.library != Library::None && groups == 1 && weights[..2].iter().all(suits)
}

impl Routine {
    /// `arrays` are the two factors and their product.
    pub fn matmul(schedule: &mut Schedule, arrays: [&View; 3]) -> Result<Option<Self>> {
        let ([left, _, out], rank) = (arrays, arrays[2].rank());
        let sides = [out.shape[rank - 2], out.shape[rank - 1], left.shape[rank - 1]];
        let is_large = out.len() >= FEWEST_RESULTS && sides.iter().all(|&side| side >= SHORTEST_SIDE);
        if schedule.device.library == Library::None || out.dtype.widened() != DType::F32 || !is_large {
            return Ok(None);
        }
        let swap: Vec<_> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        Self::new(schedule, None, arrays.map(View::clone), 2, |view| view.permuted(&swap).is_dense()).map(Some)
    }

    /// `arrays` are the images, the weights and the outputs, or their gradients.
    pub fn convolution(
        schedule: &mut Schedule,
        pass: Pass,
        (window, groups): (&Window, usize),
        arrays: [&View; 3],
    ) -> Result<Option<Self>> {
        let written = [2, 0, 1][pass as usize];
        let suits = suits_weights(schedule.device, &arrays[1].shape, groups)
            && arrays[written].len() >= FEWEST_RESULTS
            && arrays.iter().all(|view| view.len() > 0)
            && window.before == window.after
            && (pass != Pass::InputGradient || window.stride == [1, 1]);
        let arrays = arrays.map(|view| view.permuted(&[0, 2, 3, 1]));
        suits.then(|| Self::new(schedule, Some((pass, window.clone())), arrays, written, |_| false)).transpose()
    }

    fn new(
        schedule: &mut Schedule,
        convolution: Option<(Pass, Window)>,
        mut arrays: [View; 3],
        written: usize,
        is_readable: impl Fn(&View) -> bool,
    ) -> Result<Self> {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for (index, view) in arrays.iter_mut().enumerate() {
            if view.dtype != DType::F32 || !view.is_dense() && (index == written || !is_readable(view)) {
                let dense = schedule.scratch(DType::F32, &view.shape)?;
                match index == written {
                    true => after = schedule.aside(|schedule| region::copy(schedule, &dense, view))?,
                    false => before.extend(schedule.aside(|schedule| region::copy(schedule, view, &dense))?),
                }
                *view = dense;
            }
        }
        Ok(Self {
            convolution,
            has_tensor_cores: schedule.device.library == Library::TensorCores,
            arrays,
            before,
            after,
            fallback: Vec::new(),
        })
    }

    fn multiply(&self, client: &Client, [left, right, out]: [TensorBinding; 3]) -> Result<(), ConvSetupError> {
        let strategy = match self.has_tensor_cores {
            true => multi_level::Strategy::SimpleCyclicCmma(Default::default()),
            false => multi_level::Strategy::SimpleUnit(Default::default()),
        };
        let launched =
            cubek::matmul::launch::launch_ref(&strategy.into(), client, input(left), input(right), out, &mut types());
        launched.map_err(ConvSetupError::Matmul)
    }
}

impl Launch for Routine {
    unsafe fn submit(&self, client: &Client, table: &[Handle]) {
        // SAFETY: the caller's promise, which covers the views too.
        let arrays = unsafe {
            launch::submit(&self.before, client, table);
            self.arrays.each_ref().map(|view| view.binding(table))
        };
        let outcome = match (&self.convolution, self.has_tensor_cores) {
            (None, _) => self.multiply(client, arrays),
            (Some((pass, window)), true) => convolve::<SimpleSyncCyclicConv>(client, *pass, window, arrays),
            (Some((pass, window)), false) => convolve::<UnitConvolution>(client, *pass, window, arrays),
        };
        #[cfg(test)]
        LAUNCHED.set(LAUNCHED.get() + usize::from(outcome.is_ok()));
        let outcome = outcome.inspect_err(|refusal| log::debug!("the tiled kernel stands in for cubek's: {refusal:?}"));
        // SAFETY: the caller's promise.
        unsafe { launch::submit(if outcome.is_ok() { &self.after } else { &self.fallback }, client, table) }
    }
}

fn input(binding: TensorBinding) -> InputBinding {
    InputBinding::new(binding, element_type(DType::F32))
}

fn types() -> MatmulElems {
    MatmulElems::from_single_dtype(element_type(DType::F32))
}

/// `cubek`'s own entry point would instantiate all nine of its algorithms in this crate, and has none that does
/// without tensor cores.
fn convolve<R: routines::Routine<Args = TensorArgs<RuntimeArgs>>>(
    client: &Client,
    pass: Pass,
    window: &Window,
    [images, weights, outputs]: [TensorBinding; 3],
) -> Result<(), ConvSetupError> {
    use {ConvolutionOperation::*, MatrixLayout::*};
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
    let strategy = &BlueprintStrategy::Inferred(Default::default());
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
