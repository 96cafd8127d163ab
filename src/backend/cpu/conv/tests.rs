use super::*;
use crate::dtype::DType;

pub(crate) const ROW_MAJOR: [usize; 4] = [0, 1, 2, 3];

/// An array of rank 4 with seeded contents.
#[derive(Clone)]
pub(crate) struct Image {
    pub shape: [usize; 4],
    strides: [isize; 4],
    start: isize,
    data: Vec<f32>,
}

impl Image {
    /// Dense in `order`. The value at a position depends on the seed alone.
    pub fn new(shape: [usize; 4], order: [usize; 4], seed: u64) -> Self {
        let (mut strides, mut len) = ([0; 4], 1);
        for axis in order.into_iter().rev() {
            (strides[axis], len) = (len as isize, len * shape[axis]);
        }
        let (mut image, mut state) = (Self { shape, strides, start: 0, data: vec![0.0; len] }, seed);
        for position in positions(shape) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            image.set(position, (state >> 40) as f32 / (1 << 23) as f32 - 1.0);
        }
        image
    }

    /// The same values, stored backwards with a gap after each.
    pub fn scattered(self) -> Self {
        let data: Vec<f32> = self.data.iter().rev().flat_map(|&value| [value, f32::NAN]).collect();
        Self { strides: self.strides.map(|stride| -2 * stride), start: (data.len() as isize - 2).max(0), data, ..self }
    }

    pub fn get(&self, position: [usize; 4]) -> f32 {
        self.data[(self.start + offset(position, self.strides)) as usize]
    }

    pub fn set(&mut self, position: [usize; 4], value: f32) {
        self.data[(self.start + offset(position, self.strides)) as usize] = value;
    }

    pub fn values(&self) -> Vec<f64> {
        positions(self.shape).map(|position| self.get(position).into()).collect()
    }

    pub fn operand(&self) -> Operand<'_> {
        Operand { dtype: DType::F32, shape: &self.shape, strides: &self.strides }
    }

    pub fn input(&self) -> Address {
        Address::of(self.data.as_ptr()).offset(4 * self.start)
    }

    pub fn output(&mut self) -> Address {
        self.data.fill(f32::NAN);
        Address::of(self.data.as_mut_ptr())
    }

    /// Fills the image with what `kernel` makes of `inputs`, and returns its values.
    pub fn computed(&mut self, kernel: &dyn Kernel, inputs: &[&Image]) -> Vec<f64> {
        let inputs: Vec<_> = inputs.iter().map(|image| image.input()).collect();
        // SAFETY: the tests prepare each kernel for the images that they pass.
        unsafe { kernel.run(&inputs, &[self.output()]) }.unwrap();
        self.values()
    }
}

pub(crate) fn positions([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |flat| [flat / (b * c * d), flat / (c * d) % b, flat / d % c, flat % d])
}

pub(crate) fn flat(position: [usize; 4], shape: [usize; 4]) -> usize {
    (0..4).fold(0, |flat, axis| flat * shape[axis] + position[axis])
}

pub(crate) fn window(kernel: [usize; 2], stride: [usize; 2], dilation: [usize; 2], padding: [usize; 4]) -> Window {
    Window { kernel, stride, dilation, before: [padding[0], padding[1]], after: [padding[2], padding[3]] }
}

pub(crate) fn output_shape(window: &Window, input: [usize; 4], channels: usize) -> [usize; 4] {
    let [height, width] = [0, 1].map(|axis| {
        let padded = input[2 + axis] + window.before[axis] + window.after[axis];
        (padded - (window.kernel[axis] - 1) * window.dilation[axis] - 1) / window.stride[axis] + 1
    });
    [input[0], channels, height, width]
}

/// The position in an image of `shape` that `tap` reads for `output`, unless it is padding.
pub(crate) fn meeting(window: &Window, shape: [usize; 4], output: [usize; 2], tap: [usize; 2]) -> Option<[usize; 2]> {
    let along = |axis: usize| {
        let padded = output[axis] * window.stride[axis] + tap[axis] * window.dilation[axis];
        padded.checked_sub(window.before[axis]).filter(|&position| position < shape[2 + axis])
    };
    Some([along(0)?, along(1)?])
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], context: &str) {
    let scale = expected.iter().filter(|value| value.is_finite()).fold(1.0, |most, value| value.abs().max(most));
    assert_eq!(actual.len(), expected.len());
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        let close = a == e || (a - e).abs() <= 1e-5 * scale || (a.is_nan() && e.is_nan());
        assert!(close, "{context}: element {index} is {a}, not {e}");
    }
}

