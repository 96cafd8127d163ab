//! How an operand or a result meets a tile: where it lies if it can, and through a register if it must.

use super::super::kernel::Address;
use super::super::loops::{self, Loop, LoopInput};
use super::super::simd::Level;
use crate::ir::Instruction;

/// Below this length, copying a row element by element is quicker than calling a loop for it.
const SHORT_ROW: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// The tile's elements follow each other in memory.
    Direct,
    /// One element stands for the whole tile.
    Scalar,
    /// It is copied to or from a register.
    Staged,
}

pub(super) struct Stream {
    /// The value in the region.
    pub value: usize,
    pub access: Access,
    element: usize,
    /// Down and across, in elements.
    strides: [isize; 2],
    per_row: bool,
    copy: Loop,
}

impl Stream {
    pub fn new(value: usize, instruction: &Instruction, [down, across]: [isize; 2], plane: Tile) -> Self {
        let (dtype, per_row) = (instruction.dtype, instruction.per_row);
        let across = if per_row || plane.columns == 1 { 0 } else { across };
        Self {
            value,
            access: Access::Staged,
            element: dtype.size(),
            strides: [down, across],
            per_row,
            copy: loops::cast(dtype, dtype),
        }
    }

    pub fn is_uniform(&self) -> bool {
        self.strides == [0, 0]
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides[1] == 1
    }

    /// Whether its elements lie closer down a column than along a row.
    pub fn runs_down(&self) -> bool {
        (1..self.strides[1].unsigned_abs()).contains(&self.strides[0].unsigned_abs())
    }

    /// Whether it would be copied for every tile of several rows, and never for a tile of one.
    pub fn prefers_one_row(&self, columns: usize) -> bool {
        let [down, across] = self.strides;
        !self.per_row && down != 0 && (across == 0 || across == 1 && down != columns as isize)
    }

    fn part_of(&self, tile: Tile) -> Tile {
        Tile { columns: if self.per_row { 1 } else { tile.columns }, ..tile }
    }

    pub fn choose_access(&mut self, tile: Tile, may_be_scalar: bool) {
        let (Tile { rows, columns }, [down, across]) = (self.part_of(tile), self.strides);
        self.access = if (columns <= 1 || across == 1) && (rows == 1 || down == columns as isize) {
            Access::Direct
        } else if may_be_scalar && across == 0 && (rows == 1 || down == 0) {
            Access::Scalar
        } else {
            Access::Staged
        };
    }

    /// The address of a tile's first element.
    #[inline(always)]
    pub fn corner(&self, start: Address, plane: isize, row: usize, column: usize) -> Address {
        start.offset(
            (plane + row as isize * self.strides[0] + column as isize * self.strides[1]) * self.element as isize,
        )
    }

    /// # Safety
    /// The tile at `corner` is readable, and the register has room for it.
    pub unsafe fn load(&self, level: Level, corner: Address, register: Address, tile: Tile) {
        let tile = self.part_of(tile);
        // SAFETY: the caller's promise.
        unsafe { self.copy(level, (corner, self.strides), (register, [tile.columns as isize, 1]), tile) }
    }

    /// # Safety
    /// The register holds the tile, which is writable at `corner`.
    pub unsafe fn store(&self, level: Level, register: Address, corner: Address, tile: Tile) {
        let tile = self.part_of(tile);
        // SAFETY: the caller's promise.
        unsafe { self.copy(level, (register, [tile.columns as isize, 1]), (corner, self.strides), tile) }
    }

    unsafe fn copy(&self, level: Level, from: (Address, [isize; 2]), to: (Address, [isize; 2]), tile: Tile) {
        // SAFETY: the caller vouches for the tile on both sides.
        unsafe {
            if tile.columns >= SHORT_ROW && to.1[1] == 1 && matches!(from.1[1], 0 | 1) {
                for row in 0..tile.rows as isize {
                    let at = |(start, strides): (Address, [isize; 2])| {
                        start.offset(row * strides[0] * self.element as isize)
                    };
                    (self.copy)(
                        level,
                        at(to),
                        &[LoopInput { address: at(from), scalar: from.1[1] == 0 }; 3],
                        tile.columns,
                    );
                }
                return;
            }
            match self.element {
                1 => copy_elements::<u8>(from, to, tile),
                2 => copy_elements::<u16>(from, to, tile),
                4 => copy_elements::<u32>(from, to, tile),
                _ => copy_elements::<u64>(from, to, tile),
            }
        }
    }
}

unsafe fn copy_elements<T>(from: (Address, [isize; 2]), to: (Address, [isize; 2]), tile: Tile) {
    for row in 0..tile.rows as isize {
        for column in 0..tile.columns as isize {
            let at = |(start, [down, across]): (Address, [isize; 2])| {
                start.cast::<T>().wrapping_offset(row * down + column * across)
            };
            // SAFETY: the caller vouches for the tile on both sides.
            unsafe { at(to).write(at(from).read()) };
        }
    }
}
