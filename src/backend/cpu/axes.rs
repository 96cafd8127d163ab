//! The axes that several strided arrays of one shape share: merged into as few as possible, and walked in step.

use smallvec::SmallVec;
use std::cmp::Reverse;

/// One stride or offset for each array.
pub(crate) type PerArray = SmallVec<[isize; 4]>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Axis {
    pub len: usize,
    pub strides: PerArray,
}

/// Axes from the outermost to the innermost. None has length 1, and an empty shape is a single axis of length 0.
#[derive(Clone, Debug)]
pub(crate) struct Axes {
    list: SmallVec<[Axis; 4]>,
    arrays: usize,
}

impl Axes {
    /// Merges neighbours wherever every array allows it, so positions keep their row-major order.
    pub fn merged(shape: &[usize], strides: &[&[isize]]) -> Self {
        Self::merged_along(0..shape.len(), shape, strides)
    }

    /// Sorts the axes as the first array has them in memory, and merges them.
    pub fn in_memory_order(shape: &[usize], strides: &[&[isize]]) -> Self {
        let mut order: SmallVec<[usize; 8]> = (0..shape.len()).collect();
        sort_outermost_first(&mut order, strides[0]);
        Self::merged_along(order, shape, strides)
    }

    /// Takes only the axes in `order`, outermost first, and merges them.
    pub fn merged_along(order: impl IntoIterator<Item = usize>, shape: &[usize], strides: &[&[isize]]) -> Self {
        let mut axes = Self { list: SmallVec::new(), arrays: strides.len() };
        for axis in order.into_iter().filter(|&axis| shape[axis] != 1) {
            let inner = Axis { len: shape[axis], strides: strides.iter().map(|strides| strides[axis]).collect() };
            let span = inner.strides.iter().map(|stride| stride.wrapping_mul(inner.len as isize));
            match axes.list.last_mut() {
                _ if inner.len == 0 => return Self { list: [inner].into_iter().collect(), ..axes },
                Some(outer) if outer.strides.iter().copied().eq(span) => {
                    *outer = Axis { len: outer.len.saturating_mul(inner.len), ..inner }
                }
                _ => axes.list.push(inner),
            }
        }
        axes
    }

    pub fn list(&self) -> &[Axis] {
        &self.list
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.list.iter().map(|axis| axis.len).product()
    }

    /// Takes away the innermost axis. If none is left, gives one of length 1 and zero strides.
    pub fn pop(&mut self) -> Axis {
        self.list.pop().unwrap_or_else(|| Axis { len: 1, strides: PerArray::from_elem(0, self.arrays) })
    }

    pub fn remove(&mut self, axis: usize) -> Axis {
        self.list.remove(axis)
    }

    /// Starts a walk at the position with the flat index `start`.
    pub fn walk(&self, mut start: usize) -> Walk<'_> {
        let (position, offsets) = (SmallVec::from_elem(0, self.list.len()), PerArray::from_elem(0, self.arrays));
        let mut walk = Walk { axes: &self.list, position, offsets };
        for (axis, index) in self.list.iter().zip(&mut walk.position).rev() {
            if start == 0 || axis.len == 0 {
                break;
            }
            (*index, start) = (start % axis.len, start / axis.len);
            axis.step(&mut walk.offsets, *index as isize);
        }
        walk
    }
}

impl Axis {
    #[inline(always)]
    fn step(&self, offsets: &mut [isize], steps: isize) {
        offsets.iter_mut().zip(&self.strides).for_each(|(offset, stride)| *offset += stride * steps);
    }
}

/// A position among [`Axes`].
pub(crate) struct Walk<'a> {
    axes: &'a [Axis],
    position: SmallVec<[usize; 4]>,
    offsets: PerArray,
}

impl Walk<'_> {
    /// Where each array has this position, in the unit of its strides.
    #[inline(always)]
    pub fn offsets(&self) -> &[isize] {
        &self.offsets
    }

    /// Moves to the next position, or from the last to the first.
    #[inline(never)]
    pub fn advance(&mut self) {
        for (axis, index) in self.axes.iter().zip(&mut self.position).rev() {
            if *index + 1 < axis.len {
                *index += 1;
                return axis.step(&mut self.offsets, 1);
            }
            axis.step(&mut self.offsets, -(std::mem::take(index) as isize));
        }
    }
}

/// Puts axes in the order that these strides give them in memory.
pub(super) fn sort_outermost_first(axes: &mut [usize], strides: &[isize]) {
    axes.sort_by_key(|&axis| Reverse(strides[axis].unsigned_abs()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_merge_only_where_every_array_allows() {
        let lens = |axes: Axes| axes.list().iter().map(|axis| axis.len).collect::<Vec<_>>();
        assert_eq!(lens(Axes::merged(&[2, 1, 3, 4], &[&[12, 7, 4, 1], &[0, 0, 0, 0]])), [24]);
        assert_eq!(lens(Axes::merged(&[2, 3, 4], &[&[12, 4, 1], &[0, -4, -1]])), [2, 12]);
        assert_eq!(lens(Axes::merged(&[2, 3], &[&[1, 2]])), [2, 3]);
        assert_eq!(lens(Axes::in_memory_order(&[2, 3], &[&[1, 2]])), [6]);
        assert_eq!(lens(Axes::merged(&[2, 0, 3], &[&[1, 5, 9]])), [0]);
        assert_eq!(Axes::merged(&[], &[&[]]).len(), 1);
    }

    #[test]
    fn a_walk_from_any_start_visits_positions_in_row_major_order() {
        let axes = Axes::merged(&[2, 3, 4], &[&[12, 4, 1], &[1, -2, 100]]);
        for start in 0..24 {
            let mut walk = axes.walk(start as usize);
            for flat in start..24 {
                assert_eq!(walk.offsets(), [flat, flat / 12 - 2 * (flat / 4 % 3) + 100 * (flat % 4)]);
                walk.advance();
            }
        }
    }
}
