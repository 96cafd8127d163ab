//! How far training has come, and the checkpoint that holds that beside the parameters.

use super::History;
use super::steps::Totals;
use crate::error::{Result, ensure, error};
use crate::ops::{get_rng_state, set_rng_state, state_of};
use crate::shape::ProcessGroup;
use crate::tensor::operation_with;
use crate::{Cell, Tensor, io};
use std::path::Path;

const POSITION: &str = "trainer.position";
const TOTAL: &str = "trainer.total_loss";
const WEIGHT: &str = "trainer.total_weight";
const RANDOM: &str = "trainer.random_state";
const HISTORY: &str = "trainer.history.";

pub(super) struct Run {
    /// The epochs that had ended when the call of `train` that is not over began.
    pub first_epoch: usize,
    /// The epochs that have ended.
    pub epoch: usize,
    /// The batches, the items and the loss of this epoch so far.
    pub step: usize,
    pub items: usize,
    pub totals: Totals,
    pub global_step: usize,
    pub history: History,
}

pub(super) fn no_totals() -> Totals {
    (Tensor::zeros([]), Tensor::zeros([]))
}

impl Run {
    pub fn new() -> Self {
        Self {
            first_epoch: 0,
            epoch: 0,
            step: 0,
            items: 0,
            totals: no_totals(),
            global_step: 0,
            history: History::default(),
        }
    }

    pub fn mean_loss(&self) -> Result<f64> {
        let [sum, weight] = [self.totals.0.item::<f32>()?, self.totals.1.item()?].map(f64::from);
        Ok(if weight == 0.0 { sum } else { sum / weight })
    }

    pub fn end_epoch(&mut self, figures: impl Iterator<Item = (String, f64)>) {
        self.history.push(figures);
        (self.epoch, self.step, self.items) = (self.epoch + 1, 0, 0);
        self.totals = (self.totals.0.zeros_like(), self.totals.1.zeros_like());
    }

    fn position(&self) -> [usize; 5] {
        [self.first_epoch, self.epoch, self.step, self.items, self.global_step]
    }

    /// Fails unless every rank has come as far, and is going to the same epoch.
    pub fn check_ranks(&self, last_epoch: usize) -> Result<()> {
        let all = ProcessGroup::all()?.gather_value("the start of training", &(self.position(), last_epoch))?;
        let Some(rank) = all.iter().position(|entry| *entry != all[0]) else { return Ok(()) };
        let [first, other] = [0, rank].map(|rank| format!("from step {} to epoch {}", all[rank].0[4], all[rank].1));
        Err(error!(
            Distributed,
            "rank 0 would train {first}, but rank {rank} {other}; every rank must restore the same checkpoint and train alike"
        ))
    }

    #[track_caller]
    pub fn save(&self, cell: &dyn Cell, path: &Path, is_joint: bool) -> Result<()> {
        operation_with("save_checkpoint", &[], || {
            let position = self.position().map(|number| number as i64);
            let progress_tensors = [
                (POSITION, Tensor::from_slice(&position, 5)),
                (TOTAL, self.totals.0.clone()),
                (WEIGHT, self.totals.1.clone()),
                (RANDOM, get_rng_state()),
            ];
            let history = self
                .history
                .columns
                .iter()
                .map(|(name, values)| (format!("{HISTORY}{name}"), Tensor::from_slice(values, values.len())));
            io::save_with_extras(
                cell,
                progress_tensors.map(|(name, tensor)| (name.into(), tensor)).into_iter().chain(history),
                path,
                is_joint,
            )
        })
    }

    /// Also restores the cell and this thread's random state, unless anything fails.
    #[track_caller]
    pub fn restore(cell: &dyn Cell, path: &Path) -> Result<Self> {
        operation_with("restore", &[], || {
            let (tensors, shown) = (io::Weights::open(path)?.tensors, path.display());
            let get = |name| {
                tensors.get(name).ok_or_else(|| {
                    error!(Format, "{shown} lacks `{name}`, so no `Model` saved it; load a net with `io::restore`")
                })
            };
            let position = get(POSITION)?
                .to_vec::<i64>()?
                .into_iter()
                .map(|number| usize::try_from(number).ok())
                .collect::<Option<Vec<_>>>();
            let position = position.and_then(|numbers| <[usize; 5]>::try_from(numbers).ok());
            let [first_epoch, epoch, step, items, global_step] =
                position.ok_or_else(|| error!(Format, "`{POSITION}` in {shown} is damaged"))?;
            let columns = tensors.iter().filter_map(|(name, values)| Some((name.strip_prefix(HISTORY)?, values)));
            let history = History {
                columns: columns.map(|(name, values)| Ok((name.into(), values.to_vec()?))).collect::<Result<_>>()?,
            };
            let is_whole = history.epochs() == epoch && history.columns.values().all(|values| values.len() == epoch);
            ensure!(
                is_whole && first_epoch <= epoch,
                Format,
                "the history in {shown} does not have its {epoch} epochs"
            );
            let weight = tensors.get(WEIGHT).map_or(Ok(items as f32), Tensor::item)?;
            let (totals, random) = ((Tensor::scalar(get(TOTAL)?.item::<f32>()?), Tensor::scalar(weight)), get(RANDOM)?);
            state_of(random)?;
            io::restore_from(cell, &tensors, path)?;
            set_rng_state(random).map(|()| Self { first_epoch, epoch, step, items, totals, global_step, history })
        })
    }
}
