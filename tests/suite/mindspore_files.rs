//! MindSpore's checkpoints and graphs.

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
    for (own, other) in actual.tensors.values().zip(expected.tensors.values()) {
        assert_eq!(own.dtype(), other.dtype());
        assert_close(own, other, 0.0, "a tensor");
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
        let own = |name: &str| weights.tensors[name].to(Device::CPU);
        ["f16", "bf16", "f32", "f64"]
            .into_iter()
            .for_each(|name| assert_values(&own(name), &[0.0, 1.0, -2.0, 0.5, -0.375, 96.0]));
        assert_eq!(own("i8").to_vec::<i8>()?, [i8::MIN, 1, 2, i8::MAX]);
        assert_eq!(own("u64").to_vec::<u64>()?, [0, 1, 2, u64::MAX]);
        assert_eq!(own("bool").to_vec::<bool>()?, [true, false, false, true]);
        assert!(own("epoch").rank() == 0 && own("epoch").item::<i64>()? == 7 && own("done").item::<bool>()?);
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
