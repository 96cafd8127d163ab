//! Whole models in files. Each format is read into a [`Program`], which calls the ordinary operations: so a loaded graph is
//! checked, traced, differentiated and run like code.

mod capture;
mod file;
mod format;
#[cfg(any(feature = "mindspore", feature = "onnx"))]
mod nodes;
mod obfuscate;
mod run;
mod target;
mod write;

pub(super) use file::{is_among, read_file, write_file};
#[cfg(any(feature = "mindspore", feature = "onnx"))]
pub(super) use {
    capture::Captured,
    nodes::{Broadcasting, write_nodes},
};

use super::Options;
use super::files::{self, Format, about};
use crate::cell::state::with_values;
use crate::cell::{Argument, Cell, CellSettings, Output, Parameter, ParameterTuple, Walk};
use crate::dtype::DType;
use crate::error::{Origin, Result, ensure, error};
use crate::jit::{Dispatch, JitConfig, Site};
use crate::nn::Construct;
use crate::tensor::{Tensor, operation_with, trace};
use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) trait Program: Send + Sync {
    /// The inputs have the declared types and shapes.
    fn run(&self, parameters: &[Parameter], inputs: &[Tensor]) -> Result<Vec<Tensor>>;
}

/// What a [`GraphCell`] takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphInput {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its sizes, with `None` for those that vary; or `None` if even the rank does.
    pub shape: Option<Vec<Option<usize>>>,
}

/// A model that [`load`] has read. It is a compiled cell like any other: its weights are parameters under their names in
/// the file, it can be part of a larger model, and it can be trained. It has no training mode: dropout and batch norms
/// stay as they were exported. [`cast`](Cell::cast) changes how its weights are stored; it computes in the file's types.
///
/// `call` is for a graph with one input and one output, and [`run`](Self::run) for any.
#[derive(Clone)]
pub struct GraphCell {
    program: Arc<dyn Program>,
    /// Tells the program from every other.
    number: u64,
    parameters: ParameterTuple,
    /// Those that the parameters have in the file.
    dtypes: Vec<DType>,
    inputs: Vec<GraphInput>,
    outputs: Vec<String>,
    settings: CellSettings,
}

impl GraphCell {
    pub(super) fn new(
        program: impl Program + 'static,
        parameters: Vec<(String, Parameter)>,
        inputs: Vec<GraphInput>,
        outputs: Vec<String>,
    ) -> Result<Self> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let parameters = ParameterTuple::unchecked(parameters);
        parameters.check_names()?;
        let (number, settings) = (LOADED.fetch_add(1, Relaxed), CellSettings::new());
        let dtypes = parameters.iter().map(|parameter| parameter.value().dtype()).collect();
        Ok(Self { program: Arc::new(program), number, parameters, dtypes, inputs, outputs, settings })
    }

    /// Its inputs, in order.
    pub fn inputs(&self) -> &[GraphInput] {
        &self.inputs
    }

    /// The names of its outputs, in order.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    /// The outputs for these inputs, both in the order of the file.
    ///
    /// # Errors
    /// If the inputs are not those that the graph declares, or an operation fails.
    #[track_caller]
    pub fn run(&self, inputs: &[impl Borrow<Tensor>]) -> Result<Vec<Tensor>> {
        self.run_borrowed(&Vec::from_iter(inputs.iter().map(Borrow::borrow)))
    }

    #[track_caller]
    fn run_borrowed(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        static SITE: Site = Site::new("GraphCell", "a loaded graph", || (JitConfig::new().compile_once(true), None));
        let origin = Origin::of("GraphCell");
        let call = SITE.begin(|walk| {
            walk.field("self", self);
            walk.field("inputs.len()", &inputs.len());
            inputs.iter().zip(&self.inputs).for_each(|(tensor, input)| walk.field(&input.name, *tensor));
        });
        call.finish(|| {
            origin.run(|| {
                let names = || Vec::from_iter(self.inputs.iter().map(|input| &input.name));
                ensure!(
                    inputs.len() == self.inputs.len(),
                    Value,
                    "the graph takes the inputs {:?}, but got {}",
                    names(),
                    inputs.len()
                );
                self.inputs.iter().zip(inputs).try_for_each(|(input, tensor)| input.check(tensor))?;
                self.run_in_declared_types(&Vec::from_iter(inputs.iter().copied().cloned()))
            })
        })
    }

    fn run_in_declared_types(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let recast =
            self.parameters.iter().zip(&self.dtypes).filter(|(parameter, dtype)| parameter.value().dtype() != **dtype);
        let values = recast.map(|(parameter, &dtype)| (parameter, parameter.value().cast(dtype)));
        with_values(values, || self.program.run(&self.parameters, inputs))
    }

    /// As [`run`](Self::run), by names.
    ///
    /// # Errors
    /// As for that, or if a name is missing or unknown.
    #[track_caller]
    pub fn run_named(&self, inputs: &BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
        let ordered = Vec::from_iter(self.inputs.iter().filter_map(|input| inputs.get(&input.name)));
        if ordered.len() != self.inputs.len() || ordered.len() != inputs.len() {
            let names = Vec::from_iter(self.inputs.iter().map(|input| &input.name));
            return Err(
                error!(Value, "the graph takes the inputs {names:?}, not {:?}", inputs.keys()).during("GraphCell")
            );
        }
        Ok(self.outputs.iter().cloned().zip(self.run_borrowed(&ordered)?).collect())
    }
}

