//! Operations, layers and optimizers against PyTorch: results and gradients, eager and compiled, at two sets of sizes.

use crate::support::*;
use nn::Reduction;
use ops::{Interpolation::*, Order::*, PadMode::*};
use sporecast::prelude::*;
use std::collections::BTreeMap;
use std::sync::LazyLock;

static SAVED: LazyLock<BTreeMap<String, Tensor>> =
    LazyLock::new(|| io::load_checkpoint("tests/data/pytorch.safetensors").unwrap());

fn under(prefix: &str) -> BTreeMap<String, Tensor> {
    SAVED.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor.clone()))).collect()
}

fn flat(parts: &[Tensor]) -> Tensor {
    ops::concat(&Vec::from_iter(parts.iter().map(|part| part.cast(DType::F32).flatten(0, -1))), 0)
}

/// The result, and the gradients of the parameters and of the float inputs.
fn differentiate<C: Cell>(
    cell: &C,
    inputs: &[Tensor],
    function: impl Fn(&C, &[Tensor]) -> Tensor,
) -> Result<(Tensor, Gradients, Vec<Tensor>)> {
    let (floats, mut result) = (Vec::from_iter(inputs.iter().filter(|input| input.dtype() == DType::F32)), None);
    let (_, gradients, of_inputs) = value_and_grad_at(cell, &floats, |floats| {
        let mut floats = floats.iter();
        let inputs =
            inputs.iter().map(|input| if input.dtype() == DType::F32 { floats.next().unwrap() } else { input }.clone());
        let result = result.insert(function(cell, &Vec::from_iter(inputs)));
        (result.flatten(0, -1) * Tensor::arange(result.numel()).cos()).sum_all()
    })?;
    Ok((result.unwrap(), gradients, of_inputs))
}

#[track_caller]
fn layer<C: Cell>(name: &str, cell: C, function: fn(&C, &[Tensor]) -> Tensor) {
    let loaded = io::load_param_into_net(&cell, &under(&format!("{name}/parameter/"))).unwrap();
    assert!(loaded.not_loaded.is_empty() && loaded.unused.is_empty(), "{name}: {loaded:?}");
    let traces = std::sync::atomic::AtomicUsize::new(0);
    let compiled = jit::closure(|(cell, inputs): &(&C, Vec<Tensor>)| {
        traces.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        differentiate(*cell, inputs, function)
    });
    let compiled = compiled.hash_args(name).compile_once();
    for size in 0..2 {
        let inputs = || {
            Vec::from_iter(under(&format!("{name}/{size}/input/")).values().map(|input| input.reshape(input.shape())))
        };
        let eager = (size == 0).then(|| differentiate(&cell, &inputs(), function));
        for (mode, outcome) in
            eager.into_iter().map(|outcome| ("eager", outcome)).chain([("compiled", compiled.call(&(&cell, inputs())))])
        {
            let case = format!("{name}, {mode}, at the sizes {size}");
            let (result, gradients, of_inputs) = outcome.unwrap_or_else(|error| panic!("{case}: {error}"));
            assert_close(&result, &SAVED[&format!("{name}/{size}/result")], 2e-5, &case);
            let (parameters, mut of_inputs) = (cell.get_parameters(), of_inputs.iter());
            for (key, expected) in under(&format!("{name}/{size}/gradient/")) {
                let gradient =
                    parameters.named(&key).map_or_else(|| of_inputs.next(), |parameter| gradients.get(parameter));
                assert_close(gradient.unwrap(), &expected, 5e-5, &format!("{case}: the gradient of {key}"));
            }
        }
    }
    // Sizes of 1 that broadcast, or stop doing so, are a guard. So is a number of elements that a mask chooses.
    let is_guarded = ["einsum", "by_tensors", "put", "counts"].contains(&name);
    assert!(traces.into_inner() <= 1 + usize::from(is_guarded), "{name} was traced again");
}

#[track_caller]
fn case(name: &str, function: fn(&(), &[Tensor]) -> Tensor) {
    layer(name, (), function);
}

