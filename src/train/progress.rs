//! The callback that shows how training goes.

use super::{Callback, RunContext};
use crate::error::Result;
use indicatif::{ProgressFinish, ProgressStyle};
use std::io::Write;
use std::time::{Duration, Instant};

/// Reading the loss waits for the device, so it is not done at every step.
const INTERVAL: Duration = Duration::from_millis(200);

/// Prints a line of figures for each epoch. On a terminal it also draws a bar with the loss and the time left, on standard
/// error. It needs the feature `progress`, which is on by default.
#[derive(Debug, Default)]
pub struct ProgressBar(Option<Shown>);

#[derive(Debug)]
struct Shown {
    bar: indicatif::ProgressBar,
    epoch_start: Instant,
    updated: Option<Instant>,
}

impl ProgressBar {
    /// One that shows nothing until training begins.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Callback for ProgressBar {
    fn on_train_begin(&mut self, context: &mut RunContext) -> Result<()> {
        if context.is_silent() {
            return Ok(());
        }
        let epochs = context.last_epoch().saturating_sub(context.epoch());
        let left = context.steps_per_epoch().map(|steps| steps.saturating_mul(epochs).saturating_sub(context.step()));
        let template =
            if left.is_some() { "{prefix} {wide_bar} {msg}, {eta} left" } else { "{prefix} step {pos}, {msg}" };
        let bar = left.map_or_else(indicatif::ProgressBar::no_length, |left| indicatif::ProgressBar::new(left as u64));
        let bar = bar
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        self.0 = Some(Shown { bar, epoch_start: Instant::now(), updated: None });
        Ok(())
    }

    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        let Some(Shown { bar, updated, .. }) = self.0.as_mut().filter(|shown| !shown.bar.is_hidden()) else {
            return Ok(());
        };
        if updated.is_none_or(|updated| updated.elapsed() > INTERVAL) {
            bar.set_prefix(format!("epoch {}/{}", context.epoch() + 1, context.last_epoch()));
            bar.set_message(format!("loss {:.4}", context.loss()?));
            *updated = Some(Instant::now());
        }
        bar.inc(1);
        Ok(())
    }

    fn on_epoch_end(&mut self, context: &mut RunContext) -> Result<()> {
        let Some(Shown { bar, epoch_start, updated }) = &mut self.0 else { return Ok(()) };
        let (last, seconds) =
            (context.last_epoch().to_string(), std::mem::replace(epoch_start, Instant::now()).elapsed().as_secs_f64());
        let figures = String::from_iter(context.history().latest().map(|(name, value)| format!("{name} {value:.4}, ")));
        // A reader that has gone is no reason to stop training.
        _ = bar.suspend(|| {
            writeln!(std::io::stdout(), "epoch {:1$}/{last}: {figures}{seconds:.2} s", context.epoch(), last.len())
        });
        *updated = None;
        Ok(())
    }

    fn on_train_end(&mut self, _: &mut RunContext) -> Result<()> {
        self.0 = None;
        Ok(())
    }
}
