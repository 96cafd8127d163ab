//! Quantised tensors and cells: kernels against `f64` loops over the `gguf` package's values, and everything else against the same numbers
//! in `f32`.

use crate::gguf::{BLOCKS, TYPES, file_of, open_bytes};
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

/// A matrix of the file's blocks in a scattered order, and its values.
fn scattered((dtype, code, len): (DType, u32, usize), shape: [usize; 2]) -> Result<(Tensor, Vec<f64>)> {
    let tensors = io::Weights::open(BLOCKS)?.tensors;
    let (bytes, numbers) = (
        tensors[&format!("{dtype}.bytes")].cast(DType::U8).to_vec::<u8>()?,
        values(&tensors[&format!("{dtype}.values")]),
    );
    let count = numbers.len() / len;
    let (size, chosen) = (bytes.len() / count, (0..shape[0] * shape[1] / len).map(|at| (at * at / 7 + at / 3) % count));
    let data = Vec::from_iter(chosen.clone().flat_map(|block| &bytes[block * size..][..size]).copied());
    let matrix = open_bytes(&file_of(code, shape, &data))?.tensors["w"].clone();
    Ok((matrix, chosen.flat_map(|block| &numbers[block * len..][..len]).copied().collect()))
}

/// Rows whose parts of 32 are integers times a scale of their own, a little off. It gives them with and without that.
fn rows_to_round(rows: usize, depth: usize) -> (Tensor, Vec<f64>) {
    let parts = |at: usize| {
        let (column, scale) = (at % depth, 0.01 * (1 + (at / depth + at % depth / 32) % 5) as f64);
        let integer = if column % 32 == 0 { [-127.0, 127.0][at / 32 % 2] } else { (at * 7919 % 253) as f64 - 126.0 };
        (((integer + if column % 32 == 0 { 0.0 } else { [0.4, -0.4, 0.1][at % 3] }) * scale) as f32, integer * scale)
    };
    let (given, rounded): (Vec<_>, _) = (0..rows * depth).map(parts).unzip();
    (Tensor::from_vec(given, [rows, depth]), rounded)
}

fn product(x: &[f64], weight: &[f64], depth: usize) -> Vec<f64> {
    let dot = |row: &[f64], column: &[f64]| row.iter().zip(column).map(|(a, b)| a * b).sum();
    x.chunks(depth).flat_map(|row| weight.chunks(depth).map(move |column| dot(row, column))).collect()
}

pub fn check_kernels() -> Result<()> {
    let is_cpu = Device::default_device()? == Device::CPU;
    for kind in TYPES {
        for [rows, columns, depth] in
            [[19, 37, 512], [1, 70, 256], [2, 1, 768], [70, 300, 256]].into_iter().take(if is_cpu { 4 } else { 1 })
        {
            let ((weight, numbers), (x, rounded)) = (scattered(kind, [columns, depth])?, rows_to_round(rows, depth));
            let case = format!("{} {:?}", kind.0, [rows, columns, depth]);
            assert_near(&values(&weight), &numbers, 1e-7, &case);
            let indices = [columns - 1, 0, columns / 2, columns - 1];
            let wanted = Vec::from_iter(indices.iter().flat_map(|row| &numbers[row * depth..][..depth]).copied());
            assert_near(
                &values(&weight.index_select(0, &integers(&indices.map(|at| at as i64)))),
                &wanted,
                1e-7,
                &case,
            );
            for result in
                both_ways(&(x.t().matmul(&Tensor::eye(rows)).t(), weight), |(x, weight)| Ok(x.matmul(&weight.t())))
            {
                assert_near(&values(&result), &product(&rounded, &numbers, depth), 2e-5, &case);
            }
        }
    }
    for (dtype, ..) in &TYPES[..5] {
        let (weight, (x, rounded)) = (Tensor::randn([9, 45]).quantize(*dtype), rows_to_round(3, 45));
        assert_near(&values(&x.matmul(&weight.t())), &product(&rounded, &values(&weight), 45), 2e-5, "a ragged row");
    }
    Ok(())
}

#[test]
fn products_and_look_ups_agree_with_f64_for_every_type() -> Result<()> {
    check_kernels()
}

