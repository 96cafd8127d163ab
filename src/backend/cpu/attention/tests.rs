//! Attention against plain `f64` loops, and its gradients against finite differences of those, at every level.

use super::*;
use crate::backend::cpu::gemm::tests::{Array, Layout, assert_close};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Batch items, heads, queries, keys, key features and value features.
    sizes: [usize; 6],
    options: Options,
    layout: Layout,
    mask: Option<Layout>,
}

impl Case {
    fn new(sizes: [usize; 6], causal: bool) -> Self {
        Self {
            sizes,
            options: Options { scale: 0.7, causal, window: None, dropout: None },
            layout: Layout::Padded,
            mask: None,
        }
    }

    /// A mask hides scattered keys, and every key of the second query.
    fn inputs(&self) -> Vec<Array> {
        let [b, h, tq, tk, d, dv] = self.sizes;
        let shapes = [[b, h, tq, d], [b, h, tk, d], [b, h, tk, dv]];
        let mut inputs: Vec<_> =
            (1..).zip(shapes).map(|(seed, shape)| Array::random(&shape, self.layout, seed)).collect();
        inputs.extend(self.mask.map(|layout| {
            let mut mask = Array::random(&[b, h, tq, tk], layout, 4);
            let hidden = (0..b * h * tq * tk).filter(|index| index % 37 == 5 || index / tk == 1);
            hidden.for_each(|index| mask.set(index, f32::NEG_INFINITY));
            mask
        }));
        inputs
    }

    /// The output and the `logsumexp`.
    fn reference(&self, inputs: &[Vec<f64>]) -> [Vec<f64>; 2] {
        let ([b, h, tq, tk, d, dv], Options { scale, causal, .. }) = (self.sizes, self.options);
        let (mut out, mut logsumexp) = (Vec::new(), Vec::new());
        for row in 0..b * h * tq {
            let first = row / tq * tk;
            let weight = |key: usize| {
                let product: f64 = (0..d).map(|at| inputs[0][row * d + at] * inputs[1][(first + key) * d + at]).sum();
                (product * f64::from(scale) + inputs.get(3).map_or(0.0, |mask| mask[row * tk + key])).exp()
            };
            let weights: Vec<_> = (0..tk).filter(|key| !causal || key + tq <= row % tq + tk).map(weight).collect();
            let sum: f64 = weights.iter().sum();
            logsumexp.push(sum.ln());
            out.extend((0..dv).map(|at| {
                let terms = (first..).zip(&weights).map(|(key, weight)| weight * inputs[2][key * dv + at] / sum);
                if sum == 0.0 { 0.0 } else { terms.sum() }
            }));
        }
        [out, logsumexp]
    }

    fn forward(&self, level: Level, inputs: &[Array]) -> [Array; 2] {
        let [b, h, tq, _, _, dv] = self.sizes;
        let mut outputs = [unwritten(&[b, h, tq, dv], Layout::Padded), unwritten(&[b, h, tq, 2], Layout::RowMajor)];
        let inputs: Vec<_> = inputs.iter().collect();
        launch(&inputs, &mut outputs, |inputs, outputs| forward(level, self.options, inputs, outputs));
        outputs
    }

    fn check(&self) {
        let inputs = self.inputs();
        let mut exact: Vec<_> = inputs.iter().map(Array::to_f64).collect();
        let expected = self.reference(&exact);
        let grad_out = Array::random(&[0, 1, 2, 5].map(|axis| self.sizes[axis]), self.layout, 5);
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        // The slope of the loss along a random direction in each input checks every element of its gradient.
        let slopes = [0, 1, 2].map(|input| {
            let direction = Array::random(&[exact[input].len()], Layout::RowMajor, 6).to_f64();
            let [ahead, behind, _] = [1e-5, -2e-5, 1e-5].map(|step| {
                exact[input].iter_mut().zip(&direction).for_each(|(element, along)| *element += step * along);
                dot(&self.reference(&exact)[0], &grad_out.to_f64())
            });
            (direction, (ahead - behind) / 2e-5)
        });
        let mut portable = None;
        for level in Level::available() {
            let (case, results) = ((level.name(), self), self.forward(level, &inputs));
            assert_close(&results[0].to_f64(), &expected[0], 1e-5, case);
            let logsumexp = |pair: &[f64]| if pair[1] == 0.0 { f64::NEG_INFINITY } else { pair[0] - pair[1].ln() };
            assert_close(&Vec::from_iter(results[1].to_f64().chunks(2).map(logsumexp)), &expected[1], 1e-5, case);
            let mut gradients = [0, 1, 2].map(|input| unwritten(inputs[input].operand().shape, Layout::Padded));
            let all: Vec<_> = [&grad_out].into_iter().chain(&results).chain(&inputs).collect();
            launch(&all, &mut gradients, |inputs, outputs| backward(level, self.options, inputs, outputs));
            let gradients = gradients.map(|gradient| gradient.to_f64());
            let portable = portable.get_or_insert_with(|| gradients.clone());
            for ((gradient, portable), (direction, slope)) in gradients.iter().zip(portable).zip(&slopes) {
                assert_close(&[dot(gradient, direction)], &[*slope], 1e-3, case);
                assert_close(gradient, portable, 1e-4, case);
            }
        }
    }
}

