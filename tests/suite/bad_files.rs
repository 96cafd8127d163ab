//! Every damaged file gives an error or a result that its format allows, and never a panic.

use crate::graphs::{FURTHER, PLAIN, matrices};
use crate::support::{cases, stress, values};
use sporecast::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

/// Versions of the bytes that are cut short, or have a few of them changed.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let count = std::env::var("SPORECAST_FUZZ").map_or(cases(150) as usize, |count| count.parse().unwrap());
    let draws = Generator::new(7).draw(|| Tensor::randint(0, 1 << 24, [count, 8])).to_vec::<i64>().unwrap();
    (0..count).map(move |case| {
        let (mut bytes, draws) =
            (bytes.to_vec(), Vec::from_iter(draws[8 * case..][..8].iter().map(|&draw| draw as usize)));
        if case % 10 == 0 {
            return bytes[..draws[0] % bytes.len()].into();
        }
        for pair in draws.chunks(2).take(1 + case % 4) {
            let at = pair[0] % bytes.len();
            bytes[at] =
                [pair[1] as u8, 0, 255, bytes[at].wrapping_add(1), bytes[at].wrapping_sub(1)][pair[1] / 256 % 5];
        }
        bytes
    })
}

/// The type, the shape and the bits of each tensor that a file has or computes.
type Reading = BTreeMap<String, (DType, Vec<usize>, Vec<u64>)>;

fn reading(tensors: impl IntoIterator<Item = (String, Tensor)>) -> Result<Reading> {
    let read = |(name, tensor): (String, Tensor)| {
        tensor.check()?;
        Ok((name, (tensor.dtype(), tensor.shape().to_vec(), values(&tensor).into_iter().map(f64::to_bits).collect())))
    };
    tensors.into_iter().map(read).collect()
}

/// A refusal must say which file it is about.
fn naming<T>(path: &Path, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| assert!(error.to_string().contains(path.to_str().unwrap()), "{error}"))
}

fn weights(path: &Path, options: &io::Options) -> Result<Reading> {
    // What opens must be readable.
    Ok(reading(naming(path, io::Weights::open_with(path, options))?.tensors).unwrap())
}

fn run(path: &Path, options: &io::Options, x: &Tensor) -> Result<Reading> {
    let graph = naming(path, io::load_with(path, options))?;
    let outputs = graph.run(&[x])?;
    assert_eq!(outputs.len(), graph.outputs().len());
    reading(outputs.into_iter().enumerate().map(|(at, output)| (at.to_string(), output)))
}

/// The damage that must be refused, unless it changes nothing.
#[derive(Clone, Copy)]
enum Notices {
    /// The format has a checksum or a tag.
    Anything,
    /// With other bytes, it may be another valid file.
    Cuts,
    /// MindSpore's own checkpoint has no end mark either.
    #[cfg(feature = "mindspore")]
    CutsWithinEntries,
}

/// Asserts of each damaged version of a file what its format promises.
fn check_each(source: impl AsRef<Path>, notices: Notices, read: impl Fn(&Path) -> Result<Reading>) {
    let (source, folder) = (source.as_ref(), tempfile::tempdir().unwrap());
    for neighbour in ["onnx/settings.data", "mindir/external_variables/data_0"] {
        let copy = folder.path().join(neighbour.split_once('/').unwrap().1);
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(Path::new("tests/data").join(neighbour), copy).unwrap();
    }
    let (path, whole) = (folder.path().join(source.file_name().unwrap()), std::fs::read(source).unwrap());
    std::fs::write(&path, &whole).unwrap();
    let wanted = read(&path).unwrap();
    for (case, bytes) in damaged(&whole).enumerate() {
        std::fs::write(&path, &bytes).unwrap();
        let (outcome, is_cut) = (read(&path), bytes.len() < whole.len());
        let is_allowed = match (&outcome, notices) {
            _ if bytes == whole => outcome.as_ref().is_ok_and(|found| *found == wanted),
            (Err(_), _) => true,
            (Ok(found), Notices::Anything) => !is_cut && *found == wanted,
            #[cfg(feature = "mindspore")]
            (Ok(found), Notices::CutsWithinEntries) if is_cut => {
                found.iter().all(|(name, tensor)| wanted.get(name) == Some(tensor))
            }
            (Ok(found), _) if is_cut => *found == wanted,
            // Nothing but the file's bytes may decide the result.
            (Ok(found), _) => read(&path).is_ok_and(|again| again == *found),
        };
        assert!(is_allowed, "{}, case {case}: {outcome:?}", source.display());
    }
}

#[test]
fn our_own_graphs_are_refused_unless_the_damage_changes_nothing() {
    let ([x, _], plain) = (matrices(), io::Options::new());
    for name in ["convolutions", "scan"] {
        let source = format!("tests/data/version1/{name}.sporecast");
        check_each(&source, Notices::Anything, |path| run(path, &plain, &x));
    }
    if cfg!(feature = "encryption") {
        let (keyed, x) = (plain.key("0123456789abcdef"), Tensor::ones([1, 2]));
        check_each("tests/data/version1/sealed.sporecast", Notices::Anything, |path| run(path, &keyed, &x));
    }
}