impl GraphInput {
    fn check(&self, tensor: &Tensor) -> Result<()> {
        let (Self { name, dtype, .. }, ty, given) = (self, tensor.ty()?, tensor.shape());
        ensure!(ty.dtype == *dtype, DType, "`{name}` must have {dtype} elements, not {}; cast it first", ty.dtype);
        let Some(shape) = &self.shape else { return Ok(()) };
        let fits = shape.len() == given.len()
            && shape.iter().zip(given.iter()).all(|(number, size)| number.is_none_or(|index| *size == index));
        let shown =
            Vec::from_iter(shape.iter().map(|size| size.map_or("_".into(), |size| size.to_string()))).join(", ");
        ensure!(fits, Shape, "`{name}` must have the shape [{shown}], not {given}");
        Ok(())
    }
}

impl Argument for GraphCell {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        self.settings.walk(walk);
        walk.local(|walk| walk.field(crate::jit::IDENTITY, &self.number));
        self.parameters.names().iter().zip(&self.parameters).for_each(|(name, parameter)| walk.field(name, parameter));
    }
}

impl Cell for GraphCell {
    fn own_settings(&self) -> Option<&CellSettings> {
        Some(&self.settings)
    }
}

impl Dispatch for GraphCell {
    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

impl Construct for GraphCell {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        if self.outputs.len() != 1 {
            return Tensor::failed(
                error!(Value, "the graph has the outputs {:?}; use `run`", self.outputs).during("GraphCell"),
            );
        }
        self.run_borrowed(&[x]).map(|mut outputs| outputs.remove(0)).into()
    }
}

impl std::fmt::Debug for GraphCell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GraphCell")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}

/// Reads a graph with its weights, which go to the default device. The end of the name tells the format: `.onnx` with the
/// feature `onnx`, `.mindir` with `mindspore`, and else what [`export`] writes.
///
/// # Errors
/// If the file cannot be read or is damaged, or it has operators that are not supported, all of which the error lists.
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<GraphCell> {
    load_with(path, &Options::new())
}

/// As [`load`], with a key.
///
/// # Errors
/// As for [`load`], or if the key is wrong.
#[track_caller]
pub fn load_with(path: impl AsRef<Path>, options: &Options) -> Result<GraphCell> {
    let path = path.as_ref();
    operation_with("load", &[], || {
        trace::break_here("it reads a file");
        options.check_for_graph()?;
        about(path, || match Format::of_existing(path) {
            Format::Safetensors | Format::Sporecast => run::load(read_file(path, options)?),
            #[cfg(feature = "mindspore")]
            Format::MindIr => super::mindspore::load(files::read(path, options)?, path, options),
            #[cfg(feature = "onnx")]
            Format::Onnx => super::onnx::load(files::open(path, options)?, path, options),
            other => files::open(path, options).and(Err(other.refusal("a graph"))),
        })
    })
}

/// Writes what a cell computes in its present mode, with its weights: as ONNX or MindIR if the name ends in `.onnx` or
/// `.mindir`, and else in our own format, whose names end in `.sporecast`.
///
/// The cell is traced with `example`, and nothing is computed. Every size of that may vary later, but for what the trace
/// assumes, and what [`set_inputs`](Construct::set_inputs) or an `input_signature` declares: the file keeps those as
/// constraints. Give an axis that is to vary a size of 2 or more.
///
/// ```
/// # use sporecast::prelude::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("net.sporecast");
/// io::export(&nn::Dense::new(4, 2), &Tensor::zeros([3, 4]), &path)?;
/// assert_eq!(io::load(&path)?.call(&Tensor::zeros([9, 4])).shape().to_vec(), [9, 2]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If the cell fails or cannot be one graph, the format lacks an operation, or the file cannot be written.
#[track_caller]
pub fn export<In: Argument + Output + 'static, Out: Output>(
    cell: &(impl Construct<In, Out> + ?Sized),
    example: &In,
    path: impl AsRef<Path>,
) -> Result<()> {
    export_with(cell, example, path, &Options::new())
}

/// As [`export`], with names or a key.
///
/// # Errors
/// As for [`export`], or if there is not one name for each tensor.
#[track_caller]
pub fn export_with<In: Argument + Output + 'static, Out: Output>(
    cell: &(impl Construct<In, Out> + ?Sized),
    example: &In,
    path: impl AsRef<Path>,
    options: &Options,
) -> Result<()> {
    let (origin, path) = (Origin::of("export"), path.as_ref());
    origin.run(|| options.check_for_graph())?;
    let target = target::Files { has_layers: !matches!(Format::of(path), Format::MindIr) };
    let captured = capture::capture(&origin, cell, example, options, target)?;
    origin.run(|| {
        about(path, || match Format::of(path) {
            Format::Safetensors | Format::Sporecast => {
                write_file(write::encode(&captured, options.rank)?, path, options)
            }
            #[cfg(feature = "mindspore")]
            Format::MindIr => super::mindspore::export(&captured, path, options),
            #[cfg(feature = "onnx")]
            Format::Onnx => super::onnx::write(&captured, path, options),
            other => Err(other.refusal("an export")),
        })
    })
}
