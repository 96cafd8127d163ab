//! Which file a name leads to, and which tensors a cell takes from it.

use crate::support::*;
use sporecast::prelude::*;
use sporecast::{Element, ErrorKind, bf16};
use std::collections::BTreeMap;
use std::path::Path;

fn weights<const LEN: usize>(tensors: [(&str, Tensor); LEN]) -> io::Weights {
    let mut weights = io::Weights::default();
    weights.tensors.extend(tensors.map(|(name, tensor)| (name.into(), tensor)));
    weights
}

fn write_index(folder: &Path, entries: &str) {
    std::fs::write(folder.join("model.safetensors.index.json"), format!(r#"{{"weight_map":{{{entries}}}}}"#)).unwrap();
}

#[test]
fn a_single_file_goes_before_an_old_index() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    io::save_tensors([("w", floats(&[1.0]))], folder.path().join("shard.safetensors"))?;
    write_index(folder.path(), r#""w":"shard.safetensors""#);
    assert_values(&io::load_checkpoint(folder.path())?["w"], &[1.0]);
    io::save_tensors([("w", floats(&[2.0]))], folder.path().join("model.safetensors"))?;
    assert_values(&io::load_checkpoint(folder.path())?["w"], &[2.0]);
    Ok(())
}

#[test]
fn an_index_drops_no_tensor_and_leaves_no_doubt() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    io::save_tensors(["a", "twice", "unlisted"].map(|name| (name, floats(&[1.0]))), folder.path().join("one"))?;
    io::save_tensors(["b", "twice"].map(|name| (name, floats(&[2.0]))), folder.path().join("two"))?;
    let open = |more: &str| {
        write_index(folder.path(), &format!(r#""a":"one","b":"two"{more}"#));
        io::load_checkpoint(folder.path())
    };
    let tensors = open(r#","twice":"one""#)?;
    assert_values(&ops::concat(&["twice", "unlisted"].map(|name| &tensors[name]), 0), &[1.0, 1.0]);
    assert_error(&open("").unwrap_err(), ErrorKind::Value, "two tensors are named `twice`");
    assert_error(&open(r#","twice":"one","twice":"two""#).unwrap_err(), ErrorKind::Format, "named `twice`");
    assert_error(&open(r#","twice":"one","c":"two""#).unwrap_err(), ErrorKind::Format, "`c` in two, which lacks it");
    Ok(())
}

/// Moves a file to `blob` in the cache, and leaves a link.
#[cfg(unix)]
fn move_to_blob(file: &Path, cache: &Path, blob: &str) {
    std::fs::create_dir_all(cache.join(blob).parent().unwrap()).unwrap();
    std::fs::rename(file, cache.join(blob)).unwrap();
    let up = "../".repeat(file.strip_prefix(cache).unwrap().components().count() - 1);
    std::os::unix::fs::symlink(up + blob, file).unwrap();
}

/// Where the file that names another is, unless it is no link, and where that other is.
#[cfg(unix)]
const LAYOUTS: [(Option<&str>, &str); 4] = [
    (Some("net/blobs/11"), "net/blobs/22"),
    (None, "net/blobs/22"),
    (Some("net/blobs/11"), "blobs/22/2233"),
    (Some("blobs/11/1133"), "blobs/22/2233"),
];

#[test]
#[cfg(unix)]
fn shards_may_be_links() -> Result<()> {
    for (index_blob, shard_blob) in LAYOUTS.into_iter().chain([(None, "store/shard")]) {
        let cache = tempfile::tempdir().unwrap();
        let snapshot = cache.path().join("net/snapshots/main");
        std::fs::create_dir_all(&snapshot).unwrap();
        io::save_tensors([("w", floats(&[3.0]))], snapshot.join("shard.safetensors"))?;
        write_index(&snapshot, r#""w":"shard.safetensors""#);
        move_to_blob(&snapshot.join("shard.safetensors"), cache.path(), shard_blob);
        index_blob.inspect(|blob| move_to_blob(&snapshot.join("model.safetensors.index.json"), cache.path(), blob));
        assert_values(&io::load_checkpoint(&snapshot)?["w"], &[3.0]);
    }
    Ok(())
}

#[test]
#[cfg(all(unix, feature = "onnx"))]
fn external_data_may_be_a_link_to_a_blob_and_to_nothing_else_outside() -> Result<()> {
    let wanted = io::Weights::of(&io::load("tests/data/onnx/settings.onnx")?).tensors;
    for (graph_blob, data_blob) in LAYOUTS.into_iter().chain([(None, "private/key")]) {
        let cache = tempfile::tempdir().unwrap();
        let folder = cache.path().join("net/snapshots/main/onnx");
        std::fs::create_dir_all(&folder).unwrap();
        for (name, blob) in [("settings.onnx", graph_blob), ("settings.data", Some(data_blob))] {
            std::fs::copy(Path::new("tests/data/onnx").join(name), folder.join(name)).unwrap();
            blob.inspect(|blob| move_to_blob(&folder.join(name), cache.path(), blob));
        }
        let graph = io::load(folder.join("settings.onnx"));
        if data_blob == "private/key" {
            assert_error(&graph.unwrap_err(), ErrorKind::Format, "outside its folder");
            continue;
        }
        let found = io::Weights::of(&graph?).tensors;
        wanted.iter().for_each(|(name, tensor)| assert_eq!(values(&found[name]), values(tensor), "{name}"));
    }
    Ok(())
}

#[test]
#[cfg(feature = "onnx")]
fn a_failed_download_is_not_taken_for_external_data() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy("tests/data/onnx/settings.onnx", folder.path().join("settings.onnx")).unwrap();
    for (start, words) in [("version https://git-lfs.github.com/spec/v1", "Git LFS"), ("<!DOCTYPE html>", "web page")] {
        std::fs::write(folder.path().join("settings.data"), format!("{start:<50000}")).unwrap();
        assert_error(&io::load(folder.path().join("settings.onnx")).unwrap_err(), ErrorKind::Format, words);
    }
}

fn pair<T: Element>(first: T, second: T) -> Tensor {
    Tensor::from([first, second])
}

/// Loads a tensor from a file into a parameter of zeros. A failure must leave that and the one before it as they were.
fn loaded(tensor: &Tensor, dtype: DType) -> Result<Vec<f64>> {
    let folder = tempfile::tempdir().unwrap();
    let cell = [DType::F32, dtype].map(|dtype| Parameter::new(Tensor::zeros([2]).cast(dtype)));
    io::save_tensors([("0", &Tensor::ones([2])), ("1", tensor)], folder.path().join("net.safetensors"))?;
    let outcome = io::restore(&cell, folder.path().join("net.safetensors"));
    assert!(outcome.is_ok() || cell.iter().all(|parameter| values(&parameter.value()) == [0.0; 2]));
    outcome.map(|()| values(&cell[1].value()))
}

#[test]
fn a_load_that_would_change_a_number_is_refused() {
    use DType::*;
    let rows = [
        (pair(127i8, -3), F32, ErrorKind::DType, "`1` has i8 elements, but its parameter is f32; quantized"),
        (pair(255u8, 3), BF16, ErrorKind::DType, "has u8 elements"),
        (pair(1i32, 3), F32, ErrorKind::DType, "has i32 elements"),
        (pair(bf16::ONE, bf16::from_f32(1e5)), F16, ErrorKind::Value, "99840.0, which would become inf in f16"),
        (pair(f32::INFINITY, -65520.0), F16, ErrorKind::Value, "-65520.0, which would become -inf"),
        (pair(f32::MAX, 0.0), BF16, ErrorKind::Value, "would become inf"),
        (pair(f64::NAN, 1e300), F32, ErrorKind::Value, "1e300, which would become inf"),
        (pair(1f32, 2.5), I64, ErrorKind::Value, "2.5, which would become 2"),
        (pair(1f32, f32::NAN), I32, ErrorKind::Value, "NaN"),
        (pair(1f32, 2f32.powi(31)), I32, ErrorKind::Value, "would become 2147483647"),
        (pair(1i64, 1 << 32), I32, ErrorKind::Value, "4294967296, which would become 0"),
        (pair(1i32, -1), U32, ErrorKind::Value, "-1"),
        (pair(1u64, u64::MAX), I64, ErrorKind::Value, "would become -1"),
        (pair(1u8, 2), Bool, ErrorKind::Value, "2, which would become true"),
    ];
    for (tensor, dtype, kind, words) in rows.into_iter().filter(|row| supports(row.0.dtype()) && supports(row.1)) {
        assert_error(&loaded(&tensor, dtype).expect_err(words), kind, words);
    }
}

#[test]
fn a_load_rounds_floats_and_converts_what_is_exact() -> Result<()> {
    use DType::*;
    let rows = [
        (pair(65519f32, 1e-10), F16, [65504.0, 0.0]),
        (pair(f32::NEG_INFINITY, 257.0), BF16, [f64::NEG_INFINITY, 256.0]),
        (pair(0f32, 0.0), F16, [0.0, 0.0]),
        (pair(3e-9f32, -1e-8), F16, [0.0, 0.0]),
        (pair(-3f32, 512.0), I64, [-3.0, 512.0]),
        (pair(-5i64, i32::MAX.into()), I32, [-5.0, 2147483647.0]),
        (pair(true, false), F32, [1.0, 0.0]),
        (pair(0u8, 1), Bool, [0.0, 1.0]),
    ];
    for (tensor, dtype, wanted) in rows.into_iter().filter(|row| supports(row.0.dtype()) && supports(row.1)) {
        assert_eq!(loaded(&tensor, dtype)?, wanted, "{tensor}");
    }
    Ok(())
}

#[test]
fn a_large_model_in_use_is_converted_whole_or_not_at_all() -> Result<()> {
    let (folder, shape) = (tempfile::tempdir().unwrap(), [1100, 1000]);
    let (path, dtype) =
        (folder.path().join("net.safetensors"), if supports(DType::F16) { DType::F16 } else { return Ok(()) });
    let cell = [(); 2].map(|()| Parameter::new(Tensor::zeros(shape).cast(dtype)));
    let corners = || cell.each_ref().map(|parameter| values(&parameter.value().select(0, -1))[999]);
    io::save_tensors([("0", Tensor::full(shape, 3.0)), ("1", Tensor::full(shape, 1e5))], &path)?;
    assert_error(&io::restore(&cell, &path).unwrap_err(), ErrorKind::Value, "`1` has the f32 100000.0");
    assert_eq!(corners(), [0.0, 0.0]);
    io::save_tensors([("0", Tensor::full(shape, 3.0)), ("1", Tensor::full(shape, 2049.0))], &path)?;
    io::restore(&cell, &path)?;
    assert_eq!((corners(), cell[1].value().dtype()), ([3.0, 2048.0], dtype));
    Ok(())
}

#[test]
fn the_tensors_for_a_tied_parameter_must_agree() -> Result<()> {
    let tied = Parameter::new(Tensor::zeros([2]));
    let cell = BTreeMap::from(["a", "b", "c"].map(|name| (name, tied.clone())));
    let with = |last| weights([("a", floats(&[1.0, f32::NAN])), ("c", last)]);
    for other in [floats(&[2.0, f32::NAN]), floats(&[1.0]), integers(&[1, 0])] {
        let weights = with(other);
        let outcomes =
            [weights.load_into(&cell), weights.load_matching(&cell), io::load_param_into_net(&cell, &weights.tensors)];
        for outcome in outcomes {
            assert_error(&outcome.unwrap_err(), ErrorKind::Value, "`a` and `c` are one tied parameter");
        }
    }
    assert_eq!(values(&tied.value()), [0.0, 0.0]);
    assert!(with(floats(&[1.0, f32::NAN])).load_into(&cell)?.unused.is_empty());
    assert_values(&tied.value(), &[1.0, f64::NAN]);
    Ok(())
}

#[test]
fn arranging_weights_loses_none() -> Result<()> {
    let (folder, part) = (tempfile::tempdir().unwrap(), |value| floats(&[value, value + 1.0]).unsqueeze(0));
    let clashes = [
        weights([("q.w", part(1.0)), ("k.w", part(3.0)), ("qk.w", part(5.0))]).join(&["q.w", "k.w"], "qk.w"),
        weights([("xq", part(1.0)), ("xk", part(3.0)), ("qx", part(5.0)), ("kx", part(7.0))]).join(&["q", "k"], ""),
        weights([("a", part(1.0)), ("b", part(3.0))]).rename(&[("a", "b")]),
    ];
    clashes
        .into_iter()
        .for_each(|outcome| assert_error(&outcome.unwrap_err(), ErrorKind::Value, "two tensors are named"));
    let mixed = weights([("q", part(1.0)), ("k", part(3.0).cast(DType::I32))]).join(&["q", "k"], "qk");
    assert_error(&mixed.unwrap_err(), ErrorKind::DType, "f32 and i32");

    weights([("q", part(1.0)), ("k", part(3.0)), ("v", counting([1, 3]))]).save(folder.path().join("net"))?;
    let open = || io::Weights::open(folder.path().join("net"));
    let arranged = open()?.join(&["q", "k"], "q")?.transpose(|name| name == "q");
    assert_values(&arranged.tensors["q"], &[1.0, 3.0, 2.0, 4.0]);
    assert_error(&open()?.join(&["q", "v"], "qv").unwrap_err(), ErrorKind::Shape, "q: ");
    Ok(())
}

#[test]
fn a_graph_named_like_an_index_opens() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), nn::Dense::new(2, 1), Tensor::ones([3, 2]));
    let [exported, path] = ["net.sporecast", "net.json"].map(|name| folder.path().join(name));
    io::export(&net, &x, &exported)?;
    std::fs::rename(exported, &path).unwrap();
    assert_values(&io::load(&path)?.call(&x), &values(&net.call(&x)));
    io::restore(&net, &path)?;
    std::fs::write(&path, r#"{"weight_map": {}}"#).unwrap();
    assert_error(&io::load(&path).unwrap_err(), ErrorKind::Format, "an index of shards");
    Ok(())
}

#[test]
fn a_damaged_graph_gives_no_weights_either() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.sporecast");
    io::export(&nn::Dense::new(2, 1), &Tensor::ones([3, 2]), &path).unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert_error(&io::Weights::open(&path).unwrap_err(), ErrorKind::Format, "checksum");
}