#[test]
fn the_largest_integers_do_not_overflow_and_nan_stays_in_its_row() {
    for (dtype, least) in [(DType::Q8_0, -128), (DType::Q8_0, 127), (DType::Q5_0, 15), (DType::Q4_0, -8)] {
        let weight = Tensor::full([2, 64], least).cast(DType::I32).quantize_with(&Tensor::ones([2, 1]), dtype);
        let x = floats(&[-1.0, 1.0, 0.0, 1e-30, f32::NAN, f32::INFINITY]).unsqueeze(1).broadcast_to([6, 64]);
        let wanted = [-1.0, 1.0, 0.0, 1e-30, f64::NAN, f64::NAN].map(|factor| factor * 64.0 * f64::from(least));
        assert_each(&x.matmul(&weight.t()).select(1, 1), &wanted, 1e-6);
    }
}

#[test]
fn any_other_operation_reads_the_numbers_as_f32() {
    let cases: [fn(&Tensor) -> Tensor; 16] = [
        |w| w + 1,
        |w| w * w.t().t(),
        |w| w.t(),
        |w| w.sum(0),
        |w| w.argmax(1),
        |w| w.softmax(-1),
        |w| w.reshape([10, 20]),
        |w| w.narrow(1, 3, 30),
        |w| w.cast(DType::BF16),
        |w| ops::concat(&[w, w], 0),
        |w| w.index_select(1, &integers(&[39, 0])),
        |w| counting([3, 5]).matmul(w),
        |w| w.matmul(&counting([40, 2])),
        |w| w.zeros_like() + w.stop_gradient(),
        |w| vmap(w, |row| row.sin()),
        |w| cond(&w.sum_all().gt(0), || w + 1, || w * 2),
    ];
    let weight = Tensor::randn([5, 40]).quantize(DType::Q4_1);
    for (number, case) in cases.into_iter().enumerate() {
        let wanted = case(&weight.cast(DType::F32));
        for result in both_ways(&weight, |weight| Ok(case(weight))) {
            assert_eq!(result.dtype(), wanted.dtype(), "case {number}");
            assert_close(&result, &wanted, 1e-6, &format!("case {number}"));
        }
    }
}

#[test]
fn blocks_pass_through_control_flow_and_transformations() {
    let cases: [fn(&Tensor) -> Tensor; 16] = [
        |w| w.clone(),
        |w| w.stop_gradient(),
        |w| w.to(Device::CPU),
        |w| cond(&w.sum_all().gt(-99), || w.clone(), || w.stop_gradient()),
        |w| while_loop((w.clone(), Tensor::scalar(0)), |(_, turn)| turn.lt(2), |(w, turn)| (w.clone(), turn + 1)).0,
        |w| scan(w.clone(), &counting([2]), |w, x| (w.clone(), x)).0,
        |w| scan(counting([]), &counting([2]), |sum, _| (sum, w.clone())).1,
        |w| scan(counting([40]), w, |sum, row| (sum + &row, row)).1,
        |w| vmap(&counting([2]), |_| w.clone()),
        |w| vmap(&integers(&[4, 0]), |row| w.index_select(0, &row.unsqueeze(0))),
        |w| recompute(|| w.clone()),
        |w| grad(w, |w| w.square().sum_all() + w.index_select(0, &integers(&[1, 1])).sum_all()).into(),
        |w| grad(&counting([2, 40]), |x| recompute(|| x.matmul(&w.t())).sum_all()).into(),
        |w| jvp(w, &counting([5, 40]), |w| w.sin()).map(|pair| pair.1).into(),
        |w| bprop(w, |w| w.clone(), |_, _, g| g.clone()),
        |w| distributed::all_reduce(w, distributed::ReduceOp::Sum),
    ];
    let weight = Tensor::randn([5, 40]).quantize(DType::Q4_1);
    for (number, case) in cases.into_iter().enumerate() {
        let ([eager, compiled], name) = (both_ways(&weight, |weight| Ok(case(weight))), format!("case {number}"));
        assert_eq!(eager.dtype(), compiled.dtype(), "{name}");
        [eager, compiled].iter().for_each(|actual| assert_close(actual, &case(&weight.cast(DType::F32)), 1e-6, &name));
    }
}

