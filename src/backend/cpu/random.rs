//! Uniform random numbers from the counter-based generator Threefry-2x32-20 (Salmon et al., 2011). Each element
//! depends only on the state, the stream and its own index, so every level and thread count gives the same bits.

use super::kernel::{Address, Kernel, Operand};
use super::simd::{Level, vectorize};
use super::threads;
use crate::error::Result;
use std::ops::Range;

/// The input is four contiguous `U32`: the low and high words of a seed, then those of an offset. The output is
/// `F32` in `0..1`.
pub(crate) fn uniform(level: Level, stream: u64, _: Operand, output: Operand) -> impl Kernel + use<> {
    Uniform { level, stream, len: output.len() }
}

/// Fills `out` with the elements at these positions of what [`uniform`] gives for a seed and an offset.
pub(crate) fn uniform_runs([seed, offset]: [u64; 2], runs: impl Iterator<Item = Range<usize>>, out: &mut Vec<f32>) {
    let key = threefry([seed as u32, (seed >> 32) as u32], offset);
    runs.for_each(|run| out.extend(run.map(|index| unit(threefry(key, index as u64 / 2)[index % 2]))));
}

/// What the elements of one draw follow from.
#[derive(Clone, Copy)]
pub(super) struct Key([u32; 2]);

impl Key {
    /// # Safety
    /// `state` is four contiguous words.
    pub unsafe fn read(state: Address, stream: u64) -> Self {
        // SAFETY: the caller's promise.
        let [seed_low, seed_high, low, high] = unsafe { *state.cast::<[u32; 4]>() };
        Self(threefry([seed_low, seed_high], (u64::from(high) << 32 | u64::from(low)).wrapping_add(stream)))
    }
}

/// Writes the elements at these positions of a draw. They come in pairs, so it may write one more on either side.
///
/// # Safety
/// Those elements are writable.
#[inline(always)]
pub(super) unsafe fn fill_run(out: *mut f32, Key(key): Key, run: Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe { fill(out.wrapping_sub(run.start).cast(), key, run.start / 2..run.end.div_ceil(2)) }
}

struct Uniform {
    level: Level,
    stream: u64,
    len: usize,
}

impl Kernel for Uniform {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        // SAFETY: the input is a state.
        let Key(key) = unsafe { Key::read(inputs[0], self.stream) };
        let (pairs, tasks) = (self.len / 2, threads::tasks_for(self.len, 1 << 13));
        threads::run(tasks, &|task| {
            let (out, part) = (outputs[0].cast(), threads::share(pairs, task, tasks));
            // SAFETY: the pairs are within the output, and no other task has them.
            unsafe { vectorize!(self.level, |_simd| fill(out, key, part)) }
        });
        if self.len % 2 == 1 {
            // SAFETY: this is the last element.
            unsafe { outputs[0].cast::<f32>().add(self.len - 1).write(unit(threefry(key, pairs as u64)[0])) };
        }
        Ok(())
    }
}

/// The compiler vectorises this loop.
#[inline(always)]
unsafe fn fill(out: *mut [f32; 2], key: [u32; 2], pairs: Range<usize>) {
    for pair in pairs {
        let [first, second] = threefry(key, pair as u64);
        // SAFETY: the caller's promise that the pair is writable.
        unsafe { out.wrapping_add(pair).write([unit(first), unit(second)]) };
    }
}

#[inline(always)]
fn unit(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}

#[inline(always)]
fn threefry(key: [u32; 2], counter: u64) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    const PARITY: u32 = 0x1bd1_1bda;
    let keys = [key[0], key[1], key[0] ^ key[1] ^ PARITY];
    let (mut a, mut b) = ((counter as u32).wrapping_add(keys[0]), ((counter >> 32) as u32).wrapping_add(keys[1]));
    for injection in 1..6 {
        for rotation in ROTATIONS[(injection - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        a = a.wrapping_add(keys[injection % 3]);
        b = b.wrapping_add(keys[(injection + 1) % 3].wrapping_add(injection as u32));
    }
    [a, b]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::samples::Sample;
    use crate::dtype::DType;

    #[test]
    fn threefry_gives_the_known_answers_of_random123() {
        assert_eq!(threefry([0, 0], 0), [0x6b20_0159, 0x99ba_4efe]);
        assert_eq!(threefry([u32::MAX; 2], u64::MAX), [0x1cb9_96fc, 0xbb00_2be7]);
        assert_eq!(threefry([0x1319_8a2e, 0x0370_7344], 0x85a3_08d3_243f_6a88), [0xc492_3a9c, 0x483d_f7a0]);
    }

    #[test]
    fn each_element_comes_from_its_own_counter_at_every_level_and_length() {
        let state = Sample::blank(DType::U32, &[4]).filled(|word| [7, 9, u32::MAX, 2][word].into());
        let key = threefry([7, 9], 3 << 32 | 4);
        for len in [0, 1, 2, 33, 20_001] {
            let element = |index: usize| f64::from(threefry(key, index as u64 / 2)[index % 2] >> 8) * 2f64.powi(-24);
            let expected: Vec<_> = (0..len).map(element).collect();
            for level in Level::available() {
                let out = Sample::blank(DType::F32, &[len]);
                out.compute(&[&state], |inputs, out| uniform(level, 5, inputs[0], out)).unwrap();
                out.assert_close(&expected, 0.0, level.name());
            }
        }
    }
}
