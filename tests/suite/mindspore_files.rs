//! MindSpore's checkpoints and graphs.

use crate::graphs::{FURTHER, Function, PLAIN, matrices};
use crate::mindspore::check_results;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn keyed() -> io::Options {
    io::Options::new().key("0123456789abcdef")
}

#[track_caller]
fn assert_same(actual: &io::Weights, expected: &io::Weights) {
    assert!(actual.tensors.keys().eq(expected.tensors.keys()));
    for (tensor, other) in actual.tensors.values().zip(expected.tensors.values()) {
        assert_eq!(tensor.dtype(), other.dtype());
        assert_close(tensor, other, 0.0, "a tensor");
    }
}

#[test]
fn graphs_give_mindspores_outputs_and_gradients() {
    for name in ["mlp", "lenet", "resblock", "attention"] {
        check_results(name, &io::load(format!("tests/data/{name}.mindir")).unwrap());
    }
    for name in ["mlp_gcm", "mlp_cbc"] {
        check_results("mlp", &io::load_with(format!("tests/data/{name}.mindir"), &keyed()).unwrap());
    }
}

#[test]
fn every_form_of_checkpoint_is_read_and_written() -> Result<()> {
    let (folder, wanted) = (tempfile::tempdir().unwrap(), io::Weights::open("tests/data/mlp.safetensors")?);
    let (path, plain) = (folder.path().join("net.ckpt"), io::Options::new);
    for (name, options) in
        [("mlp", plain()), ("mlp_crc", plain().crc(true)), ("mlp_gcm", keyed()), ("mlp_cbc", keyed().cbc(true))]
    {
        let read = io::Weights::open_with(format!("tests/data/{name}.ckpt"), &options)?;
        assert_same(&read, &wanted);
        read.save_with(&path, &options)?;
        assert_same(&io::Weights::open_with(&path, &options)?, &wanted);
    }
    for name in ["mlp_gcm", "mlp_cbc"] {
        let wrong = io::Weights::open_with(format!("tests/data/{name}.ckpt"), &plain().key("fedcba9876543210"));
        assert_error(&wrong.err().unwrap(), ErrorKind::Format, "key");
    }
    let mut bytes = std::fs::read("tests/data/mlp_crc.ckpt").unwrap();
    bytes[100] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert_error(&io::Weights::open(&path).err().unwrap(), ErrorKind::Format, "CRC");
    Ok(())
}

#[test]
fn the_slices_of_a_tensor_are_joined() -> Result<()> {
    assert_close(
        &io::load_checkpoint("tests/data/mindir/sliced.ckpt")?["counting"],
        &counting([20, 35]),
        0.0,
        "sliced",
    );
    Ok(())
}

#[test]
fn a_checkpoint_keeps_every_type_and_its_extra_values() -> Result<()> {
    let (folder, read) = (tempfile::tempdir().unwrap(), io::Weights::open("tests/data/mlp_dtypes.ckpt")?);
    read.save(folder.path().join("net.ckpt"))?;
    for weights in [io::Weights::open(folder.path().join("net.ckpt"))?, read] {
        let tensor = |name: &str| weights.tensors[name].to(Device::CPU);
        ["f16", "bf16", "f32", "f64"]
            .into_iter()
            .for_each(|name| assert_values(&tensor(name), &[0.0, 1.0, -2.0, 0.5, -0.375, 96.0]));
        assert_eq!(tensor("i8").to_vec::<i8>()?, [i8::MIN, 1, 2, i8::MAX]);
        assert_eq!(tensor("u64").to_vec::<u64>()?, [0, 1, 2, u64::MAX]);
        assert_eq!(tensor("bool").to_vec::<bool>()?, [true, false, false, true]);
        assert!(tensor("epoch").rank() == 0 && tensor("epoch").item::<i64>()? == 7 && tensor("done").item::<bool>()?);
        assert_eq!(weights.texts["note"], "héllo 世界");
    }
    Ok(())
}

#[test]
fn branches_external_weights_and_further_operators_give_mindspores_results() -> Result<()> {
    let wanted = io::load_checkpoint("tests/data/mindir/results.safetensors")?;
    for name in ["branches", "external_graph", "operators", "types"] {
        let graph = io::load(format!("tests/data/mindir/{name}.mindir"))?;
        for case in 0..3 {
            let outputs = graph.run(&[&wanted[&format!("input {case}")]])?;
            assert_eq!(outputs.len(), wanted.keys().filter(|key| key.starts_with(&format!("{name} {case}"))).count());
            for (at, output) in outputs.iter().enumerate() {
                assert_close(output, &wanted[&format!("{name} {case} {at}")], 1e-5, name);
            }
        }
    }
    Ok(())
}

