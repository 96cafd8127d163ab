//! The callbacks that save and stop a run. They go by its history, so a resumed run decides as an unbroken one does.

use super::{Callback, Goal, RunContext};
use crate::error::{Error, Result, ensure};
use std::path::PathBuf;

/// Saves the model after each epoch, over the last checkpoint. A kill at any moment leaves a whole file.
#[derive(Clone, Debug)]
#[must_use]
pub struct ModelCheckpoint {
    path: PathBuf,
    steps: Option<usize>,
    goal: Option<Goal>,
}

impl ModelCheckpoint {
    /// The file's folder is made if need be.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), steps: None, goal: None }
    }

    /// Also saves after every so many steps.
    pub fn every_steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Saves only after an epoch that is the best so far.
    pub fn best(self, goal: Goal) -> Self {
        Self { goal: Some(goal), ..self }
    }
}

impl Callback for ModelCheckpoint {
    fn on_train_begin(&mut self, context: &mut RunContext) -> Result<()> {
        ensure!(self.steps != Some(0), Value, "a checkpoint cannot be saved every 0 steps");
        ensure!(
            self.steps.is_none() || self.goal.is_none(),
            Value,
            "steps would overwrite the best epoch; use two `ModelCheckpoint`s"
        );
        if context.is_silent() { Ok(()) } else { make_folder_of(&self.path) }
    }

    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        let is_due = self.steps.is_some_and(|steps| context.global_step().is_multiple_of(steps));
        if is_due { context.save_checkpoint(&self.path) } else { Ok(()) }
    }

    fn on_epoch_end(&mut self, context: &mut RunContext) -> Result<()> {
        let since = self.goal.as_ref().map_or(Ok(0), |goal| context.history().since_best(goal, 0, 0.0))?;
        if since == 0 { context.save_checkpoint(&self.path) } else { Ok(()) }
    }
}

pub(super) fn make_folder_of(file: &std::path::Path) -> Result<()> {
    let made = file.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.map_err(|cause| Error::io(format_args!("cannot make the folder of {}", file.display()), cause))
}

/// Stops when a figure has not improved for some epochs. To keep the best one, add a [`ModelCheckpoint::best`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EarlyStopping {
    goal: Goal,
    patience: usize,
    min_delta: f32,
}

impl EarlyStopping {
    /// Stops after `patience` epochs in a row that are no better than the best, and at least one.
    pub fn new(goal: Goal, patience: usize) -> Self {
        Self { goal, patience, min_delta: 0.0 }
    }

    /// By how much an epoch must be better.
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta: min_delta as f32, ..self }
    }
}

impl Callback for EarlyStopping {
    /// The checkpoint of a resumed run may be that of its last epoch.
    fn on_train_begin(&mut self, context: &mut RunContext) -> Result<()> {
        if context.epoch() > context.run.first_epoch { self.on_epoch_end(context) } else { Ok(()) }
    }

    fn on_epoch_end(&mut self, context: &mut RunContext) -> Result<()> {
        if context.history().since_best(&self.goal, context.run.first_epoch, self.min_delta)? >= self.patience.max(1) {
            context.request_stop();
        }
        Ok(())
    }
}
