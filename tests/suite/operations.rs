//! Operations on small tensors, against values worked out by hand, eager and compiled.

use crate::support::*;
use sporecast::ops::{Padding, Pool2dOptions};
use sporecast::prelude::*;

/// A function of `[[0, 1, 2], [3, 4, 5]]`, and the shape and the elements of its result.
type Row = (fn(&Tensor) -> Tensor, &'static [usize], &'static [f64]);

#[jit]
fn compiled_operation(function: fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    function(x)
}

fn check(rows: &[Row]) {
    let x = counting([2, 3]);
    for (index, &(function, shape, expected)) in rows.iter().enumerate() {
        for result in [function(&x), compiled_operation(function, &x)] {
            assert_near(&values(&result), expected, 2e-6, &format!("row {index}"));
            assert_eq!(result.shape().to_vec(), shape, "row {index}");
        }
    }
}

#[test]
fn arithmetic_and_logic_broadcast() {
    check(&[
        (|x| (1f32 - x) * (0.5 * x.select(0, 0)), &[2, 3], &[0., 0., -1., 0., -1.5, -4.]),
        (|x| x.narrow(1, 2, 1) + x.select(0, 1), &[2, 3], &[5., 6., 7., 8., 9., 10.]),
        (|x| (x - 2) % 3 + (x - 2).floor_divide(3) * 10, &[2, 3], &[-9., -8., 0., 1., 2., 10.]),
        (|x| x.ge(1) & !x.gt(4) ^ x.eq(2) | x.le(0), &[2, 3], &[1., 1., 0., 1., 1., 0.]),
        (|x| x.logical_and(x - 1).logical_or(x.logical_not()).logical_xor(x.ne(5)), &[2, 3], &[0., 1., 0., 0., 0., 1.]),
        (|x| x.clamp(1, 3.5).masked_fill(&x.eq(2), -1), &[2, 3], &[1., 1., -1., 3., 3.5, 3.5]),
        (
            |x| ops::stack(&[x.log().is_inf(), (x - 1).log().is_nan(), x.recip().is_finite()], 0).narrow(2, 0, 1),
            &[3, 2, 1],
            &[1., 0., 1., 0., 0., 1.],
        ),
        (|x| x.slice(1, ..0).select(0, 0) * Tensor::ones([1]), &[0], &[]),
        (|x| x.sum_all() / x.numel(), &[], &[2.5]),
        (|x| x.lerp(10, Tensor::from([0.0f32, 0.5, 1.0])), &[2, 3], &[0., 5.5, 10., 3., 7., 10.]),
        (|x| (x * 1e30).narrow(1, 0, 2).norm(1) / 1e30, &[2], &[1., 5.]),
        (|x| grad(&x.zeros_like(), |x| x.norm_all()).into(), &[2, 3], &[0.; 6]),
        (|x| x.flatten(0, 1).unflatten(0, [-1, 2]).i((1, ..)), &[2], &[2., 3.]),
        (|x| x.index_select(1, &Tensor::from(vec![2usize, 0])), &[2, 2], &[2., 0., 5., 3.]),
        (|x| x.matmul(&Tensor::from_vec(vec![1.0f32; 3], (-1, 1))), &[2, 1], &[3., 12.]),
        (|x| (x - 2).sinh().asinh(), &[2, 3], &[-2., -1., 0., 1., 2., 3.]),
    ]);
}

