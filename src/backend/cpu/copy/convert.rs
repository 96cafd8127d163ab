//! Copies that convert between half precision and `f32` on the way.

use super::{CROSSED_SIDE, Plane, StridedCopy};
use crate::backend::cpu::gemm::blocks;
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::loops::{self, LoopInput};
use std::mem::MaybeUninit;

impl StridedCopy {
    /// # Safety
    /// As for [`Self::copy_plane`].
    pub(super) unsafe fn convert_plane(&self, plane: Plane, from: Address, to: Address) {
        let [source, target] = self.types;
        // SAFETY: the caller's promise. The buffer holds a block, and the steps are those of its sides.
        unsafe {
            if plane.from[1] == 1 && plane.to[1] == 1 {
                return self.convert_rows(plane, from, to);
            }
            // A block is converted along the side on which its halves lie together, and turned as `f32`.
            let mut buffer = MaybeUninit::<[f32; CROSSED_SIDE * CROSSED_SIDE]>::uninit();
            let (buffer, halves) =
                (Address::of(buffer.as_mut_ptr()), if source.is_half() { plane.from } else { plane.to });
            let steps = if halves[1] == 1 { [CROSSED_SIDE as isize, 1] } else { [1, CROSSED_SIDE as isize] };
            for rows in blocks(plane.shape[0], CROSSED_SIDE) {
                for columns in blocks(plane.shape[1], CROSSED_SIDE) {
                    let corner = |start: Address, [down, across]: [isize; 2], size: usize| {
                        start.offset((rows.start as isize * down + columns.start as isize * across) * size as isize)
                    };
                    let (from, to) = (corner(from, plane.from, source.size()), corner(to, plane.to, target.size()));
                    let shape = [rows.len(), columns.len()];
                    let (inward, outward) =
                        (Plane { shape, to: steps, ..plane }, Plane { shape, from: steps, ..plane });
                    if source.is_half() {
                        self.convert_rows(inward.along(steps), from, buffer);
                        self.move_plane(size_of::<f32>(), outward, buffer, to);
                    } else {
                        self.move_plane(size_of::<f32>(), inward.along(steps), from, buffer);
                        self.convert_rows(outward.along(steps), buffer, to);
                    }
                }
            }
        }
    }

    unsafe fn convert_rows(
        &self,
        Plane { shape: [rows, columns], from: steps, to: places }: Plane,
        from: Address,
        to: Address,
    ) {
        let ([source, target], convert) = (self.types, loops::cast(self.types[0], self.types[1]));
        let run = if steps[1] == 1 && places[1] == 1 { columns } else { 1 };
        for row in 0..rows as isize {
            for column in (0..columns as isize).step_by(run.max(1)) {
                let from = from.offset((row * steps[0] + column * steps[1]) * source.size() as isize);
                let to = to.offset((row * places[0] + column * places[1]) * target.size() as isize);
                // SAFETY: the run lies within the plane.
                unsafe { convert(self.level, to, &[LoopInput::array(from); 3], run) };
            }
        }
    }
}

impl Plane {
    /// The same elements, with the rows along the side on which `steps` are contiguous.
    fn along(mut self, steps: [isize; 2]) -> Self {
        if steps[1] != 1 {
            self.transpose();
        }
        self
    }
}
