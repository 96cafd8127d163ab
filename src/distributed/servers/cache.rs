//! Which rows the workers hold. Each of them sees the ids of all, so all decide alike.

use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// A row of a table, and its slot in the cache.
pub(super) type Place = (i64, i64);

#[derive(Default)]
pub(super) struct Cache {
    /// The slot of each id, and the round in which it was last used.
    slots: FxHashMap<i64, (i64, u64)>,
    by_age: BTreeSet<(u64, i64)>,
    round: u64,
    capacity: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn slot(&self, id: i64) -> Option<i64> {
        self.slots.get(&id).map(|(slot, _)| *slot)
    }

    /// Makes room for as many of these distinct ids as it can, in the place of those unused for longest. Gives what leaves and what comes.
    pub fn admit(&mut self, ids: &[i64]) -> [Vec<Place>; 2] {
        self.round += 1;
        let (mut missing, mut evicted, mut admitted) = (Vec::new(), Vec::new(), Vec::new());
        for &id in ids {
            match self.slots.get(&id).copied() {
                Some((slot, round)) => {
                    self.by_age.remove(&(round, id));
                    self.hold(id, slot);
                }
                None => missing.push(id),
            }
        }
        for id in missing {
            let mut slot = self.slots.len() as i64;
            if self.slots.len() == self.capacity {
                let Some(&(round, old)) = self.by_age.first().filter(|(round, _)| *round < self.round) else { break };
                self.by_age.remove(&(round, old));
                slot = self.slots.remove(&old).map_or(slot, |(slot, _)| slot);
                evicted.push((old, slot));
            }
            self.hold(id, slot);
            admitted.push((id, slot));
        }
        [evicted, admitted]
    }

    fn hold(&mut self, id: i64, slot: i64) {
        self.slots.insert(id, (slot, self.round));
        self.by_age.insert((self.round, id));
    }

    /// Empties it, and gives what it held.
    pub fn clear(&mut self) -> Vec<Place> {
        let old = std::mem::replace(self, Self::new(self.capacity));
        old.by_age.iter().map(|&(_, id)| (id, old.slots[&id].0)).collect()
    }
}
