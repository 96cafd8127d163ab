//! How a function is compiled.

use super::Signature;
use crate::compiler::Level;

/// The options of `#[jit(..)]` as a value, for [`set_jit_config`](crate::Construct::set_jit_config) and
/// [closures](super::closure).
///
/// ```
/// # use sporecast::prelude::*;
/// let config = jit::JitConfig::new().level(jit::Level::O1).shapes(jit::Shapes::Full).fullgraph(true);
/// let double = jit::closure(|x: &Tensor| x * 2).config(config);
/// assert_eq!(double.call(&Tensor::ones([])).item::<f32>()?, 2.0);
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct JitConfig {
    pub(super) level: Level,
    pub(super) shapes: Shapes,
    pub(super) fullgraph: bool,
    pub(super) compile_once: bool,
}

/// Which of the three caches a function uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Shapes {
    /// The real cache first, and the partial and full ones as shapes turn out to vary.
    #[default]
    Auto,
    /// The real cache alone: every new shape is compiled, and the latest 16 are kept.
    Exact,
    /// The full cache from the first call on. A shape that keeps coming back still gets a real entry.
    Full,
}

impl JitConfig {
    /// The defaults: [`Level::O2`], [`Shapes::Auto`], and neither `fullgraph` nor `compile_once`.
    pub fn new() -> Self {
        Self::default()
    }

    /// How much the compiler does.
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// How shapes are generalised.
    pub fn shapes(self, shapes: Shapes) -> Self {
        Self { shapes, ..self }
    }

    /// Whether to take your word that the code depends on its arguments alone. It then runs only to be traced, and other calls
    /// skip it, with its side effects.
    pub fn compile_once(self, compile_once: bool) -> Self {
        Self { compile_once, ..self }
    }

    /// Whether code that reads a tensor's elements is an error. Otherwise each read ends a compiled segment.
    pub fn fullgraph(self, fullgraph: bool) -> Self {
        Self { fullgraph, ..self }
    }
}

/// All that holds for a call, from the attribute or from the cell.
#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    pub config: JitConfig,
    pub signature: Option<&'a Signature>,
}

impl Options<'_> {
    /// A signature with a size that may vary has said so, and there is no need to wait and see.
    pub(super) fn effective_config(self) -> JitConfig {
        let is_declared = self.config.shapes == Shapes::Auto && self.signature.is_some_and(Signature::is_dynamic);
        if is_declared { self.config.shapes(Shapes::Full) } else { self.config }
    }
}
