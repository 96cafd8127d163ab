//! Writes what a cell's operations take and give to files.

use super::save_tensors;
use crate::cell::{Cell, CellSettings};
use crate::error::{Error, Result};
use crate::jit::Dispatch;
use crate::tensor::watch::{Event, Watch, Watcher};
use crate::tensor::{Tensor, operation_with};
use parking_lot::Mutex;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

/// Writes the operands and results of each of a cell's operations, forward and backward, into a folder, until the
/// [`Dump`] is dropped. Compiled code stays compiled, though it cannot fuse those operations, and writes when its call
/// has ended.
///
/// Each primitive that computes gets a safetensors file such as `000003_backward_matmul.safetensors`, with the tensors
/// `input0`, `output0` and so on. `index.tsv` lists the files with their operations, cells and lines.
///
/// ```
/// # use sporecast::prelude::*;
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// let net = nn::Dense::new(4, 2);
/// let dump = io::set_dump(&net, folder)?;
/// net.call(&Tensor::ones([3, 4])).check()?;
/// drop(dump);
/// assert_eq!(io::load_checkpoint(folder.join("000000_forward_matmul.safetensors"))?["output0"].shape().to_vec(), [3, 2]);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If the folder cannot be made or holds a dump already, or the cell has nowhere to keep its [settings](CellSettings).
#[track_caller]
pub fn set_dump(cell: &(impl Cell + Dispatch + ?Sized), folder: impl AsRef<Path>) -> Result<Dump> {
    let folder = folder.as_ref().to_owned();
    operation_with("set_dump", &[], || {
        let (settings, path) = (CellSettings::of(cell)?, folder.join("index.tsv"));
        let unwritten = move |path: &Path, cause| Error::io(format_args!("cannot write {}", path.display()), cause);
        let index = std::fs::create_dir_all(&folder).and_then(|()| std::fs::File::create_new(&path));
        let index = index.and_then(|mut index| writeln!(index, "file\toperation\tcell\tline").map(|()| index));
        let index = Mutex::new((index.map_err(|cause| unwritten(&path, cause))?, 0));
        let write = move |Event { origin, name, operands, results, is_backward }: &Event| {
            let ((index, count), pass) = (&mut *index.lock(), if *is_backward { "backward" } else { "forward" });
            let name = format!("{count:06}_{pass}_{name}.safetensors");
            *count += 1;
            let inputs = operands.iter().enumerate().map(|(at, &array)| (format!("input{at}"), array));
            let all = inputs.chain(results.iter().enumerate().map(|(at, array)| (format!("output{at}"), array)));
            save_tensors(all.map(|(name, array)| (name, Tensor::stored(array.clone()))), folder.join(&name))?;
            let cell = origin.cell.as_ref().map(ToString::to_string).unwrap_or_default();
            writeln!(index, "{name}\t{}\t{cell}\t{}", origin.operation, origin.location)
                .map_err(|cause| unwritten(&path, cause))
        };
        let watcher = Arc::new(Watcher(Box::new(write)));
        settings.0.replace(Some(watcher.clone()));
        Ok(Dump { settings, watcher, _watch: Watch::start() })
    })
}

/// Keeps a [`set_dump`] going.
#[must_use = "dumping stops when this is dropped"]
pub struct Dump {
    settings: CellSettings,
    watcher: Arc<Watcher>,
    _watch: Watch,
}

impl Drop for Dump {
    fn drop(&mut self) {
        // A later dump of the same cell has taken this one's place, and goes on.
        if self.settings.0.setting().is_some_and(|present| Arc::ptr_eq(&present, &self.watcher)) {
            self.settings.0.replace::<Watcher>(None);
        }
    }
}

impl std::fmt::Debug for Dump {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dump").finish_non_exhaustive()
    }
}