#[test]
fn the_usual_layers_and_loops_give_mindspores_results() -> Result<()> {
    let names = [
        "activations",
        "attention",
        "embedding",
        "functions",
        "gru",
        "images",
        "losses",
        "lstm",
        "nested",
        "rnn",
        "sequences",
        "volumes",
        "while",
    ];
    let wanted = io::load_checkpoint("tests/data/mindir/layers/results.safetensors")?;
    for name in names {
        let outputs = io::load(format!("tests/data/mindir/layers/{name}.mindir"))?.run(&[&wanted[name]])?;
        assert_eq!(outputs.len(), wanted.keys().filter(|key| key.starts_with(&format!("{name} "))).count());
        for (at, output) in outputs.iter().enumerate() {
            let case = format!("{name} {at}");
            assert_close(output, &wanted[&case], 2e-5, &case);
            assert_eq!(output.dtype(), wanted[&case].dtype(), "{case}");
        }
    }
    Ok(())
}

#[test]
fn an_export_keeps_its_weights_names_constraints_and_key() -> Result<()> {
    #[derive(Cell)]
    struct Halves(nn::Dense);
    impl Construct<Tensor, (Tensor, Tensor)> for Halves {
        fn construct(&self, x: &Tensor) -> (Tensor, Tensor) {
            (if x.dim(0) < 6 { self.0.call(x) } else { x.clone() }, x.clone())
        }
    }
    let (folder, net, x) = (tempfile::tempdir().unwrap(), Halves(nn::Dense::new(3, 2)), counting([5, 3]));
    let path = folder.path().join("net.mindir");
    for options in [io::Options::new(), keyed(), keyed().cbc(true)] {
        io::export_with(&net, &Tensor::zeros([2, 3]), &path, &options)?;
        let graph = io::load_with(&path, &options)?;
        assert_eq!(graph.inputs()[0].shape, Some(vec![None, Some(3)]));
        assert_eq!(graph.get_parameters().names(), net.get_parameters().names());
        assert_close(&graph.run(&[&x])?[0], &net.call(&x).0, 1e-5, "an export");
        let refusal = graph.run(&[counting([6, 3])]).unwrap_err().to_string();
        assert!(refusal.contains("the graph was exported for"), "{refusal}");
    }
    Ok(())
}

#[test]
fn encrypted_external_weights_are_decrypted_or_refused() -> Result<()> {
    let (folder, wanted) =
        (tempfile::tempdir().unwrap(), io::load_checkpoint("tests/data/mindir/results.safetensors")?);
    for mode in ["gcm", "cbc"] {
        let graph = io::load_with(format!("tests/data/mindir/{mode}_graph.mindir"), &keyed())?;
        assert_close(&graph.call(&wanted["input 0"]), &wanted["external_graph 0 0"], 1e-5, mode);
    }
    let mixtures = [
        ("external", "gcm", io::Options::new(), "it is encrypted"),
        ("external", "cbc", io::Options::new(), "it is encrypted"),
        ("gcm", "external", keyed(), "not encrypted"),
    ];
    for (graph, data, options, words) in mixtures {
        let (path, variables) = (folder.path().join("net.mindir"), folder.path().join(format!("{graph}_variables")));
        let copy = |from: String, to| std::fs::write(to, std::fs::read(format!("tests/data/mindir/{from}")).unwrap());
        std::fs::create_dir_all(&variables).unwrap();
        copy(format!("{graph}_graph.mindir"), path.clone()).unwrap();
        copy(format!("{data}_variables/data_0"), variables.join("data_0")).unwrap();
        assert_error(&io::load_with(&path, &options).unwrap_err(), ErrorKind::Format, words);
    }
    Ok(())
}

#[test]
fn masks_on_an_axis_that_a_slice_shrinks_choose_mindspores_element() -> Result<()> {
    let wanted = io::load_checkpoint("tests/data/mindir/slices.safetensors")?;
    let outputs = io::load("tests/data/mindir/slices.mindir")?.run(&[&wanted["input"]])?;
    assert_eq!(outputs.len(), 6);
    for (at, output) in outputs.iter().enumerate() {
        assert_close(output, &wanted[&at.to_string()], 0.0, &format!("slice {at}"));
    }
    Ok(())
}

#[test]
fn sm4_is_named() {
    for options in [io::Options::new(), keyed()] {
        assert_error(&io::load_with("tests/data/mindir/sm4.mindir", &options).unwrap_err(), ErrorKind::Format, "SM4");
    }
}

#[test]
fn our_checkpoint_is_refused_wherever_it_is_cut() -> Result<()> {
    let (folder, mut weights) = (tempfile::tempdir().unwrap(), io::Weights::default());
    let path = folder.path().join("net.ckpt");
    weights.tensors.extend(["a", "b", "c"].map(|name| (name.into(), counting([3]))));
    weights.texts.insert("note".into(), "text".into());
    weights.save(&path)?;
    let bytes = std::fs::read(&path).unwrap();
    // Each entry is the byte 0A, a length below 128, and so many bytes.
    let ends = std::iter::successors(Some(0), |&start| bytes.get(start + 1).map(|&len| start + 2 + usize::from(len)));
    let ends = Vec::from_iter(ends.skip(1));
    assert_eq!((ends.len(), ends[3]), (4, bytes.len()));
    for len in 0..bytes.len() {
        std::fs::write(&path, &bytes[..len]).unwrap();
        let words = ends.iter().position(|&end| end == len).map(|entry| format!("has {} of 4 values", entry + 1));
        assert_error(&io::Weights::open(&path).unwrap_err(), ErrorKind::Format, &words.unwrap_or_default());
    }
    Ok(())
}

