//! Transforms of images, and mapping on several threads.

use crate::support::*;
use data::{Dataset, vision};
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::sync::{Arc, Barrier};

#[test]
fn a_parallel_map_gives_what_a_map_does() {
    let noisy = |x: Tensor| x + Tensor::rand([]);
    let indexed = Dataset::from_tensors(counting([23])).shuffle(4);
    for source in [indexed.clone(), indexed.filter(|x| values(x)[0] != 3.0)] {
        let items = |set: Dataset<Tensor>| Vec::from_iter(set.epoch(2).map(|item| values(&item.unwrap())));
        assert_eq!(items(source.clone().parallel_map(3, noisy)), items(source.map(noisy)));
    }
}

#[test]
fn a_parallel_map_reads_items_at_once_and_reports_a_panic() {
    let barrier = Arc::new(Barrier::new(2));
    let set = Dataset::from_fn(4, move |index| Ok((barrier.wait(), index).1));
    let items = Vec::from_iter(
        set.parallel_map(2, |index| if index == 2 { panic!("no second") } else { Tensor::from([index]) }).epoch(0),
    );
    assert_error(items[2].as_ref().unwrap_err(), ErrorKind::Other, "no second");
    assert_values(items[3].as_ref().unwrap(), &[3.0]);
}

#[test]
fn fixed_transforms_follow_their_definitions() {
    let image = vision::to_tensor(&Tensor::from([[[255u8, 0, 51], [0, 255, 102]]]));
    assert_eq!(image.shape().to_vec(), [3, 1, 2]);
    assert_values(&vision::normalize(&image, &[0.5, 0.0, 0.2], &[0.5]), &[1.0, -1.0, 0.0, 2.0, 0.0, 0.4]);
    assert_values(&vision::grayscale(&image), &[0.2989 + 0.0228, 0.587 + 0.0456]);
    assert_values(&vision::center_crop(&counting([1, 1, 5]), (2, 2)), &[2.0, 3.0, 0.0, 0.0]);
    assert_eq!(vision::resize_shorter(&counting([3, 10, 25]), 4).shape().to_vec(), [3, 4, 10]);
    assert_fails(&vision::normalize(&image, &[0.0; 2], &[1.0]), ErrorKind::Shape, "3 channels");
}

#[test]
fn random_transforms_reach_all_their_outcomes_and_no_others() {
    set_seed(1);
    let image = counting([1, 2, 3]) + 1;
    let outcomes = |transform: &dyn Fn() -> Tensor| {
        let all = Vec::from_iter((0..40).map(|_| transform().flatten(0, -1).i(0)));
        values(&ops::stack(&all, 0).unique())
    };
    assert_eq!(outcomes(&|| vision::random_crop(&image, (1, 2), 0)), [1.0, 2.0, 4.0, 5.0]);
    assert_eq!(outcomes(&|| vision::random_crop(&image, (4, 5), 1)), [0.0]);
    assert_eq!(outcomes(&|| vision::random_horizontal_flip(&image, 0.5)), [1.0, 3.0]);
    assert_eq!(outcomes(&|| vision::random_vertical_flip(&image, 1.0)), [4.0]);
    assert_close(&vision::random_rotation(&image, 3.0), &image, 0.0, "a small turn");
    let grey = Tensor::full([3, 8, 8], 0.5);
    assert_close(&vision::random_resized_crop(&grey, 4, 0.1..=1.0), &grey.i((.., ..4, ..4)), 1e-6, "a plain image");
    let levels = outcomes(&|| vision::color_jitter(&grey, 0.4, 0.4, 0.4));
    assert!((0.299..0.35).contains(&levels[0]) && (0.65..0.701).contains(levels.last().unwrap()), "{levels:?}");
    assert_fails(&vision::random_crop(&image, 3, 0), ErrorKind::Shape, "does not fit");
}

/// `f64` has no kernel, and takes the definition that is compared with PyTorch.
#[test]
fn resizing_and_joining_take_channels_last() {
    use ops::Interpolation::{Cubic, Linear};
    let pixels = counting([2, 40, 7, 19]).sin();
    for mode in [Linear { align_corners: false }, Cubic { align_corners: true }] {
        let resized = |images: &Tensor| {
            let joined = ops::concat(&[images.clone(), images * 2], 1);
            vision::resize(&vmap(&joined, |image| ops::interpolate(&image, [57, 12], mode)), (9, 5))
        };
        let expected = resized(&pixels.to(Device::CPU).cast(DType::F64).permute([0, 3, 1, 2]));
        for found in both_ways(&pixels, |pixels| Ok(resized(&pixels.permute([0, 3, 1, 2])))) {
            assert_close(&found, &expected, 1e-5, "channels last");
        }
    }
    let ends = ops::interpolate(&floats(&[1.0, f32::NAN, 3.0]), [2], Linear { align_corners: true });
    assert_values(&ends, &[1.0, 3.0]);
}
