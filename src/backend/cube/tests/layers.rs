//! Products and the composites, forward and backward.

use super::*;
use crate::ir::{Signature, Window};
use std::sync::Arc;

pub(super) const FULL: Epilogue = Epilogue { bias: true, addend: true, relu: true, ..Epilogue::NONE };

pub(super) fn results(op: Op, operands: &[&Array]) -> Arrays {
    try_run(op, operands).unwrap()
}

pub(super) fn like(array: &Array) -> Array {
    let shape: Vec<_> = array.ty().shape.iter().map(|size| size.constant().unwrap() as usize).collect();
    random(array.device(), &shape)
}

pub(super) fn window(
    kernel: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    before: [usize; 2],
    after: [usize; 2],
) -> Window<Size> {
    Window { kernel, stride, dilation, before, after }.map(|&padding| padding.into())
}

/// A product with each operand also transposed, and one with an epilogue.
fn products(device: Device, [m, k, n]: [usize; 3]) -> Vec<Array> {
    let (a, b) = (random(device, &[m, k]), random(device, &[k, n]));
    let (at, bt) = (permuted(&random(device, &[k, m]), &[1, 0]), permuted(&random(device, &[n, k]), &[1, 0]));
    vec![
        run(heavy(Product), &[&at, &bt]),
        run(finished(Product, FULL), &[&a, &b, &random(device, &[n]), &random(device, &[m, n])]),
    ]
}

#[test]
fn matrix_products_take_any_size_and_layout() {
    for shape in
        [[3, 2, 2], [1, 1, 1], [0, 3, 2], [2, 0, 3], [17, 33, 9], [130, 40, 150], [9, 3000, 10], [1, 20_000, 2]]
    {
        agree(&every(), [1e-4, 1e-3], shape, |device| products(device, shape));
    }
    agree(&every(), CLOSE, "batches", |device| {
        let a = permuted(&random(device, &[2, 9, 3, 5]), &[0, 2, 1, 3]);
        let b = run(Op::Broadcast(sizes(&[2, 3, 5, 11])), &[&random(device, &[2, 1, 5, 11])]);
        let integers = [[3, 4], [4, 2]].map(|shape| sample(device, DType::I64, &shape, 1000.0));
        let product = |a, b| run(heavy(Product), &[a, b]);
        let (many, matrix) = (random(device, &[70_000, 2, 2]), random(device, &[5, 4]));
        let whole = run(Op::Heavy(Heavy::new(Product.into(), DType::I64)), &[&integers[0], &integers[1]]);
        vec![product(&a, &b), product(&a, &matrix), whole, product(&many, &many)]
    });
}

fn convolutions(device: Device, conv: &Conv, images: [usize; 4], filters: usize) -> Vec<Array> {
    let [height, width] = conv.window.kernel;
    let (x, weights) = (random(device, &images), random(device, &[filters, images[1] / conv.groups, height, width]));
    let biased = Epilogue { addend: false, ..FULL };
    let y = results(finished(conv.clone(), biased), &[&x, &weights, &random(device, &[filters])]).remove(0);
    let gradient = like(&y);
    vec![
        y,
        results(heavy(ConvInputGradient(conv.clone(), x.ty().shape.clone())), &[&gradient, &weights]).remove(0),
        results(heavy(ConvWeightGradient(conv.clone(), weights.ty().shape.clone())), &[&gradient, &x]).remove(0),
    ]
}

#[test]
fn convolutions_and_their_gradients_take_any_window() {
    let cases = [
        (window([3, 3], [2, 2], [1, 1], [1, 1], [1, 1]), 2, [1, 2, 4, 4], 2),
        (window([3, 3], [2, 2], [1, 1], [0, 0], [0, 0]), 1, [1, 1, 6, 6], 1),
        (window([2, 3], [1, 3], [2, 1], [1, 0], [0, 2]), 2, [2, 16, 7, 9], 18),
        (window([3, 3], [1, 1], [1, 1], [1, 1], [1, 1]), 1, [4, 9, 14, 14], 10),
        (window([1, 1], [1, 1], [1, 1], [0, 0], [0, 0]), 1, [0, 3, 2, 2], 2),
    ];
    for (window, groups, images, filters) in cases {
        let conv = Conv { window: window.into(), groups };
        agree(&every(), CLOSE, conv.attributes(), |device| convolutions(device, &conv, images, filters));
    }
}

