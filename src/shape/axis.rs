//! The ways in which users name axes, and their translation into positions.

use crate::error::{Result, ensure};
use smallvec::SmallVec;

/// Positions of axes.
pub(crate) type AxisList = SmallVec<[usize; 4]>;

/// An integer that names an axis. A negative one counts from the end.
pub trait Axis: Copy {
    /// The integer.
    #[doc(hidden)]
    fn index(self) -> i64;
}

/// One [`Axis`], or an array, slice or `Vec` of them.
pub trait Axes {
    /// The integers.
    #[doc(hidden)]
    fn indices(self) -> Vec<i64>;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Axis for $integer {
            fn index(self) -> i64 {
                (self as i128).min(i64::MAX.into()) as i64
            }
        }
    )*};
}

integers!(i32, i64, isize, usize);

impl<A: Axis> Axes for A {
    fn indices(self) -> Vec<i64> {
        vec![self.index()]
    }
}

impl<A: Axis> Axes for &[A] {
    fn indices(self) -> Vec<i64> {
        self.iter().map(|axis| axis.index()).collect()
    }
}

impl<A: Axis, const N: usize> Axes for [A; N] {
    fn indices(self) -> Vec<i64> {
        self[..].indices()
    }
}

impl<A: Axis, const N: usize> Axes for &[A; N] {
    fn indices(self) -> Vec<i64> {
        self[..].indices()
    }
}

impl<A: Axis> Axes for Vec<A> {
    fn indices(self) -> Vec<i64> {
        self[..].indices()
    }
}

impl<A: Axis> Axes for &Vec<A> {
    fn indices(self) -> Vec<i64> {
        self[..].indices()
    }
}

pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!(rank > 0, Shape, "axis {axis} does not exist: a tensor of rank 0 has no axes");
    ensure!(
        (-rank..rank).contains(&axis),
        Shape,
        "axis {axis} does not exist in a tensor of rank {rank}; use one from {} to {}",
        -rank,
        rank - 1
    );
    Ok(axis.rem_euclid(rank) as usize)
}

/// The positions in the order given. None may be named twice.
pub(crate) fn resolve_axes(axes: &[i64], rank: usize) -> Result<AxisList> {
    let mut positions = AxisList::new();
    for &axis in axes {
        let position = resolve_axis(axis, rank)?;
        ensure!(!positions.contains(&position), Shape, "the axes {axes:?} name axis {position} twice");
        positions.push(position);
    }
    Ok(positions)
}
