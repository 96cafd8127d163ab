//! GGUF files, against what the `gguf` package has written.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::io::Metadata;
use sporecast::prelude::*;
use std::path::Path;

pub const BLOCKS: &str = "tests/data/llm/blocks.gguf";
/// Each with its number in a file, and the elements of a block.
pub const TYPES: [(DType, u32, usize); 8] = {
    use DType::*;
    [
        (Q8_0, 8, 32),
        (Q4_0, 2, 32),
        (Q4_1, 3, 32),
        (Q5_0, 6, 32),
        (Q5_1, 7, 32),
        (Q4_K, 12, 256),
        (Q5_K, 13, 256),
        (Q6_K, 14, 256),
    ]
};

/// A file with one matrix, named `w`.
pub fn file_of(code: u32, [rows, columns]: [usize; 2], data: &[u8]) -> Vec<u8> {
    let [small, large] =
        [|number: u64| (number as u32).to_le_bytes().to_vec(), |number: u64| number.to_le_bytes().to_vec()];
    let head = [b"GGUF".into(), small(3), large(1), large(0), large(1), b"w".into(), small(2)];
    let mut bytes = [head.concat(), large(columns as u64), large(rows as u64), small(code.into()), large(0)].concat();
    bytes.resize(96, 0);
    [&bytes, data].concat()
}

pub fn open_bytes(bytes: &[u8]) -> Result<io::Weights> {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    io::Weights::open(&file)
}

#[track_caller]
fn assert_same(actual: &io::Weights, expected: &io::Weights) {
    assert!(actual.tensors.keys().eq(expected.tensors.keys()));
    for ((name, tensor), other) in actual.tensors.iter().zip(expected.tensors.values()) {
        assert_eq!(tensor.dtype(), other.dtype(), "{name}");
        assert_close(tensor, other, 0.0, name);
    }
    assert!(expected.metadata.iter().all(|(name, value)| actual.metadata[name] == *value));
}

#[test]
fn every_block_type_and_kind_of_value_is_read() -> Result<()> {
    let io::Weights { tensors, metadata, .. } = io::Weights::open(BLOCKS)?;
    for (dtype, ..) in TYPES {
        let (name, expected) = (dtype.to_string(), &tensors[&format!("{dtype}.values")]);
        assert_eq!(tensors[&name].dtype(), dtype);
        assert_close(&tensors[&name].cast(DType::F32), expected, 1e-7, &name);
    }
    for dtype in [DType::F16, DType::BF16] {
        assert_close(&tensors[&dtype.to_string()], &tensors["numbers"].cast(dtype), 0.0, "half precision");
    }
    let nested = [Metadata::from_iter([1, 2]), Metadata::from_iter([3])];
    let wanted = [
        200u8.into(),
        (-1i64 << 40).into(),
        0.5f32.into(),
        true.into(),
        Metadata::from_iter(["é", "", "a\nb"]),
        Metadata::from_iter(nested),
    ];
    assert_eq!(["small", "large", "half", "flag", "words", "nested"].map(|name| metadata[name].clone()), wanted);
    Ok(())
}

#[test]
fn numbers_are_rounded_as_the_gguf_package_rounds_them() -> Result<()> {
    let tensors = io::load_checkpoint(BLOCKS)?;
    for (dtype, ..) in &TYPES[..5] {
        assert_close(
            &tensors["numbers"].quantize(*dtype),
            &tensors[&format!("{dtype}.rounded")],
            0.0,
            &dtype.to_string(),
        );
    }
    Ok(())
}

#[test]
fn blocks_and_metadata_survive_each_format() -> Result<()> {
    let (folder, weights) = (tempfile::tempdir().unwrap(), io::Weights::open(BLOCKS)?);
    for name in ["copy.gguf", "copy.safetensors", "copy.sporecast"] {
        weights.save(folder.path().join(name))?;
        assert_same(&io::Weights::open(folder.path().join(name))?, &weights);
    }
    // Some tools name a file by its hash.
    std::fs::copy(BLOCKS, folder.path().join("sha256-0123")).unwrap();
    assert_same(&io::Weights::open(folder.path().join("sha256-0123"))?, &weights);
    Ok(())
}

