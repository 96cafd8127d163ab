//! Presents an image to a kernel as four-byte elements in the layout that it needs:
//! where it lies if that will do, and otherwise through scratch memory.

use crate::backend::cpu::kernel::{Address, Operand};
use crate::backend::cpu::memory::Block;
use crate::backend::cpu::simd::Level;
use crate::dtype::DType;
use crate::error::Result;
use std::array::from_fn;

/// The order of `[N, C, H, W]` that lets vectors run over the batch.
pub(crate) const BATCH_LAST: [usize; 4] = [1, 2, 3, 0];
/// The order of `[N, C, H, W]` that lets vectors run over the channels.
pub(crate) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// How a kernel sees one operand of rank 4.
pub(crate) struct Staging {
    level: Level,
    dtype: DType,
    shape: [usize; 4],
    given: [isize; 4],
    /// The strides that the kernel sees. The innermost axis of the order is contiguous.
    pub strides: [isize; 4],
    /// The sizes of the scratch array, if there is one.
    room: Option<[usize; 4]>,
    /// Where the operand starts in the scratch array.
    corner: [usize; 4],
}

/// The memory that a kernel works on, valid for as long as this lives.
pub(crate) struct Staged {
    pub address: Address,
    _scratch: Block,
}

/// Whether neighbours along the innermost axis of `order` are neighbours in memory.
pub(crate) fn suits(operand: Operand, order: [usize; 4]) -> bool {
    operand.shape[order[3]] <= 1 || operand.strides[order[3]] == 1
}

impl Staging {
    pub fn new(level: Level, operand: Operand, order: [usize; 4]) -> Self {
        Self::padded(level, operand, order, [0; 4], [0; 4])
    }

    /// Also surrounds the operand with zeros. The kernel's address is that of the first of them.
    pub fn padded(level: Level, operand: Operand, order: [usize; 4], before: [usize; 4], after: [usize; 4]) -> Self {
        let (shape, given) = (from_fn(|axis| operand.shape[axis]), from_fn(|axis| operand.strides[axis]));
        let room: [usize; 4] = from_fn(|axis| shape[axis].saturating_add(before[axis]).saturating_add(after[axis]));
        let room = (room != shape || !suits(operand, order) || operand.dtype.is_half()).then_some(room);
        let mut strides = given;
        if let Some(room) = room {
            let mut stride = 1isize;
            for axis in order.into_iter().rev() {
                (strides[axis], stride) = (stride, stride.wrapping_mul(room[axis] as isize));
            }
        }
        Self { level, dtype: operand.dtype, shape, given, strides, room, corner: before }
    }

    /// Whether the kernel sees the operand where it lies.
    pub fn is_in_place(&self) -> bool {
        self.room.is_none()
    }

    /// Memory for the kernel to write the operand at `given` to, before [`Self::write_back`].
    pub fn reserve(&self, given: Address) -> Result<Staged> {
        if self.room.is_none() {
            return Ok(Staged { address: given, _scratch: Block::EMPTY });
        }
        let scratch = Block::new(self.scratch_bytes())?;
        Ok(Staged { address: scratch.address(), _scratch: scratch })
    }

    /// # Safety
    /// The operand is readable at `given`.
    pub unsafe fn read(&self, given: Address) -> Result<Staged> {
        let staged = self.reserve(given)?;
        let Some(room) = self.room else { return Ok(staged) };
        // SAFETY: the scratch array has room for the operand at the corner.
        unsafe {
            if room != self.shape {
                staged.address.0.write_bytes(0, self.scratch_bytes());
            }
            if !self.shape.contains(&0) {
                let corner: isize = (0..4).map(|axis| self.corner[axis] as isize * self.strides[axis]).sum();
                super::typed(
                    self.level,
                    &self.shape,
                    [self.dtype, self.dtype.widened()],
                    (given, &self.given),
                    (staged.address.offset(corner * 4), &self.strides),
                );
            }
        }
        Ok(staged)
    }

    /// # Safety
    /// `staged` came from this staging, which has no padding, and is filled. The operand is writable at `given`.
    pub unsafe fn write_back(&self, staged: Staged, given: Address) {
        if self.room.is_some() {
            // SAFETY: the caller's promise.
            unsafe {
                super::typed(
                    self.level,
                    &self.shape,
                    [self.dtype.widened(), self.dtype],
                    (staged.address, &self.strides),
                    (given, &self.given),
                )
            };
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.room.map_or(0, |room| room.into_iter().fold(4, usize::saturating_mul))
    }
}
