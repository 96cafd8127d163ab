//! Scrambles weights so that a few operations of the graph itself can undo it, given the secret. Along each of its first two axes, a
//! weight is rotated and its slices get signs. Both are exact.

use crate::dtype::DType;
use crate::ops::where_;
use crate::tensor::Tensor;

/// A prime, the product of two remainders of which fits an `i64`.
const PRIME: i64 = (1 << 31) - 1;

/// A number for each `i64`, which every word of the secret changes.
fn hashed(numbers: Tensor, secret: &Tensor) -> Tensor {
    let round = |x: Tensor, word: i64| {
        let x = (x + secret.select(0, word)) % PRIME;
        // The quotient keeps the rounds from being one polynomial.
        (&x * &x % PRIME + x.floor_divide(4093)) % PRIME
    };
    (0..4).fold(numbers, round)
}

/// Scrambles the weight of this number, or with `undoes` turns that back.
pub(super) fn scrambled(weight: &Tensor, number: usize, secret: &Tensor, undoes: bool) -> Tensor {
    let along = |x: Tensor, axis: usize| {
        let len = x.dim(axis);
        let hashes = hashed(x.counting(len + 1) + (2 * number + axis) as i64 * 1_000_003, &secret.to(x.device()));
        let (shift, are_odd) = (hashes.narrow(0, len, 1) % len, (hashes.narrow(0, 0, len).floor_divide(64) % 2).eq(1));
        let signs = where_(&are_odd, -1f32, 1f32).cast(x.dtype()).with_trailing_axes(x.rank() - axis - 1);
        let rotated = |x: &Tensor, by: Tensor| x.index_select(axis, &((x.counting(len) + by) % len));
        if undoes { rotated(&x, -shift + len) * signs } else { rotated(&(&x * signs), shift) }
    };
    let is_scrambled = weight.dtype().is_float() && weight.numel() > 0;
    (0..weight.rank().min(2)).filter(|_| is_scrambled).fold(weight.clone(), along)
}

pub(super) fn secret_tensor(secret: [u32; 4]) -> Tensor {
    Tensor::from_slice(&secret, [4]).cast(DType::I64)
}
