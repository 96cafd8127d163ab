//! Saving and loading.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;

fn scratch() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    (folder, path)
}

#[test]
fn every_type_and_shape_comes_back_even_when_saved_over_its_own_file() {
    let (folder, path) = scratch();
    let types = DType::ALL.iter().filter(|&&dtype| supports(dtype)).map(|&dtype| counting([2, 3]).t().cast(dtype));
    let shapes = [vec![0], vec![2, 0], vec![], vec![1]].map(Tensor::ones);
    let saved: BTreeMap<_, _> = types.chain(shapes).enumerate().map(|(index, x)| (format!("é {index}"), x)).collect();
    io::save_tensors(&saved, &path).unwrap();
    let loaded = io::load_checkpoint(&path).unwrap();
    io::save_tensors(&loaded, &path).unwrap();
    for tensors in [loaded, io::load_checkpoint(&path).unwrap()] {
        assert!(tensors.iter().map(|(name, x)| (name, x.dtype())).eq(saved.iter().map(|(name, x)| (name, x.dtype()))));
        tensors.iter().for_each(|(name, x)| assert_close(x, &saved[name], 0.0, name));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn tied_weights_are_saved_once_and_stay_tied() {
    let (_folder, path) = scratch();
    let [trained, fresh] = [(); 2].map(|()| [nn::Dense::new(2, 3).has_bias(false)].map(|layer| (layer.clone(), layer)));
    io::save_checkpoint(&trained, &path).unwrap();
    assert_eq!(Vec::from_iter(io::load_checkpoint(&path).unwrap().into_keys()), ["0.0.weight"]);
    io::restore(&fresh, &path).unwrap();
    assert_close(&fresh[0].1.weight.value(), &trained[0].0.weight.value(), 0.0, "the second layer");
    assert_eq!(fresh.get_parameters().len(), 1);
}

#[test]
fn training_resumes_as_if_it_had_not_stopped() {
    let (_folder, path) = scratch();
    let start = |seed| {
        set_seed(seed);
        let net = nn::Dense::new(3, 2);
        let opt = optim::Adam::new(net.trainable_params(), 0.1);
        (net, opt)
    };
    let train = |(net, opt): &(nn::Dense, optim::Adam), steps| {
        (0..steps).for_each(|_| {
            opt.step(&value_and_grad(net, || net.call(&counting([4, 3])).square().sum_all()).unwrap().1).unwrap()
        });
        io::save_checkpoint(&(net, opt), &path).unwrap();
        std::fs::read(&path).unwrap()
    };
    let (unbroken, halfway, resumed) = (train(&start(1), 6), train(&start(1), 3), start(2));
    io::restore(&resumed, &path).unwrap();
    assert!(halfway.len() == unbroken.len() && train(&resumed, 3) == unbroken);
}

#[test]
fn the_moments_of_a_half_precision_weight_stay_single() {
    if supports(DType::F16) {
        let (_folder, path) = scratch();
        let [trained, fresh] =
            [(); 2].map(|()| optim::Momentum::new(Parameter::new(floats(&[1.0]).cast(DType::F16)), 0.1, 0.9));
        let moment = |opt: &optim::Momentum| opt.get_parameters().named("moments.0").unwrap().clone();
        moment(&trained).assign(&floats(&[1e-10])).unwrap();
        io::save_checkpoint(&trained, &path).and_then(|()| io::restore(&fresh, &path)).unwrap();
        assert_eq!(moment(&fresh).value().to_vec::<f32>().unwrap(), [1e-10]);
    }
}

#[test]
fn loading_reports_what_does_not_match_and_a_failure_changes_nothing() {
    let (_folder, path) = scratch();
    let net: BTreeMap<_, _> =
        [("a", vec![]), ("b", vec![2])].map(|(name, shape)| (name, Parameter::new(Tensor::zeros(shape)))).into();
    let tensors = |names: [&str; 2]| BTreeMap::from(names.map(|name| (name.to_owned(), floats(&[7.0]))));
    assert_error(
        &io::load_param_into_net(&net, &tensors(["a", "b"])).unwrap_err(),
        ErrorKind::Shape,
        "`b` has the shape [2] in the cell, but [1]",
    );
    io::save_tensors(tensors(["a", "c"]), &path).unwrap();
    assert_error(&io::restore(&net, &path).unwrap_err(), ErrorKind::Format, r#"the parameters ["b"] are missing"#);
    assert_values(&net["a"].value(), &[0.0]);
    let report = io::load_param_into_net(&net, &tensors(["a", "c"])).unwrap();
    assert!(report.not_loaded == ["b"] && report.unused == ["c"]);
    assert_values(&net["a"].value(), &[7.0]);
}

#[test]
fn a_save_that_fails_leaves_the_earlier_file() {
    let (folder, path) = scratch();
    let x = floats(&[1.0]);
    io::save_tensors([("x", &x)], &path).unwrap();
    assert_error(&io::save_tensors([("x", x.reshape([2]))], &path).unwrap_err(), ErrorKind::Shape, "reshape");
    assert_error(&io::save_tensors([("y", &x), ("y", &x)], &path).unwrap_err(), ErrorKind::Value, "named `y`");
    assert_error(
        &io::save_tensors([("x", &x)], folder.path().join("no/folder")).unwrap_err(),
        ErrorKind::Io,
        "cannot write",
    );
    assert_values(&io::load_checkpoint(&path).unwrap()["x"], &[1.0]);
}

#[test]
fn a_damaged_file_is_an_error() {
    let (_folder, path) = scratch();
    assert_error(&io::load_checkpoint(&path).unwrap_err(), ErrorKind::Io, "model.safetensors");
    let file = |header: &str, data: &[u8]| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    let entry = |dtype: &str, shape: &str, len| {
        format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{len}]}}}}"#)
    };
    let rows = [
        (Vec::new(), "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS pointer"),
        (b"PK\x03\x04archive/data.pkl".to_vec(), "zip archive that is cut short"),
        (file(&entry("F32", "[1]", 4), &[0; 3]), "not a whole safetensors file"),
        (file(&entry("F32", "[4000000000000]", 4), &[0; 4]), "not a whole safetensors file"),
        (file(&entry("BOOL", "[1]", 1), &[2]), "neither 0 nor 1"),
        (file(&entry("F8_E4M3", "[1]", 1), &[0]), "F8_E4M3"),
        (
            file(
                &entry("U8", "[1]", 1).replace("}}", r#"},"x":{"dtype":"I8","shape":[1],"data_offsets":[0,1]}}"#),
                &[0],
            ),
            "named `x`",
        ),
        (file(&entry("U8", "[1]", 1), &[0; 2]), "take 1 bytes, but it has 2"),
        (file(r#"{"__metadata__":{"sporecast_version":"2"}}"#, &[]), "update sporecast"),
    ];
    for (bytes, words) in rows {
        std::fs::write(&path, bytes).unwrap();
        assert_error(&io::load_checkpoint(&path).unwrap_err(), ErrorKind::Format, words);
    }
}

#[test]
fn shards_are_renamed_transposed_and_reported() -> Result<()> {
    let (folder, _) = scratch();
    let file = |name: &str| folder.path().join(name);
    io::save_tensors([("head.kernel", counting([3, 2]))], file("one.safetensors"))?;
    io::save_tensors([("head.bias", floats(&[7.0, 8.0])), ("extra", floats(&[]))], file("two.safetensors"))?;
    let index = |second: &str| {
        let text = format!(
            r#"{{"metadata":{{}},"weight_map":{{"head.kernel":"one.safetensors","head.bias":"{second}","extra":"{second}"}}}}"#
        );
        std::fs::write(file("model.safetensors.index.json"), text).unwrap();
        io::Weights::open(folder.path())
    };
    let (weights, net) =
        (index("two.safetensors")?.rename(&[("head.", ""), ("kernel", "weight")])?, nn::Dense::new(3, 2));
    assert_error(&weights.load_into(&net).unwrap_err(), ErrorKind::Shape, "`weight`");
    assert_values(&net.bias.as_ref().unwrap().value().eq(7).sum_all(), &[0.0]);
    assert_eq!(weights.load_matching(&net)?.mismatched, [("weight".into(), vec![2, 3], vec![3, 2])]);
    assert_eq!(weights.transpose(|name| name == "weight").load_into(&net)?.unused, ["extra"]);
    assert_values(&net.call(&Tensor::ones([1, 3])), &[13.0, 17.0]);
    assert_error(&index("../two.safetensors").err().unwrap(), ErrorKind::Format, "outside its folder");
    assert_error(&index("three.safetensors").err().unwrap(), ErrorKind::Io, "three.safetensors");
    Ok(())
}
