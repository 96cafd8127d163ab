//! Between a cell's parameters and tensors with names.

use super::Weights;
use super::assignment::{Assignment, assign_all};
use crate::backend::world::World;
use crate::cell::state::{Transaction, in_transaction};
use crate::cell::{Cell, Parameter, conversion, paths};
use crate::error::{Result, ensure, error};
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::path::Path;

/// Saves every parameter of a cell under its name, as [`Weights::save`] does. An optimizer's checkpoint has the
/// parameters that it trains as well as its own state; save `&(&net, &optimizer)` to have the frozen ones too.
///
/// If some are split, every rank must call this. Rank 0 then writes them whole, and the others wait for it.
///
/// # Errors
/// As for [`Weights::save`].
#[track_caller]
pub fn save_checkpoint(cell: &(impl Cell + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    operation_with("save_checkpoint", &[], || save_with_extras(&cell, [], path.as_ref(), false))
}

/// As [`save_checkpoint`], with more tensors. If it `is_joint`, the ranks save together even if nothing is split.
pub(crate) fn save_with_extras(
    cell: &dyn Cell,
    extras: impl IntoIterator<Item = (String, Tensor)>,
    path: &Path,
    is_joint: bool,
) -> Result<()> {
    let world = if is_joint || cell.get_parameters().has_shards() { World::get()? } else { World::ALONE };
    if world.size > 1 {
        let names = crc32fast::hash(cell.get_parameters().names().join("\n").as_bytes());
        let are_alike = ProcessGroup::all()?
            .gather_number("the start of a save", names.into())?
            .iter()
            .all(|&number| number == u64::from(names));
        ensure!(
            are_alike,
            Distributed,
            "the ranks have different parameters; save them with `distributed::Checkpoints`"
        );
    }
    let mut weights = Weights::kept(cell, world.rank == 0);
    let save = || {
        for (name, tensor) in extras {
            ensure!(weights.tensors.insert(name.clone(), tensor).is_none(), Value, "two tensors are named `{name}`");
        }
        if world.rank == 0 { weights.save(path) } else { weights.tensors.values().try_for_each(Tensor::keep) }
    };
    if world.size == 1 {
        return save();
    }
    let outcome = save();
    let failures =
        ProcessGroup::all()?.gather_value("the end of a save", &outcome.as_ref().err().map(ToString::to_string));
    outcome?;
    failures?.swap_remove(0).map_or(Ok(()), |cause| Err(error!(Distributed, "rank 0 could not save: {cause}")))
}

/// What a load could not match.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The parameters for which there was no tensor.
    pub not_loaded: Vec<String>,
    /// The tensors for which there was no parameter.
    pub unused: Vec<String>,
    /// The parameters whose tensors have another shape, each with its own shape and the tensor's.
    pub mismatched: Vec<(String, Vec<usize>, Vec<usize>)>,
}

/// Gives each parameter of the cell the tensor of its name. Tied parameters stay tied, and need only one of their names to
/// be there. A tensor `[1]` is accepted for a parameter without axes.
///
/// Floats are rounded to the parameter's type, which may be quantised. A parameter of integers or bools takes the numbers that it holds exactly.
///
/// # Errors
/// If a tensor has another shape, carries an error, is out of the range of its parameter's type, or has integers for a
/// parameter of floats; or if the tensors for one tied parameter differ. Then no parameter changes.
#[must_use = "parameters that were not found keep their old values; check `not_loaded`, or use `io::restore`"]
#[track_caller]
pub fn load_param_into_net(cell: &(impl Cell + ?Sized), tensors: &BTreeMap<String, Tensor>) -> Result<LoadReport> {
    operation_with("load_param_into_net", &[], || Matching::new(&cell, tensors)?.fitting("the checkpoint")?.assign())
}

/// Loads every parameter of the cell from a checkpoint, which may hold other tensors too.
///
/// # Errors
/// As for [`Weights::open`] and [`load_param_into_net`], or if a parameter is missing. Then none changes.
#[track_caller]
pub fn restore(cell: &(impl Cell + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    operation_with("restore", &[], || restore_from(&cell, &Weights::open(path)?.tensors, path))
}

/// As [`restore`], with the tensors of the file at `path`.
pub(crate) fn restore_from(cell: &dyn Cell, tensors: &BTreeMap<String, Tensor>, path: &Path) -> Result<()> {
    Matching::new(cell, tensors)?.complete(&path.display().to_string())?.assign().map(drop)
}

/// What [`restore_from`] would assign, read one at a time.
pub(crate) fn matched<'a>(
    cell: &dyn Cell,
    tensors: &'a BTreeMap<String, Tensor>,
    path: &Path,
) -> Result<impl Iterator<Item = Result<(Parameter, Tensor)>> + use<'a>> {
    let Matching { assignments, resets, .. } = Matching::new(cell, tensors)?.complete(&path.display().to_string())?;
    let read = |assignment: Assignment| {
        let transaction = Transaction::open();
        assignment.assign_now().map(|()| transaction.into_writes().remove(0))
    };
    let reset = |state: Parameter| Ok((state.clone(), state.value().uniform_like(0.0)));
    Ok(assignments.into_iter().map(read).chain(resets.into_iter().map(reset)))
}

