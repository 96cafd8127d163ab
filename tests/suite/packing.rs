//! Compiled code holds a large weight once, packed in the place of the original, and nobody can tell.

use crate::support::*;
use sporecast::prelude::*;

/// More calls than it takes to pack a weight for the first time.
const CALLS: usize = 4;

#[derive(Cell)]
struct Net {
    conv: nn::Conv2d,
    /// With a last panel that is not full.
    dense: nn::Dense,
    /// It is cut into three.
    attention: nn::MultiheadAttention,
    matrix: Parameter,
}

impl Construct for Net {
    fn construct(&self, images: &Tensor) -> Tensor {
        let x = self.dense.call(&self.conv.call(images).flatten(2, 3).transpose(1, 2)).matmul(&self.matrix.value());
        self.attention.attend(&x, &x, &x, None)
    }
}

#[jit]
fn served(net: &Net, images: &Tensor) -> Tensor {
    net.call(images)
}

fn net() -> Net {
    let (dense, matrix) = (nn::Dense::new(160, 203), Parameter::new(Tensor::randn([203, 128]) * 0.1));
    Net { conv: nn::Conv2d::new(35, 160, 2), dense, attention: nn::MultiheadAttention::new(128, 2), matrix }
}

fn elements(net: &Net) -> Vec<Vec<f64>> {
    net.get_parameters().iter().map(|parameter| values(&parameter.value())).collect()
}

#[test]
fn packed_weights_are_read_trained_and_used_at_other_sizes_as_before() -> Result<()> {
    let (net, images) = (net(), [[2, 35, 4, 3], [1, 35, 2, 2], [48, 35, 2, 2]].map(Tensor::randn));
    let serve = |calls: usize| {
        let expected = images.each_ref().map(|images| net.call(images));
        for (images, expected) in images.iter().zip(&expected) {
            (0..calls).for_each(|_| assert_close(&served(&net, images), expected, 1e-5, "the result"));
        }
    };
    let before = elements(&net);
    serve(CALLS);
    assert!(elements(&net) == before);
    // Reading has unpacked them, and now it takes longer.
    serve(cases(70) as usize);
    let opt = optim::SGD::new(net.trainable_params(), 0.1);
    jit::closure(|images: &Tensor| opt.step(&value_and_grad(&net, || net.call(images).square().sum_all())?.1))
        .call(&images[0])?;
    assert!(elements(&net) != before);
    serve(CALLS);
    Ok(())
}

#[test]
fn threads_may_read_weights_while_others_pack_and_use_them() {
    for _ in 0..cases(5).max(1) {
        let (net, images) = (net(), Tensor::randn([1, 35, 3, 3]));
        let (expected, before) = (net.call(&images), elements(&net));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    (0..3 * CALLS).for_each(|_| assert_close(&served(&net, &images), &expected, 1e-5, "the result"))
                });
            }
            (0..CALLS).for_each(|_| drop(served(&net, &images)));
            assert!(elements(&net) == before);
        });
    }
}

#[test]
#[cfg(target_os = "linux")]
fn serving_and_tuning_hold_each_weight_once() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let layer = |net: nn::SequentialCell, _| net.append(nn::Dense::new(512, 512));
        let (net, x) = ((0..64).fold(nn::SequentialCell::new(), layer), Tensor::ones([4, 512]));
        net.freeze();
        net.call(&x).check().unwrap();
        let (before, weights) = (memory("VmHWM"), 64 << 20);
        let serve = jit::closure(|x: &Tensor| net.call(x));
        let tune = jit::closure(|x: &Tensor| grad(x, |x| net.call(x).sum_all()));
        (0..CALLS).for_each(|_| serve.call(&x).check().unwrap());
        (0..CALLS).for_each(|_| tune.call(&x).unwrap().check().unwrap());
        assert!(memory("VmHWM") < before + weights / 2, "{} more", memory("VmHWM") - before);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_cache_takes_the_memory_of_its_positions() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let (token, mut caches) = (Tensor::ones([1, 4, 1, 256]), vec![nn::KvCache::new(1, 4, 256); 10]);
        let before = memory("VmHWM");
        (0..400).for_each(|_| caches = Vec::from_iter(caches.iter().map(|cache| cache.append(&token, &token))));
        let bytes = 2 * caches.len() * (400 << 12);
        assert!(memory("VmHWM") < before + bytes + bytes / 4, "{} more", memory("VmHWM") - before);
        assert_values(&caches[9].values().sum_all(), &[400.0 * 1024.0]);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_tensor_that_keeps_growing_leaves_no_trail_of_spare_memory() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let (row, before) = (Tensor::ones([1, 1024]), memory("VmHWM"));
        let grown = (0..400)
            .fold(vec![row.clone(); 4], |all, _| Vec::from_iter(all.iter().map(|rows| ops::concat(&[rows, &row], 0))));
        assert!(memory("VmHWM") < before + 5 * grown.len() * (400 << 12), "{} more", memory("VmHWM") - before);
    });
}
