//! Products against plain `f64` loops, at every level, for many sizes and layouts.

use super::*;
use crate::backend::cpu::simd::Float;
use crate::dtype::Element;

/// How an array lies in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    RowMajor,
    /// The last two axes are swapped.
    Transposed,
    /// Rows are contiguous, with gaps between them.
    Padded,
    /// Every axis runs backwards, over every second element.
    Reversed,
    /// Row-major, but this axis, counted from the end, has stride 0.
    Broadcast(usize),
}

/// A strided array whose gaps hold a filler.
pub(crate) struct Array<T = f32> {
    pub data: Vec<T>,
    first: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl<T: Element> Array<T> {
    pub fn new(shape: &[usize], layout: Layout, filler: T, mut element: impl FnMut() -> T) -> Self {
        let rank = shape.len();
        let mut order: Vec<_> = (0..rank).rev().collect();
        if let Layout::Transposed = layout {
            order.swap(0, 1);
        }
        let (mut strides, mut len) = (vec![0; rank], if let Layout::Reversed = layout { 2 } else { 1 });
        for axis in order.into_iter().filter(|axis| !matches!(layout, Layout::Broadcast(back) if axis + back == rank)) {
            strides[axis] = if let Layout::Reversed = layout { -(len as isize) } else { len as isize };
            len *= shape[axis] + if let Layout::Padded = layout { 3 } else { 0 };
        }
        let first = if let Layout::Reversed = layout { len.saturating_sub(1) } else { 0 };
        let mut array = Self { data: vec![filler; len], first, shape: shape.to_vec(), strides };
        (0..shape.iter().product()).for_each(|index| array.set(index, element()));
        array
    }

    fn position(&self, mut index: usize) -> usize {
        let mut position = self.first as isize;
        for (len, stride) in self.shape.iter().zip(&self.strides).rev() {
            (position, index) = (position + (index % len) as isize * stride, index / len);
        }
        position as usize
    }

    /// Sets the element with this row-major index.
    pub fn set(&mut self, index: usize, element: T) {
        let position = self.position(index);
        self.data[position] = element;
    }

    /// The elements in row-major order.
    pub fn to_vec(&self) -> Vec<T> {
        (0..self.operand().len()).map(|index| self.data[self.position(index)]).collect()
    }

    pub fn operand(&self) -> Operand<'_> {
        Operand { dtype: T::DTYPE, shape: &self.shape, strides: &self.strides }
    }

    pub fn address(&self) -> Address {
        Address::of(self.data.as_ptr().wrapping_add(self.first))
    }

    pub fn address_mut(&mut self) -> Address {
        Address::of(self.data.as_mut_ptr().wrapping_add(self.first))
    }
}

fn bits(seed: u64) -> impl FnMut() -> i64 {
    let mut state = seed;
    move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state as i64
    }
}

impl Array {
    /// Elements between -1 and 1, with NaN in the gaps.
    pub fn random(shape: &[usize], layout: Layout, seed: u64) -> Self {
        let mut bits = bits(seed);
        Self::new(shape, layout, f32::NAN, || bits() as f32 / i64::MAX as f32)
    }

    pub fn to_f64(&self) -> Vec<f64> {
        self.to_vec().into_iter().map(f64::from).collect()
    }
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{case:?}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let same = actual == expected || (actual.is_nan() && expected.is_nan());
        assert!(
            same || (actual - expected).abs() <= tolerance,
            "{case:?}: element {index} is {actual}, not {expected}"
        );
    }
}

fn reference<T: Copy + Num>(a: &[T], b: &[T], products: usize, [m, k, n]: [usize; 3]) -> Vec<T> {
    let element = |index: usize| {
        let (row, column) = (index / n, index % n);
        (0..k).fold(T::zero(), |sum, term| sum + a[row * k + term] * b[(row / m * k + term) * n + column])
    };
    (0..products * m * n).map(element).collect()
}

fn multiply<T: Element>(level: Level, a: &Array<T>, b: &Array<T>, shape: &[usize], filler: T) -> Array<T> {
    let mut out = Array::new(shape, Layout::RowMajor, filler, || filler);
    let gemm = prepare(level, Epilogue::NONE, &[a.operand(), b.operand()], out.operand());
    // SAFETY: the addresses are those of the operands.
    unsafe { gemm.run(&[a.address(), b.address()], &[out.address_mut()]) }.unwrap();
    out
}

fn check(batch: &[usize], [m, k, n]: [usize; 3], layouts: [Layout; 2]) {
    let shape = |rows, columns| [batch, &[rows, columns]].concat();
    let (a, b) = (Array::random(&shape(m, k), layouts[0], 1), Array::random(&shape(k, n), layouts[1], 2));
    let expected = reference(&a.to_f64(), &b.to_f64(), batch.iter().product(), [m, k, n]);
    for level in Level::available() {
        let actual = multiply(level, &a, &b, &shape(m, n), f32::NAN).to_f64();
        assert_close(&actual, &expected, 1e-6 * (k + 1) as f64, (level.name(), batch, [m, k, n], layouts));
    }
}

