//! Each candidate against the native CPU. Where the device has no matrix instructions, they are emulated.

use super::layers::{FULL, results, window};
use super::*;
use DType::{BF16, F16, F32};

/// Devices that take this candidate wherever it is offered. `cubecl-cpu` has no cubes to run one.
fn forcing(name: &'static str) -> Vec<Device> {
    let on_cubes = runtimes().into_iter().filter(|runtime| matches!(runtime.capabilities.units, Units::Cubes(_)));
    let force = |runtime| {
        let device = variant(runtime, name, if name.starts_with("f32 attention") { without_cores } else { with_cores });
        runtime_of(device).unwrap().verdicts.lock().forced = Some((name, 0));
        device
    };
    on_cubes.map(force).collect()
}

fn without_cores(device: &mut Capabilities) {
    (device.has_matrix_instructions, device.has_quick_barriers, device.parallelism) = (false, true, 64);
    device.max_shared_bytes = 32 << 10;
}

pub(super) fn with_cores(device: &mut Capabilities) {
    device.emulates_matrix_instructions = !device.has_matrix_instructions;
    if device.emulates_matrix_instructions {
        // The emulation's own.
        device.max_shared_bytes -= 8 << 10;
    }
    (device.has_matrix_instructions, device.suits_library, device.parallelism) = (true, true, 64);
}

/// Runs `compute` with a candidate, which must be taken so many times. Errors count against each result's largest element.
#[track_caller]
fn assert_right(name: &'static str, uses: usize, tolerance: f64, compute: impl Fn(Device) -> Vec<Array>) {
    for device in forcing(name) {
        for (index, (found, expected)) in compute(device).iter().zip(compute(Device::CPU)).enumerate() {
            let sizes = run(Op::Cast(F32), &[&expected]).to_vec::<f32>().unwrap().into_iter().map(f32::abs);
            let absolute = tolerance * f64::from(sizes.filter(|size| size.is_finite()).fold(0.0, f32::max));
            let ulp = 2.0 * crate::backend::cube::launch::Candidate::rounding_of(expected.ty().dtype);
            assert_close(found, &expected, [ulp, absolute], &format!("result {index} of {name}"));
        }
        assert_eq!(runtime_of(device).unwrap().verdicts.lock().forced, Some((name, uses)));
    }
}

fn typed(definition: impl Definition, epilogue: Epilogue, result: DType) -> Op {
    Op::Heavy(Heavy { epilogue, ..Heavy::new(definition.into(), result) })
}

/// The shapes that fit the shared memory of every device of the run.
fn product_shapes() -> &'static [&'static str] {
    let has_cores = runtimes().iter().all(|runtime| runtime.capabilities.has_matrix_instructions);
    &["mma 32x64", "mma 64x128", "mma 128x128", "mma 128x256"][..if has_cores { 4 } else { 2 }]
}

/// Plain, with both operands transposed, and with each epilogue.
fn products(device: Device, dtype: DType, [m, k, n]: [usize; 3]) -> Vec<Array> {
    let matrix = |shape: [usize; 2]| sample(device, dtype, &shape, 1.0);
    let (a, b, bias) = (matrix([m, k]), matrix([k, n]), random(device, &[n]));
    let (at, bt) = (permuted(&matrix([k, m]), &[1, 0]), permuted(&matrix([n, k]), &[1, 0]));
    vec![
        run(typed(Product, Epilogue { addend: false, ..FULL }, dtype), &[&at, &bt, &bias]),
        run(finished(Product, FULL), &[&a, &b, &bias, &random(device, &[m, n])]),
    ]
}

#[test]
fn products_on_tensor_cores_take_any_size_and_layout() {
    for name in product_shapes() {
        assert_right(name, 4, 1e-5, |device| {
            [[72, 104, 136], [328, 40, 8]].map(|sizes| products(device, F16, sizes)).concat()
        });
    }
    assert_right("mma 32x64", 4, 1e-5, |device| {
        // Elements that are loaded one by one, and a sum that is split.
        [products(device, BF16, [35, 45, 67]), products(device, F16, [1, 8200, 64])].concat()
    });
    assert_right("mma 32x64", 1, 1e-5, |device| {
        let a = permuted(&sample(device, F16, &[2, 9, 3, 40], 1.0), &[0, 2, 1, 3]);
        let b = run(Op::Broadcast(sizes(&[2, 3, 40, 72])), &[&sample(device, F16, &[2, 1, 40, 72], 1.0)]);
        vec![run(heavy(Product), &[&a, &b])]
    });
}

