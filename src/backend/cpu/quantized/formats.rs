//! Each quantised type's blocks, as they are read from a [panel](super::panels): a vector at a time, with a lane for each row.

use super::panels::ROWS;
use crate::backend::cpu::simd::{Float, Vector};
use half::f16;
use pulp::Simd;

/// The elements of a [`Part`], and the words that hold them.
pub(super) const PART_LEN: usize = 32;
pub(super) const WORDS: usize = PART_LEN / 4;

const NIBBLES: u32 = 0x0f0f_0f0f;

/// Consecutive elements of some rows. Each is `scale * (integer - Format::ZERO) + offset`.
#[derive(Clone, Copy)]
pub(super) struct Part<S: Simd> {
    /// Each lane has the bits of four unsigned bytes.
    pub integers: [Vector<S>; WORDS],
    /// For the first and the second half.
    pub scales: [Vector<S>; 2],
    pub offset: Vector<S>,
}

/// One block of a panel, from one of its rows on.
#[derive(Clone, Copy)]
pub(super) struct Reader<S> {
    simd: S,
    halves: *const f16,
    words: *const f32,
}

impl<S: Simd> Reader<S> {
    /// # Safety
    /// A panel has a block of the format `F` at `block`, and a vector's worth of rows from `row` on.
    #[inline(always)]
    pub unsafe fn new<F: Format>(simd: S, block: *const u8, row: usize) -> Self {
        let halves = block.cast::<f16>();
        Self {
            simd,
            halves: halves.wrapping_add(row),
            words: halves.wrapping_add(F::HALVES * ROWS).cast::<f32>().wrapping_add(row),
        }
    }

    #[inline(always)]
    fn half(self, index: usize) -> Vector<S> {
        // SAFETY: the promise of `new`. A format reads only its own fields.
        unsafe { f16::load(self.simd, self.halves.add(index * ROWS)) }
    }

    #[inline(always)]
    fn word(self, index: usize) -> Vector<S> {
        // SAFETY: as in `half`.
        unsafe { Vector::load(self.simd, self.words.add(index * ROWS)) }
    }

    /// A part with one scale, whose integers `word` gives.
    #[inline(always)]
    fn part(self, scale: Vector<S>, offset: Option<Vector<S>>, word: impl Fn(usize) -> Vector<S>) -> Part<S> {
        let mut integers = [scale; WORDS];
        for (index, integers) in integers.iter_mut().enumerate() {
            *integers = word(index);
        }
        Part { integers, scales: [scale; 2], offset: offset.unwrap_or(scale.constant(0.0)) }
    }

    /// A word of the integers that the four words from `first` on hold: the low nibbles, and then the high ones.
    #[inline(always)]
    fn nibbles(self, first: usize, index: usize) -> Vector<S> {
        self.word(first + index % 4).shift_right(index as u32 / 4 * 4).and_bits(NIBBLES)
    }

    /// Bit `bit` of each byte of a word, as the fifth bit.
    #[inline(always)]
    fn fifth_bits(self, word: usize, bit: usize) -> Vector<S> {
        self.word(word).shift_right(bit as u32).shift_left(4).and_bits(0x1010_1010)
    }

    /// The scale and the offset of a part of `Q4_K` or `Q5_K`, whose 6-bit factors share three words.
    #[inline(always)]
    fn six_bit_factors(self, part: usize) -> (Vector<S>, Option<Vector<S>>) {
        let shift = part as u32 % 4 * 8;
        let (scale, offset, rest) =
            (self.word(0).shift_right(shift), self.word(1).shift_right(shift), self.word(2).shift_right(shift));
        let (scale, offset) = match part {
            ..4 => (scale.and_bits(63), offset.and_bits(63)),
            _ => (
                scale.shift_right(2).and_bits(48).xor(rest.and_bits(15)),
                offset.shift_right(2).and_bits(48).xor(rest.shift_right(4).and_bits(15)),
            ),
        };
        (self.half(0) * small_integers(scale, 0), Some(-(self.half(1) * small_integers(offset, 0))))
    }
}

/// Lanes whose bits are integers below 2^23, less `zero`.
#[inline(always)]
pub(super) fn small_integers<S: Simd>(bits: Vector<S>, zero: i32) -> Vector<S> {
    const UNIT: f32 = (1 << 23) as f32;
    bits.add_bits(UNIT.to_bits()) - bits.constant(UNIT + zero as f32)
}