const LAYOUTS: [Layout; 6] = {
    use Layout::*;
    [RowMajor, Transposed, Padded, Reversed, Broadcast(1), Broadcast(2)]
};

/// Sizes that cross the edges of blocks, or that threads split by rows, by columns or by terms.
const LARGE: [[usize; 3]; 7] =
    [[140, 530, 270], [300, 20, 70], [20, 600, 333], [1, 4200, 130], [3, 70, 4500], [30, 3000, 20], [131, 3, 2100]];

#[test]
fn every_tile_size_is_right() {
    for m in 0..=14 {
        for n in [0, 1, 4, 7, 8, 16, 17, 32, 41, 48, 63, 64, 65] {
            for k in [0, 1, 5, 16, 35] {
                check(&[], [m, k, n], [Layout::RowMajor, Layout::RowMajor]);
                check(&[], [m, k, n], [Layout::RowMajor, Layout::Transposed]);
            }
        }
    }
}

#[test]
fn operands_may_have_any_strides() {
    for layouts in LAYOUTS.into_iter().flat_map(|a| LAYOUTS.map(|b| [a, b])) {
        for sizes in [[1, 1, 1], [2, 3, 2], [1, 40, 33], [33, 40, 1], [19, 70, 85]] {
            check(&[], sizes, layouts);
        }
        check(&[], [1, 1030, 270], layouts);
    }
}

#[test]
fn large_products_are_right_in_each_training_form() {
    use Layout::*;
    for sizes in LARGE {
        for layouts in [[RowMajor, Transposed], [RowMajor, RowMajor], [Transposed, RowMajor]] {
            check(&[], sizes, layouts);
        }
    }
}

#[test]
fn batch_axes_may_broadcast_or_be_empty() {
    use Layout::*;
    let layouts = [[RowMajor, Transposed], [RowMajor, Broadcast(3)], [Padded, Broadcast(3)], [Broadcast(4), Reversed]];
    for layouts in layouts {
        for batch in [&[0, 2][..], &[1, 1], &[3, 1], &[2, 3], &[2, 1, 3]] {
            for sizes in [[2, 2, 2], [1, 9, 20], [7, 0, 20], [40, 50, 70]] {
                check(batch, sizes, layouts);
            }
        }
        check(&[7, 1001], [2, 2, 2], layouts);
    }
}

#[test]
fn the_epilogue_reaches_each_element_once_with_and_without_packing() {
    for [m, k, n] in [[0, 3, 4], [2, 0, 5], [1, 1, 1], [1, 64, 8], [9, 33, 70]].into_iter().chain(LARGE) {
        let (a, b) = (Array::random(&[m, k], Layout::RowMajor, 1), Array::random(&[k, n], Layout::Transposed, 2));
        let (bias, mut addend) =
            (Array::random(&[n], Layout::RowMajor, 3), Array::random(&[m, n], Layout::RowMajor, 4));
        addend.data.iter_mut().take(1).for_each(|element| *element = f32::NAN);
        let sums = reference(&a.to_f64(), &b.to_f64(), 1, [m, k, n]);
        for flags in [0b001, 0b010, 0b100, 0b111] {
            let epilogue =
                Epilogue { bias: flags & 1 != 0, addend: flags & 2 != 0, relu: flags & 4 != 0, ..Epilogue::NONE };
            let finish = |(index, mut sum): (usize, f64)| {
                sum += if epilogue.bias { f64::from(bias.data[index % n]) } else { 0.0 };
                sum += if epilogue.addend { f64::from(addend.data[index]) } else { 0.0 };
                if epilogue.relu && sum < 0.0 { 0.0 } else { sum }
            };
            let expected: Vec<_> = sums.iter().copied().enumerate().map(finish).collect();
            let used = [(&a, true), (&b, true), (&bias, epilogue.bias), (&addend, epilogue.addend)];
            let used = used.into_iter().filter(|(_, used)| *used);
            let (operands, inputs): (Vec<_>, Vec<_>) =
                used.map(|(array, _)| (array.operand(), array.address())).unzip();
            for (level, packs) in Level::available().into_iter().flat_map(|level| [(level, false), (level, true)]) {
                let mut out = Array::random(&[m, n], Layout::RowMajor, 5);
                let (gemm, address) = (prepare(level, epilogue, &operands, out.operand()), out.address_mut());
                // SAFETY: the addresses are those of the operands.
                unsafe {
                    let packed = packs.then(|| pack(level, b.operand(), b.address()).unwrap());
                    gemm.run_with(&inputs, &[address], packed.as_ref().map(|packed| (packed, 0))).unwrap();
                }
                let case = (level.name(), [m, k, n], epilogue, packs);
                assert_close(&out.to_f64(), &expected, 1e-6 * (k + 1) as f64, case);
            }
        }
    }
}

#[test]
fn long_sums_keep_their_precision() {
    let k = 1 << 20;
    for (m, layout) in [(1, Layout::Transposed), (4, Layout::RowMajor)] {
        let (a, b) = (Array::new(&[m, k], Layout::RowMajor, 0.0, || 0.1f32), Array::new(&[k, 2], layout, 0.0, || 1.0));
        for level in Level::available() {
            // One running sum would be off by a thousand.
            let actual = multiply(level, &a, &b, &[m, 2], f32::NAN).to_f64();
            assert_close(&actual, &vec![0.1 * k as f64; m * 2], 5.0, level.name());
        }
    }
}