#[test]
fn damaged_safetensors_are_refused_or_read_as_the_safetensors_crate_reads_them() {
    check_each("tests/data/version1/run.safetensors", Notices::Cuts, |path| {
        let (found, bytes) = (weights(path, &io::Options::new())?, std::fs::read(path).unwrap());
        let reference = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(found.len(), reference.len());
        for (name, tensor) in io::load_checkpoint(path)?.into_iter().filter(|(_, tensor)| tensor.dtype() == DType::F32)
        {
            let view = reference.tensor(&name).unwrap();
            assert_eq!(tensor.shape().to_vec(), view.shape());
            assert_eq!(bytemuck::cast_slice::<f32, u8>(&tensor.to_vec()?), view.data());
        }
        Ok(found)
    });
}

/// Writes the file with one digit of its graph replaced, and the checksum that docs/graph-format.md prescribes.
fn forge(file: &Path, place: usize, number: Option<&str>, path: &Path) {
    let mut weights = io::Weights::open(file).unwrap();
    let mut graph = weights.texts["sporecast_graph"].clone();
    let digits = Vec::from_iter(graph.match_indices(|letter: char| letter.is_ascii_digit()).map(|(at, _)| at));
    let at = digits[place % digits.len()];
    number.into_iter().for_each(|number| graph.replace_range(at..=at, number));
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
    let (path, plain) = (folder.path().join("forged.sporecast"), io::Options::new());
    // A loop with another condition may rightly never end.
    let names = PLAIN.into_iter().chain(FURTHER).map(|(name, _)| name).filter(|&name| name != "while");
    for (first, file) in names.map(|name| format!("tests/data/version1/{name}.sporecast")).enumerate() {
        forge(file.as_ref(), 0, None, &path);
        assert_eq!(run(&path, &plain, &x).unwrap(), run(file.as_ref(), &plain, &x).unwrap(), "{file}");
        for case in (first..).take(cases(if stress() { 3000 } else { 25 }) as usize) {
            let number = ["0", "1", "2", "3", "7", "-1", "40", "1099511627776", "9223372036854775807"][case % 9];
            forge(file.as_ref(), case * 7919, Some(number), &path);
            match run(&path, &plain, &x) {
                Ok(found) => assert!(run(&path, &plain, &x).is_ok_and(|again| again == found), "{file}, case {case}"),
                Err(error) => assert!(!error.to_string().contains("checksum"), "{file}, case {case}: {error}"),
            }
        }
    }
}

#[test]
#[cfg(feature = "mindspore")]
fn damaged_graphs_of_mindspore_are_refused_or_run() {
    let plain = io::Options::new();
    let input = |name| io::load_checkpoint(format!("tests/data/{name}.io.safetensors")).unwrap()["input"].clone();
    for name in ["mlp", "resblock", "attention"] {
        let x = input(name);
        check_each(format!("tests/data/{name}.mindir"), Notices::Cuts, |path| run(path, &plain, &x));
    }
    for name in ["branches", "external_graph", "operators"] {
        let x = Tensor::ones([4, 6]);
        check_each(format!("tests/data/mindir/{name}.mindir"), Notices::Cuts, |path| run(path, &plain, &x));
    }
    let (keyed, x) = (plain.key("0123456789abcdef"), input("mlp"));
    check_each("tests/data/mlp_gcm.mindir", Notices::Anything, |path| run(path, &keyed, &x));
}

#[test]
#[cfg(feature = "mindspore")]
fn damaged_checkpoints_are_refused_as_far_as_their_form_can_tell() -> Result<()> {
    let (folder, plain) = (tempfile::tempdir().unwrap(), io::Options::new());
    let keyed = plain.clone().key("0123456789abcdef");
    let theirs = [
        ("dtypes", &plain, Notices::CutsWithinEntries),
        ("cbc", &keyed, Notices::Cuts),
        ("gcm", &keyed, Notices::Anything),
    ];
    for (name, options, notices) in theirs {
        check_each(format!("tests/data/mlp_{name}.ckpt"), notices, |path| weights(path, options));
    }
    let ours = folder.path().join("ours.ckpt");
    for options in [plain, keyed.clone(), keyed.cbc(true)] {
        io::Weights::open("tests/data/mlp_dtypes.ckpt")?.save_with(&ours, &options)?;
        check_each(&ours, Notices::Anything, |path| weights(path, &options));
    }
    Ok(())
}

#[test]
#[cfg(feature = "onnx")]
fn damaged_onnx_files_are_refused_or_run() {
    let (folder, [x, _], plain) = (tempfile::tempdir().unwrap(), matrices(), io::Options::new());
    for (name, function) in PLAIN {
        let source = folder.path().join(format!("{name}.onnx"));
        io::export(&crate::graphs::Function(function), &x, &source).unwrap();
        check_each(&source, Notices::Cuts, |path| run(path, &plain, &x));
    }
    let x = Tensor::ones([1, 2, 3, 4, 5]);
    check_each("tests/data/onnx/settings.onnx", Notices::Cuts, |path| run(path, &plain, &x));
}
