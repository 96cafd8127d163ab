//! Quantised matrices. [`panels`] is their layout, [`formats`] reads it, and the kernels are [`product`] and [`rows`]. This file
//! converts whole arrays between that layout and a file's. [`bytes`] multiplies plain bytes with the same instructions.

mod bytes;
mod dots;
mod formats;
mod panels;
mod product;
mod rows;

pub(super) use bytes::ByteProduct;
pub(super) use product::Product;
pub(super) use rows::Rows;

use super::storage::{READING_GRAIN, Storage};
use super::threads;
use crate::backend::Array;
use crate::backend::array::ReadAt;
use crate::compiler::Layout;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Type;
use panels::ROWS;

/// The bytes that are read at a time, which stay in the second-level cache until they have been interleaved.
const BUFFER_BYTES: usize = 256 << 10;

impl Storage {
    /// That of a quantised array, whose rows `read` gives as a file has them.
    pub fn of_blocks(ty: &Type, read: &ReadAt) -> Result<Self> {
        let [rows, columns] = ty.matrix();
        let (row_bytes, count) = (ty.dtype.row_bytes(columns), rows.div_ceil(ROWS));
        let (storage, panel_bytes) = (Self::new(count.saturating_mul(ROWS * row_bytes))?, ROWS * row_bytes);
        if ty.bytes() == 0 {
            return Ok(storage);
        }
        let (tasks, step) =
            (threads::tasks_for(ty.bytes(), READING_GRAIN).min(count), BUFFER_BYTES.div_ceil(panel_bytes));
        threads::try_run(tasks, &|task| {
            let share = threads::share(count, task, tasks);
            let buffer = Self::new(step.min(share.len()) * panel_bytes)?;
            for first in share.clone().step_by(step) {
                let len = (rows.min(share.end.min(first + step) * ROWS) - first * ROWS) * row_bytes;
                // SAFETY: the buffer is this task's, and holds so many panels.
                let buffer = unsafe { buffer.cleared(0..len) };
                read(first * panel_bytes, buffer)?;
                for (panel, rows) in (first..).zip(buffer.chunks(panel_bytes)) {
                    // SAFETY: the storage is new, and tasks have different panels.
                    let panel = unsafe { storage.cleared(panel * panel_bytes..(panel + 1) * panel_bytes) };
                    panels::interleave(ty.dtype, rows, row_bytes, panel);
                }
            }
            Ok(())
        })?;
        Ok(storage)
    }
}

impl Array {
    /// The bytes of a quantised array on the host, as a file has them.
    pub(in crate::backend) fn blocks(&self) -> Result<Self> {
        let (ty, [rows, columns]) = (&self.ty, self.ty.matrix());
        let (row_bytes, storage) = (ty.dtype.row_bytes(columns), Storage::new(ty.bytes())?);
        // SAFETY: `of_blocks` has written whole panels, and the other storage is new.
        let (all, bytes) = unsafe {
            (self.storage.host().first_bytes(rows.next_multiple_of(ROWS) * row_bytes), storage.cleared(0..ty.bytes()))
        };
        let panel_bytes = (ROWS * row_bytes).max(1);
        for (panel, rows) in all.chunks(panel_bytes).zip(bytes.chunks_mut(panel_bytes)) {
            panels::separate(ty.dtype, panel, row_bytes, rows);
        }
        Ok(Self { storage: storage.into(), layout: Layout::ROW_MAJOR, ty: Type::new(DType::U8, &[ty.bytes().into()]) })
    }
}
