//! The callbacks that write figures to files.

use super::callbacks::make_folder_of;
use super::{Callback, RunContext};
use crate::error::{Error, Result};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

/// Keeps the whole history in a CSV file, with a header and a row for each epoch.
#[derive(Clone, Debug)]
pub struct CsvLogger {
    path: PathBuf,
}

impl CsvLogger {
    /// The file is replaced after each epoch, and its folder is made if need be.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    fn unwritten(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("cannot write {}", self.path.display()), cause)
    }
}

impl Callback for CsvLogger {
    fn on_train_begin(&mut self, context: &mut RunContext) -> Result<()> {
        if context.is_silent() {
            return Ok(());
        }
        make_folder_of(&self.path)?;
        crate::io::check_replaceable(&self.path).map_err(|cause| self.unwritten(cause))
    }

    fn on_epoch_end(&mut self, context: &mut RunContext) -> Result<()> {
        if context.is_silent() {
            return Ok(());
        }
        let (history, mut table) = (context.history(), csv::Writer::from_writer(Vec::new()));
        let mut write = || {
            table.write_record(["epoch"].into_iter().chain(history.iter().map(|(name, _)| name)))?;
            for epoch in 0..history.epochs() {
                table.write_record(
                    [(epoch + 1).to_string()]
                        .into_iter()
                        .chain(history.iter().map(|(_, values)| values[epoch].to_string())),
                )?;
            }
            table.flush()?;
            crate::io::replace(&self.path, table.get_ref())
        };
        write().map_err(|cause| self.unwritten(cause))
    }
}

/// Writes scalars for `tensorboard --logdir FOLDER`, by the global step: each epoch's figures and the learning rate.
#[derive(Debug)]
#[must_use]
pub struct TensorBoard {
    folder: PathBuf,
    steps: Option<usize>,
    file: Option<File>,
}

impl TensorBoard {
    /// Each call of `train` adds a file to the folder, which is made if need be.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), steps: None, file: None }
    }

    /// Also writes the learning rate, and the epoch's mean loss so far as `running_loss`, after every so many steps.
    pub fn every_steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    fn scalars<'a>(&mut self, context: &RunContext, figures: impl Iterator<Item = (&'a str, f32)>) -> Result<()> {
        let value = |(tag, value): (&str, f32)| {
            field(1, &[&field(1, tag.as_bytes())[..], &[2 << 3 | 5], &value.to_le_bytes()].concat())
        };
        let summary =
            Vec::from_iter(figures.chain([("learning_rate", context.learning_rate()? as f32)]).flat_map(value));
        self.event(context.global_step(), &field(5, &summary))
    }

    /// Appends an `Event` message with this field, as a record of TensorFlow's.
    fn event(&mut self, step: usize, content: &[u8]) -> Result<()> {
        const CHECKSUM: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
        let event = [&[1 << 3 | 1][..], &now().as_secs_f64().to_le_bytes(), &[2 << 3], &varint(step), content].concat();
        let checked = |bytes: &[u8]| {
            [bytes, &CHECKSUM.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
        };
        let record = [checked(&(event.len() as u64).to_le_bytes()), checked(&event)].concat();
        self.file.iter_mut().try_for_each(|file| file.write_all(&record)).map_err(|cause| self.unwritten(cause))
    }

    fn unwritten(&self, cause: std::io::Error) -> Error {
        Error::io(format_args!("cannot write to {}", self.folder.display()), cause)
    }
}

fn now() -> std::time::Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn varint(value: usize) -> Vec<u8> {
    let rests = std::iter::successors(Some(value), |rest| Some(rest >> 7).filter(|&rest| rest > 0));
    rests.map(|rest| rest as u8 & 127 | u8::from(rest > 127) << 7).collect()
}

/// A field of a message that holds bytes or another message.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &varint(bytes.len()), bytes].concat()
}

impl Callback for TensorBoard {
    fn on_train_begin(&mut self, context: &mut RunContext) -> Result<()> {
        if context.is_silent() {
            return Ok(());
        }
        let now = now();
        let path = self.folder.join(format!(
            "events.out.tfevents.{}.{:09}.{}",
            now.as_secs(),
            now.subsec_nanos(),
            std::process::id()
        ));
        make_folder_of(&path)?;
        self.file = Some(File::create_new(path).map_err(|cause| self.unwritten(cause))?);
        self.event(0, &field(3, b"brain.Event:2"))
    }

    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        let is_due = self.steps.is_some_and(|steps| context.global_step().is_multiple_of(steps));
        if is_due { self.scalars(context, [("running_loss", context.loss()? as f32)].into_iter()) } else { Ok(()) }
    }

    fn on_epoch_end(&mut self, context: &mut RunContext) -> Result<()> {
        self.scalars(context, context.history().latest())
    }
}