pub(super) trait Format {
    /// The `f16`s and the 32-bit words in one row's block.
    const HALVES: usize;
    const BLOCK_WORDS: usize;
    const PARTS: usize;
    const BITS: u32;
    const ZERO: i32;
    const HAS_OFFSET: bool = Self::ZERO == 0;
    const HAS_TWO_SCALES: bool = Self::BITS == 6;
    /// The bytes of a panel's block.
    const BYTES: usize = ROWS * (2 * Self::HALVES + 4 * Self::BLOCK_WORDS);

    fn part<S: Simd>(block: Reader<S>, part: usize) -> Part<S>;
}

macro_rules! formats {
    ($($name:ident: $halves:literal + $words:literal, $parts:literal x $bits:literal - $zero:literal, |$block:ident, $part:pat_param| $body:expr;)*) => {$(
        #[allow(non_camel_case_types, reason = "GGUF names them so")]
        pub(super) struct $name;

        impl Format for $name {
            const HALVES: usize = $halves;
            const BLOCK_WORDS: usize = $words;
            const PARTS: usize = $parts;
            const BITS: u32 = $bits;
            const ZERO: i32 = $zero;

            #[inline(always)]
            fn part<S: Simd>($block: Reader<S>, $part: usize) -> Part<S> {
                $body
            }
        }
    )*};
}

// Each has its halves and words, and its parts of integers with so many bits, less a zero.
formats! {
    Q8_0: 1 + 8, 1 x 8 - 128, |b, _| b.part(b.half(0), None, #[inline(always)] |at| b.word(at));
    Q4_0: 1 + 4, 1 x 4 - 8, |b, _| b.part(b.half(0), None, #[inline(always)] |at| b.nibbles(0, at));
    Q4_1: 2 + 4, 1 x 4 - 0, |b, _| b.part(b.half(0), Some(b.half(1)), #[inline(always)] |at| b.nibbles(0, at));
    Q5_0: 1 + 5, 1 x 5 - 16, |b, _| b.part(b.half(0), None, #[inline(always)] |at| b.nibbles(1, at).xor(b.fifth_bits(0, at)));
    Q5_1: 2 + 5, 1 x 5 - 0, |b, _| {
        b.part(b.half(0), Some(b.half(1)), #[inline(always)] |at| b.nibbles(1, at).xor(b.fifth_bits(0, at)))
    };
    Q4_K: 2 + 35, 8 x 4 - 0, |b, part| {
        let ((scale, offset), shift) = (b.six_bit_factors(part), part as u32 % 2 * 4);
        b.part(scale, offset, #[inline(always)] |at| b.word(3 + part / 2 * WORDS + at).shift_right(shift).and_bits(NIBBLES))
    };
    Q5_K: 2 + 43, 8 x 5 - 0, |b, part| {
        let ((scale, offset), shift) = (b.six_bit_factors(part), part as u32 % 2 * 4);
        b.part(scale, offset, #[inline(always)] |at| {
            b.word(11 + part / 2 * WORDS + at).shift_right(shift).and_bits(NIBBLES).xor(b.fifth_bits(3 + at, part))
        })
    };
    Q6_K: 1 + 52, 8 x 6 - 32, |b, part| {
        let (low, high, turn) = ((part / 4 * 2 + part % 2) * WORDS, 32 + part / 4 * WORDS, part as u32 % 4);
        // The factors are signed bytes.
        let factors = b.word(48 + part / 2).shift_right(turn % 2 * 16).xor(b.half(0).constant(f32::from_bits(0x8080)));
        let first = b.half(0) * small_integers(factors.and_bits(255), 128);
        let second = b.half(0) * small_integers(factors.shift_right(8).and_bits(255), 128);
        let part = b.part(first, None, #[inline(always)] |at| {
            let high = b.word(high + at).shift_right(2 * turn).shift_left(4).and_bits(0x3030_3030);
            b.word(low + at).shift_right(turn / 2 * 4).and_bits(NIBBLES).xor(high)
        });
        Part { scales: [first, second], ..part }
    };
}

/// Evaluates `$body` with `$F` naming the [`Format`] of `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $F:ident => $body:expr) => {{
        use $crate::backend::cpu::quantized::formats as f;
        $crate::dtype::with_element!(@some $dtype, $F, $body,
            Q8_0 f::Q8_0, Q4_0 f::Q4_0, Q4_1 f::Q4_1, Q5_0 f::Q5_0, Q5_1 f::Q5_1, Q4_K f::Q4_K, Q5_K f::Q5_K, Q6_K f::Q6_K)
    }};
}

pub(super) use with_format;
