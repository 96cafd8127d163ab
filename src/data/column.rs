//! Finding a column of a table by its name or position.

use super::Table;
use crate::error::{Result, ensure, error};
use rustc_hash::FxHashMap;
use std::sync::OnceLock;

const MAX_NAMES_SHOWN: usize = 50;

/// A column's name, in any letter case unless two differ only in that, or its position from 0.
pub trait Column {
    #[doc(hidden)]
    fn position(&self, table: &Table) -> Result<usize>;
}

/// The first column with each name, and the second if there is one.
type Positions = FxHashMap<String, (usize, Option<usize>)>;

/// The names of a table's columns.
pub(super) struct Names {
    pub list: Vec<String>,
    exact: OnceLock<Positions>,
    lowercase: OnceLock<Positions>,
}

impl Names {
    pub fn new(list: Vec<String>) -> Self {
        Self { list, exact: OnceLock::new(), lowercase: OnceLock::new() }
    }

    fn find(&self, name: &str) -> Option<(usize, Option<usize>)> {
        let index = |key: fn(&str) -> String| {
            let mut positions = Positions::default();
            for (column, name) in self.list.iter().enumerate() {
                positions
                    .entry(key(name))
                    .and_modify(|found| _ = found.1.get_or_insert(column))
                    .or_insert((column, None));
            }
            positions
        };
        let exact = self.exact.get_or_init(|| index(str::to_owned)).get(name);
        exact.or_else(|| self.lowercase.get_or_init(|| index(str::to_lowercase)).get(&name.to_lowercase())).copied()
    }
}

impl Column for usize {
    fn position(&self, table: &Table) -> Result<usize> {
        let (file, width) = (&table.source.name, table.width());
        ensure!(*self < width, Index, "{file} has {width} columns, so none at position {self}");
        Ok(*self)
    }
}

impl Column for str {
    fn position(&self, table: &Table) -> Result<usize> {
        let (file, names) = (&table.source.name, table.names());
        match table.names.find(self) {
            Some((only, None)) => Ok(only),
            Some((a, Some(b))) => {
                Err(error!(Format, "columns {} and {} of {file} are both named `{self}`; use a position", a + 1, b + 1))
            }
            None if names.is_empty() => {
                Err(error!(Format, "{file} has no header, so no column `{self}`; use positions, or set `header`"))
            }
            None => {
                let (shown, rest) = names.split_at(names.len().min(MAX_NAMES_SHOWN));
                let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
                Err(error!(Format, "{file} has no column `{self}`; its columns are {shown:?}{more}"))
            }
        }
    }
}

impl Column for String {
    fn position(&self, table: &Table) -> Result<usize> {
        self.as_str().position(table)
    }
}

impl<C: Column + ?Sized> Column for &C {
    fn position(&self, table: &Table) -> Result<usize> {
        C::position(self, table)
    }
}
