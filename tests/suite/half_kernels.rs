//! Kernels that read and write half precision, against the same work in `f64` on the host.

use crate::support::*;
use sporecast::ops::{AttentionOptions, Conv2dOptions, Pool2dOptions};
use sporecast::prelude::*;

const HALVES: [DType; 2] = [DType::BF16, DType::F16];

/// Half the distance from 1 to the next number.
fn rounding(dtype: DType) -> f64 {
    if dtype == DType::BF16 { 2f64.powi(-8) } else { 2f64.powi(-11) }
}

type Function = fn(&[Tensor]) -> Tensor;
type Case = (&'static str, &'static [&'static [usize]], Function);

/// The result, and the gradient of each operand when the result's is `weights`.
fn with_gradients(function: Function, operands: &[Tensor], weights: &Tensor) -> Result<Vec<Tensor>> {
    let (result, pullback) = vjp(&operands.to_vec(), |operands: &Vec<Tensor>| function(operands))?;
    Ok([vec![result], pullback.call(weights)?].concat())
}

/// Each result is rounded once. Gradients may have been computed from so many rounded values besides.
fn check(cases: &[Case], more_roundings: f64) {
    for (&(name, shapes, function), dtype) in cases.iter().flat_map(|case| HALVES.map(|dtype| (case, dtype))) {
        set_seed(0);
        let mut inputs = Vec::from_iter(shapes.iter().map(|shape| Tensor::randn(*shape).cast(dtype)));
        inputs.push(Tensor::randn(function(&inputs).shape()).cast(dtype));
        let compute = |inputs: &Vec<Tensor>| with_gradients(function, &inputs[..shapes.len()], &inputs[shapes.len()]);
        let expected = compute(&inputs.iter().map(|x| x.to(Device::CPU).cast(DType::F64)).collect()).unwrap();
        for results in both_ways(&inputs, compute) {
            for (index, (found, expected)) in results.iter().zip(&expected).enumerate() {
                assert_eq!(found.dtype(), dtype, "{name}");
                let (found, expected) = (values(found), values(expected));
                let scale = expected.iter().fold(0.0, |scale, x| x.abs().max(scale));
                let slack = scale * (4e-6 + if index > 0 { more_roundings * rounding(dtype) } else { 0.0 });
                for (found, expected) in found.iter().zip(&expected) {
                    let is_close = (found - expected).abs() <= expected.abs() * rounding(dtype) + slack;
                    assert!(is_close, "result {index} of {name} in {dtype}: {found}, not {expected}");
                }
            }
        }
    }
}

#[test]
fn products_and_convolutions_round_once() {
    fn convolve(x: &[Tensor], options: Conv2dOptions) -> Tensor {
        ops::conv2d(&x[0], &x[1], x.get(2), &options)
    }
    check(
        &[
            ("a row by columns", &[&[1, 700], &[45, 700]], |x| x[0].matmul(&x[1].t())),
            ("a row by rows", &[&[1, 37], &[37, 301]], |x| x[0].matmul(&x[1])),
            ("matrices", &[&[2, 70, 530], &[530, 35]], |x| x[0].matmul(&x[1])),
            ("batches", &[&[3, 5, 9], &[3, 9, 17]], |x| x[0].matmul(&x[1])),
            ("an empty sum", &[&[3, 0], &[0, 17]], |x| x[0].matmul(&x[1])),
            ("over channels", &[&[1, 5, 7, 6], &[19, 5, 3, 2], &[19]], |x| {
                convolve(x, Conv2dOptions::new().padding(1))
            }),
            ("over the batch", &[&[16, 2, 6, 6], &[3, 2, 3, 3]], |x| convolve(x, Conv2dOptions::new().stride(2))),
            ("depthwise", &[&[2, 12, 5, 5], &[12, 1, 3, 3], &[12]], |x| convolve(x, Conv2dOptions::new().groups(12))),
            ("transposed", &[&[2, 4, 3, 5], &[4, 9, 2, 3]], |x| {
                ops::conv_transpose2d(&x[0], &x[1], None, &Conv2dOptions::new().stride(2), 0)
            }),
        ],
        0.0,
    );
}

#[test]
fn norms_reductions_pools_and_losses_round_once() {
    check(
        &[
            ("layer norm", &[&[9, 77], &[77], &[77]], |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)),
            ("rms norm", &[&[9, 77], &[77]], |x| ops::rms_norm(&x[0], &x[1], 1e-5)),
            ("rms norm of a token", &[&[1, 4099], &[4099]], |x| ops::rms_norm(&x[0], &x[1], 1e-5)),
            ("group norm", &[&[2, 6, 11], &[6], &[6]], |x| ops::group_norm(&x[0], 2, &x[1], &x[2], 1e-5)),
            ("softmax", &[&[21, 13]], |x| x[0].softmax(0)),
            ("log softmax", &[&[5, 130]], |x| x[0].log_softmax(1)),
            ("sums of rows", &[&[3, 3001]], |x| x[0].sum(1)),
            ("sums of columns", &[&[601, 19]], |x| x[0].sum(0)),
            ("means", &[&[601, 19]], |x| x[0].mean(0)),
            ("max pool", &[&[2, 3, 6, 6]], |x| ops::max_pool2d(&x[0], &Pool2dOptions::new(2))),
            ("avg pool", &[&[2, 3, 6, 6]], |x| ops::avg_pool2d(&x[0], &Pool2dOptions::new(3))),
            ("cross-entropy", &[&[7, 33]], |x| ops::cross_entropy(&x[0], &Tensor::arange(7).to(x[0].device()))),
        ],
        0.0,
    );
}

#[test]
fn attention_rounds_once() {
    fn attend(x: &[Tensor], options: AttentionOptions) -> Tensor {
        ops::attention(&x[0], &x[1], &x[2], &options)
    }
    check(
        &[
            ("causal", &[&[2, 70, 20], &[2, 75, 20], &[2, 75, 9]], |x| attend(x, AttentionOptions::new().causal(true))),
            ("one query", &[&[3, 1, 24], &[3, 300, 24], &[3, 300, 24]], |x| attend(x, AttentionOptions::new())),
            ("masked", &[&[5, 8], &[67, 8], &[67, 8]], |x| {
                let mask = (Tensor::arange(67).to(x[0].device()) % 3).cast(x[0].dtype());
                attend(x, AttentionOptions::new().mask(&mask))
            }),
        ],
        // The gradient kernel reads the rounded result.
        1.0,
    );
}

#[test]
fn a_fused_region_rounds_after_each_operation_as_eager_code_does() {
    let function = |[x, y]: &[Tensor; 2]| {
        let wide = (x * y + 0.1).cast(DType::F32) / 3 + (x - y).relu().cast(DType::F32);
        let narrow = (-wide.cast(x.dtype()) * x).tanh() * y.select(0, 0) + x.square().sqrt();
        Ok([&narrow / y, wide.square() + narrow.cast(DType::F32), narrow.sum_keepdim(1) * x])
    };
    for (dtype, columns) in HALVES.into_iter().flat_map(|dtype| [5, 333].map(|columns| (dtype, columns))) {
        set_seed(1);
        let extremes = floats(&[0.0, f32::INFINITY, f32::NAN, 6e4, 1e-7]).unsqueeze(1);
        let x = ops::concat(&[Tensor::randn([4, columns]), extremes * Tensor::randn([columns])], 0);
        let [eager, compiled] = both_ways(&[x.cast(dtype), Tensor::randn([9, columns]).cast(dtype)], function);
        for (eager, compiled) in eager.iter().zip(&compiled) {
            assert_close(compiled, eager, if eager.dtype() == DType::F32 { 1e-6 } else { 0.0 }, "a region");
        }
    }
}

#[test]
fn weights_of_half_precision_are_read_as_they_are() -> Result<()> {
    set_seed(2);
    for (dtype, input) in [(DType::BF16, DType::BF16), (DType::F16, DType::F16), (DType::BF16, DType::F32)] {
        let layer = nn::Dense::new(250, 200);
        layer.cast(dtype)?;
        let call = jit::closure(|(layer, x): &(nn::Dense, Tensor)| layer.call(x));
        let arguments = (layer.clone(), Tensor::randn([9, 250]).cast(input));
        let expected = layer.call(&arguments.1);
        let graph = jit::inspect(|| call.call(&arguments))?.compiled().text();
        assert!(!graph.contains("f32[200, 250]") && !graph.contains("f32[250, 200]"), "{graph}");
        // By the last of these calls the weights have been packed, and the eager call unpacks them.
        (0..5).for_each(|_| assert_close(&call.call(&arguments), &expected, 2.0 * rounding(dtype), "a compiled layer"));
        assert_close(&layer.call(&arguments.1), &expected, 0.0, "an eager layer");
    }
    Ok(())
}

#[test]
fn a_row_of_any_length_gets_its_sum_and_the_same_bits_in_any_batch() -> Result<()> {
    // A step of a paged cache is where such kernels are used.
    fn project(layer: &nn::Dense, x: &Tensor) -> Tensor {
        let mut cache = nn::PagedCache::new(0, 1, 1, 1);
        let sequence = cache.join();
        cache.step(&[(sequence, &[0])], |_| layer.call(x)).unwrap()
    }
    set_seed(3);
    for inputs in [1, 67, 4200] {
        let layer = nn::Dense::new(inputs, 37).has_bias(false);
        layer.cast(DType::BF16)?;
        let x = Tensor::randn([21, inputs]).cast(DType::BF16);
        let (weights, rows) = (values(&layer.weight.value()), values(&x));
        let dots = rows
            .chunks(inputs)
            .flat_map(|row| weights.chunks(inputs).map(move |filter| filter.iter().zip(row).map(|(a, b)| a * b).sum()));
        let all = project(&layer, &x);
        assert_near(&values(&all), &Vec::from_iter(dots), 2.0 * rounding(DType::BF16), "the products");
        for rows in [1, 3, 9].into_iter().filter(|_| x.device() == Device::CPU) {
            assert_close(&project(&layer, &x.narrow(0, 2, rows)), &all.narrow(0, 2, rows), 0.0, "fewer rows");
        }
    }
    Ok(())
}