#[test]
fn ordering_and_arranging() {
    case("sort", |_, x| {
        flat(&[<[_; 2]>::from(x[0].sort(1, Ascending)), x[0].round().sort(2, Descending).into()].concat())
    });
    case("topk", |_, x| flat(&<[_; 2]>::from(x[0].topk(1, 3))));
    case("cumsum", |_, x| flat(&[x[0].cumsum(1), x[0].gt(0).cumsum(-1)]));
    case("arrange", |_, x| {
        flat(&[x[0].flip([0, 2]), x[0].roll(1, -7), x[0].tile([2, 1]), x[0].repeat_interleave(0, 2)])
    });
    case("triangles", |_, x| flat(&[x[0].tril(-1), x[0].triu(2)]));
    case("one_hot", |_, x| x[1].one_hot(5) * &x[0]);
    case("subscripts", |_, x| {
        let inner = Dim::from(1)..x[0].dim(1) - 1;
        flat(&[
            x[0].i((-1, 1.., ..=2)),
            x[0].slice_assign((1, inner.clone()), x[1].i(inner)).slice_assign((.., .., -1), 7),
        ])
    });
    case("scatter", |_, x| x[0].scatter(1, &x[1], &x[2]));
    case("pad", |_, x| flat(&[Reflect, Replicate, Circular].map(|mode| x[0].pad_with(&[(2, 1), (0, 3)], mode))));
    case("einsum", |_, x| {
        let (two, one) = (&x[..2], &x[1..2]);
        flat(&[
            ops::einsum("bij,jk,bkl->lbi", x),
            ops::einsum("...j,jj", two),
            ops::einsum("ii", one),
            ops::einsum("aij, kl -> li", two),
        ])
    });
}

#[test]
fn resampling() {
    case("nearest", |_, x| ops::interpolate(&x[0], [3, 9], Nearest));
    case("linear", |_, x| ops::interpolate(&x[0], [3, 9], Linear { align_corners: false }));
    case("linear_aligned", |_, x| ops::interpolate(&x[0], [3, 9], Linear { align_corners: true }));
    case("cubic", |_, x| ops::interpolate(&x[0], [3, 9], Cubic { align_corners: false }));
    case("cubic_aligned", |_, x| ops::interpolate(&x[0], [3, 9], Cubic { align_corners: true }));
    case("adaptive", |_, x| {
        let both = |size| [nn::AdaptiveAvgPool2d::new(size).call(&x[0]), nn::AdaptiveMaxPool2d::new(size).call(&x[0])];
        flat(&[[3, 5], [1, 1]].map(both).concat())
    });
    case("pool1d", |_, x| {
        flat(&[nn::MaxPool1d::new(3).stride(2).padding(1).call(&x[0]), nn::AvgPool1d::new(2).call(&x[0])])
    });
}

#[test]
fn activations_and_losses() {
    case("activations", |_, x| {
        let x = &x[0];
        flat(&[
            x.log_sigmoid(),
            x.softsign(),
            x.mish(),
            x.elu(0.5),
            x.selu(),
            x.relu6(),
            x.hardsigmoid(),
            x.hardswish(),
            x.glu(-1),
        ])
    });
    case("rotary", |_, x| {
        flat(&[false, true].map(|interleaved| nn::Rotary::new().base(100.0).interleaved(interleaved).apply(&x[0], 3)))
    });
    case("differences", |_, x| {
        flat(&[
            nn::L1Loss::new().loss(&x[0], &x[1]),
            nn::MSELoss::new().reduction(Reduction::Sum).loss(&x[0], &x[1]),
            nn::SmoothL1Loss::new().beta(1.5).reduction(Reduction::None).loss(&x[0], &x[1]),
            nn::KLDivLoss::new().reduction(Reduction::BatchMean).loss(&x[0].log_softmax(1), &x[1].softmax(1)),
        ])
    });
    case("bce", |_, x| {
        nn::BCEWithLogitsLoss::new()
            .weight(&(&x[2] + 1))
            .pos_weight(&(&x[2] * 0.5))
            .loss(&(&x[0] * 20), &x[1].sigmoid())
    });
    case("cross_entropy", |_, x| {
        let weighted = nn::CrossEntropyLoss::new().weight(&x[2]);
        flat(&[
            weighted.clone().ignore_index(2).label_smoothing(0.2).loss(&x[0], &x[1]),
            nn::CrossEntropyLoss::new().ignore_index(3).reduction(Reduction::None).loss(&x[0], &x[1]),
            weighted.label_smoothing(0.1).loss(&x[0], &(x[1].one_hot(4) * 0.8 + 0.05)),
        ])
    });
}