#[test]
fn reductions_drop_or_keep_their_axes() {
    check(&[
        (|x| x.sum(0), &[3], &[3., 5., 7.]),
        (|x| x.mean_keepdim(-1), &[2, 1], &[1., 4.]),
        (|x| (x + 1).prod([0, 1]), &[], &[720.]),
        (|x| x.max(1) - x.min(1), &[2], &[2., 2.]),
        (|x| x.var(1, 1) + x.std_keepdim(0, 0).narrow(1, 0, 1), &[1, 2], &[2.5, 2.5]),
        (|x| (x * 1000).logsumexp(1), &[2], &[2000., 5000.]),
        (|x| ops::stack(&[(x - 2).abs().argmin(1), (x - 2).abs().argmax(1)], 0), &[2, 2], &[2., 0., 0., 2.]),
        (|x| ops::stack(&[x.all(1), x.gt(4).any(1)], 0), &[2, 2], &[0., 1., 0., 1.]),
        (|x| ops::rms_norm(x, &(x.select(0, 0) + 1), 7. / 3.).select(0, 0), &[3], &[0., 1., 3.]),
        (|x| ops::rms_norm(&x.t(), &Tensor::ones([2]), 0.5).select(0, 1), &[2], &[1. / 3., 4. / 3.]),
        (|x| ops::rms_norm(&x.cast(DType::I32), &x.ones_like(), 41. / 6.), &[2, 3], &[0., 0.25, 0.5, 0.75, 1., 1.25]),
        (|x| ops::rms_norm(&x.slice(1, ..0), &Tensor::ones([0]), 0.0), &[2, 0], &[]),
        (|x| x.sum_all().sum(0).max(-1).argmax(0), &[], &[0.]),
        (
            |x| {
                let none = x.slice(1, ..0);
                ops::stack(&[none.sum(1), none.prod(1), none.mean(1), none.logsumexp(1)], 1).select(0, 0)
            },
            &[4],
            &[0., 1., f64::NAN, f64::NEG_INFINITY],
        ),
    ]);
}

#[test]
fn views_and_joins_arrange_elements() {
    check(&[
        (|x| x.t().reshape((x.dim(0), -1)), &[2, 3], &[0., 3., 1., 4., 2., 5.]),
        (
            |x| x.unsqueeze(1).permute([2, 1, 0]).squeeze([1]).flatten(0, -1).reshape(-1),
            &[6],
            &[0., 3., 1., 4., 2., 5.],
        ),
        (|x| x.narrow(1, -1, 1).broadcast_to((2, -1, 2)), &[2, 2, 2], &[2., 2., 5., 5., 2., 2., 5., 5.]),
        (|x| x.slice_step(1, .., -2).slice_step(0, -100..100, -1), &[2, 2], &[5., 3., 2., 0.]),
        (|x| x.slice_step(1, 1.., i64::MAX).slice(0, 5..), &[0, 1], &[]),
        (|x| ops::concat(&[x.argmax(1).unsqueeze(1), x.slice(1, 1..)], -1), &[2, 3], &[2., 1., 2., 2., 4., 5.]),
        (|x| ops::stack(&x.unbind(1), 0), &[3, 2], &[0., 3., 1., 4., 2., 5.]),
        (|x| &x.split(1, (1, x.dim(1) - 1))[1] + &x.chunk(1, 2)[1], &[2, 2], &[3., 4., 9., 10.]),
        (
            |x| x.narrow(1, 1, 1).pad(&[(1, 0), (0, 1)], -1).pad(&[(1, 0)], 0),
            &[3, 3],
            &[0., -1., -1., 0., 1., -1., 0., 4., -1.],
        ),
        (
            |x| Tensor::eye(x.dim(0)) + Tensor::linspace(1.0, 2.0, x.dim(0)) + Tensor::from(x.dim(1)),
            &[2, 2],
            &[5., 5., 4., 6.],
        ),
    ]);
}

#[test]
fn indices_read_and_add() {
    check(&[
        (|x| x.index_select(1, &Tensor::from_vec(vec![2i32, 0], [2, 1])), &[2, 2, 1], &[2., 0., 5., 3.]),
        (|x| x.index_select(0, &Tensor::scalar(1i64)), &[3], &[3., 4., 5.]),
        (|x| x.gather(0, &integers(&[1, 0]).reshape([1, 2])), &[1, 2], &[3., 1.]),
        (|x| x.index_add(0, &integers(&[1, 1]), x), &[2, 3], &[0., 1., 2., 6., 9., 12.]),
        (|x| x.scatter_add(1, &integers(&[0, 0, 2]).reshape([1, 3]), &(x + 1)), &[2, 3], &[3., 1., 5., 3., 4., 5.]),
    ]);
}

#[test]
fn products_take_vectors_views_integers_and_large_batches() {
    check(&[
        (|x| (x + 1).t().matmul(&Tensor::ones([2, 2])), &[3, 2], &[5., 5., 7., 7., 9., 9.]),
        (|x| x.matmul(&x.select(0, 0)), &[2], &[5., 14.]),
        (|x| x.select(1, 1).matmul(&x.unsqueeze(0)), &[1, 3], &[12., 17., 22.]),
        (|x| x.slice(1, ..0).matmul(&x.t().slice(0, ..0)), &[2, 2], &[0.; 4]),
        (|_| integers(&[1, 2]).unsqueeze(0).matmul(&integers(&[3, 4]).unsqueeze(1)), &[1, 1], &[11.]),
        (
            |_| {
                let ones = Tensor::ones([70000, 2, 2]);
                ones.matmul(&ones).eq(2).all_all()
            },
            &[],
            &[1.],
        ),
    ]);
}