/// The three passes over images with channels last.
fn convolutions(device: Device, dtype: DType, stride: usize, [channels, filters]: [usize; 2]) -> Vec<Array> {
    let conv = Conv { window: window([3, 2], [stride, 1], [1, 2], [1, 1], [1, 1]).into(), groups: 1 };
    let images = |shape: [usize; 4]| permuted(&sample(device, dtype, &shape, 1.0), &[0, 3, 1, 2]);
    let (x, gradient) = (images([2, 9, 7, channels]), images([2, 8 / stride + 1, 7, filters]));
    let weights = sample(device, dtype, &[filters, channels, 3, 2], 1.0);
    vec![
        run(
            typed(conv.clone(), Epilogue { addend: false, ..FULL }, dtype),
            &[&x, &weights, &random(device, &[filters])],
        ),
        run(heavy(ConvInputGradient(conv.clone(), x.ty().shape.clone())), &[&gradient, &weights]),
        run(heavy(ConvWeightGradient(conv, weights.ty().shape.clone())), &[&gradient, &x]),
    ]
}

#[test]
fn convolutions_on_tensor_cores_take_any_window() {
    assert_right("mma 32x64", 6, 1e-5, |device| {
        [convolutions(device, F16, 2, [40, 72]), convolutions(device, BF16, 1, [3, 10])].concat()
    });
}

#[test]
fn the_librarys_kernels_agree_with_the_cpu() {
    for name in ["cubek simple", "cubek double-buffered"] {
        assert_right(name, 2, 1e-5, |device| products(device, F32, [100, 50, 90]));
    }
    assert_right("cubek convolution", 3, 1e-5, |device| convolutions(device, F32, 1, [36, 40]));
    for (name, dtype) in [("cubek ordered f16", F16), ("cubek double-buffered bf16", BF16)] {
        if runtimes().iter().all(|runtime| runtime.capabilities.tensor_cores.contains(&dtype)) {
            assert_right(name, 2, 1e-5, |device| products(device, dtype, [104, 56, 88]));
        }
    }
}

/// The mixed values, the statistics and the three gradients, with heads inside positions and keys that two heads share.
fn attend(
    device: Device,
    dtype: DType,
    options: Attention,
    [queries, keys, deep, wide]: [usize; 4],
    masked: bool,
) -> Vec<Array> {
    let heads = |len, count, features| {
        let array = permuted(&sample(device, dtype, &[2, len, count, features], 1.0), &[0, 2, 1, 3]);
        run(Op::Broadcast(sizes(&[2, 2, len, features])), &[&array])
    };
    let (q, k, v, gradient) =
        (heads(queries, 2, deep), heads(keys, 1, deep), heads(keys, 2, wide), heads(queries, 2, wide));
    let hidden = draws(2).enumerate().map(|(at, draw)| if at < keys || draw < 0.2 { f64::NEG_INFINITY } else { draw });
    let mask = array(device, F32, &[1, 1, queries, keys], hidden.map(Number::Float).take(queries * keys));
    let mask = run(Op::Broadcast(sizes(&[2, 2, queries, keys])), &[&mask]);
    let state = integers(device, DType::U32, &[7, 0, 3, 0]);
    let operands =
        Vec::from_iter([&q, &k, &v].into_iter().chain(masked.then_some(&mask)).chain(options.dropout.map(|_| &state)));
    let mixed = results(typed(options, Epilogue::NONE, dtype), &operands);
    let back =
        results(heavy(AttentionGradient(options)), &[&[&gradient, &mixed[0], &mixed[1]], &operands[..]].concat());
    [mixed[0].clone()].into_iter().chain(back).collect()
}