/// The first few of a list.
fn some(items: impl ExactSizeIterator<Item = String>) -> String {
    const MAX_SHOWN: usize = 8;
    let more = (items.len() > MAX_SHOWN).then(|| format!(" and {} more", items.len() - MAX_SHOWN));
    Vec::from_iter(items.take(MAX_SHOWN)).join(", ") + &more.unwrap_or_default()
}

/// Whether two tensors have one shape and the same elements, in a type that holds both.
fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.identity() == b.identity() {
        return Ok(true);
    }
    let (a_type, b_type) = (a.ty()?, b.ty()?);
    let fit = a.shape() == b.shape() || a.numel() == 1 && b.numel() == 1;
    let common = a_type.dtype.promote(b_type.dtype);
    let Some(dtype) = common.filter(|_| fit && a_type.dtype.is_float() == b_type.dtype.is_float()) else {
        return Ok(false);
    };
    let dtype = if a_type.dtype == b_type.dtype { a_type.dtype } else { dtype };
    let [a, b] = [a.uncached()?, b.uncached()?].map(|tensor| tensor.cast(dtype));
    a.elements()?.read(|a| b.elements()?.read(|b| Ok(a == b)))
}

/// Which tensor is for which parameter.
pub(super) struct Matching<'a> {
    assignments: Vec<Assignment<'a>>,
    /// The optional state that an otherwise whole checkpoint lacks, and that starts again from zeros.
    resets: Vec<Parameter>,
    report: LoadReport,
}

impl<'a> Matching<'a> {
    pub fn new(cell: &dyn Cell, tensors: &'a BTreeMap<String, Tensor>) -> Result<Self> {
        let (paths, mut sources, mut owners) = (paths(&cell), FxHashMap::default(), FxHashMap::default());
        let (mut assignments, mut mismatched) = (Vec::new(), Vec::new());
        for (name, parameter) in &paths {
            ensure!(*owners.entry(name).or_insert(parameter) == parameter, Value, "two parameters are named `{name}`");
            let Some((name, tensor)) = tensors.get_key_value(name) else { continue };
            if let Some(&(first_name, first)) = sources.get(&parameter.identity()) {
                ensure!(
                    are_equal(first, tensor)?,
                    Value,
                    "`{first_name}` and `{name}` are one tied parameter, but their tensors differ; untie them, or remove one \
                     of the tensors"
                );
                continue;
            }
            sources.insert(parameter.identity(), (name, tensor));
            let (wanted, given) = (parameter.whole_shape()?, tensor.clone().into_checked()?.shape().to_vec());
            if given == wanted || wanted.is_empty() && given == [1] {
                let dtype = parameter.value().dtype();
                conversion::check_types(name, tensor.dtype(), dtype)?;
                assignments.push(Assignment { name, parameter: parameter.clone(), tensor, dtype });
            } else {
                mismatched.push((name.clone(), wanted, given));
            }
        }
        let mut found = FxHashSet::from_iter(sources.into_keys());
        let absent = paths.iter().filter(|(_, parameter)| found.insert(parameter.identity()));
        let (mut not_loaded, mut resets): (Vec<_>, Vec<_>) = absent.cloned().unzip();
        if resets.iter().all(Parameter::is_optional) {
            not_loaded.clear()
        } else {
            resets.clear()
        }
        let unused = tensors.keys().filter(|name| !owners.contains_key(name)).cloned().collect();
        Ok(Self { assignments, resets, report: LoadReport { not_loaded, unused, mismatched } })
    }

    fn misfits(&self, source: &str) -> String {
        let misfit = |(name, wanted, given): &(_, _, _)| {
            format!("`{name}` has the shape {wanted:?} in the cell, but {given:?} in {source}")
        };
        some(self.report.mismatched.iter().map(misfit))
    }

    fn fitting(self, source: &str) -> Result<Self> {
        ensure!(self.report.mismatched.is_empty(), Shape, "{}", self.misfits(source));
        Ok(self)
    }

    /// Refuses to leave any parameter out.
    pub fn complete(self, source: &str) -> Result<Self> {
        let (LoadReport { not_loaded, unused, .. }, misfits) = (&self.report, self.misfits(source));
        let [missing, unused] = [not_loaded, unused].map(|names| some(names.iter().map(|name| format!("{name:?}"))));
        let also = if misfits.is_empty() { misfits } else { format!("; {misfits}") };
        ensure!(
            not_loaded.is_empty(),
            Format,
            "the parameters [{missing}] are missing from {source}, whose unused tensors are [{unused}]{also}; `Weights::load_matching` loads a part"
        );
        self.fitting(source)
    }

    /// Lets parameters of floats take the types of their tensors.
    pub fn taking_types(mut self) -> Result<Self> {
        ensure!(
            !in_transaction(),
            Value,
            "parameters cannot change their types inside #[jit] or a gradient call; load them before"
        );
        for assignment in
            self.assignments.iter_mut().filter(|item| item.dtype.is_float() && item.tensor.dtype().is_float())
        {
            if assignment.parameter.layout().is_none()
                && assignment.parameter.value().rank() == assignment.tensor.rank()
            {
                assignment.dtype = assignment.tensor.dtype();
            }
        }
        Ok(self)
    }

    pub fn assign(self) -> Result<LoadReport> {
        assign_all(&self.assignments, &self.resets).map(|()| self.report)
    }
}