/// The image's shape, the output's channels, the groups and the window.
type Case = ([usize; 4], usize, usize, Window);

fn cases() -> Vec<Case> {
    let square = |kernel, stride, padding| window([kernel; 2], [stride; 2], [1; 2], [padding; 4]);
    vec![
        ([64, 1, 9, 8], 6, 1, square(5, 1, 2)),
        ([37, 6, 7, 7], 16, 1, square(5, 1, 0)),
        ([83, 3, 4, 5], 7, 1, square(3, 2, 1)),
        ([1, 3, 45, 41], 20, 1, square(7, 2, 3)),
        ([1, 70, 5, 6], 130, 1, square(3, 1, 1)),
        ([2, 32, 13, 14], 32, 1, square(3, 1, 1)),
        ([1, 35, 11, 9], 37, 1, window([3, 3], [1, 1], [1, 1], [0, 4, 2, 1])),
        ([1, 67, 10, 13], 70, 1, square(3, 1, 1)),
        ([2, 600, 3, 3], 20, 1, square(1, 2, 0)),
        ([16, 4, 9, 11], 6, 2, window([3, 2], [2, 3], [2, 1], [4, 0, 1, 5])),
        ([3, 10, 12, 9], 38, 2, window([4, 3], [4, 2], [6, 3], [7, 1, 3, 0])),
        ([2, 70, 6, 7], 70, 70, square(3, 1, 1)),
        ([1, 150, 9, 41], 150, 150, square(3, 2, 1)),
        ([1, 20, 4, 2], 20, 20, window([3, 3], [3, 1], [2, 1], [5, 4, 1, 3])),
        ([1, 200, 2, 37], 200, 200, window([3, 3], [1, 1], [1, 1], [1, 0, 1, 0])),
        ([17, 16, 7, 6], 16, 16, square(5, 2, 2)),
        ([2, 3, 5, 5], 6, 3, square(2, 1, 3)),
        ([1, 2, 1, 900], 17, 1, window([1, 4], [1, 1], [1, 2], [0; 4])),
        ([1, 1, 1, 1], 1, 1, square(1, 1, 0)),
        ([0, 2, 4, 4], 3, 1, square(3, 1, 1)),
        ([16, 0, 4, 4], 3, 1, square(3, 1, 1)),
        ([2, 2, 4, 4], 0, 1, square(3, 1, 1)),
        ([2, 2, 0, 3], 3, 1, square(2, 1, 1)),
    ]
}

/// The output and the gradients of the image and the weights, by the definition.
fn by_definition(window: &Window, groups: usize, x: &Image, w: &Image, gradient: &Image) -> [Vec<f64>; 3] {
    let [mut y, mut dx, mut dw] = [gradient, x, w].map(|image| vec![0.0; image.operand().len()]);
    let (xs, ws, gradients, taps) = (x.values(), w.values(), gradient.values(), w.shape[2] * w.shape[3]);
    for (output, [n, o, row, column]) in positions(gradient.shape).enumerate() {
        for [_, _, ky, kx] in positions([1, 1, w.shape[2], w.shape[3]]) {
            let Some([iy, ix]) = meeting(window, x.shape, [row, column], [ky, kx]) else { continue };
            let first = flat([n, o / (w.shape[0] / groups) * w.shape[1], iy, ix], x.shape);
            for c in 0..w.shape[1] {
                let (input, weight) = (first + c * x.shape[2] * x.shape[3], flat([o, 0, ky, kx], w.shape) + c * taps);
                y[output] += xs[input] * ws[weight];
                dx[input] += gradients[output] * ws[weight];
                dw[weight] += gradients[output] * xs[input];
            }
        }
    }
    [y, dx, dw]
}

#[test]
fn every_direction_follows_the_definition_in_every_layout() {
    for (shape, channels, groups, window) in cases() {
        let w_shape = [channels, shape[1] / groups, window.kernel[0], window.kernel[1]];
        let y_shape = output_shape(&window, shape, channels);
        let mut expected = None;
        for order in [BATCH_LAST, CHANNELS_LAST, ROW_MAJOR] {
            let seeded = [(shape, order, 1), (w_shape, ROW_MAJOR, 2), (y_shape, order, 3)];
            let [mut dx, mut dw, mut y] = seeded.map(|(shape, order, seed)| Image::new(shape, order, seed));
            let [x, w, gradient] =
                [&dx, &dw, &y].map(|image| if order == ROW_MAJOR { image.clone().scattered() } else { image.clone() });
            let expected = expected.get_or_insert_with(|| by_definition(&window, groups, &x, &w, &gradient));
            for level in Level::available() {
                let context =
                    |what| format!("{what} of {shape:?} by {w_shape:?} in order {order:?} at {}", level.name());
                let kernel = forward(level, &window, groups, Epilogue::NONE, &[x.operand(), w.operand()], y.operand());
                assert_close(&y.computed(&kernel, &[&x, &w]), &expected[0], &context("output"));
                let kernel = input_gradient(level, &window, groups, &[gradient.operand(), w.operand()], dx.operand());
                assert_close(&dx.computed(&kernel, &[&gradient, &w]), &expected[1], &context("input gradient"));
                let kernel = weight_gradient(level, &window, groups, &[gradient.operand(), x.operand()], dw.operand());
                assert_close(&dw.computed(&kernel, &[&gradient, &x]), &expected[2], &context("weight gradient"));
            }
        }
    }
}

