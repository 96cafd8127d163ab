//! Quantised blocks as files have them, and how numbers are rounded to them.
//!
//! A quantised tensor is a matrix with a row for each position of its first axis; a vector is one row. Each row is a list of blocks,
//! and the last is padded. The layout of a block is GGUF's.

use super::DType;
use half::f16;

/// The elements in a block of each type that can be [encoded](encode).
pub(crate) const LEN: usize = 32;

/// The rows and columns of a quantised tensor.
pub(crate) fn matrix(shape: impl IntoIterator<Item = usize>) -> [usize; 2] {
    let mut sizes = shape.into_iter();
    match (sizes.next(), sizes.reduce(usize::saturating_mul)) {
        (Some(rows), Some(columns)) => [rows, columns],
        (len, _) => [1, len.unwrap_or(1)],
    }
}

impl DType {
    /// The bytes of a row of so many elements.
    pub(crate) const fn row_bytes(self, columns: usize) -> usize {
        columns.div_ceil(self.block_len()).saturating_mul(self.size())
    }

    /// The least and the greatest integer, if blocks of this type can be made. Those with an offset start at 0.
    pub(crate) const fn integers(self) -> Option<[i8; 2]> {
        match self {
            Self::Q8_0 => Some([-128, 127]),
            Self::Q4_0 => Some([-8, 7]),
            Self::Q4_1 => Some([0, 15]),
            Self::Q5_0 => Some([-16, 15]),
            Self::Q5_1 => Some([0, 31]),
            _ => None,
        }
    }
}

/// Each element is its integer times the scale, plus the offset if the type has one.
pub(crate) struct Block {
    pub scale: f16,
    pub offset: f16,
    pub integers: [i8; LEN],
}

/// The block of `dtype` that llama.cpp makes of at most [`LEN`] numbers, unless one is not finite or too large for an `f16` scale.
pub(crate) fn round(dtype: DType, numbers: &[f32]) -> Option<Block> {
    let [least, greatest] = dtype.integers()?.map(f32::from);
    let larger = |peak: f32, &next: &f32| if next.abs() > peak.abs() { next } else { peak };
    let (scale, offset) = match dtype {
        DType::Q8_0 => (numbers.iter().fold(0.0, larger).abs() / greatest, 0.0),
        DType::Q4_0 | DType::Q5_0 => (numbers.iter().fold(0.0, larger) / least, 0.0),
        _ => {
            let [low, high] = [f32::min, f32::max].map(|pick| numbers.iter().copied().reduce(pick).unwrap_or(0.0));
            ((high - low) / greatest, low)
        }
    };
    let (inverse, mut integers) = (Some(scale.recip()).filter(|inverse| inverse.is_finite()).unwrap_or(0.0), [0; LEN]);
    for (integer, number) in integers.iter_mut().zip(numbers) {
        let steps = (number - offset) * inverse;
        *integer = match dtype {
            DType::Q8_0 => (steps + 0.499_999_97f32.copysign(steps)) as i8,
            _ => ((steps + (0.5 - least)) as i8).min((greatest - least) as i8) + least as i8,
        };
    }
    let [scale, offset] = [scale, offset].map(f16::from_f32);
    let is_finite = scale.is_finite() && offset.is_finite() && numbers.iter().all(|number| number.is_finite());
    is_finite.then_some(Block { scale, offset, integers })
}

/// Writes the [`size`](DType::size) bytes of a block whose integers are in the type's range.
pub(crate) fn encode(dtype: DType, Block { scale, offset, integers }: &Block, bytes: &mut [u8]) {
    bytes[..2].copy_from_slice(&scale.to_le_bytes());
    if dtype == DType::Q8_0 {
        return bytes[2..].copy_from_slice(bytemuck::cast_slice(integers));
    }
    let [least, greatest] = dtype.integers().expect("the type can be encoded");
    if least == 0 {
        bytes[2..4].copy_from_slice(&offset.to_le_bytes());
    }
    let (unsigned, (head, nibbles)) =
        (integers.map(|integer| (integer - least) as u8), bytes.split_at_mut(dtype.size() - LEN / 2));
    for (position, byte) in nibbles.iter_mut().enumerate() {
        *byte = unsigned[position] & 15 | unsigned[position + LEN / 2] << 4;
    }
    if let Some(high) = head.last_chunk_mut().filter(|_| greatest - least > 15) {
        *high = unsigned.iter().rev().fold(0u32, |bits, &integer| bits << 1 | u32::from(integer >> 4)).to_le_bytes();
    }
}
