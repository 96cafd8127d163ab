//! A file that changes after it has been opened gives its old values or an error.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::path::Path;
#[cfg(unix)]
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Two tensors of so many elements make a file that is not read at once.
const LARGE: usize = 150_000;

fn net(value: f32, len: usize) -> [Parameter; 2] {
    [(); 2].map(|()| Parameter::new(Tensor::full([len], value)))
}

/// The one number that all the tensors hold.
#[track_caller]
fn only_value(tensors: impl IntoIterator<Item = Tensor>) -> f64 {
    let all = ops::concat(&Vec::from_iter(tensors.into_iter().map(|tensor| tensor.flatten(0, -1))), 0);
    assert_eq!(values(&all.min_all()), values(&all.max_all()), "a mix of two versions");
    values(&all.max_all())[0]
}

fn formats() -> Vec<(&'static str, io::Options)> {
    let (plain, keyed) = (io::Options::new(), io::Options::new().key("0123456789abcdef"));
    let mut all = vec![("net.safetensors", plain.clone())];
    all.extend(cfg!(feature = "encryption").then_some(("net.safetensors", keyed.clone())));
    if cfg!(feature = "mindspore") {
        all.extend([plain, keyed.cbc(true)].map(|options| ("net.ckpt", options)));
    }
    all
}

#[test]
#[cfg(unix)]
fn writing_into_an_open_file_gives_the_old_values_or_an_error() -> Result<()> {
    type Overwrite = fn(&Path, &[u8]);
    let overwrites: [Overwrite; 3] = [
        |path, bytes| std::fs::write(path, bytes).unwrap(),
        |path, bytes| std::fs::write(path, &bytes[..10]).unwrap(),
        // As `cp -p` does with a file of the same age.
        |path, bytes| {
            let time = path.metadata().unwrap().modified().unwrap();
            std::fs::write(path, bytes).unwrap();
            std::fs::File::open(path).unwrap().set_modified(time).unwrap();
        },
    ];
    let folder = tempfile::tempdir().unwrap();
    for ((name, options), len) in formats().iter().flat_map(|format| [(format, 10), (format, LARGE)]) {
        let path = folder.path().join(name);
        let [old, new] = [1.0, 2.0].map(|value| {
            io::Weights::of(&net(value, len)).save_with(&path, options).unwrap();
            std::fs::read(&path).unwrap()
        });
        for overwrite in overwrites {
            std::fs::write(&path, &old).unwrap();
            let (weights, cell) = (io::Weights::open_with(&path, options)?, net(0.0, len));
            weights.tensors["0"].check()?;
            overwrite(&path, &new);
            let outcome = weights.load_into(&cell);
            outcome.iter().for_each(|_| assert_eq!(only_value(weights.tensors.values().cloned()), 1.0));
            if let Err(error) = &outcome {
                assert_error(error, ErrorKind::Io, &format!("{name}: it may have been written to since it was opened"));
                assert_fails(&weights.tensors["1"], ErrorKind::Io, "written to");
            }
            assert_eq!(only_value(cell.iter().map(Parameter::value)), if outcome.is_ok() { 1.0 } else { 0.0 });
            assert_eq!(only_value([weights.tensors["0"].clone()]), 1.0);
        }
    }
    Ok(())
}

#[test]
fn an_open_file_may_be_saved_over_renamed_linked_or_removed() -> Result<()> {
    type Change = fn(&Path);
    let changes: [Change; 5] = [
        |path| io::save_checkpoint(&net(2.0, LARGE), path).unwrap(),
        |path| io::Weights::open(path).unwrap().save(path).unwrap(),
        |path| std::fs::rename(path, path.with_extension("old")).unwrap(),
        |path| std::fs::hard_link(path, path.with_extension("link")).unwrap(),
        |path| std::fs::remove_file(path).unwrap(),
    ];
    for change in changes {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("net.safetensors");
        io::save_checkpoint(&net(1.0, LARGE), &path)?;
        let weights = io::Weights::open(&path)?;
        change(&path);
        assert_eq!(only_value(weights.tensors.into_values()), 1.0);
    }
    Ok(())
}

/// Runs `read` again and again, while another thread writes these versions into the file by turns.
#[cfg(unix)]
fn while_overwritten(path: &Path, versions: &[Vec<u8>; 2], mut read: impl FnMut()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for turn in (0..).take_while(|_| !is_done.load(Relaxed)) {
                std::fs::write(path, &versions[turn % 2]).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(turn as u64 * 7919 % 80_000));
            }
        });
        let _stop = Stop(&is_done);
        (0..cases(50).max(10)).for_each(|_| read());
    });
    read();
}

#[test]
#[cfg(unix)]
fn a_model_that_is_restored_during_a_copy_gets_one_version_or_keeps_its_own() {
    let (folder, len) = (tempfile::tempdir().unwrap(), 600_000);
    let (path, cell) = (folder.path().join("net.safetensors"), net(0.0, len));
    let versions = [1.0, 2.0].map(|value| {
        io::save_checkpoint(&net(value, len), &path).unwrap();
        std::fs::read(&path).unwrap()
    });
    let mut before = 0.0;
    while_overwritten(&path, &versions, || {
        let outcome = io::restore(&cell, &path);
        let after = only_value(cell.iter().map(|parameter| parameter.value().slice_step(0, .., 499)));
        assert!(if outcome.is_ok() { after > 0.0 } else { after == before }, "{outcome:?}: {before}, then {after}");
        before = after;
    });
    assert!(before > 0.0);
}

#[test]
#[cfg(unix)]
fn a_graph_that_is_loaded_during_a_copy_is_one_version_or_an_error() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["net.sporecast"].into_iter().chain(cfg!(feature = "onnx").then_some("net.onnx")) {
        let (path, mut loads) = (folder.path().join(name), 0);
        let versions = [1.0, 2.0].map(|value| {
            let net = nn::Dense::new(3000, 100);
            net.get_parameters()
                .iter()
                .for_each(|weight| weight.assign(&(weight.value().zeros_like() + value)).unwrap());
            io::export(&net, &Tensor::ones([2, 3000]), &path).unwrap();
            std::fs::read(&path).unwrap()
        });
        while_overwritten(&path, &versions, || {
            if let Ok(graph) = io::load(&path) {
                assert!([1.0, 2.0].contains(&only_value(graph.get_parameters().iter().map(Parameter::value))));
                loads += 1;
            }
        });
        assert!(loads > 0);
    }
}
