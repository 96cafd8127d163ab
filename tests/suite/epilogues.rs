//! What the compiler moves into convolutions, and their chains.

use crate::support::*;
use sporecast::nn::{BatchNorm2d, Conv2d, SequentialCell};
use sporecast::prelude::*;

/// With statistics that differ between the channels.
fn normalised(net: SequentialCell, conv: Conv2d, channels: usize) -> SequentialCell {
    let norm = BatchNorm2d::new(channels);
    for parameter in [&norm.moving_mean, &norm.moving_variance, &norm.gamma, &norm.beta] {
        parameter.assign(&(Tensor::rand([channels]) * 3 + 0.25)).unwrap();
    }
    net.append(conv).append(norm)
}

#[test]
fn inverted_residuals_compute_what_eager_code_does() {
    set_seed(3);
    // The channels in the middle, and the depthwise window's side, stride, dilation and padding.
    let cases: [[usize; 5]; 5] =
        [[96, 3, 1, 1, 1], [72, 3, 2, 1, 1], [40, 5, 1, 1, 2], [64, 3, 1, 3, 4], [48, 2, 3, 1, 3]];
    for case @ [wide, side, stride, dilation, padding] in
        cases.into_iter().take(if Device::default_device().unwrap() == Device::CPU { 5 } else { 1 })
    {
        let depthwise = Conv2d::new(wide, wide, side).stride(stride).dilation(dilation).padding(padding).groups(wide);
        let net = normalised(SequentialCell::new(), Conv2d::new(8, wide, 1), wide).append(nn::ReLU6);
        let net = normalised(normalised(net, depthwise, wide).append(nn::ReLU6), Conv2d::new(wide, 8, 1), 8);
        let block = |x: &Tensor| {
            let y = net.call(x);
            (&y + if y.shape() == x.shape() { x.clone() } else { y.zeros_like() }).clamp(0, 9)
        };
        let compiled = jit::closure(block);
        // Weights are packed by the third call.
        for shape in [[3, 8, 45, 37], [1, 8, 70, 61], [3, 8, 45, 37], [1, 8, 5, 3]] {
            let x = Tensor::randn(shape) * 8;
            assert_close(&compiled.call(&x), &block(&x), 1e-5, &format!("{case:?} on {shape:?}"));
        }
    }
}

#[test]
fn a_scale_and_a_shift_follow_a_convolution_whether_or_not_its_sums_are_needed() {
    let (conv, x) = (Conv2d::new(4, 20, 3), Tensor::randn([2, 4, 6, 5]));
    let [mean, scale, shift] = [(); 3].map(|()| Tensor::randn([20, 1, 1]));
    for shared in 0..4 {
        let [eager, compiled] = both_ways(&x, |x| {
            let sums = conv.call(x);
            let centred = if shared == 3 { sums.clone() } else { &sums - &mean };
            let scaled = &centred * &scale;
            Ok(((&scaled + &shift).relu6(), [sums, centred, scaled].get(shared).cloned()))
        });
        assert_close(&compiled.0, &eager.0, 1e-5, "the result");
        compiled.1.iter().zip(&eager.1).for_each(|(found, expected)| assert_close(found, expected, 1e-5, "a part"));
    }
}

#[test]
fn bounds_keep_nan_and_the_sign_of_zero() {
    let x = [f32::NEG_INFINITY, -2.0, -0.0, 0.0, 0.5, 6.0, 7.0, f32::INFINITY, f32::NAN];
    let bounds = [(0.0, 6.0), (-1.0, 0.0), (-0.0, 0.25), (1.0, f32::INFINITY)];
    for (low, high) in bounds {
        for [clamped, relu6] in both_ways(&floats(&x), |x| Ok([x.clamp(low, high), x.relu6()])) {
            let text = |x: &Tensor| format!("{:?}", x.to_vec::<f32>().unwrap());
            assert_eq!(text(&clamped), format!("{:?}", x.map(|x| x.clamp(low, high))));
            assert_eq!(text(&relu6), format!("{:?}", x.map(|x| x.clamp(0.0, 6.0))));
        }
    }
}