#[test]
fn compiled_code_assigns_and_returns_blocks() {
    let [old, new] = [(); 2].map(|()| Tensor::randn([5, 40]).quantize(DType::Q5_0));
    for is_compiled in [false, true] {
        let parameter = Parameter::new(old.clone());
        let swap = |new: &Tensor| {
            let before = parameter.value();
            parameter.assign(new).map(|()| [before, new.clone(), new.clone()])
        };
        let results = maybe_compiled(is_compiled, swap)(&new);
        for (actual, wanted) in results.iter().chain([&parameter.value()]).zip([&old, &new, &new, &new]) {
            assert_eq!(actual.dtype(), DType::Q5_0);
            assert_close(actual, wanted, 0.0, "blocks");
        }
    }
}

#[test]
fn the_gradient_passes_through_the_weight_to_the_input() {
    let (weight, x, factors) =
        (Tensor::randn([7, 64]).quantize(DType::Q4_0), Tensor::randn([2, 3, 64]), Tensor::randn([2, 3, 7]));
    let wanted = product(&values(&factors), &values(&weight.cast(DType::F32).t()), 7);
    for gradient in both_ways(&x, |x| grad(x, |x| (x.matmul(&weight.t()) * &factors).sum_all())) {
        assert_near(&values(&gradient), &wanted, 1e-5, "the gradient");
    }
    assert_close(&vmap(&x, |x| x.matmul(&weight.t())), &x.matmul(&weight.t()), 1e-6, "mapped");
}

/// Quantises a cell, and checks what it then gives against the same numbers in `f32`, and against a copy that is loaded from a file.
fn check_cell<C: Construct>(new: impl Fn() -> C + Sync, x: &Tensor) -> Result<()> {
    let (net, loaded, folder) = (new(), new(), tempfile::tempdir().unwrap());
    let (before, name) = (net.call(x), std::any::type_name::<C>());
    assert!(!net.quantize(DType::Q8_0)?.is_empty(), "{name}");
    let [eager, compiled] = both_ways(x, |x| Ok(net.call(x)));
    assert_close(&compiled, &eager, 2e-3, name);
    assert_close(&eager, &before, 0.03, name);
    assert!(values(&eager) != values(&before), "{name}");
    io::save_checkpoint(&net, folder.path().join("net.safetensors"))?;
    io::Weights::open(folder.path().join("net.safetensors"))?.load_as_stored(&loaded)?;
    assert_close(&loaded.call(x), &eager, 0.0, name);
    loaded.dequantize(DType::F32)?;
    assert!(loaded.get_parameters().iter().all(|parameter| parameter.value().dtype() == DType::F32));
    assert_close(&loaded.call(x), &eager, 0.03, name);
    Ok(())
}

#[test]
fn any_cell_is_quantised_in_one_call_and_saved() -> Result<()> {
    set_seed(1);
    let x = Tensor::randn([2, 3, 32]);
    check_cell(|| nn::Dense::new(32, 5), &x)?;
    check_cell(|| nn::Embedding::new(9, 50), &Tensor::randint(0, 9, [2, 3]))?;
    check_cell(|| nn::Conv2d::new(4, 6, 3), &Tensor::randn([1, 4, 5, 5]))?;
    check_cell(|| nn::Conv1dTranspose::new(3, 16, 2), &x)?;
    check_cell(|| nn::LSTM::new(32, 32), &x)?;
    check_cell(|| nn::GRU::new(32, 8), &x)?;
    check_cell(|| nn::TransformerEncoderLayer::new(32, 4, 64), &x)
}

#[test]
fn a_quantised_weight_is_frozen_and_keeps_its_type() -> Result<()> {
    let (net, source) = (nn::Dense::new(64, 4), nn::Dense::new(64, 4));
    net.quantize(DType::Q4_0)?;
    assert_eq!(net.trainable_params().names(), ["bias"]);
    io::Weights::of(&source).load_into(&net)?;
    assert_eq!(net.weight.value().dtype(), DType::Q4_0);
    assert_close(&net.weight.value(), &source.weight.value().quantize(DType::Q4_0), 0.0, "loaded");
    Ok(())
}

