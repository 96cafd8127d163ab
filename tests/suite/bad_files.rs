//! Damaged files give errors, and never panic.

use crate::graphs::{FURTHER, PLAIN, matrices};
use crate::support::{assert_close, cases, stress};
use sporecast::prelude::*;
use std::path::Path;

/// Versions of the bytes that are cut short, or have a few of them changed.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let count = std::env::var("SPORECAST_FUZZ").map_or(cases(150) as usize, |own| own.parse().unwrap());
    let draws = Generator::new(7).draw(|| Tensor::randint(0, 1 << 24, [count, 8])).to_vec::<i64>().unwrap();
    (0..count).map(move |case| {
        let (mut bytes, draws) =
            (bytes.to_vec(), Vec::from_iter(draws[8 * case..][..8].iter().map(|&own| own as usize)));
        for pair in draws.chunks(2).take(1 + case % 4) {
            let at = pair[0] % bytes.len();
            bytes[at] =
                [pair[1] as u8, 0, 255, bytes[at].wrapping_add(1), bytes[at].wrapping_sub(1)][pair[1] / 256 % 5];
        }
        bytes.truncate(if case % 10 == 0 { draws[7] % bytes.len() } else { usize::MAX });
        bytes
    })
}

/// The number of damaged versions of a file that are refused.
fn refusals(source: impl AsRef<Path>, open: impl Fn(&Path) -> Result<()>) -> usize {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), std::fs::read(&source).unwrap());
    open(source.as_ref()).unwrap();
    for neighbour in ["onnx/settings.data", "mindir/external_variables/data_0"] {
        let copy = folder.path().join(neighbour.split_once('/').unwrap().1);
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(Path::new("tests/data").join(neighbour), copy).unwrap();
    }
    let path = folder.path().join(source.as_ref().file_name().unwrap());
    let is_refused = |bytes: &Vec<u8>| {
        std::fs::write(&path, bytes).unwrap();
        open(&path).is_err()
    };
    damaged(&bytes).filter(is_refused).count()
}

fn run(path: &Path, x: &Tensor) -> Result<()> {
    io::load(path)?.run(&[x])?.iter().try_for_each(Tensor::check)
}

#[test]
fn our_own_graphs_are_refused_unless_the_damage_changes_nothing() {
    for name in ["convolutions", "scan"] {
        let (path, [x, _]) = (format!("tests/data/version1/{name}.sporecast"), matrices());
        let wanted = io::load(&path).unwrap().call(&x);
        assert!(
            refusals(path, |path| io::load(path).map(|graph| assert_close(&graph.call(&x), &wanted, 0.0, name))) > 0
        );
    }
}

/// The file with one number of its graph replaced, and the checksum that docs/graph-format.md prescribes.
fn forged(file: &Path, place: usize, number: &str, path: &Path) {
    let mut weights = io::Weights::open(file).unwrap();
    let mut graph = weights.texts["sporecast_graph"].clone();
    let digits = Vec::from_iter(graph.match_indices(|letter: char| letter.is_ascii_digit()).map(|(at, _)| at));
    let at = digits[place % digits.len()];
    graph.replace_range(at..=at, number);
    let (bytes, mut checksum) = (std::fs::read(file).unwrap(), crc32fast::Hasher::new());
    checksum.update(graph.as_bytes());
    for (name, tensor) in &weights.tensors {
        checksum.update(format!("{name} {} {}", tensor.dtype(), tensor.shape()).as_bytes());
        checksum.update(safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().data());
    }
    weights.texts.insert("sporecast_crc32".into(), format!("{:08x}", checksum.finalize()));
    weights.texts.insert("sporecast_graph".into(), graph);
    weights.save(path.with_extension("safetensors")).unwrap();
    std::fs::rename(path.with_extension("safetensors"), path).unwrap();
}

#[test]
fn graphs_with_wrong_numbers_and_a_right_checksum_are_refused_or_run() {
    let (folder, [x, _]) = (tempfile::tempdir().unwrap(), matrices());
    let (path, mut ran) = (folder.path().join("forged.sporecast"), 0);
    // A loop with another condition may rightly never end.
    let names = PLAIN.into_iter().chain(FURTHER).map(|(name, _)| name).filter(|&name| name != "while");
    for (first, file) in names.map(|name| format!("tests/data/version1/{name}.sporecast")).enumerate() {
        for case in (first..).take(cases(if stress() { 3000 } else { 25 }) as usize) {
            let number = ["0", "1", "2", "3", "7", "-1", "40", "1099511627776", "9223372036854775807"][case % 9];
            forged(file.as_ref(), case * 7919, number, &path);
            ran += usize::from(run(&path, &x).is_ok());
        }
    }
    assert!(ran > 0);
}

#[test]
#[cfg(feature = "mindspore")]
fn damaged_files_of_mindspore_are_refused_or_run() {
    for name in ["mlp", "resblock", "attention"] {
        let x = &io::load_checkpoint(format!("tests/data/{name}.io.safetensors")).unwrap()["input"];
        assert!(refusals(format!("tests/data/{name}.mindir"), |path| run(path, x)) > 0);
    }
    for name in ["branches", "external_graph", "operators"] {
        assert!(refusals(format!("tests/data/mindir/{name}.mindir"), |path| run(path, &Tensor::ones([4, 6]))) > 0);
    }
    let open = |path: &Path, options: &io::Options| {
        io::Weights::open_with(path, options)?.tensors.values().try_for_each(Tensor::check)
    };
    assert!(refusals("tests/data/mlp_dtypes.ckpt", |path| open(path, &io::Options::new())) > 0);
    for name in ["gcm", "cbc"] {
        assert!(
            refusals(format!("tests/data/mlp_{name}.ckpt"), |path| open(
                path,
                &io::Options::new().key("0123456789abcdef")
            )) > 0
        );
    }
}

#[test]
#[cfg(feature = "onnx")]
fn damaged_onnx_files_are_refused_or_run() {
    let (folder, [x, _]) = (tempfile::tempdir().unwrap(), matrices());
    let path = folder.path().join("net.onnx");
    for (_, function) in PLAIN {
        io::export(&crate::graphs::Function(function), &x, &path).unwrap();
        assert!(refusals(&path, |path| run(path, &x)) > 0);
    }
    assert!(refusals("tests/data/onnx/settings.onnx", |path| run(path, &Tensor::ones([1, 2, 3, 4, 5]))) > 0);
}
