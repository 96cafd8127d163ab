//! Working memory that stays with its thread. A block from the shared pool was often last written by another core,
//! and taking over its cache lines costs more than filling them.

use crate::backend::cpu::memory::Block;
use crate::error::Result;
use std::cell::Cell;

const MAX_BYTES_KEPT: usize = 2 << 20;

thread_local!(static KEPT: Cell<Block> = const { Cell::new(Block::EMPTY) });

/// Uninitialised, aligned `f32`.
pub(crate) struct Scratch(Block);

impl Scratch {
    pub fn new(len: usize) -> Result<Self> {
        let (kept, bytes) = (KEPT.try_with(|kept| kept.replace(Block::EMPTY)), len.saturating_mul(size_of::<f32>()));
        kept.ok().filter(|kept| kept.capacity() >= bytes).map_or_else(|| Block::new(bytes), Ok).map(Self)
    }

    pub fn start(&self) -> *mut f32 {
        self.0.address().cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.0.capacity() <= MAX_BYTES_KEPT {
            // A thread that is ending keeps nothing.
            _ = KEPT.try_with(|kept| kept.set(std::mem::replace(&mut self.0, Block::EMPTY)));
        }
    }
}
