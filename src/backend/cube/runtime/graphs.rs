//! The captured graphs that a device keeps.

use crate::backend::array::Memory;
use cubecl::client::Graph;
use cubecl::server::Handle;
use std::sync::Weak;
use std::sync::atomic::AtomicU64;

/// A graph is dropped once so many compiled calls have passed it by.
const MAX_IDLE_CALLS: u64 = 1024;

/// Counts the runs of an executable that found no graph.
#[derive(Default)]
pub struct Heat(pub AtomicU64);

#[derive(Default)]
pub struct Graphs {
    pub graphs: Vec<Replay>,
    pub calls: u64,
    pub is_unsupported: bool,
    #[cfg(test)]
    pub replayed: usize,
}

pub struct Replay {
    // It goes before the memory that it uses.
    pub graph: Graph,
    pub table: Vec<Handle>,
    pub owner: Weak<Heat>,
    pub parameters: Vec<Weak<Memory>>,
    pub bytes: u64,
    pub last_call: u64,
}

impl Graphs {
    pub fn clear(&mut self) {
        self.graphs.clear();
    }

    /// Counts a call, and drops the graphs that no later one is likely to use.
    pub fn age(&mut self) {
        self.calls += 1;
        self.graphs.retain(|graph| {
            let is_alive =
                graph.owner.strong_count() > 0 && graph.parameters.iter().all(|memory| memory.strong_count() > 0);
            is_alive && self.calls - graph.last_call <= MAX_IDLE_CALLS
        });
    }
}