fn called(cell: &impl Construct, x: &[Tensor]) -> Tensor {
    cell.call(&x[0])
}

#[test]
fn convolutions_and_norms() {
    layer("Conv1d", nn::Conv1d::new(4, 6, 3).stride(2).padding(2).dilation(2).groups(2).has_bias(true), called);
    layer(
        "Conv1dTranspose",
        nn::Conv1dTranspose::new(4, 2, 3).stride(2).padding(1).output_padding(1).has_bias(true),
        called,
    );
    let spread =
        nn::Conv2dTranspose::new(4, 2, (3, 2)).stride((2, 3)).padding((3, 1)).output_padding((0, 2)).dilation((1, 2));
    layer("Conv2dTranspose", spread.groups(2).has_bias(true), called);
    layer("Conv2dTranspose_same", nn::Conv2dTranspose::new(2, 1, 3).stride(2), called);
    layer("GroupNorm", nn::GroupNorm::new(2, 4), called);
    layer("InstanceNorm", nn::InstanceNorm::new(4), called);
    layer("RMSNorm", nn::RMSNorm::new(5), called);
    layer("PReLU", nn::PReLU::new(4), called);
}

#[test]
fn a_transposed_convolution_without_its_kernel_agrees() {
    let (x, w) =
        (SAVED["Conv2dTranspose/0/input/0"].to(Device::CPU), SAVED["Conv2dTranspose/parameter/weight"].to(Device::CPU));
    let options = ops::Conv2dOptions::new().stride((2, 3)).padding((3, 1)).dilation((1, 2)).groups(2);
    let bias = SAVED["Conv2dTranspose/parameter/bias"].to(Device::CPU);
    let wide = ops::conv_transpose2d(&x.cast(DType::F64), &w, Some(&bias), &options, (0, 2));
    assert_close(&wide, &SAVED["Conv2dTranspose/0/result"], 1e-6, "in f64");
}

#[test]
fn recurrent_layers() {
    layer("LSTM", nn::LSTM::new(3, 2).num_layers(2).bidirectional(true), |lstm, x| {
        let (outputs, (hidden, cell)) = lstm.run(&x[0], Some(&(x[2].clone(), x[3].clone())), Some(&x[1]));
        flat(&[outputs, hidden, cell])
    });
    layer("GRU", nn::GRU::new(3, 2).num_layers(2).bidirectional(true), |gru, x| {
        flat(&<[_; 2]>::from(gru.run(&x[0], Some(&x[2]), Some(&x[1]))))
    });
    layer("RNN", nn::RNN::new(3, 4).has_bias(false), called);
}

#[test]
fn transformer_layers() {
    layer("TransformerEncoderLayer", nn::TransformerEncoderLayer::new(4, 2, 6), called);
    let decoder = nn::TransformerDecoderLayer::new(4, 2, 6).activation(Tensor::gelu_erf).norm_first(true);
    layer("TransformerDecoderLayer", decoder, |decoder, x| decoder.call(&(x[0].clone(), x[1].clone())));
}

