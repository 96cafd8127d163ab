//! Each thread's working memory for compiled graphs. It grows to the largest graph that the thread has run.

use super::kernel::Address;
use super::memory::{Block, release_spares};
use crate::backend::array::Memory;
use crate::error::Result;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};

/// The lists keep their capacity, so that a warm call allocates none of them.
pub(super) struct Arena {
    block: Block,
    pub bases: Vec<Address>,
    pub addresses: Vec<Address>,
    pub results: Vec<Arc<Memory>>,
}

impl Arena {
    const EMPTY: Self = Self { block: Block::EMPTY, bases: Vec::new(), addresses: Vec::new(), results: Vec::new() };

    /// The start of at least `bytes` of memory.
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        if self.block.capacity() < bytes {
            // Some room to spare, so that a length that creeps up does not touch fresh pages at every call.
            let roomy = if self.block.capacity() == 0 { bytes } else { bytes.saturating_add(bytes / 2) };
            std::mem::replace(&mut self.block, Block::EMPTY).discard();
            self.block = Block::new(roomy).or_else(|_| Block::new(bytes))?;
        }
        Ok(self.block.address())
    }
}

static ARENAS: Mutex<Vec<Weak<Mutex<Arena>>>> = Mutex::new(Vec::new());

thread_local! {
    static ARENA: Arc<Mutex<Arena>> = {
        let arena = Arc::new(Mutex::new(Arena::EMPTY));
        let mut arenas = ARENAS.lock();
        arenas.retain(|arena| arena.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        arena
    };
}

pub(super) fn with_arena<R>(work: impl FnOnce(&mut Arena) -> R) -> R {
    // A user's kernel may itself make a compiled call.
    ARENA.with(|arena| match arena.try_lock() {
        Some(mut arena) => work(&mut arena),
        None => work(&mut { Arena::EMPTY }),
    })
}

/// Frees every spare block, and the arena of every thread that is not using it.
pub(super) fn release_memory() {
    let arenas: Vec<_> = ARENAS.lock().iter().filter_map(Weak::upgrade).collect();
    arenas.iter().filter_map(|arena| arena.try_lock()).for_each(|mut arena| *arena = Arena::EMPTY);
    release_spares();
}