#[test]
fn fused_attention_and_its_gradients_take_masks_windows_and_dropout() {
    let plain = Attention { scale: 0.4, causal: false, window: None, dropout: None };
    let causal = Attention { causal: true, ..plain };
    let dropping = Attention { window: Some(20), dropout: Some(Dropout { probability: 0.3, stream: 2 }), ..causal };
    for name in ["attention 128x32", "attention gradient 64x32"] {
        assert_right(name, 3, 2e-3, |device| {
            // In the second, the first queries see no key.
            let lens = [[150, 170, 24, 32], [140, 70, 24, 32], [1, 40, 24, 32]];
            lens.map(|lens| attend(device, F16, causal, lens, false)).concat()
        });
    }
    for name in ["attention 64x64", "attention gradient 64x32"] {
        assert_right(name, 1, 2e-2, |device| attend(device, BF16, plain, [70, 75, 20, 9], true));
        assert_right(name, 1, 2e-3, |device| attend(device, F16, dropping, [100, 130, 32, 32], false));
    }
    assert_right("attention gradient 64x16", 1, 2e-3, |device| attend(device, F16, causal, [70, 90, 96, 128], false));
}

#[test]
fn attention_is_fused_without_tensor_cores_too() {
    let plain = Attention { scale: 0.4, causal: false, window: None, dropout: None };
    let causal = Attention { causal: true, ..plain };
    let dropping = Attention { window: Some(20), dropout: Some(Dropout { probability: 0.3, stream: 2 }), ..causal };
    for name in ["f32 attention 64x64", "f32 attention gradient 64x64"] {
        assert_right(name, 3, 1e-5, |device| {
            // In the first, the first queries see no key.
            let cases = [(causal, [140, 70, 24, 32]), (dropping, [100, 130, 32, 32]), (plain, [70, 75, 20, 9])];
            cases.map(|(options, lens)| attend(device, F32, options, lens, !options.causal)).concat()
        });
    }
    for name in ["f32 attention 32x64", "f32 attention gradient 32x64"] {
        assert_right(name, 1, 2e-3, |device| attend(device, F16, causal, [40, 70, 96, 136], false));
    }
}

/// Two products, the three convolutions, and attention both ways.
pub(super) fn one_of_each(device: Device) -> Vec<Array> {
    let causal = Attention { scale: 0.4, causal: true, window: None, dropout: None };
    let attended = attend(device, F16, causal, [150, 170, 24, 32], false);
    [products(device, F16, [72, 104, 136]), convolutions(device, F16, 2, [40, 72]), attended].concat()
}

/// It needs `cuda`, for which `.ci/stand_in` will do, and a process of its own, because it allows TF32.
#[test]
#[ignore = "needs CUDA"]
fn cuda_takes_every_candidate_and_tf32_only_when_allowed() {
    let device: Device = "cuda".parse().unwrap();
    let offered = |dtypes: &[DType]| {
        for &dtype in dtypes {
            products(device, dtype, [520, 264, 520]);
            convolutions(device, dtype, 1, [64, 128]);
        }
        let verdicts = runtime_of(device).unwrap().verdicts.lock();
        assert_eq!(verdicts.dropped, [""; 0]);
        std::collections::BTreeSet::from_iter(verdicts.winners.keys().flat_map(|(.., names)| names.clone()))
    };
    let dropout = Some(Dropout { probability: 0.3, stream: 2 });
    attend(device, BF16, Attention { scale: 0.4, causal: true, window: None, dropout }, [150, 170, 64, 64], false);
    attend(device, F32, Attention { scale: 0.4, causal: true, window: None, dropout }, [150, 170, 64, 64], false);
    for (dtype, features) in [(F16, 96), (F16, 128), (F32, 128), (BF16, 256)] {
        let plain = Attention { scale: 0.4, causal: false, window: None, dropout: None };
        attend(device, dtype, plain, [70, 90, features, features], true);
    }
    let by_default = offered(&[F32, F16, BF16]);
    crate::set_tf32(true);
    let added = Vec::from_iter(offered(&[F32]).difference(&by_default).copied());
    assert_eq!(added, ["cubek convolution tf32", "cubek double-buffered tf32", "cubek simple tf32"]);
    assert_eq!(by_default.len(), 22, "{by_default:?}");
}
