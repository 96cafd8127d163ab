//! The numbers behind a plan's symbolic sizes.

use crate::compiler::{Home, Plan, Step};
use crate::error::{Error, Result, error};
use crate::ir::Type;
use crate::shape::Size;
use std::cell::Cell;

/// Evaluates sizes, and remembers whether any was out of reach.
pub(super) struct Sizes<'a> {
    symbols: &'a [i64],
    overflowed: Cell<bool>,
}

impl<'a> Sizes<'a> {
    pub fn new(symbols: &'a [i64]) -> Self {
        Self { symbols, overflowed: Cell::new(false) }
    }

    pub fn value(&self, size: &Size) -> i64 {
        size.evaluate(self.symbols).unwrap_or_else(|| {
            self.overflowed.set(true);
            0
        })
    }

    pub fn ty(&self, ty: &Type) -> Result<Type> {
        let ty = ty.map_sizes(|size| self.value(size).into());
        self.check()?;
        ty.check_limits().map(|()| ty)
    }

    pub fn elements(&self, ty: &Type) -> i64 {
        ty.shape.iter().fold(1, |len, size| len.saturating_mul(self.value(size)))
    }

    pub fn bytes(&self, ty: &Type) -> Result<usize> {
        Ok(self.ty(ty)?.bytes())
    }

    /// The type of each input that a plan reads.
    pub fn inputs(&self, plan: &Plan) -> Result<Vec<Option<Type>>> {
        let mut types = vec![None; plan.roles.len()];
        for buffer in &plan.buffers {
            if let Home::Input(input) = buffer.home {
                types[input] = Some(self.ty(&buffer.ty)?);
            }
        }
        Ok(types)
    }

    pub fn check(&self) -> Result<()> {
        if self.overflowed.get() { Err(error!(Memory, "a size in the compiled graph overflows")) } else { Ok(()) }
    }

    /// The types of a step's operands, as an error shows them.
    pub fn operands(&self, step: &Step) -> String {
        let types = step.operands.iter().map(|place| place.ty.map_sizes(|size| self.value(size).into()).to_string());
        types.collect::<Vec<_>>().join(", ")
    }

    pub fn blame(&self, error: Error, step: &Step) -> Error {
        error.at(|| (step.origin.clone(), self.operands(step)))
    }
}
