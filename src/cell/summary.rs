//! A cell as a table.

use super::{Argument, Item, walk_with_paths};
use rustc_hash::FxHashSet;
use std::fmt;

/// What [`Cell::summary`](super::Cell::summary) gives. It prints each cell with the number of elements in the parameters
/// inside it. A tied parameter counts where it first comes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The elements of the parameters that require gradients.
    pub trainable: usize,
    /// Those of the others.
    pub frozen: usize,
    rows: Vec<Row>,
}

#[derive(Clone, Debug)]
struct Row {
    path: String,
    kind: String,
    elements: usize,
}

/// A type's name without its modules and its parameters.
fn short(name: &str) -> &str {
    let name = name.split('<').next().unwrap_or(name);
    name.rsplit("::").next().unwrap_or(name)
}

impl Summary {
    pub(super) fn of(cell: &dyn Argument) -> Self {
        let (mut summary, mut seen) = (Self { trainable: 0, frozen: 0, rows: Vec::new() }, FxHashSet::default());
        // The rows of the cells that the walk is inside.
        let mut open: Vec<usize> = Vec::new();
        walk_with_paths(cell, &mut |item, path| {
            let is_inside = |outer: &str| {
                outer.is_empty()
                    || path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            };
            open.retain(|&row| is_inside(&summary.rows[row].path));
            match item {
                Item::Cell(_, Some(name)) => {
                    open.push(summary.rows.len());
                    summary.rows.push(Row { path: path.into(), kind: short(name).into(), elements: 0 });
                }
                Item::Parameter(parameter) if seen.insert(parameter.identity()) => {
                    let elements = parameter.value().numel().get();
                    *if parameter.requires_grad() { &mut summary.trainable } else { &mut summary.frozen } += elements;
                    open.iter().for_each(|&row| summary.rows[row].elements += elements);
                }
                _ => {}
            }
        });
        summary
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths = self.rows.iter().map(|row| row.path.chars().count()).fold(4, usize::max);
        let kinds = self.rows.iter().map(|row| row.kind.chars().count()).fold(4, usize::max);
        writeln!(f, "{:paths$}  {:kinds$}  {:>12}", "cell", "type", "parameters")?;
        for Row { path, kind, elements } in &self.rows {
            writeln!(f, "{path:paths$}  {kind:kinds$}  {elements:12}")?;
        }
        write!(f, "{} parameters: {} trainable, {} frozen", self.trainable + self.frozen, self.trainable, self.frozen)
    }
}
