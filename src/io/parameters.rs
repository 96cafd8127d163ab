//! Between a cell's parameters and tensors with names.

use super::{load_checkpoint, save_tensors};
use crate::cell::state::{Transaction, read_together};
use crate::cell::{Cell, paths};
use crate::error::{Result, ensure};
use crate::shape::guards::{all_equal, show};
use crate::tensor::{Tensor, operation_with};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::path::Path;

/// Saves every parameter of a cell under its name, as [`save_tensors`] does. An optimizer's checkpoint has the
/// parameters that it trains as well as its own state; save `&(&net, &optimizer)` to have the frozen ones too.
///
/// # Errors
/// As for [`save_tensors`].
#[track_caller]
pub fn save_checkpoint(cell: &(impl Cell + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    let parameters = cell.get_parameters();
    operation_with("save_checkpoint", &[], || {
        save_tensors(parameters.names().iter().zip(read_together(&parameters)), path)
    })
}

/// What [`load_param_into_net`] could not match.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "parameters that were not found keep their old values; check `not_loaded`, or use `io::restore`"]
pub struct LoadReport {
    /// The parameters for which there was no tensor.
    pub not_loaded: Vec<String>,
    /// The tensors for which there was no parameter.
    pub unused: Vec<String>,
}

/// Gives each parameter of the cell the tensor of its name, cast to the parameter's type. Tied parameters stay tied,
/// and take the first of their names that is there. A tensor `[1]` is accepted for a parameter without axes.
///
/// # Errors
/// If a tensor has another shape or carries an error. Then no parameter changes.
#[track_caller]
pub fn load_param_into_net(cell: &(impl Cell + ?Sized), tensors: &BTreeMap<String, Tensor>) -> Result<LoadReport> {
    operation_with("load_param_into_net", &[], || {
        let transaction = Transaction::open();
        let report = assign(&cell, tensors)?;
        transaction.commit().map(|()| report)
    })
}

/// Loads every parameter of the cell from a checkpoint, which may hold other tensors too.
///
/// # Errors
/// As for [`load_checkpoint`] and [`load_param_into_net`], or if a parameter is missing. Then none changes.
#[track_caller]
pub fn restore(cell: &(impl Cell + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    operation_with("restore", &[], || restore_from(&cell, &load_checkpoint(path)?, path))
}

/// As [`restore`], with the tensors of the file at `path`.
pub(crate) fn restore_from(cell: &dyn Cell, tensors: &BTreeMap<String, Tensor>, path: &Path) -> Result<()> {
    let transaction = Transaction::open();
    let LoadReport { not_loaded, unused } = assign(cell, tensors)?;
    ensure!(
        not_loaded.is_empty(),
        Format,
        "{} lacks the parameters {}, and its unused tensors are {}; `load_param_into_net` loads a part",
        path.display(),
        some(&not_loaded),
        some(&unused)
    );
    transaction.commit()
}

fn some(names: &[String]) -> String {
    const MOST: usize = 8;
    let more = (names.len() > MOST).then(|| format!(" and {} more", names.len() - MOST));
    format!("{:?}{}", &names[..names.len().min(MOST)], more.unwrap_or_default())
}

fn assign(cell: &dyn Cell, tensors: &BTreeMap<String, Tensor>) -> Result<LoadReport> {
    let (paths, mut loaded, mut owners) = (paths(&cell), FxHashSet::default(), FxHashMap::default());
    for (name, parameter) in &paths {
        ensure!(*owners.entry(name).or_insert(parameter) == parameter, Value, "two parameters are named `{name}`");
        let Some(tensor) = tensors.get(name).filter(|_| loaded.insert(parameter.identity())) else { continue };
        let (own, given) = (parameter.value().ty()?.shape.clone(), &tensor.ty()?.shape);
        let fits = all_equal(given, &own) || own.is_empty() && all_equal(given, &[1i64.into()]);
        ensure!(
            fits,
            Shape,
            "`{name}` has the shape {} in the cell, but {} in the checkpoint",
            show(&own),
            show(given)
        );
        parameter.assign(&tensor.reshaped(own)?)?;
    }
    let not_loaded =
        paths.iter().filter(|(_, parameter)| loaded.insert(parameter.identity())).map(|(name, _)| name.clone());
    let unused = tensors.keys().filter(|name| !owners.contains_key(name)).cloned();
    Ok(LoadReport { not_loaded: not_loaded.collect(), unused: unused.collect() })
}