#[test]
fn adapters_train_on_a_quantised_layer() -> Result<()> {
    set_seed(2);
    let (net, x) = (nn::Dense::new(32, 6), Tensor::randn([40, 32]));
    net.freeze();
    net.quantize(DType::Q4_0)?;
    let (plain, adapter) = (net.call(&x), nn::LoRA::attach(&net, 2, 6.0)?);
    assert_close(&net.call(&x), &plain, 0.0, "at the start");
    let (target, opt) =
        (&plain + x.narrow(1, 0, 1) * counting([6]) / 6, optim::Adam::new(adapter.trainable_params(), 0.02));
    let step = maybe_compiled(true, |x: &Tensor| {
        let (loss, grads) = value_and_grad(&adapter, || ops::mse_loss(&net.call(x), &target))?;
        opt.step(&grads).map(|()| loss)
    });
    let losses = Vec::from_iter((0..80).map(|_| values(&step(&x))[0]));
    assert!(losses[79] < losses[0] / 30.0, "{losses:?}");
    let change = x.matmul(&adapter.a.value().t()).matmul(&adapter.b.value().t()) * 3;
    assert_close(&net.call(&x), &(&plain + change), 1e-5, "adapted");
    drop(step);
    let (adapted, folder) = (net.call(&x), tempfile::tempdir().unwrap());
    io::save_checkpoint(&adapter, folder.path().join("adapter.safetensors"))?;
    adapter.detach();
    assert_close(&net.call(&x), &plain, 0.0, "detached");

    let adapter = nn::LoRA::attach(&net, 2, 1.0)?;
    io::restore(&adapter, folder.path().join("adapter.safetensors"))?;
    assert_close(&net.call(&x), &adapted, 0.0, "restored with its alpha");
    assert_error(&adapter.merge().unwrap_err(), ErrorKind::DType, "dequantize");
    net.dequantize(DType::F32)?;
    let adapted = net.call(&x);
    (0..2).try_for_each(|_| adapter.merge())?;
    adapter.detach();
    assert_close(&net.call(&x), &adapted, 1e-5, "merged once");
    Ok(())
}

#[test]
fn what_cannot_be_quantised_says_why_and_changes_nothing() {
    let (x, weight) = (Tensor::ones([2, 32]), Tensor::ones([2, 32]).quantize(DType::Q8_0));
    assert_fails(&(&x * f64::NAN).quantize(DType::Q4_0), ErrorKind::Value, "not finite");
    assert_fails(&(&x * 1e9).quantize(DType::Q8_0), ErrorKind::Value, "too large");
    assert_fails(&x.quantize(DType::Q4_K), ErrorKind::DType, "files only");
    assert_fails(&x.cast(DType::Q8_0), ErrorKind::DType, "quantize");
    assert_fails(
        &(&x * 8).cast(DType::I8).quantize_with(&Tensor::ones([2, 1]), DType::Q4_0),
        ErrorKind::Value,
        "from -8 to 7",
    );
    assert_fails(&weight.index_select(0, &integers(&[2])), ErrorKind::Index, "index 2 is out of range");
    assert_fails(&Tensor::ones([2, 31]).matmul(&weight.t()), ErrorKind::Shape, "31 columns");
    let net = vec![Parameter::new(x.clone()), Parameter::new(&x / 0)];
    assert_error(&net.quantize(DType::Q8_0).unwrap_err(), ErrorKind::Value, "not finite");
    assert!(net.iter().all(|parameter| parameter.value().dtype() == DType::F32));
}

#[test]
fn code_that_is_compiled_once_keeps_the_blocks_that_it_captures() {
    static WEIGHT: std::sync::LazyLock<Tensor> = std::sync::LazyLock::new(|| counting([3, 32]).quantize(DType::Q4_0));
    fn captures(x: &Tensor) -> [Tensor; 3] {
        [x.matmul(&WEIGHT.t()), &*WEIGHT + 1, WEIGHT.clone()]
    }
    #[jit(compile_once)]
    fn captures_blocks(x: &Tensor) -> [Tensor; 3] {
        captures(x)
    }
    let (x, wanted) = (counting([2, 32]), captures(&counting([2, 32])));
    for (actual, wanted) in [(); 2].into_iter().flat_map(|()| captures_blocks(&x)).zip(wanted.iter().cycle()) {
        assert_eq!(actual.dtype(), wanted.dtype());
        assert_close(&actual, wanted, 1e-6, "captured");
    }
}