#[test]
fn our_encrypted_checkpoint_is_refused_if_a_block_is_dropped_or_moved() -> Result<()> {
    let (folder, mut weights) = (tempfile::tempdir().unwrap(), io::Weights::default());
    let path = folder.path().join("net.ckpt");
    weights.tensors.insert("w".into(), counting([800_000]));
    for (options, len_at) in [(keyed(), 20), (keyed().cbc(true), 4)] {
        weights.save_with(&path, &options)?;
        assert_same(&io::Weights::open_with(&path, &options)?, &weights);
        let bytes = std::fs::read(&path).unwrap();
        let rest = u32::from_le_bytes(bytes[len_at..][..4].try_into().unwrap());
        let blocks = Vec::from_iter(bytes.chunks(len_at + 4 + rest as usize));
        assert_eq!(blocks.len(), 4);
        for (order, words) in [(&[0, 1, 2][..], "cut short"), (&[0, 2, 1, 3], "CRC")] {
            std::fs::write(&path, Vec::from_iter(order.iter().map(|&at| blocks[at])).concat()).unwrap();
            assert_error(&io::Weights::open_with(&path, &options).unwrap_err(), ErrorKind::Format, words);
        }
    }
    Ok(())
}

#[test]
fn qint4x2_reads_as_integers_that_become_blocks() -> Result<()> {
    for name in ["int4.ckpt", "int4.safetensors"] {
        let integers = &io::load_checkpoint(format!("tests/data/mindir/{name}"))?["w"];
        assert_eq!((integers.dtype(), integers.shape().to_vec()), (DType::I8, vec![2, 4]));
        let weight = integers.quantize_with(&floats(&[0.5, 2.0]).unsqueeze(1), DType::Q4_0);
        assert_values(&weight, &[-4.0, 3.5, 0.5, -0.5, 4.0, 6.0, -8.0, 0.0]);
    }
    Ok(())
}

/// With `SPORECAST_MINDIR_DIR`, the files and their results stay there for `tests/mindspore_runtime.py`.
fn check_export(name: &str, cell: &dyn Construct, inputs: &[Tensor]) -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let path = std::env::var_os("SPORECAST_MINDIR_DIR")
        .map_or(scratch.path().join(name), |kept| std::path::Path::new(&kept).join(name));
    io::export(cell, &inputs[0], path.with_extension("mindir"))?;
    let (graph, mut results) = (io::load(path.with_extension("mindir"))?, Vec::new());
    for (at, x) in inputs.iter().enumerate() {
        assert_close(&graph.call(x), &cell.construct(x), 1e-4, name);
        results.extend([(format!("input{at}"), x.clone()), (format!("output{at}"), cell.construct(x))]);
    }
    io::save_tensors(results, path.with_extension("safetensors"))
}

#[test]
fn dense_convolutional_and_attention_nets_are_exported_for_any_size() -> Result<()> {
    for name in ["mlp", "lenet", "resblock", "attention"] {
        let saved = io::load_checkpoint(format!("tests/data/{name}.io.safetensors"))?;
        let inputs = Vec::from_iter(["input", "input_alt"].into_iter().filter_map(|key| saved.get(key).cloned()));
        check_export(&format!("net_{name}"), &io::load(format!("tests/data/{name}.mindir"))?, &inputs)?;
    }
    set_seed(1);
    let transformer = nn::SequentialCell::new()
        .append(nn::Embedding::new(20, 8))
        .append(nn::TransformerEncoderLayer::new(8, 2, 16).causal(true).rotary(nn::Rotary::new()))
        .append(nn::RMSNorm::new(8));
    check_export("rotary", &transformer, &[Tensor::randint(0, 20, [2, 5]), Tensor::randint(0, 20, [3, 9])])
}

#[test]
fn each_family_of_primitives_is_exported_or_named() -> Result<()> {
    for (name, function) in PLAIN.into_iter().chain(FURTHER) {
        let outcome = check_export(name, &Function(function), &matrices());
        // These have control flow, sort or scatter.
        match ["cond", "found", "indices", "reductions", "scan", "while"].contains(&name) {
            true => assert_error(&outcome.unwrap_err(), ErrorKind::Format, "cannot hold the operation"),
            false => outcome?,
        }
    }
    let extremes =
        |x: &Tensor| ops::concat(&[x.sum(1), x.prod(1), x.max(1), x.argmin(1).cast(DType::F32), x.cumsum(0).min(1)], 0);
    check_export("extremes", &Function(extremes), &matrices())
}
