//! The ways to turn a function of elements into a [`Loop`](super::Loop), whose contract they all share:
//! `plain` is small and compiled once, while the others are compiled for every instruction set.

use super::LoopInput;
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::simd::math::Pair;
use crate::backend::cpu::simd::{MAX_LANES, Vector};
use pulp::Simd;
use std::mem::MaybeUninit;

/// The elements that `blocked` handles at once.
const BLOCK: usize = MAX_LANES;

/// Space for copies of a scalar.
#[repr(align(64))]
struct Room<T>([MaybeUninit<T>; 4 * BLOCK]);

impl<T> Room<T> {
    #[inline(always)]
    const fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; 4 * BLOCK])
    }
}

/// Moves along an array, or stays on copies of a scalar, so that one loop serves both.
struct Cursor<T> {
    at: *const T,
    step: usize,
}

impl<T: Copy> Cursor<T> {
    /// # Safety
    /// A scalar source is readable.
    #[inline(always)]
    unsafe fn new(source: LoopInput, room: &mut Room<T>, copies: usize) -> Self {
        if size_of::<T>() == 0 {
            return Self { at: std::ptr::dangling(), step: 0 };
        }
        if !source.scalar {
            return Self { at: source.address.cast(), step: 1 };
        }
        // SAFETY: the caller's promise.
        let value = MaybeUninit::new(unsafe { source.address.cast::<T>().read() });
        for copy in &mut room.0[..copies] {
            *copy = value;
        }
        Self { at: room.0.as_ptr().cast(), step: 0 }
    }

    /// Gives the address of the next `len` elements and moves past them.
    #[inline(always)]
    fn take(&mut self, len: usize) -> *const T {
        let at = self.at;
        self.at = at.wrapping_add(self.step * len);
        at
    }
}

/// One element at a time. A source that the function does not read has the type `()`.
#[inline(always)]
pub(super) unsafe fn run_plain<A: Copy, B: Copy, C: Copy, R: Copy>(
    out: Address,
    sources: &[LoopInput; 3],
    len: usize,
    mut function: impl FnMut(A, B, C) -> R,
) {
    let (mut out, mut scalars) = (out.cast::<R>(), [0; 3]);
    // SAFETY: every access is within the first `len` elements of an array, or the copy of a scalar.
    unsafe {
        let sizes = const { [size_of::<A>(), size_of::<B>(), size_of::<C>()] };
        let [(mut a, a_step), (mut b, b_step), (mut c, c_step)] = byte_steps(sources, sizes, &mut scalars);
        let mut left = len;
        while left != 0 {
            *out = function(*a.cast(), *b.cast(), *c.cast());
            (a, b, c) = (a.wrapping_add(a_step), b.wrapping_add(b_step), c.wrapping_add(c_step));
            (out, left) = (out.wrapping_add(1), left.wrapping_sub(1));
        }
    }
}

/// The start of each source and the bytes between its elements. Scalars are copied, as the output may replace them.
/// Keeping this out of line stops the compiler from making several versions of each of the many plain loops.
#[inline(never)]
unsafe fn byte_steps(sources: &[LoopInput; 3], sizes: [usize; 3], scalars: &mut [u64; 3]) -> [(*const u8, usize); 3] {
    let scalars = scalars.as_mut_ptr();
    std::array::from_fn(|index| {
        let (source, size, copy) = (sources[index], sizes[index], scalars.wrapping_add(index).cast::<u8>());
        if size != 0 && !source.scalar {
            return (source.address.0.cast_const(), size);
        }
        if size != 0 {
            // SAFETY: the scalar is readable, and no larger than a `u64`.
            unsafe { copy.copy_from_nonoverlapping(source.address.0, size) };
        }
        (copy.cast_const(), 0)
    })
}

/// A block of elements at a time. Reading a whole block before writing it lets the compiler use vectors even though
/// the output may be a source.
#[inline(always)]
pub(super) unsafe fn run_blocked<A: Copy, B: Copy, C: Copy, R: Copy + Default>(
    out: Address,
    sources: &[LoopInput; 3],
    len: usize,
    function: impl Fn(A, B, C) -> R,
) {
    let (out, mut rooms) = (out.cast::<R>(), (Room::new(), Room::new(), Room::new()));
    // SAFETY: every access is within the first `len` elements of an array, or the copies of a scalar.
    unsafe {
        let mut a = Cursor::<A>::new(sources[0], &mut rooms.0, BLOCK);
        let mut b = Cursor::<B>::new(sources[1], &mut rooms.1, BLOCK);
        let mut c = Cursor::<C>::new(sources[2], &mut rooms.2, BLOCK);
        for block in 0..len / BLOCK {
            let (a, b, c) = (a.take(BLOCK), b.take(BLOCK), c.take(BLOCK));
            let mut results = [R::default(); BLOCK];
            for (index, result) in results.iter_mut().enumerate() {
                *result = function(*a.add(index), *b.add(index), *c.add(index));
            }
            out.add(block * BLOCK).cast::<[R; BLOCK]>().write(results);
        }
        // If it saw the indices, the compiler would vectorise this short loop too, in every copy of it.
        for index in (0..len % BLOCK).map(std::hint::black_box) {
            let result = function(*a.at.add(index), *b.at.add(index), *c.at.add(index));
            out.add(len / BLOCK * BLOCK + index).write(result);
        }
    }
}

