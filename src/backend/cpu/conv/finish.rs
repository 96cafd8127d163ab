//! The end of a convolution's epilogue, after the bias.

use crate::backend::cpu::kernel::{Address, Epilogue};
use crate::backend::cpu::simd::Vector;
use pulp::Simd;

#[derive(Clone, Copy)]
pub(super) struct Finish {
    /// The means, the scales and the shifts.
    pub norm: Option<[Address; 3]>,
    /// Laid out like the target.
    pub addend: Option<Address>,
    /// Those of a ReLU, whose upper one may be infinite.
    pub bounds: Option<[f32; 2]>,
}

impl Finish {
    pub const NONE: Self = Self { norm: None, addend: None, bounds: None };

    /// `vectors` are those that follow the bias.
    pub fn new(epilogue: Epilogue, vectors: &[Address], addend: Option<Address>) -> Self {
        let norm = epilogue.norm.then(|| [vectors[0], vectors[1], vectors[2]]);
        Self {
            norm,
            addend,
            bounds: epilogue.relu.then(|| [0.0, epilogue.ceiling.map_or(f32::INFINITY, f32::from_bits)]),
        }
    }

    /// For the part of the target that starts at a channel, so many elements on.
    #[inline(always)]
    pub fn skip(self, channel: usize, elements: isize) -> Self {
        let norm = self.norm.map(|vectors| vectors.map(|start| start.offset(4 * channel as isize)));
        Self { norm, addend: self.addend.map(|start| start.offset(4 * elements)), ..self }
    }

    /// The same for a vector of channels, of which so many exist.
    ///
    /// # Safety
    /// The norm has them.
    #[inline(always)]
    pub unsafe fn of_channels<S: Simd>(self, simd: S, first: usize, len: usize) -> Lanes<S> {
        let mut lanes = Lanes { finish: self, norm: [Vector::splat(simd, 0.0); 3], len };
        if let Some(norm) = self.norm {
            for (vector, start) in lanes.norm.iter_mut().zip(norm) {
                // SAFETY: the caller's promise.
                *vector = unsafe { Vector::load_up_to(simd, start.cast::<f32>().add(first), len) };
            }
        }
        lanes
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd> {
    finish: Finish,
    norm: [Vector<S>; 3],
    len: usize,
}

impl<S: Simd> Lanes<S> {
    /// Finishes and stores the first `count` sums, or all. Their pixels are `step` apart, from `first` on.
    ///
    /// # Safety
    /// The target and the addend have these channels there.
    #[inline(always)]
    pub unsafe fn store<const PIXELS: usize>(
        &self,
        mut sums: [Vector<S>; PIXELS],
        count: usize,
        target: Address,
        [first, step]: [isize; 2],
    ) {
        let Finish { norm, addend, bounds } = self.finish;
        let place = |start: Address, pixel: usize| start.cast::<f32>().wrapping_offset(first + pixel as isize * step);
        if norm.is_some() {
            for sum in &mut sums {
                *sum = normalized(*sum, self.norm);
            }
        }
        if let Some(addend) = addend {
            for (pixel, sum) in sums.iter_mut().enumerate() {
                if pixel < count {
                    // SAFETY: the caller's promise.
                    *sum = *sum + unsafe { Vector::load_up_to(sum.simd, place(addend, pixel), self.len) };
                }
            }
        }
        if let Some(bounds) = bounds {
            for sum in &mut sums {
                *sum = bounded(*sum, bounds);
            }
        }
        for (pixel, sum) in sums.iter().enumerate() {
            if pixel < count {
                // SAFETY: the caller's promise.
                unsafe { sum.store_up_to(place(target, pixel), self.len) };
            }
        }
    }
}

/// It rounds three times, as eager code does.
#[inline(always)]
pub(super) fn normalized<S: Simd>(sum: Vector<S>, [mean, scale, shift]: [Vector<S>; 3]) -> Vector<S> {
    (sum - mean) * scale + shift
}

#[inline(always)]
pub(super) fn bounded<S: Simd>(sum: Vector<S>, [low, high]: [f32; 2]) -> Vector<S> {
    sum.at_least(sum.constant(low)).at_most(sum.constant(high))
}
