//! Rows of a quantised matrix as `f32`: all of them, or those at some indices.

use super::formats::{Format, PART_LEN, Reader, small_integers, with_format};
use super::panels::ROWS;
use crate::backend::cpu::gemm::{Matrix, copy_panel};
use crate::backend::cpu::kernel::{Address, Kernel, Operand};
use crate::backend::cpu::simd::{Level, MAX_LANES, vectorize};
use crate::backend::cpu::threads;
use crate::dtype::{DType, blocks};
use crate::error::{Result, ensure};
use pulp::Simd;

/// The elements that are worth handing to another thread.
const GRAIN: usize = 1 << 14;

/// One part of a vector's worth of rows, element by element.
type Tile = [[f32; MAX_LANES]; PART_LEN];

pub(in crate::backend::cpu) struct Rows {
    level: Level,
    dtype: DType,
    rows: usize,
    columns: usize,
    /// Their number and their stride.
    indices: Option<(usize, isize)>,
}

impl Rows {
    /// The inputs are the matrix, and perhaps a vector of `i64` indices. The output is row-major.
    pub fn new(level: Level, inputs: &[Operand]) -> Self {
        let [rows, columns] = blocks::matrix(inputs[0].shape.iter().copied());
        let indices = inputs.get(1).map(|indices| (indices.shape[0], indices.strides[0]));
        Self { level, dtype: inputs[0].dtype, rows, columns, indices }
    }

    /// Writes `count` rows from `row` on, which lie within one vector.
    ///
    /// # Safety
    /// `matrix` is the first input, and `out` has room.
    unsafe fn write(&self, matrix: Address, row: usize, count: usize, out: *mut f32) {
        let (lanes, mut tile) = (self.level.lanes(), [[0.0; MAX_LANES]; PART_LEN]);
        let panel = matrix.0.wrapping_add(row / ROWS * ROWS * self.dtype.row_bytes(self.columns));
        for part in 0..self.columns.div_ceil(PART_LEN) {
            let (len, out) = (PART_LEN.min(self.columns - part * PART_LEN), out.wrapping_add(part * PART_LEN));
            // SAFETY: the caller's promise. Rows of a whole part are whole vectors, and get no padding.
            unsafe {
                with_format!(self.dtype, F => vectorize!(self.level, |simd| {
                    decode::<_, F>(simd, panel, row % ROWS / lanes * lanes, part, &mut tile)
                }));
                let tile =
                    Matrix::with_rows(tile.as_mut_ptr().cast::<f32>(), MAX_LANES).transposed().skip(row % lanes, 0);
                if count > 1 && len == PART_LEN {
                    copy_panel(self.level, tile.into(), count, len, Matrix::with_rows(out, self.columns));
                } else {
                    (0..count)
                        .for_each(|row| (0..len).for_each(|at| *out.add(row * self.columns + at) = *tile.at(row, at)));
                }
            }
        }
    }
}

/// # Safety
/// The panel has this part, and a vector starts at the row.
#[inline(always)]
unsafe fn decode<S: Simd, F: Format>(simd: S, panel: *const u8, row: usize, part: usize, tile: &mut Tile) {
    // SAFETY: the caller's promise, and a row of the tile holds a vector.
    unsafe {
        let weights = F::part(Reader::new::<F>(simd, panel.add(part / F::PARTS * F::BYTES), row), part % F::PARTS);
        for (word, elements) in tile.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            for (byte, element) in (0..).zip(elements) {
                let integer = small_integers(weights.integers[word].shift_right(8 * byte).and_bits(255), F::ZERO);
                let scaled = weights.scales[word / 4] * integer;
                if F::HAS_OFFSET { scaled + weights.offset } else { scaled }.store(element.as_mut_ptr());
            }
        }
    }
}

impl Kernel for Rows {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (&Self { rows, columns, .. }, lanes) = (self, self.level.lanes());
        let units = self.indices.map_or(rows.div_ceil(lanes), |(count, _)| count);
        let tasks = threads::tasks_for(units.saturating_mul(lanes * columns), GRAIN).min(units.max(1));
        threads::try_run(tasks, &|task| {
            for unit in threads::share(units, task, tasks) {
                let out = outputs[0].cast::<f32>();
                // SAFETY: the caller's promise, and tasks write different rows.
                unsafe {
                    let Some((_, stride)) = self.indices else {
                        self.write(
                            inputs[0],
                            unit * lanes,
                            lanes.min(rows - unit * lanes),
                            out.add(unit * lanes * columns),
                        );
                        continue;
                    };
                    let index = *inputs[1].cast::<i64>().offset(unit as isize * stride);
                    ensure!(
                        (0..rows as i64).contains(&index),
                        Index,
                        "index {index} is out of range for axis 0 of size {rows}"
                    );
                    self.write(inputs[0], index as usize, 1, out.add(unit * columns));
                }
            }
            Ok(())
        })
    }
}
