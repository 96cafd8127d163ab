//! A list of named parameters.

use super::{Argument, Cell, Parameter, Walk};
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, operation_with};
use rustc_hash::FxHashSet;

/// Parameters with their names, each once: what a cell lists and an optimizer takes.
///
/// It converts from a parameter, or an array or `Vec` of them, which are named by their positions.
#[derive(Clone, Debug, Default)]
pub struct ParameterTuple {
    names: Vec<String>,
    parameters: Vec<Parameter>,
}

impl ParameterTuple {
    /// The parameters under these names. One that comes again keeps its first name.
    ///
    /// # Errors
    /// If two different parameters have one name.
    #[track_caller]
    pub fn new(named: impl IntoIterator<Item = (impl Into<String>, Parameter)>) -> Result<Self> {
        let mut seen = FxHashSet::default();
        let named = named.into_iter().filter(|(_, parameter)| seen.insert(parameter.identity()));
        let tuple = Self::unchecked(named.map(|(name, parameter)| (name.into(), parameter)));
        operation_with("ParameterTuple::new", &[], || tuple.check_names()).map(|()| tuple)
    }

    pub(crate) fn unchecked(named: impl IntoIterator<Item = (String, Parameter)>) -> Self {
        let (names, parameters) = named.into_iter().unzip();
        Self { names, parameters }
    }

    pub(crate) fn check_names(&self) -> Result<()> {
        let mut seen = FxHashSet::default();
        for name in &self.names {
            ensure!(seen.insert(name), Value, "two parameters are named `{name}`");
        }
        Ok(())
    }

    pub(crate) fn has_shards(&self) -> bool {
        self.iter().any(|parameter| parameter.layout().is_some())
    }

    /// The names, in the order of the parameters.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The parameter of this name.
    pub fn named(&self, name: &str) -> Option<&Parameter> {
        self.names.iter().position(|text| text == name).map(|position| &self.parameters[position])
    }

    /// Freezes or thaws them all.
    #[track_caller]
    pub fn set_requires_grad(&self, requires_grad: bool) {
        for parameter in &self.parameters {
            parameter.set_requires_grad(requires_grad);
        }
    }

    /// Those whose name and parameter pass a test.
    #[must_use]
    pub fn filter(&self, mut test: impl FnMut(&str, &Parameter) -> bool) -> Self {
        let kept = self.names.iter().zip(&self.parameters).filter(|(name, parameter)| test(name, parameter));
        Self::unchecked(kept.map(|(name, parameter)| (name.clone(), parameter.clone())))
    }

    /// New parameters named `prefix.name`, which start at what `init` makes of each value. One that keeps the shape
    /// of a split parameter keeps its layout.
    #[must_use]
    pub fn clone_with(&self, prefix: &str, mut init: impl FnMut(&Tensor) -> Tensor) -> Self {
        let clone = |(name, parameter): (&String, &Parameter)| {
            let value = init(&parameter.value());
            let layout = parameter.layout().filter(|layout| value.shape() == layout.own_shape());
            let clone = Parameter::laid_out(value, layout);
            clone.set_requires_grad(parameter.requires_grad());
            (if prefix.is_empty() { name.clone() } else { format!("{prefix}.{name}") }, clone)
        };
        Self::unchecked(self.names.iter().zip(&self.parameters).map(clone))
    }
}

impl std::ops::Deref for ParameterTuple {
    type Target = [Parameter];

    fn deref(&self) -> &[Parameter] {
        &self.parameters
    }
}

impl<'a> IntoIterator for &'a ParameterTuple {
    type Item = &'a Parameter;
    type IntoIter = std::slice::Iter<'a, Parameter>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl IntoIterator for ParameterTuple {
    type Item = Parameter;
    type IntoIter = std::vec::IntoIter<Parameter>;

    fn into_iter(self) -> Self::IntoIter {
        self.parameters.into_iter()
    }
}

impl From<Parameter> for ParameterTuple {
    fn from(parameter: Parameter) -> Self {
        [parameter].into()
    }
}

impl From<Vec<Parameter>> for ParameterTuple {
    fn from(parameters: Vec<Parameter>) -> Self {
        parameters.get_parameters()
    }
}

impl<const N: usize> From<[Parameter; N]> for ParameterTuple {
    fn from(parameters: [Parameter; N]) -> Self {
        parameters.get_parameters()
    }
}

impl Argument for ParameterTuple {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.key(&self.names);
        self.names.iter().zip(&self.parameters).for_each(|(name, parameter)| walk.field(name, parameter));
    }
}

impl Cell for ParameterTuple {}
