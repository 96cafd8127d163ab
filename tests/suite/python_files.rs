//! The files of PyTorch and NumPy.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

fn path(name: &str) -> std::path::PathBuf {
    Path::new("tests/data/python").join(name)
}

#[track_caller]
fn assert_expected(path: &Path) {
    let expected = io::load_checkpoint("tests/data/python/expected.safetensors").unwrap();
    let found = io::load_checkpoint(path).unwrap();
    let describe = |tensors: &BTreeMap<String, Tensor>| {
        Vec::from_iter(tensors.iter().map(|(name, x)| (name.clone(), x.dtype(), x.shape().to_vec(), values(x))))
    };
    assert_eq!(describe(&found), describe(&expected), "{}", path.display());
}

#[test]
fn every_way_of_saving_gives_the_same_tensors() {
    for name in ["zip.pt", "protocol4.pth", "old.bin", "plain.npz", "foreign.npz", ""] {
        assert_expected(&path(name));
    }
    let [one, all] = ["one.npy", "zip.pt"].map(|name| io::load_checkpoint(path(name)).unwrap());
    assert_close(&one["arr_0"], &all["whole"], 0.0, "an npy");
}

#[test]
fn a_training_checkpoint_is_flattened_and_runs_no_code() {
    let weights = io::Weights::open(path("nested.pt")).unwrap();
    assert_eq!(
        Vec::from_iter(weights.tensors.keys()),
        ["bias", "epoch", "losses.0", "losses.1", "model.bias", "model.weight"]
    );
    assert_eq!((weights.tensors["epoch"].item::<i64>().unwrap(), &*weights.texts["note"]), (3, "best"));
    assert_eq!(weights.tensors["model.weight"].dtype(), DType::BF16);
    assert!(!Path::new("made_by_a_pickle").exists());
}

#[test]
fn what_tensors_cannot_hold_is_refused_by_name() {
    let rows = [
        ("module.pt", "torch.nn.modules.linear.Linear"),
        ("complex.pt", "ComplexFloatStorage"),
        ("cycle.pt", "nest more than"),
        ("objects.npy", "`|O`"),
    ];
    for (name, words) in rows {
        assert_error(&io::load_checkpoint(path(name)).unwrap_err(), ErrorKind::Format, words);
    }
}

#[test]
fn a_cut_file_is_an_error_and_a_damaged_one_does_not_panic() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["zip.pt", "old.bin", "foreign.npz", "one.npy"] {
        let (bytes, copy) = (std::fs::read(path(name)).unwrap(), folder.path().join(name));
        for at in (0..bytes.len()).step_by(bytes.len() / cases(200) as usize + 1) {
            std::fs::write(&copy, &bytes[..at]).unwrap();
            assert!(io::load_checkpoint(&copy).is_err(), "{name}, cut at {at}");
            std::fs::write(&copy, [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat()).unwrap();
            _ = io::load_checkpoint(&copy);
        }
    }
}

#[test]
fn numpys_files_are_written_as_numpy_writes_them() {
    let (folder, tensors) = (tempfile::tempdir().unwrap(), io::load_checkpoint(path("zip.pt")).unwrap());
    let [archive, single] = ["all.npz", "one.npy"].map(|name| folder.path().join(name));
    io::save_tensors(&tensors, &archive).unwrap();
    assert_expected(&archive);
    io::save_tensors([("x", &tensors["whole"])], &single).unwrap();
    let without_layout =
        |path: &Path| Vec::from_iter(std::fs::read(path).unwrap().into_iter().filter(|byte| !b" ,".contains(byte)));
    assert_eq!(without_layout(&single), without_layout(&path("one.npy")));
    assert_error(&io::save_tensors(&tensors, &single).unwrap_err(), ErrorKind::Value, "one tensor");
}

#[test]
fn safetensors_open_under_the_names_of_other_formats() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("saved.safetensors");
    io::save_tensors([("x", Tensor::from_vec(vec![1.5f32, -2.0], [2]))], &saved).unwrap();
    for name in ["old.gguf", "old.npy", "old.npz"].map(|name| folder.path().join(name)) {
        std::fs::copy(&saved, &name).unwrap();
        assert_eq!(io::load_checkpoint(name).unwrap()["x"].to_vec::<f32>().unwrap(), [1.5, -2.0]);
    }
}
