//! The safetensors format. Files that we write carry `sporecast_version` in their metadata.

use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::Type;
use crate::shape::guards::example;
use crate::tensor::{Tensor, operation_with, trace};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::path::Path;

const VERSION: (&str, &str) = ("sporecast_version", "1");
/// The format keeps this name for its own use.
const RESERVED: &str = "__metadata__";

const DTYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

const _: () = assert!(cfg!(target_endian = "little"), "elements are written as they lie in memory");

/// Saves tensors under their names. The file is written beside `path` and then renamed, so whatever happens, `path`
/// holds either what it held before or the whole new file.
///
/// # Errors
/// If a tensor carries an error, two have one name, or the file cannot be written.
#[track_caller]
pub fn save_tensors(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    path: impl AsRef<Path>,
) -> Result<()> {
    let tensors: Vec<_> =
        tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.borrow().clone())).collect();
    operation_with("save_tensors", &[], || save(&tensors, path.as_ref()))
}

fn save(tensors: &[(String, Tensor)], path: &Path) -> Result<()> {
    trace::depend_on_call("it writes a file");
    // The code runs again, step by step, and gets here only if it should.
    if trace::is_in_body() {
        return Ok(());
    }
    let unwritten = |cause: &dyn std::fmt::Display| error!(Io, "cannot write {}: {cause}", path.display());
    let mut literals = BTreeMap::new();
    for (name, tensor) in tensors {
        ensure!(name != RESERVED, Value, "a tensor cannot be named `{RESERVED}`");
        ensure!(
            literals.insert(name, tensor.elements()?.to_literal()?).is_none(),
            Value,
            "two tensors are named `{name}`"
        );
    }
    let mut views = Vec::new();
    for (name, literal) in &literals {
        let dtype = DTYPES.iter().find(|(own, _)| *own == literal.ty.dtype).map_or(Dtype::U8, |(_, theirs)| *theirs);
        let shape = literal.ty.shape.iter().map(|size| example(size) as usize).collect();
        views.push((name, TensorView::new(dtype, shape, &literal.bytes).map_err(|cause| unwritten(&cause))?));
    }
    let metadata = [(VERSION.0.to_owned(), VERSION.1.to_owned())].into();
    let bytes = safetensors::serialize(views, Some(metadata)).map_err(|cause| unwritten(&cause))?;
    replace(path, &bytes).map_err(|cause| unwritten(&cause))
}

/// A link keeps pointing at the file, and the file keeps its permissions.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let mut file =
        tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |path| std::fs::File::create_new(path))?;
    std::io::Write::write_all(&mut file, bytes)?;
    if let Ok(old) = path.metadata() {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

/// Reads every tensor of a safetensors file, on the default device.
///
/// # Errors
/// If the file cannot be read, is damaged, or has an element type that tensors do not.
#[track_caller]
pub fn load_checkpoint(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    operation_with("load_checkpoint", &[], || load(path.as_ref()))
}

fn load(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    trace::break_here("it reads a file");
    let shown = path.display();
    let bytes = std::fs::read(path).map_err(|cause| error!(Io, "cannot read {shown}: {cause}"))?;
    let damaged = |cause| error!(Format, "{shown} is not a whole safetensors file: {cause}");
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    if let Some(version) = header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION.0)) {
        ensure!(version == VERSION.1, Format, "{shown} has format version {version}; update sporecast to read it");
    }
    let tensor = |(name, view): (&str, TensorView)| {
        let known = DTYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = known.ok_or_else(|| {
            error!(Format, "`{name}` in {shown} has {} elements, which tensors cannot hold", view.dtype())
        })?;
        let valid = *dtype != DType::Bool || view.data().iter().all(|&byte| byte <= 1);
        ensure!(valid, Format, "`{name}` in {shown} has bools that are neither 0 nor 1");
        let ty = Type { dtype: *dtype, shape: view.shape().iter().map(|&size| size.into()).collect() };
        Ok::<_, Error>((name.to_owned(), Tensor::from_bytes(ty, view.data())?))
    };
    SafeTensors::deserialize(&bytes).map_err(damaged)?.iter().map(tensor).collect()
}
