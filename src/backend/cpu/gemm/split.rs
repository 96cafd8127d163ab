//! How products are shared between threads.

use super::matrix::Sizes;
use crate::backend::cpu::threads;
use std::ops::Range;

/// The multiplications that are worth handing to another thread.
const GRAIN: usize = 1 << 18;
/// Fetching a column of `b` costs as much as multiplying it by this many rows.
const COLUMN_COST: usize = 8;
/// Fetching a row of `a` costs as much as multiplying it by this many columns. It is rated dearer than a column
/// because the kernels before and after split by rows, and leave each row in one core's cache.
const ROW_COST: usize = 24;

/// Each product is cut into a grid of parts, and each task takes a run of the parts of the whole batch.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub tasks: usize,
    row_parts: usize,
    column_parts: usize,
    /// Columns are cut at multiples of this.
    width: usize,
}

impl Split {
    /// `a_has_rows` unless `a` is transposed.
    pub fn new(batch: usize, Sizes { rows, depth, columns }: Sizes, width: usize, a_has_rows: bool) -> Self {
        let factors = [batch, rows + COLUMN_COST, depth + 4, columns.max(width / 4)];
        let tasks = threads::tasks_for(factors.into_iter().fold(1, usize::saturating_mul), GRAIN);
        if tasks == 1 || batch.is_multiple_of(tasks) || batch >= 4 * tasks {
            return Self { tasks, row_parts: 1, column_parts: 1, width };
        }
        let panels = columns.div_ceil(width);
        let grid = |row_parts: usize| (row_parts, (tasks / row_parts).min(panels).max(1));
        let cost = |&(row_parts, column_parts): &(usize, usize)| {
            let (rows, columns) = (rows.div_ceil(row_parts), columns.min(panels.div_ceil(column_parts) * width));
            (rows + COLUMN_COST).saturating_mul(columns + if a_has_rows { ROW_COST } else { COLUMN_COST })
        };
        let (row_parts, column_parts) = (1..=tasks.min(rows)).map(grid).min_by_key(cost).unwrap_or((1, 1));
        Self { tasks: tasks.min(batch * row_parts * column_parts), row_parts, column_parts, width }
    }

    /// The parts of one product.
    pub fn parts(&self) -> usize {
        self.row_parts * self.column_parts
    }

    /// The rows and columns of a part. Neither is empty unless the output is.
    #[inline]
    pub fn part(&self, index: usize, sizes: Sizes) -> (Range<usize>, Range<usize>) {
        if self.parts() == 1 {
            return (0..sizes.rows, 0..sizes.columns);
        }
        let rows = threads::share(sizes.rows, index / self.column_parts, self.row_parts);
        let panels = threads::share(sizes.columns.div_ceil(self.width), index % self.column_parts, self.column_parts);
        (rows, panels.start * self.width..sizes.columns.min(panels.end * self.width))
    }
}
