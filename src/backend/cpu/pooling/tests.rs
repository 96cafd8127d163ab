use super::*;
use crate::backend::cpu::conv::tests::{
    Image, ROW_MAJOR, assert_close, flat, meeting, output_shape, positions, window,
};

fn cases() -> Vec<([usize; 4], Window)> {
    vec![
        ([64, 6, 10, 10], window([2, 2], [2, 2], [1, 1], [0; 4])),
        ([1, 83, 9, 11], window([3, 3], [2, 2], [1, 1], [1; 4])),
        ([19, 5, 8, 9], window([2, 3], [3, 1], [2, 2], [1, 0, 0, 2])),
        ([2, 3, 11, 7], window([2, 1], [4, 3], [1, 1], [0; 4])),
        ([3, 20, 7, 7], window([7, 7], [1, 1], [1, 1], [0; 4])),
        ([1, 1, 1, 1], window([1, 1], [1, 1], [1, 1], [0; 4])),
        ([0, 3, 4, 4], window([2, 2], [2, 2], [1, 1], [0; 4])),
        ([3, 0, 4, 4], window([2, 2], [2, 2], [1, 1], [0; 4])),
    ]
}

/// Each case at each level, with the orders of its inputs and of its outputs.
fn for_each_setting(check: impl Fn(Level, &Window, [usize; 4], [[usize; 4]; 2], &str)) {
    for (shape, window) in cases() {
        for orders in [[BATCH_LAST; 2], [CHANNELS_LAST; 2], [ROW_MAJOR; 2], [CHANNELS_LAST, BATCH_LAST]] {
            for level in Level::available() {
                check(level, &window, shape, orders, &format!("{shape:?} in orders {orders:?} at {}", level.name()));
            }
        }
    }
}

/// The number and the position of each tap that meets a real element for `output`.
fn members(window: &Window, shape: [usize; 4], [n, c, y, x]: [usize; 4]) -> impl Iterator<Item = (usize, [usize; 4])> {
    (0..window.kernel[0] * window.kernel[1]).filter_map(move |tap| {
        let [y, x] = meeting(window, shape, [y, x], [tap / window.kernel[1], tap % window.kernel[1]])?;
        Some((tap, [n, c, y, x]))
    })
}

#[test]
fn the_first_maximum_or_first_nan_wins_and_takes_the_gradient() {
    for_each_setting(|level, window, shape, [input_order, output_order], context| {
        let (mut x, y_shape) = (Image::new(shape, input_order, 1), output_shape(window, shape, shape[1]));
        for position in positions(shape) {
            let levels = [f32::NAN, -1.0, -2.0, -3.0, -1.0, -2.0, 4.0, f32::NEG_INFINITY];
            x.set(position, levels[((x.get(position).abs() * 12.0) as usize).min(7)]);
        }
        let gradient = Image::new(y_shape, input_order, 2).scattered();
        let (mut maxima, mut winners, mut routed) = (vec![], vec![], vec![0.0; x.operand().len()]);
        for output in positions(y_shape) {
            let beats = |new: f32, best: f32| new > best || (new.is_nan() && !best.is_nan());
            let better = |best: (_, _), new: (_, _)| if beats(x.get(new.1), x.get(best.1)) { new } else { best };
            let (tap, position) = members(window, shape, output).reduce(better).unwrap();
            maxima.push(f64::from(x.get(position)));
            winners.push(tap as u32);
            routed[flat(position, shape)] += f64::from(gradient.get(output));
        }
        let [mut y, mut taps, mut dx] = [y_shape, y_shape, shape].map(|shape| Image::new(shape, output_order, 0));
        let kernel = max(level, window, x.operand(), &[y.operand()]);
        assert_close(&y.computed(&kernel, &[&x]), &maxima, context);
        let kernel = max(level, window, x.operand(), &[y.operand(), taps.operand()]);
        // SAFETY: the kernel was prepared for these images.
        unsafe { kernel.run(&[x.input()], &[y.output(), taps.output()]) }.unwrap();
        assert_close(&y.values(), &maxima, context);
        assert!(positions(y_shape).map(|output| taps.get(output).to_bits()).eq(winners), "{context}");
        let kernel = max_gradient(level, window, &[gradient.operand(), taps.operand()], dx.operand());
        assert_close(&dx.computed(&kernel, &[&gradient, &taps]), &routed, context);
    });
}

#[test]
fn a_sum_covers_its_window_and_spreads_its_gradient_over_it() {
    for_each_setting(|level, window, shape, [input_order, output_order], context| {
        let y_shape = output_shape(window, shape, shape[1]);
        let (x, gradient) = (Image::new(shape, input_order, 1), Image::new(y_shape, input_order, 2));
        let [mut sums, mut spread] = [&gradient, &x].map(|image| vec![0.0; image.operand().len()]);
        for output in positions(y_shape) {
            for (_, position) in members(window, shape, output) {
                sums[flat(output, y_shape)] += f64::from(x.get(position));
                spread[flat(position, shape)] += f64::from(gradient.get(output));
            }
        }
        let [mut y, mut dx] = [y_shape, shape].map(|shape| Image::new(shape, output_order, 0));
        let kernel = sum(level, window, x.operand(), y.operand());
        assert_close(&y.computed(&kernel, &[&x]), &sums, context);
        let kernel = sum_gradient(level, window, gradient.operand(), dx.operand());
        assert_close(&dx.computed(&kernel, &[&gradient]), &spread, context);
    });
}