#[test]
fn doubles_keep_their_precision_and_integers_wrap() {
    for [m, k, n] in [[2, 2, 2], [9, 0, 9], [0, 3, 3], [1, 7, 30], [37, 300, 70]] {
        for (level, layout) in Level::available().into_iter().flat_map(|level| LAYOUTS.map(|layout| (level, layout))) {
            let (a, b) = (Array::new(&[3, m, k], layout, 0, bits(1)), Array::new(&[3, k, n], layout, 0, bits(2)));
            let wrapping = |array: &Array<i64>| array.to_vec().into_iter().map(Wrapping).collect::<Vec<_>>();
            let expected = reference(&wrapping(&a), &wrapping(&b), 3, [m, k, n]);
            assert_eq!(wrapping(&multiply(level, &a, &b, &[3, m, n], 7)), expected);

            let mut bits = bits(3);
            let mut doubles = |shape: &[usize]| Array::new(shape, layout, f64::NAN, || bits() as f64 / i64::MAX as f64);
            let (a, b) = (doubles(&[3, m, k]), doubles(&[3, k, n]));
            let expected = reference(&a.to_vec(), &b.to_vec(), 3, [m, k, n]);
            assert_close(&multiply(level, &a, &b, &[3, m, n], f64::NAN).to_vec(), &expected, 1e-12, layout);
        }
    }
}

/// The operands hold small integers, so that every sum is exact in `f32` and is rounded once to the output's type.
fn check_types<A: Float, B: Float, C: Float>([m, k, n]: [usize; 3], layouts: [Layout; 2]) {
    fn integers<T: Float>(shape: &[usize], layout: Layout, seed: u64) -> Array<T> {
        let mut next = bits(seed);
        Array::new(shape, layout, T::narrow(f32::NAN), || T::narrow(((next() >> 40) % 9) as f32))
    }
    fn wide<T: Float>(array: &Array<T>) -> Vec<f32> {
        array.to_vec().into_iter().map(T::widen).collect()
    }
    let (a, b) = (integers::<A>(&[m, k], layouts[0], 1), integers::<B>(&[k, n], layouts[1], 2));
    let bias = integers::<f32>(&[n], Layout::RowMajor, 3);
    let sums = reference(&wide(&a), &wide(&b), 1, [m, k, n]).into_iter().zip(bias.data.iter().cycle());
    let expected = Vec::from_iter(sums.map(|(sum, bias)| C::narrow((sum + bias).max(0.0)).widen()));
    for level in Level::available() {
        // Narrower levels spell the instruction out.
        let has_pairs = [A::DTYPE, B::DTYPE] == [DType::BF16; 2] && (level.lanes() < 16 || pairs::are_faster(level));
        for (in_pairs, packs) in
            [(false, false), (false, true), (has_pairs, false), (has_pairs, true)][..2 << has_pairs as u8].to_vec()
        {
            let mut out = integers::<C>(&[m, n], Layout::RowMajor, 4);
            let epilogue = Epilogue { bias: true, relu: true, ..Epilogue::NONE };
            let gemm = Gemm {
                in_pairs,
                ..prepare(level, epilogue, &[a.operand(), b.operand(), bias.operand()], out.operand())
            };
            // SAFETY: the addresses are those of the operands.
            unsafe {
                let packed = packs.then(|| pack(level, b.operand(), b.address()).unwrap());
                let inputs = [a.address(), b.address(), bias.address()];
                gemm.run_with(&inputs, &[out.address_mut()], packed.as_ref().map(|packed| (packed, 0))).unwrap();
            }
            let case = (level.name(), [A::DTYPE, B::DTYPE, C::DTYPE], [m, k, n], layouts, in_pairs, packs);
            assert!(wide(&out) == expected, "{case:?}");
        }
    }
}

#[test]
fn half_precision_is_summed_in_f32_and_rounded_once() {
    use Layout::*;
    use half::{bf16, f16};
    let small = [[0, 3, 4], [2, 0, 5], [1, 1, 1], [1, 1100, 300], [2, 41, 19], [13, 35, 48], [29, 33, 70], [150, 7, 9]];
    for (sizes, layouts) in
        small.into_iter().flat_map(|sizes| LAYOUTS.map(|a| LAYOUTS.map(|b| (sizes, [a, b])))).flatten()
    {
        check_types::<bf16, bf16, bf16>(sizes, layouts);
    }
    for sizes in small.into_iter().chain(LARGE).chain([[1500, 3, 200], [100, 2700, 3]]) {
        for layouts in [[RowMajor, Transposed], [RowMajor, RowMajor], [Transposed, RowMajor]] {
            check_types::<bf16, bf16, bf16>(sizes, layouts);
            check_types::<f16, f16, f32>(sizes, layouts);
            check_types::<f32, bf16, f16>(sizes, layouts);
        }
    }
}