#[test]
fn pooling_counts_padding_as_documented() {
    fn image(x: &Tensor) -> Tensor {
        x.reshape([1, 1, 2, 3]) - 10
    }
    check(&[
        (|x| ops::max_pool2d(&image(x), &Pool2dOptions::new(2).padding(Padding::Same)), &[1, 1, 1, 2], &[-6., -5.]),
        (
            |x| ops::max_pool2d(&image(x).cast(DType::I32), &Pool2dOptions::new(2).padding(Padding::Same)),
            &[1, 1, 1, 2],
            &[-6., -5.],
        ),
        (|x| ops::avg_pool2d(&image(x), &Pool2dOptions::new(2).padding(Padding::Same)), &[1, 1, 1, 2], &[-8., -6.5]),
        (|x| ops::avg_pool2d(&image(x), &Pool2dOptions::new(2).padding((0, 1))), &[1, 1, 1, 2], &[-4.25, -7.]),
    ]);
}

#[test]
fn types_promote_as_in_pytorch() {
    use DType::*;
    let of = |dtype| Tensor::ones([2]).to(Device::CPU).cast(dtype);
    let rows = [
        (of(I8) + of(U8), I16),
        (of(I64) + of(F16), F16),
        (of(F16) + of(BF16), F32),
        (of(F32) * of(F64), F64),
        (of(F32) * of(F64).sum_all(), F32),
        (of(U8) + of(I64).sum_all(), U8),
        (of(I32) * of(F64).sum_all(), F64),
        (of(U8) + 1, U8),
        (of(BF16) * 0.5, BF16),
        (of(I32) * 0.5, F32),
        (of(I32) / of(I32), F32),
        (of(Bool) + of(Bool), Bool),
        (of(Bool) + 1, I64),
        (of(U8).sum(0), I64),
        (of(I32).mean(0), F32),
        (of(I16).sqrt(), F32),
        (of(I16).floor(), I16),
        (of(F16).softmax(0), F16),
        (of(I8).matmul(&of(I8)), I8),
    ];
    rows.iter()
        .enumerate()
        .for_each(|(row, (x, dtype))| assert_eq!((x.check().ok(), x.dtype()), (Some(()), *dtype), "row {row}"));
}

#[test]
fn every_type_moves_compares_and_reduces() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| supports(dtype)) {
        let function: fn(&Tensor) -> Tensor = |x| {
            let picked = ops::concat(&[x.t(), x.t().index_select(0, &x.argmax(1))], 0).pad(&[(1, 0)], 0);
            ops::where_(&picked.eq(picked.max_keepdim(0)), &picked * &picked, &picked).sum(0)
        };
        let x = floats(&[0., 1., 0., 1., 1., 0.]).reshape([2, 3]).cast(dtype);
        [function(&x), compiled_operation(function, &x)].iter().for_each(|result| assert_values(result, &[0., 2., 4.]));
    }
}

#[test]
fn tensors_print_readably() {
    let device = Device::default_device().unwrap();
    let rows = [
        (format!("{}", counting([2, 2]) * -5.5 + 1), "[[  1.0000,  -4.5000],\n [-10.0000, -15.5000]]\nf32 [2, 2]"),
        (format!("{:.1}", floats(&[f32::NAN, 2e9])), "[  NaN, 2.0e9]  f32 [2]"),
        (format!("{:?}", Tensor::arange(2000)), "[   0,    1,    2, ..., 1997, 1998, 1999]  i64 [2000]"),
        (format!("{:?}", Tensor::scalar(true)), "true  bool []"),
        (format!("{}", Tensor::zeros([2, 0])), "[]\nf32 [2, 0]"),
    ];
    rows.iter().for_each(|(text, expected)| assert_eq!(*text, format!("{expected} on {device}")));
    assert_eq!(format!("loss {:.2}", Tensor::full([], 0.126)), "loss 0.13");
    assert!(Tensor::zeros([2]).reshape([3]).to_string().starts_with("failed tensor: reshape:"));
}
