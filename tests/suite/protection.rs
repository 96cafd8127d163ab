//! The options that change how a file is kept: a user's own cipher, obfuscation, and bytes in memory.

use crate::support::*;
use sporecast::prelude::*;
use sporecast::{Error, ErrorKind};

fn graph_names() -> impl Iterator<Item = &'static str> {
    let optional = [cfg!(feature = "onnx").then_some("net.onnx"), cfg!(feature = "mindspore").then_some("net.mindir")];
    optional.into_iter().flatten().chain(["net.sporecast"])
}

fn net() -> nn::SequentialCell {
    set_seed(1);
    nn::SequentialCell::new().append(nn::Dense::new(6, 32)).append(nn::Tanh).append(nn::Dense::new(32, 3))
}

#[test]
fn a_cipher_of_ones_own_covers_weights_and_graphs() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), net(), counting([2, 6]).sin());
    let flip = |bytes: &[u8]| Ok(bytes.iter().map(|byte| !byte).collect());
    let (options, path) = (io::Options::new().cipher(flip, flip), folder.path().join("net.safetensors"));
    let is_hidden = |path: &std::path::Path| !std::fs::read(path).unwrap().windows(6).any(|bytes| bytes == b"weight");
    io::Weights::of(&net).save_with(&path, &options)?;
    assert!(is_hidden(&path));
    let failing = io::Options::new().cipher(|_| Err(Error::other("the vault is shut")), flip);
    assert!(io::Weights::of(&net).save_with(&path, &failing).unwrap_err().to_string().contains("the vault is shut"));
    assert_close(
        &io::Weights::open_with(&path, &options)?.tensors["0.weight"],
        &net.trainable_params()[0].value(),
        0.0,
        "weights",
    );
    for path in graph_names().map(|name| folder.path().join(name)) {
        io::export_with(&net, &x, &path, &options)?;
        assert!(is_hidden(&path) && io::load(&path).is_err());
        assert_close(&io::load_with(&path, &options)?.call(&x), &net.call(&x), 1e-5, "a graph");
    }
    assert_error(
        &io::Weights::of(&net).save_with(&path, &options.key([0; 16])).unwrap_err(),
        ErrorKind::Value,
        "cipher",
    );
    Ok(())
}

#[test]
fn an_obfuscated_graph_is_right_only_with_its_secret() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), net(), counting([2, 6]).sin());
    let (secret, expected) = ([7, u32::MAX, 0, 123_456_789], net.call(&x));
    for path in graph_names().map(|name| folder.path().join(name)) {
        io::export_with(&net, &x, &path, &io::Options::new().obfuscate(secret))?;
        let graph = io::load(&path)?;
        let output =
            |secret: [u32; 4]| graph.run(&[&x, &integers(&secret.map(i64::from))]).map(|mut outputs| outputs.remove(0));
        assert_close(&output(secret)?, &expected, 1e-5, "with the secret");
        assert!(!graph.get_parameters().named("0.weight").unwrap().value().allclose(
            net.trainable_params()[0].value(),
            0.1,
            0.0
        )?);
        for word in 0..4 {
            let mut other = secret;
            other[word] ^= 1;
            assert!(!output(other)?.allclose(&expected, 0.1, 0.0)?);
        }
    }
    Ok(())
}

#[test]
fn bytes_in_memory_stand_for_a_file_and_for_no_other() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), net(), counting([2, 6]).sin());
    let contents = |path: &std::path::Path| io::Options::new().contents(std::fs::read(path).unwrap());
    for name in graph_names() {
        io::export(&net, &x, folder.path().join(name))?;
        assert_close(&io::load_with(name, &contents(&folder.path().join(name)))?.call(&x), &net.call(&x), 1e-5, name);
    }
    if cfg!(feature = "mindspore") {
        let path = "tests/data/mindir/external_graph.mindir".as_ref();
        assert_error(&io::load_with(path, &contents(path)).unwrap_err(), ErrorKind::Format, "other files");
    }
    let saved =
        io::Weights::of(&net).save_with(folder.path().join("net.safetensors"), &io::Options::new().contents([0]));
    assert_error(&saved.unwrap_err(), ErrorKind::Value, "only for reading");
    Ok(())
}
