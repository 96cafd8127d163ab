//! Moving a sequence's pages out of the pool, and back.

use super::{PAGE_LEN, PagedCache, Sequence, indices};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::ir::Type;
use crate::nn::batch::write_rows;
use crate::tensor::{Tensor, operation_with};
use std::io::{Cursor, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

/// Where a [`PagedCache`] keeps a sequence that has given up its pages.
#[doc(alias = "SwapCache")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swap {
    /// The host's memory.
    #[default]
    Host,
    /// A file without a name in this folder, which goes when the sequence comes back or leaves, or the process ends.
    Disk(PathBuf),
}

trait Store: Read + Write + Seek + Send + Sync {}

impl<T: Read + Write + Seek + Send + Sync> Store for T {}

/// So many pages of each layer, one layer after another.
pub(super) struct Swapped {
    store: Box<dyn Store>,
    pages: usize,
}

impl std::fmt::Debug for Swapped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Swapped").field("pages", &self.pages).finish_non_exhaustive()
    }
}

impl PagedCache {
    /// The rows of a pool that these pages take.
    fn rows_of(&self, pages: &[usize]) -> Result<Tensor> {
        let rows = Vec::from_iter(pages.iter().flat_map(|page| page * self.page_rows()..(page + 1) * self.page_rows()));
        indices(&rows, &[rows.len()], self.device())
    }

    /// Moves a sequence's keys and values out of the pool, unless they are out already, and frees its pages. Its next step brings them back.
    ///
    /// # Errors
    /// If the sequence is unknown, or the file cannot be written. Then it stays in the pool.
    #[track_caller]
    pub fn swap_out(&mut self, sequence: Sequence, to: &Swap) -> Result<()> {
        operation_with("PagedCache::swap_out", &[], || {
            let pages = self.entry(sequence)?.pages.clone();
            if pages.is_empty() {
                return Ok(());
            }
            let unwritten = |cause| Error::io(format_args!("cannot swap to {to:?}"), cause);
            let mut store: Box<dyn Store> = match to {
                Swap::Host => Box::new(Cursor::new(Vec::new())),
                Swap::Disk(folder) => Box::new(tempfile::tempfile_in(folder).map_err(unwritten)?),
            };
            let rows = self.rows_of(&pages)?;
            for pool in &self.pools {
                pool.value()
                    .index_select(0, &rows)
                    .elements()?
                    .read(|bytes| store.write_all(bytes).map_err(unwritten))?;
            }
            let entry = self.entry(sequence)?;
            (entry.pages, entry.swapped) = (Vec::new(), Some(Swapped { store, pages: pages.len() }));
            self.spare.extend(pages);
            Ok(())
        })
    }

    /// Brings a sequence back into the pool, if it is swapped out. There is room for it.
    pub(super) fn swap_in(&mut self, sequence: Sequence) -> Result<()> {
        let entry = self.entry(sequence)?;
        let (count, Some(mut swapped)) = (entry.len.div_ceil(PAGE_LEN), entry.swapped.take()) else { return Ok(()) };
        let pages = self.take_pages(count);
        let outcome = self.restore(&mut swapped, &pages);
        match outcome {
            Ok(()) => self.entry(sequence)?.pages = pages,
            Err(_) => {
                self.spare.extend(pages);
                self.entry(sequence)?.swapped = Some(swapped);
            }
        }
        outcome
    }

    /// It may have been truncated to fewer pages than it has stored.
    fn restore(&self, Swapped { store, pages: stored }: &mut Swapped, pages: &[usize]) -> Result<()> {
        let rows = self.rows_of(pages)?;
        for (layer, pool) in self.pools.iter().enumerate() {
            let dtype = pool.value().dtype();
            let ty = |pages: usize| Type::new(dtype, &[(pages * self.page_rows()).into(), self.features.into()]);
            let mut bytes = vec![0; ty(pages.len()).bytes()];
            let outcome = store
                .seek(SeekFrom::Start(layer as u64 * ty(*stored).bytes() as u64))
                .and_then(|_| store.read_exact(&mut bytes));
            outcome.map_err(|cause| Error::io("cannot read a sequence that was swapped out", cause))?;
            write_rows(pool, &rows, &Tensor::stored(Array::from_bytes(self.device(), ty(pages.len()), &bytes)?))?;
        }
        Ok(())
    }
}