#[test]
fn a_file_is_written_byte_for_byte_as_the_format_says() -> Result<()> {
    let (folder, tensors) = (tempfile::tempdir().unwrap(), io::load_checkpoint(BLOCKS)?);
    for (dtype, code, _) in TYPES {
        let (path, data) =
            (folder.path().join("w.gguf"), tensors[&format!("{dtype}.bytes")].cast(DType::U8).to_vec::<u8>()?);
        io::save_tensors([("w", &tensors[&dtype.to_string()])], &path)?;
        let (written, wanted) = (std::fs::read(path).unwrap(), file_of(code, [3, 512], &data));
        // One value, `general.quantization_version`, comes between the counts and the list of tensors.
        assert_eq!((&written[..16], &written[68..109]), (&wanted[..16], &wanted[24..65]));
        assert_eq!(written[128..][..data.len()], data);
    }
    Ok(())
}

#[test]
fn saving_with_a_block_type_leaves_what_llama_cpp_needs_in_f32() -> Result<()> {
    let (folder, mut weights) = (tempfile::tempdir().unwrap(), io::Weights::default());
    let shapes: [(&str, &[usize]); 3] = [("matrix", &[5, 64]), ("ragged", &[5, 40]), ("vector", &[64])];
    weights.tensors.extend(shapes.map(|(name, shape)| (name.into(), Tensor::randn(shape))));
    weights.save_with(folder.path().join("net.gguf"), &io::Options::new().dtype(DType::Q4_0))?;
    let read = io::load_checkpoint(folder.path().join("net.gguf"))?;
    assert_eq!(Vec::from_iter(read.values().map(Tensor::dtype)), [DType::Q4_0, DType::F32, DType::F32]);
    assert_close(&read["matrix"], &weights.tensors["matrix"].quantize(DType::Q4_0), 0.0, "the matrix");
    let ragged = io::save_tensors([("w", read["ragged"].quantize(DType::Q8_0))], folder.path().join("net.gguf"));
    assert_error(&ragged.unwrap_err(), ErrorKind::Format, "no whole blocks");
    Ok(())
}

#[test]
fn the_parts_of_a_split_file_open_as_one() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |part: usize| folder.path().join(format!("net-{part:05}-of-00002.gguf"));
    for (part, name) in [(1, "a"), (2, "b")] {
        let mut weights = io::Weights::default();
        weights.tensors.insert(name.into(), Tensor::full([2], part as f64));
        weights.metadata.extend([("split.count".into(), 2u16.into()), ("split.tensors.count".into(), 2.into())]);
        weights.save(path(part))?;
    }
    let tensors = io::load_checkpoint(path(2))?;
    assert_values(&ops::concat(&[&tensors["a"], &tensors["b"]], 0), &[1.0, 1.0, 2.0, 2.0]);
    std::fs::remove_file(path(2)).unwrap();
    assert_error(&io::Weights::open(path(1)).unwrap_err(), ErrorKind::Io, "00002-of-00002");
    Ok(())
}

#[test]
fn a_wrong_file_gets_an_error_that_names_the_cause() {
    let sound = file_of(8, [1, 32], &[0; 34]);
    let patched = |at: usize, new: &[u8]| [&sound[..at], new, &sound[at + new.len()..]].concat();
    let cases = [
        (file_of(10, [1, 256], &[0; 84]), "`w` has the block type Q2_K"),
        (file_of(20, [1, 32], &[0; 18]), "IQ4_NL"),
        (file_of(77, [1, 32], &[0; 34]), "number 77"),
        (file_of(12, [8, 32], &[0; 144]), "no whole blocks of q4_k"),
        (file_of(8, [2, 32], &[0; 40]), "cut short: `w` lacks 28 of its 68 bytes"),
        (file_of(8, [1 << 40, 1 << 40], &[]), "damaged"),
        (patched(0, b"GGML"), "not a GGUF file"),
        (patched(4, &[1]), "version 1"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, &[255; 8]), "no room for a list"),
        (patched(24, &[255; 8]), "ends within its header"),
        (patched(32, &[255]), "not UTF-8"),
        (patched(57, &[32]), "starts at 32"),
    ];
    for (bytes, words) in cases {
        assert_error(&open_bytes(&bytes).expect_err(words), ErrorKind::Format, words);
    }
}

#[test]
fn no_cut_opens_and_no_damaged_header_panics() {
    let whole = std::fs::read(Path::new(BLOCKS)).unwrap();
    for len in (0..2000).step_by(7).chain((2000..whole.len()).step_by(1999)).chain([whole.len() - 1]) {
        assert_eq!(open_bytes(&whole[..len]).unwrap_err().kind(), ErrorKind::Format, "{len}");
    }
    let mut refused = 0;
    for at in (0..2000).step_by(3) {
        let mut bytes = whole.clone();
        bytes[at] ^= 1 << (at % 8);
        refused += usize::from(open_bytes(&bytes).is_err());
    }
    assert!(refused > 300, "{refused}");
}