#[test]
fn the_epilogue_normalises_adds_and_clamps_with_packed_weights() {
    for (index, (shape, channels, groups, window)) in cases().into_iter().enumerate() {
        let x = Image::new(shape, CHANNELS_LAST, 1);
        let w = Image::new([channels, shape[1] / groups, window.kernel[0], window.kernel[1]], ROW_MAJOR, 2);
        let (bias, y_shape) = (Image::new([1, channels, 1, 1], ROW_MAJOR, 3), output_shape(&window, shape, channels));
        let [sums, ..] = by_definition(&window, groups, &x, &w, &Image::new(y_shape, ROW_MAJOR, 0));
        let largest = sums.iter().fold(1.0, |largest, sum| sum.abs().max(largest));
        let norm = [5, 6, 7].map(|seed| Image::new(bias.shape, ROW_MAJOR, seed));
        let rows =
            [(BATCH_LAST, true, index % 2 == 1), (CHANNELS_LAST, true, true), (ROW_MAJOR, index % 2 == 0, false)];
        for (order, with_bias, with_norm) in rows {
            let (mut addend, ceiling) = (Image::new(y_shape, order, 4), with_norm.then_some(largest as f32 / 3.0));
            positions(y_shape).take(1).for_each(|first| addend.set(first, f32::NAN));
            let finish = |(position, sum): ([usize; 4], &f64)| {
                let [bias, mean, scale, shift] =
                    [&bias, &norm[0], &norm[1], &norm[2]].map(|vector| f64::from(vector.get([0, position[1], 0, 0])));
                let sum = if with_bias { sum + bias } else { *sum };
                let sum = if with_norm { (sum - mean) * scale + shift } else { sum };
                (sum + f64::from(addend.get(position))).clamp(0.0, ceiling.map_or(f64::INFINITY, f64::from))
            };
            let (expected, mut y): (Vec<_>, _) = (positions(y_shape).zip(&sums).map(finish).collect(), addend.clone());
            let vectors = with_bias.then_some(&bias).into_iter().chain(norm.iter().filter(|_| with_norm));
            let inputs = [&x, &w].into_iter().chain(vectors).chain([&addend]);
            let (operands, addresses): (Vec<_>, Vec<_>) = inputs.map(|image| (image.operand(), image.input())).unzip();
            for level in Level::available() {
                let ceiling = ceiling.map(f32::to_bits);
                let epilogue = Epilogue { bias: with_bias, norm: with_norm, addend: true, relu: true, ceiling };
                let kernel = forward(level, &window, groups, epilogue, &operands, y.operand());
                // SAFETY: the kernel was prepared for these images.
                unsafe {
                    let packed = kernel.layout().map(|_| kernel.pack(w.input()).unwrap());
                    kernel.run_with(&addresses, &[y.output()], packed.as_ref()).unwrap();
                }
                assert_close(&y.values(), &expected, &format!("{shape:?} in order {order:?} at {}", level.name()));
            }
        }
    }
}

#[test]
fn the_batch_goes_innermost_only_when_it_fills_vectors_and_channels_are_few() {
    for level in Level::available() {
        let order = |x: [usize; 4], w: [usize; 4]| preferred_order(level, &x, &w, x[1] / w[1]).into_inner().unwrap();
        assert_eq!(order([48, 3, 20, 20], [8, 3, 3, 3]), BATCH_LAST);
        assert_eq!(order([1, 3, 20, 20], [8, 3, 3, 3]), CHANNELS_LAST);
        assert_eq!(order([48, 96, 20, 20], [96, 96, 3, 3]), CHANNELS_LAST);
        assert_eq!(order([48, 96, 20, 20], [96, 1, 3, 3]), CHANNELS_LAST);
    }
}
