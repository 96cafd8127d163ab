//! Files that earlier versions wrote, which must open for ever. None of them is ever written again.

use crate::graphs::{FURTHER, Function, PLAIN, matrices};
use crate::support::*;
use sporecast::prelude::*;

fn path(name: &str) -> String {
    format!("tests/data/version1/{name}")
}

fn model() -> train::Model<nn::Dense, optim::Adam> {
    let net = nn::Dense::new(2, 1);
    let opt = optim::Adam::new(net.trainable_params(), 0.1);
    train::Model::new(net, ops::mse_loss, opt)
}

fn rows() -> data::Dataset<(Tensor, Tensor)> {
    data::Dataset::from_tensors((counting([4, 2]), counting([4, 1]))).batch(2)
}

#[test]
fn graphs_of_version_1_compute_what_they_did() {
    let [_, x] = matrices();
    for (name, function) in PLAIN.into_iter().chain(FURTHER) {
        assert_close(
            &io::load(path(&format!("{name}.sporecast"))).unwrap().call(&x),
            &Function(function).construct(&x),
            1e-4,
            name,
        );
    }
}

/// What the cases of `graphs` leave out.
fn effects(x: &Tensor) -> Tensor {
    let rows = x.unflatten(0, [1, 1, -1]);
    let cache = nn::KvCache::new(1, 1, x.dim(1)).append(&rows, &rows).append(&rows.sin(), &rows);
    ops::print("size", &Tensor::from(x.numel()));
    bprop(&cache.keys(), Tensor::tanh, |_, _, gradient| gradient.clone()) + x.select(0, 0).rand_like()
}

#[test]
fn a_graph_of_version_1_appends_prints_and_draws() {
    let ([_, x], graph) = (matrices(), io::load(path("effects.sporecast")).unwrap());
    assert_close(&Generator::new(1).draw(|| graph.call(&x)), &Generator::new(1).draw(|| effects(&x)), 1e-5, "effects");
}

/// A call is a sparse SGD step, at the rate 0.25, on the sum of squares of some rows of a 3 by 2 table of ones.
#[test]
fn a_graph_of_version_1_assigns_rows_of_its_parameter() {
    let graph = io::load(path("learning.sporecast")).unwrap();
    assert_values(&graph.call(&integers(&[2, 0])), &[4.0]);
    assert_values(&graph.call(&integers(&[2, 1, 2])), &[3.0]);
    let table = graph.get_parameters().named("table.embedding_table").unwrap().value();
    assert_values(&table, &[0.5, 0.5, 0.5, 0.5, 0.0, 0.0]);
}

#[test]
fn checkpoints_of_version_1_resume() -> Result<()> {
    let [mut unbroken, mut resumed] = [model(), model()];
    io::restore(unbroken.net(), path("dense.safetensors"))?;
    assert_values(&unbroken.net().call(&floats(&[10.0, 100.0])), &[213.0]);
    resumed.restore(path("run.safetensors"))?;
    unbroken.train(3, &rows(), &mut [])?;
    resumed.train(2, &rows(), &mut [])?;
    assert_close(&resumed.net().weight.value(), &unbroken.net().weight.value(), 1e-5, "the weight");
    Ok(())
}

/// It was saved two batches into a window of three, each with a gradient of 0.5 for a bf16 weight of 1, after one window.
#[test]
fn a_checkpoint_of_version_1_resumes_in_the_middle_of_a_window() -> Result<()> {
    let w = Parameter::new(Tensor::zeros([1]).cast(DType::BF16));
    let opt = optim::Accumulate::new(optim::Adam::new(w.clone(), 0.25).betas(0.0, 0.0).epsilon(1.0), 3);
    let step = |rows: usize| opt.step(&value_and_grad(&w, || (Tensor::full([rows], 2) * &w).mean_all())?.1);
    // State that the file lacks must not outlive the restoring.
    (1..5).try_for_each(step)?;
    io::restore(&opt, path("window.safetensors"))?;
    step(7)?;
    // The mean gradients are 0.5 and 1, and a step is 0.25 * g / (g + 1).
    assert_near(&values(&w.value()), &[1.0 - 0.25 / 3.0 - 0.125], 4e-3, "the weight");
    Ok(())
}

#[test]
#[cfg(feature = "encryption")]
fn an_encrypted_file_of_version_1_opens_with_its_key_alone() -> Result<()> {
    let open = |key| io::load_with(path("sealed.sporecast"), &io::Options::new().key(key));
    assert_values(&open("0123456789abcdef")?.call(&floats(&[10.0, 100.0]).unsqueeze(0)), &[213.0]);
    assert_error(&open("0123456789abcdeg").unwrap_err(), sporecast::ErrorKind::Format, "key");
    assert_error(&io::load(path("sealed.sporecast")).unwrap_err(), sporecast::ErrorKind::Format, "it is encrypted");
    Ok(())
}
