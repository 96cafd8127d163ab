//! What a training loop tells its callbacks.

use super::History;
use super::run::Run;
use crate::error::Result;
use crate::optim::Optimizer;
use crate::{Cell, DType};
use std::path::Path;

/// Code that a [`Model`](super::Model) runs as it trains. An error ends the training.
pub trait Callback {
    /// Before the first step, also of a run that is resumed.
    fn on_train_begin(&mut self, _context: &mut RunContext) -> Result<()> {
        Ok(())
    }

    /// After each step.
    fn on_step_end(&mut self, _context: &mut RunContext) -> Result<()> {
        Ok(())
    }

    /// After each epoch, whose figures are in the history by then.
    fn on_epoch_end(&mut self, _context: &mut RunContext) -> Result<()> {
        Ok(())
    }

    /// When training has ended without an error.
    fn on_train_end(&mut self, _context: &mut RunContext) -> Result<()> {
        Ok(())
    }
}

/// Where training stands.
pub struct RunContext<'a> {
    pub(super) run: &'a Run,
    pub(super) state: &'a dyn Cell,
    pub(super) optimizer: &'a dyn Optimizer,
    pub(super) last_epoch: usize,
    pub(super) steps: Option<usize>,
    pub(super) stops: bool,
    /// Whether all ranks train together.
    pub(super) is_joint: bool,
}

impl RunContext<'_> {
    /// The number of epochs that have ended.
    pub fn epoch(&self) -> usize {
        self.run.epoch
    }

    /// That number when training will be over.
    pub fn last_epoch(&self) -> usize {
        self.last_epoch
    }

    /// The steps taken in the epoch under way.
    pub fn step(&self) -> usize {
        self.run.step
    }

    /// The steps of an epoch, if the dataset knows its size.
    pub fn steps_per_epoch(&self) -> Option<usize> {
        self.steps
    }

    /// The steps that the model has ever taken.
    pub fn global_step(&self) -> usize {
        self.run.global_step
    }

    /// The mean loss of the epoch under way, which is NaN before its first step. It waits for the device.
    ///
    /// # Errors
    /// If a kernel of one of those steps found one.
    pub fn loss(&self) -> Result<f64> {
        self.run.mean_loss()
    }

    /// The learning rate of the next step.
    ///
    /// # Errors
    /// If its schedule is impossible.
    pub fn learning_rate(&self) -> Result<f64> {
        self.optimizer.current_learning_rate().cast(DType::F32).item::<f32>().map(f64::from)
    }

    /// The optimizer, to change its learning rate.
    pub fn optimizer(&self) -> &dyn Optimizer {
        self.optimizer
    }

    /// The figures of the epochs that have ended.
    pub fn history(&self) -> &History {
        &self.run.history
    }

    /// Ends training once every callback has had its turn. After a step, the next call of `train` goes on from there.
    /// If ranks train together, all stop when one asks.
    pub fn request_stop(&mut self) {
        self.stops = true;
    }

    /// As [`Model::save_checkpoint`](super::Model::save_checkpoint).
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.run.save(self.state, path.as_ref(), self.is_joint)
    }

    /// Whether another rank prints and writes for this one.
    pub(super) fn is_silent(&self) -> bool {
        self.is_joint && crate::distributed::rank() > 0
    }
}

impl std::fmt::Debug for RunContext<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RunContext").field("epoch", &self.epoch()).field("step", &self.step()).finish_non_exhaustive()
    }
}