#[test]
fn pooling_and_its_gradients_take_any_window() {
    for window in [window([2, 2], [2, 2], [1, 1], [0, 0], [0, 0]), window([3, 2], [2, 1], [1, 2], [1, 1], [1, 0])] {
        let window = Arc::new(window);
        agree(&every(), CLOSE, &window, |device| {
            let values = draws(5).map(|draw| Number::Float(if draw < 0.02 { f64::NAN } else { (draw * 5.0).floor() }));
            let x = permuted(&array(device, DType::F32, &[2, 7, 6, 3], values.take(252)), &[0, 3, 1, 2]);
            let maxima = results(heavy(Pool::max(window.clone(), true)), &[&x]);
            let (gradient, shape) = (like(&maxima[0]), &x.ty().shape);
            let routed =
                results(heavy(PoolGradient(Pool::max(window.clone(), true), shape.clone())), &[&gradient, &maxima[1]]);
            let sums = results(heavy(Pool::sum(window.clone())), &[&x]);
            let spread = results(heavy(PoolGradient(Pool::sum(window.clone()), shape.clone())), &[&gradient]);
            [maxima, routed, sums, spread].into_iter().flatten().collect()
        });
    }
}

#[test]
fn row_wise_operations_take_rows_of_any_length() {
    for shape in [[3, 1], [5, 7], [11, 100], [3, 2500], [70, 256], [0, 4]] {
        agree(&every(), [1e-4, 1e-5], shape, |device| {
            let (x, gradient) = (sample(device, DType::F32, &shape, 8.0), random(device, &shape));
            let normal = results(heavy(Normalize { epsilon: 1e-5 }), &[&x]);
            let back = results(heavy(NormalizeGradient), &[&gradient, &normal[0], &normal[1]]);
            let rms = results(heavy(RmsNormalize { epsilon: 1e-5 }), &[&x]);
            let back = [back, results(heavy(RmsNormalizeGradient { epsilon: 1e-5 }), &[&gradient, &x, &rms[1]]), rms];
            let shares = [heavy(Softmax::default()), heavy(LogSoftmax::default())].map(|op| results(op, &[&x]));
            [normal].into_iter().chain(back).chain(shares).flatten().collect()
        });
    }
    agree(&actual(), CLOSE, "rows that are far from zero, or not finite", |device| {
        let rows = [[1e4, 10_001.0, 10_002.0, 10_003.0], [0.0, f64::NAN, 1.0, 2.0], [f64::NEG_INFINITY; 4]];
        let x = run(Op::Reshape(sizes(&[3, 4])), &[&floats(device, DType::F32, rows.as_flattened())]);
        [heavy(Normalize { epsilon: 1e-5 }), heavy(Softmax::default())].map(|op| results(op, &[&x]).remove(0)).into()
    });
}

#[test]
fn cross_entropy_and_its_gradient_agree_with_the_cpu() {
    for [examples, classes] in [[7, 3], [9, 130], [0, 2]] {
        agree(&every(), [1e-5, 1e-6], classes, |device| {
            let logits = permuted(&sample(device, DType::F32, &[classes, examples], 30.0), &[1, 0]);
            let labels: Vec<_> = draws(1).take(examples).map(|draw| (draw * classes as f64) as i64).collect();
            let labels = integers(device, DType::I64, &labels);
            let gradient = results(heavy(CrossEntropyGradient), &[&random(device, &[examples]), &logits, &labels]);
            [results(heavy(CrossEntropy), &[&logits, &labels]), gradient].into_iter().flatten().collect()
        });
    }
}

#[test]
fn attention_and_its_gradients_take_masks_and_empty_rows() {
    // The last cases have more scores than the least device holds at once, in all and in one head.
    for (queries, keys, causal, masked) in [
        (2, 3, false, true),
        (40, 35, true, false),
        (3, 0, false, false),
        (450, 460, true, true),
        (700, 800, true, false),
    ] {
        agree(&every(), CLOSE, (queries, keys), |device| {
            let heads = |len, depth| permuted(&random(device, &[2, len, 3, depth]), &[0, 2, 1, 3]);
            let (q, k, v) = (heads(queries, 8), heads(keys, 8), heads(keys, 5));
            let hidden =
                draws(2).enumerate().map(|(at, draw)| if at < keys || draw < 0.2 { f64::NEG_INFINITY } else { draw });
            let mask =
                array(device, DType::F32, &[1, 1, queries, keys], hidden.map(Number::Float).take(queries * keys));
            let mask = run(Op::Broadcast(sizes(&[2, 3, queries, keys])), &[&mask]);
            let operands = &[&q, &k, &v, &mask][..3 + usize::from(masked)];
            let options = Attention { scale: 0.7, causal, window: None, dropout: None };
            let mixed = results(heavy(options), operands);
            let gradient = like(&mixed[0]);
            let back =
                results(heavy(AttentionGradient(options)), &[&[&gradient, &mixed[0], &mixed[1]], operands].concat());
            mixed.into_iter().chain(back).collect()
        });
    }
}
