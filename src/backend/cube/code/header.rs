//! The arguments of a kernel, by the names under which its code knows them.

use crate::dtype::DType;

/// An argument of the type in which the kernel counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word(pub usize);

impl Word {
    pub const TASKS: Self = Self(0);
    /// A zero that no compiler knows of.
    pub const ZERO: Self = Self(1);
}

/// A view's buffer, and where in it the view starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub binding: usize,
    pub offset: Word,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub dtype: DType,
    pub stored: DType,
    pub width: usize,
    pub written: bool,
    pub read: bool,
    pub atomic: bool,
}

/// What a kernel is besides its program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    pub bindings: Vec<Binding>,
    pub words: usize,
    pub units: u32,
    pub is_threaded: bool,
    /// Whether it counts in `u64`, and not in `u32`.
    pub is_wide: bool,
    pub has_longs: bool,
    pub has_doubles: bool,
    #[cfg(test)]
    pub emulates_matrix_instructions: bool,
    /// The record of faults, and the number of this step in it.
    pub record: Option<(Slot, Word)>,
}

impl Header {
    pub fn index_type(&self) -> DType {
        if self.is_wide { DType::U64 } else { DType::U32 }
    }
}