fn unwritten(shape: &[usize], layout: Layout) -> Array {
    Array::new(shape, layout, GAP, || f32::NAN)
}

/// Fills the gaps of outputs, which kernels must leave alone.
const GAP: f32 = 12345.0;

fn launch<K: Kernel>(inputs: &[&Array], outputs: &mut [Array], prepare: impl Fn(&[Operand], &[Operand]) -> K) {
    let gaps = |outputs: &[Array]| outputs.iter().flat_map(|output| &output.data).filter(|&&x| x == GAP).count();
    let (operands, from): (Vec<_>, Vec<_>) = inputs.iter().map(|input| (input.operand(), input.address())).unzip();
    let (kernel, before) = (prepare(&operands, &outputs.iter().map(Array::operand).collect::<Vec<_>>()), gaps(outputs));
    // SAFETY: the addresses are those of the operands.
    unsafe { kernel.run(&from, &outputs.iter_mut().map(Array::address_mut).collect::<Vec<_>>()) }.unwrap();
    assert_eq!(gaps(outputs), before);
}

#[test]
fn lengths_may_differ_and_cross_blocks() {
    let lengths = [[1, 1], [1, 150], [2, 1], [2, 17], [3, 3], [16, 16], [33, 70], [70, 33], [65, 65], [150, 140]];
    for causal in [false, true] {
        for [queries, keys] in lengths {
            Case::new([1, 2, queries, keys, 16, 32], causal).check();
            Case::new([1, 1, queries, keys, 5, 19], causal).check();
        }
        Case::new([3, 2, 20, 20, 80, 70], causal).check();
    }
}

#[test]
fn every_size_may_be_zero_or_one() {
    for (axis, len) in (0..6).flat_map(|axis| [(axis, 0), (axis, 1)]) {
        for mut sizes in [[2, 3, 5, 4, 3, 6], [2, 3, 1, 4, 3, 6]] {
            sizes[axis] = len;
            Case::new(sizes, false).check();
            Case { mask: Some(Layout::RowMajor), ..Case::new(sizes, true) }.check();
        }
    }
}

#[test]
fn inputs_and_masks_may_have_any_strides() {
    use Layout::*;
    for layout in [RowMajor, Transposed, Reversed, Broadcast(1), Broadcast(2), Broadcast(3)] {
        for (queries, causal) in [(2, true), (19, false), (19, true)] {
            Case { layout, ..Case::new([2, 2, queries, 70, 6, 16], causal) }.check();
            Case { mask: Some(layout), ..Case::new([2, 2, queries, 70, 6, 16], causal) }.check();
        }
    }
}

#[test]
fn nan_reaches_the_queries_that_see_it() {
    for queries in [2, 70] {
        // The first query, or the last key, which only the last query sees.
        for (input, index, spoiled) in [(0, 0, 0), (1, 70 * 4 - 1, queries - 1)] {
            let case = Case::new([1, 1, queries, 70, 4, 3], true);
            let mut inputs = case.inputs();
            inputs[input].set(index, f32::NAN);
            for level in Level::available() {
                let out = case.forward(level, &inputs)[0].to_vec();
                assert!(out.iter().enumerate().all(|(index, x)| x.is_nan() == (index / 3 == spoiled)));
            }
        }
    }
}

#[test]
fn huge_scores_pick_the_best_key() {
    for queries in [1, 5] {
        let case = Case {
            options: Options { scale: 1e20, causal: false, window: None, dropout: None },
            ..Case::new([1, 1, queries, 150, 1, 1], false)
        };
        let mut inputs = case.inputs();
        let (q, k) = (inputs[0].to_f64(), inputs[1].to_f64());
        (0..150).for_each(|key| inputs[2].set(key, key as f32));
        let best = |q: &f64| (0..150).max_by(|&a, &b| (q * k[a]).total_cmp(&(q * k[b]))).unwrap() as f64;
        for level in Level::available() {
            assert_close(
                &case.forward(level, &inputs)[0].to_f64(),
                &q.iter().map(best).collect::<Vec<_>>(),
                1e-4,
                case,
            );
        }
    }
}
