//! Making quantised tensors. That happens on the host, and never inside a graph.

use crate::backend::{Array, Device};
use crate::dtype::DType;
use crate::dtype::blocks::{self, Block, LEN};
use crate::error::{Result, ensure, error};
use crate::ir::Type;
use crate::shape::guards::{current_trace, show};
use crate::tensor::{Tensor, operation};
use half::f16;

/// The elements that are converted to `f32` at a time.
const BATCH: usize = 1 << 22;

/// The least and the greatest integer of a type that can be made.
pub(crate) fn check_quantizable(dtype: DType) -> Result<[i8; 2]> {
    ensure!(
        current_trace().is_none(),
        Compile,
        "a tensor cannot be quantised inside #[jit]; quantise it before the call"
    );
    ensure!(dtype.is_quantized(), DType, "{dtype} is no quantised type; use `cast`");
    dtype
        .integers()
        .ok_or_else(|| error!(DType, "{dtype} comes from files only; choose q8_0, q4_0, q4_1, q5_0 or q5_1"))
}

/// `block` makes each block of its numbers, its row and its first column.
fn encode(x: &Tensor, dtype: DType, block: impl Fn(&[f32], usize, usize) -> Result<Block> + Sync) -> Result<Tensor> {
    let (ty, x) = (Type::new(dtype, &x.ty()?.shape), x.stop_gradient());
    let ([rows, columns], device) = (ty.matrix(), x.device());
    let (matrix, row_bytes) =
        (x.to(Device::CPU).reshape([rows, columns]).into_checked()?, dtype.row_bytes(columns).max(1));
    let read = |offset: usize, bytes: &mut [u8]| {
        let step = BATCH.div_ceil(columns.max(1) * crate::backend::num_threads());
        for (first, bytes) in (offset / row_bytes..).step_by(step).zip(bytes.chunks_mut(step * row_bytes)) {
            let numbers = matrix.narrow(0, first, bytes.len() / row_bytes).cast(DType::F32).to_vec::<f32>()?;
            for ((row, numbers), bytes) in (first..).zip(numbers.chunks(columns)).zip(bytes.chunks_mut(row_bytes)) {
                for (position, (numbers, bytes)) in numbers.chunks(LEN).zip(bytes.chunks_mut(dtype.size())).enumerate()
                {
                    blocks::encode(dtype, &block(numbers, row, position * LEN)?, bytes);
                }
            }
        }
        Ok(())
    };
    Array::read_from(Device::CPU, ty, &read)?.to(device).map(Tensor::stored)
}

impl Tensor {
    /// The same numbers in a quantised type: [`Q8_0`](DType::Q8_0), `Q4_0`, `Q4_1`, `Q5_0` or `Q5_1`, rounded as llama.cpp rounds
    /// them. The blocks run along all axes but the first, and a vector's along itself. No gradient flows back.
    ///
    /// [`matmul`](Self::matmul) with the transpose, and [`index_select`](Self::index_select) along axis 0, read the blocks where they are.
    /// Any other operation converts them to `f32` first, as `cast` does.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let (x, weight) = (Tensor::randn([3, 64]), Tensor::randn([10, 64]));
    /// let error = x.matmul(&weight.quantize(DType::Q8_0).t()) - x.matmul(&weight.t());
    /// assert!(error.abs().max_all().item::<f32>()? < 0.5);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    ///
    /// It is an error if a number is not finite, or too large for a block's `f16` scale.
    #[track_caller]
    pub fn quantize(&self, dtype: DType) -> Tensor {
        operation("quantize", &[self], || {
            let element_type = self.ty()?.dtype;
            if element_type == dtype && dtype.is_quantized() {
                return Ok(self.clone());
            }
            check_quantizable(dtype)?;
            ensure!(
                element_type.is_float(),
                DType,
                "only floats are quantised, not {element_type}; give integers their scales with `quantize_with`"
            );
            encode(self, dtype, |numbers, row, column| {
                let cause = "is not finite, or too large for its scale";
                blocks::round(dtype, numbers)
                    .ok_or_else(|| error!(Value, "a number in row {row}, from column {column} on, {cause}"))
            })
        })
    }

    /// The quantised matrix whose elements are these integers times `scales`, for weights that another tool has rounded, such as
    /// MindSpore's `qint4x2`. `dtype` is `Q8_0`, `Q4_0` or `Q5_0`, and must hold the integers.
    ///
    /// The integers are `[rows, columns]` and the scales `[rows, groups]`. A group is a whole row, or a multiple of 32 columns. The scales are
    /// rounded to `f16`.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let weight = Tensor::from_vec(vec![-8i8, 7], [1, 2]).quantize_with(&Tensor::full([1, 1], 0.5), DType::Q4_0);
    /// assert_eq!(weight.cast(DType::F32).to_vec::<f32>()?, [-4.0, 3.5]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn quantize_with(&self, scales: &Tensor, dtype: DType) -> Tensor {
        operation("quantize_with", &[self, scales], || {
            let ([least, greatest], ty, given) = (check_quantizable(dtype)?, self.ty()?, scales.ty()?);
            ensure!(least < 0, DType, "{dtype} has offsets; choose q8_0, q4_0 or q5_0");
            ensure!(
                ty.dtype.is_integer() && given.dtype.is_float(),
                DType,
                "it takes integers and float scales, not {} and {}",
                ty.dtype,
                given.dtype
            );
            let ([rows, columns], [scaled_rows, groups]) = (ty.matrix(), given.matrix());
            let fits = (ty.rank(), given.rank(), scaled_rows) == (2, 2, rows)
                && (groups == 1 || groups > 0 && columns % (groups * LEN) == 0);
            ensure!(
                fits,
                Shape,
                "the scales {} must give each row of {} one group, or groups of a multiple of {LEN}",
                show(&given.shape),
                show(&ty.shape)
            );
            let scales = scales.to(Device::CPU).cast(DType::F32).to_vec::<f32>()?;
            encode(self, dtype, |numbers, row, column| {
                let (given, mut integers) = (scales[row * groups + column / (columns / groups)], [0; LEN]);
                let scale = f16::from_f32(given);
                let is_kept = scale.is_finite() && (scale.to_f32() - given).abs() <= given.abs() / 256.0;
                ensure!(is_kept, Value, "a block's scale is an f16, which cannot hold {given:e}");
                for (integer, &number) in integers.iter_mut().zip(numbers) {
                    let fits = (f32::from(least)..=f32::from(greatest)).contains(&number);
                    ensure!(fits, Value, "{dtype} holds integers from {least} to {greatest}, not {number}");
                    *integer = number as i8;
                }
                Ok(Block { scale, offset: f16::ZERO, integers })
            })
        })
    }
}