#[test]
fn optimizers_with_groups_a_schedule_and_clipping() {
    #[jit]
    fn scheduled_step(pair: &[Parameter; 2], opt: &dyn Optimizer) -> Result<()> {
        let (_, grads) = value_and_grad(pair, || (pair[0].value() * &pair[1] - 1).square().sum_all())?;
        opt.step(&grads.clip_by_global_norm(3.0))
    }
    for name in ["AdamW", "Adagrad"] {
        let (pair, schedule) =
            ([0, 1].map(|row| Parameter::new(SAVED["optim/start"].i(row))), optim::Schedule::cosine(6, 0.0));
        let slow = optim::Group::new(pair[1].clone()).lr_factor(0.5).weight_decay(0.3);
        let opt: Box<dyn Optimizer> = match name {
            "AdamW" => Box::new(optim::AdamW::new(pair.clone(), 0.1).epsilon(0.01).group(slow).schedule(schedule)),
            _ => Box::new(optim::Adagrad::new(pair.clone(), 0.1).weight_decay(0.1).schedule(schedule)),
        };
        (0..5).for_each(|_| scheduled_step(&pair, &*opt).unwrap());
        assert_close(
            &ops::stack(&pair.map(|parameter| parameter.value()), 0),
            &SAVED[&format!("optim/{name}")],
            1e-5,
            name,
        );
    }
    assert_traces("scheduled_step", 2);
}

#[test]
fn indexing_by_tensors_and_masks() {
    case("by_tensors", |_, x| {
        let [x, i, j] = [&x[0], &x[1], &x[2]];
        flat(&[x.i((i, j)), x.i((i, .., j)), x.i((1, j, i)), x.i((.., 1.., j)), x.i(x.gt(0)), x.i((.., x.i(0).gt(0)))])
    });
    case("put", |_, x| {
        let [x, rows, columns, values] = [&x[0], &x[1], &x[2], &x[3]];
        flat(&[
            x.slice_assign((rows, .., columns), values.i((0, 0))),
            x.slice_assign(x.i((.., .., 0)).gt(0), values.i((1, 0))),
            x.slice_assign(x.gt(1), 7),
            x.slice_add(rows, values.i((0, 0, 0))),
        ])
    });
}

#[test]
fn searching_and_counting() {
    case("median", |_, x| flat(&[x[0].median(1).0, x[0].median(1).1, x[0].median_all()]));
    case("search", |_, x| {
        let (whole, sorted) = (x[0].round(), x[0].round().sort(-1, Ascending).0);
        let left = sorted.searchsorted(&whole.i((.., .., ..3)), ops::Tie::Left);
        flat(&[left, sorted.i((0, 0)).searchsorted(&whole, ops::Tie::Right), x[0].clone()])
    });
    case("counts", |_, x| {
        let found = x[1].unique_all();
        flat(&[found.values, found.inverse, found.counts, x[1].bincount(None, 7), x[1].bincount(Some(&x[0]), 0)])
    });
}

#[test]
fn angles_diagonals_patches_and_running_folds() {
    case("angles", |_, x| flat(&[x[0].atan2(&x[1]), (x[0].abs() + 1.1).acosh(), (&x[0] / 9).atanh()]));
    case("running", |_, x| flat(&[x[0].cumprod(1), (&x[0] * x[0].gt(-1)).cumprod(-1), (&x[0] * 30).logcumsumexp(2)]));
    case("diagonals", |_, x| {
        let x = &x[0];
        flat(&[x.diagonal(1, 2, 0), x.diagonal(-2, 1, 2), x.i(0).diag_embed(), x.i((0, 0)).outer(&x.i((1, .., 1)))])
    });
    case("patches", |_, x| {
        let options = ops::Conv2dOptions::new().dilation((2, 1)).padding(1).stride(2);
        let x = &x[0];
        flat(&[
            x.unfold(2, 3, 2),
            ops::unfold(x, (2, 3), &options),
            ops::pixel_shuffle(x, 2),
            ops::pixel_unshuffle(x, 2),
        ])
    });
    case("antialias", |_, x| data::vision::resize(&x[0], (3, 6)));
}

