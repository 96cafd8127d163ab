//! The figures of each epoch.

use crate::error::{Result, error};
use std::collections::BTreeMap;

/// The figures of the epochs that have ended: `loss`, and with [`fit`](super::Model::fit) `eval_loss` and each metric's
/// name after `eval_`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub(super) columns: BTreeMap<String, Vec<f32>>,
}

/// A figure of the [`History`], and which way is better.
#[derive(Clone, Debug)]
pub struct Goal {
    name: String,
    sign: f32,
}

impl Goal {
    /// For a loss or an error.
    pub fn lowest(name: impl Into<String>) -> Self {
        Self { name: name.into(), sign: -1.0 }
    }

    /// For an accuracy or a score.
    pub fn highest(name: impl Into<String>) -> Self {
        Self { name: name.into(), sign: 1.0 }
    }
}

impl History {
    /// The number of epochs.
    pub fn epochs(&self) -> usize {
        self.columns.values().next().map_or(0, Vec::len)
    }

    /// One figure for each epoch, which is NaN where it was not measured.
    pub fn get(&self, name: &str) -> Option<&[f32]> {
        self.columns.get(name).map(Vec::as_slice)
    }

    /// The name and the values of each figure.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[f32])> {
        self.columns.iter().map(|(name, values)| (name.as_str(), values.as_slice()))
    }

    /// The name and the value of each figure that the last epoch measured, the loss first.
    pub(super) fn latest(&self) -> impl Iterator<Item = (&str, f32)> {
        let (loss, rest): (Vec<_>, Vec<_>) =
            self.iter().filter_map(|(name, values)| Some((name, *values.last()?))).partition(|entry| entry.0 == "loss");
        loss.into_iter().chain(rest.into_iter().filter(|entry| !entry.1.is_nan()))
    }

    pub(super) fn push(&mut self, figures: impl Iterator<Item = (String, f64)>) {
        let epoch = self.epochs();
        self.columns.values_mut().for_each(|values| values.push(f32::NAN));
        figures.for_each(|(name, value)| {
            self.columns.entry(name).or_insert_with(|| vec![f32::NAN; epoch + 1])[epoch] = value as f32
        });
    }

    /// The epochs from `first` on that have come since the last one that beat those before by more than `margin`.
    pub(super) fn since_best(&self, goal: &Goal, first: usize, margin: f32) -> Result<usize> {
        let values = self.get(&goal.name).ok_or_else(|| {
            error!(
                Value,
                "there is no figure `{}` to watch, only {:?}; `fit` adds those of `eval`",
                goal.name,
                self.columns.keys()
            )
        })?;
        let step = |(best, since): (f32, usize), value: &f32| {
            if value * goal.sign > best + margin { (value * goal.sign, 0) } else { (best, since + 1) }
        };
        Ok(values[first..].iter().fold((f32::NEG_INFINITY, 0), step).1)
    }
}