/// `UNROLL` vectors of `f32` at a time, at most four, from the first `ARITY` sources.
#[inline(always)]
pub(super) unsafe fn run_vectors<S: Simd, const ARITY: usize, const UNROLL: usize>(
    simd: S,
    out: Address,
    sources: &[LoopInput; 3],
    len: usize,
    function: impl Fn([Vector<S>; ARITY]) -> Vector<S>,
) {
    let (lanes, span) = (Vector::<S>::LANES, UNROLL * Vector::<S>::LANES);
    let (mut out, mut left) = (out.cast::<f32>(), len);
    let mut rooms = [const { Room::<f32>::new() }; ARITY];
    let mut cursors = [const { Cursor { at: std::ptr::null(), step: 0 } }; ARITY];
    let mut operands = [Vector::splat(simd, 0.0); ARITY];
    // SAFETY: every access is within the first `len` elements of an array, or the copies of a scalar.
    unsafe {
        for (source, room) in rooms.iter_mut().enumerate() {
            cursors[source] = Cursor::new(sources[source], room, span);
        }
        while left >= span {
            for vector in 0..UNROLL {
                for (operand, cursor) in operands.iter_mut().zip(&cursors) {
                    *operand = Vector::load(simd, cursor.at.add(vector * lanes));
                }
                function(operands).store(out.add(vector * lanes));
            }
            for cursor in &mut cursors {
                cursor.take(span);
            }
            (out, left) = (out.add(span), left - span);
        }
        while left > 0 {
            let count = left.min(lanes);
            for (operand, cursor) in operands.iter_mut().zip(&mut cursors) {
                *operand = Vector::load_first(simd, cursor.take(count), count);
            }
            function(operands).store_first(out, count);
            (out, left) = (out.add(count), left - count);
        }
    }
}

/// The arguments of [`run_interleaved`]. They are not `Copy`, so the closure that takes them is `FnOnce` itself. Any
/// other is called through a shim, which the compiler does not inline into the instruction set when it is this long.
pub(super) struct Tile {
    pub out: Address,
    pub source: LoopInput,
    pub len: usize,
}

/// A long function of one `f32`, on four vectors at once as far as they fit.
#[inline(always)]
pub(super) unsafe fn run_interleaved<S: Simd>(
    simd: S,
    Tile { out, source, len }: Tile,
    of_four: impl Fn(Pair<Pair<Vector<S>>>) -> Pair<Pair<Vector<S>>>,
    of_one: impl Fn(Vector<S>) -> Vector<S>,
) {
    let (lanes, mut room) = (Vector::<S>::LANES, Room::new());
    let (mut out, mut left) = (out.cast::<f32>(), len);
    // SAFETY: every access is within the first `len` elements of an array, or the copies of a scalar.
    unsafe {
        let mut cursor = Cursor::new(source, &mut room, 4 * lanes);
        while left >= 4 * lanes {
            let at = cursor.take(4 * lanes);
            let first = Pair(Vector::load(simd, at), Vector::load(simd, at.add(lanes)));
            let second = Pair(Vector::load(simd, at.add(2 * lanes)), Vector::load(simd, at.add(3 * lanes)));
            let Pair(first, second) = of_four(Pair(first, second));
            first.0.store(out);
            first.1.store(out.add(lanes));
            second.0.store(out.add(2 * lanes));
            second.1.store(out.add(3 * lanes));
            (out, left) = (out.add(4 * lanes), left - 4 * lanes);
        }
        while left > 0 {
            let count = left.min(lanes);
            of_one(Vector::load_first(simd, cursor.take(count), count)).store_first(out, count);
            (out, left) = (out.add(count), left - count);
        }
    }
}

/// The loop of a closure of three elements.
macro_rules! plain {
    ($function:expr) => {
        (|_, out, sources, len| {
            // SAFETY: the contract of `Loop`.
            unsafe { $crate::backend::cpu::loops::drivers::run_plain(out, sources, len, $function) };
            true
        }) as $crate::backend::cpu::loops::Loop
    };
}

/// The loop of a closure of three elements that is simple enough for the compiler to vectorise.
macro_rules! blocked {
    ($function:expr) => {
        (|level, out, sources, len| {
            use $crate::backend::cpu::{loops::drivers::run_blocked, simd::vectorize};
            // SAFETY: the contract of `Loop`.
            unsafe { vectorize!(level, |_simd| run_blocked(out, sources, len, $function)) };
            true
        }) as $crate::backend::cpu::loops::Loop
    };
}

/// The loop of an expression of vectors, unrolled `$unroll` times.
macro_rules! vectors {
    ($unroll:literal, |$($operand:ident),+| $body:expr) => {
        (|level, out, sources, len| {
            use $crate::backend::cpu::{loops::drivers::run_vectors, simd::vectorize};
            const ARITY: usize = [$(stringify!($operand)),+].len();
            // SAFETY: the contract of `Loop`.
            unsafe {
                vectorize!(level, |simd| {
                    run_vectors::<_, ARITY, $unroll>(simd, out, sources, len, #[inline(always)] |[$($operand),+]| $body)
                })
            };
            true
        }) as $crate::backend::cpu::loops::Loop
    };
}

/// The loop of a function of [`Lanes`](crate::backend::cpu::simd::math::Lanes).
macro_rules! interleaved {
    ($function:path) => {
        (|level, out, sources, len| {
            use $crate::backend::cpu::loops::drivers::{Tile, run_interleaved};
            use $crate::backend::cpu::simd::vectorize;
            let tile = Tile { out, source: sources[0], len };
            // SAFETY: the contract of `Loop`.
            unsafe {
                vectorize!(level, |simd| {
                    run_interleaved(
                        simd,
                        tile,
                        #[inline(always)]
                        |x| $function(x),
                        #[inline(always)]
                        |x| $function(x),
                    )
                })
            };
            true
        }) as $crate::backend::cpu::loops::Loop
    };
}

pub(super) use {blocked, interleaved, plain, vectors};