#[test]
fn fourier_transforms() {
    case("spectra", |_, x| {
        let options = ops::StftOptions::new(6).hop_length(2).window(&ops::hann_window(5));
        let (frames, pairs) = (ops::stft(&x[0].flatten(1, 2), &options), x[0].narrow(2, 0, 2));
        let signals = ops::istft(&(&frames * frames.narrow(-1, 0, 1)), &options, 19);
        flat(&[pairs.fft(0), pairs.ifft(-1), x[0].rfft(1), frames, pairs.irfft(-1, 7), pairs.irfft(-1, 4), signals])
    });
}

#[cfg(feature = "linalg")]
#[test]
fn linear_systems_and_factorisations() {
    case("factors", |_, x| {
        let square = x[0].i((.., ..3, ..3)) + Tensor::eye(3) * 3;
        let ((q, r), (u, s, v)) = (x[0].qr(), x[0].svd());
        let lower = (square.matmul(&square.t()) + Tensor::eye(3)).cholesky();
        flat(&[
            square.solve(&x[0].i((0, ..3))),
            square.inverse(),
            lower,
            q.square(),
            r.square(),
            u.square(),
            s,
            v.square(),
        ])
    });
    let flat = Tensor::ones([2, 2]);
    assert_fails(&flat.inverse(), sporecast::ErrorKind::Value, "singular");
    assert_fails(&(-&flat).cholesky(), sporecast::ErrorKind::Value, "not positive definite");
    assert_fails(&(flat * f32::NAN).svd().1, sporecast::ErrorKind::Value, "not finite");
    let of_equal_values = grad(&Tensor::eye(2), |x| Ok(x.svd().1.sum_all())).unwrap();
    assert_values(&of_equal_values, &[1.0, 0.0, 0.0, 1.0]);
}

#[test]
fn losses_of_sequences_and_of_ignored_labels() {
    case("ctc", |_, x| {
        let (logs, each) = (x[0].log_softmax(2), nn::CTCLoss::new().reduction(Reduction::None).zero_infinity(true));
        flat(&[
            each.loss(&logs, &x[1], &x[2], &x[3]),
            nn::CTCLoss::new().blank(3).loss(&logs, &(&x[1] - 1), &x[2].full_like(5), &x[3]),
        ])
    });
    case("ignored", |_, x| {
        let weighted = nn::NLLLoss::new().weight(&x[2]).loss(&x[0], &x[1]);
        flat(&[ops::cross_entropy(&x[0], &x[1]), ops::cross_entropy_per_item(&x[0], &x[1]), weighted])
    });
}

#[test]
fn volumes_padding_and_normalised_weights() {
    let strided = nn::Conv3d::new(4, 2, (2, 3, 2)).stride((2, 1, 2)).padding((1, 1, 0)).dilation((2, 1, 1));
    layer("Conv3d", strided.has_bias(true).groups(2), called);
    layer("Conv3d_same", nn::Conv3d::new(4, 1, 2), called);
    layer("padding_idx", nn::Embedding::new(3, 2).padding_idx(1), called);
    layer(
        "WeightNorm",
        nn::WeightNorm::new(nn::Conv1d::new(4, 3, 2).padding(0).has_bias(true), |conv| &conv.weight),
        called,
    );
}

#[test]
fn one_cycle_and_plateau_schedules() {
    assert_each(
        &optim::Schedule::one_cycle(20, 0.3).factor(&Tensor::arange(20)),
        &values(&SAVED["optim/one_cycle"]),
        1e-4,
    );
    let (opt, saved) = (optim::SGD::new(Parameter::new(Tensor::zeros([])), 1.0), &SAVED["optim/plateau"]);
    let plateau = optim::ReduceOnPlateau::new(0.5, 2).threshold(0.1).min_lr(0.05);
    let rates = values(&saved.i(0))
        .into_iter()
        .map(|loss| plateau.step(&opt, loss).map(|()| opt.learning_rate().value()).unwrap());
    assert_close(&ops::stack(&Vec::from_iter(rates), 0), &saved.i(1), 1e-6, "the rates");
}
