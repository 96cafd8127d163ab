//! Merges launches of one kernel that update different parameters, so that an optimizer's step takes few.

use super::generated::{Generated, Kernel, Program, grid};
use super::{Launch, Launches};
use crate::backend::cube::capabilities::Capabilities;
use crate::backend::cube::code::{Code, Header, Word};
use cubecl::prelude::KernelMetadata;
use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// The kernel's code is repeated for each.
const MAX_MEMBERS: usize = 16;
/// With the buffers, the words stay within the 4 KiB that every NVIDIA card has for a kernel's arguments.
const MAX_WORDS: usize = 512;

/// The same work, in which an update may have moved up past others that it does not depend on.
pub fn batched(device: &Capabilities, launches: &[Arc<dyn Launch>]) -> Launches {
    let mut result = Vec::new();
    for run in launches.chunk_by(|a, b| update(a).is_some() && update(b).is_some()) {
        let mut batches: Vec<Vec<&Generated>> = Vec::new();
        for launch in run.iter().filter_map(update) {
            let clashes = |batch: &Vec<&Generated>| {
                batch.iter().any(|other| launch.writes_into(other) || other.writes_into(launch))
            };
            let earliest = batches.iter().rposition(clashes).map_or(0, |at| at + 1);
            let header = launch.kernel.header();
            let room = MAX_MEMBERS.min(device.max_bindings / header.bindings.len()).min(MAX_WORDS / (header.words + 2));
            match batches[earliest..]
                .iter_mut()
                .find(|batch| batch.len() < room && batch[0].kernel.id() == launch.kernel.id())
            {
                Some(batch) => batch.push(launch),
                None => batches.push(vec![launch]),
            }
        }
        if batches.is_empty() {
            result.extend_from_slice(run);
        }
        result.extend(batches.iter().map(|members| Arc::new(merge(members)) as Arc<dyn Launch>));
    }
    result
}

fn update(launch: &Arc<dyn Launch>) -> Option<&Generated> {
    (&**launch as &dyn Any).downcast_ref::<Generated>().filter(|launch| launch.is_batchable)
}

impl Generated {
    /// Whether it writes a buffer that the other has too.
    fn writes_into(&self, other: &Self) -> bool {
        let mut buffers = self.buffers.iter().zip(&self.kernel.header().bindings);
        buffers.any(|(buffer, binding)| binding.written && other.buffers.contains(buffer))
    }
}

fn merge(members: &[&Generated]) -> Generated {
    if let [alone] = members {
        return Generated::clone(alone);
    }
    let (mut words, mut cubes) = (vec![0, 0], 0);
    for member in members {
        let count = member.cubes[0] as usize * member.cubes[1] as usize;
        words.extend([cubes as u64, count as u64].iter().chain(&member.words));
        cubes += count;
    }
    let member = members[0].kernel.clone();
    let bindings = members.iter().flat_map(|_| member.header().bindings.iter().cloned()).collect();
    let header = Header { bindings, words: words.len(), record: None, ..member.header().clone() };
    Generated {
        kernel: Kernel::new(header, Batch { member, count: members.len() }, members[0].kernel.is_wgsl),
        buffers: members.iter().flat_map(|member| member.buffers.iter().copied()).collect(),
        words,
        cubes: grid(cubes),
        is_batchable: false,
    }
}

/// Each member has its first cube, the number of its cubes, and then its own words.
#[derive(Clone)]
struct Batch {
    member: Kernel,
    count: usize,
}

impl Program for Batch {
    fn write(&self, code: &Code) {
        let header = self.member.header();
        for at in 0..self.count {
            let word = 2 + at * (header.words + 2);
            let cube = code.cube() - code.word(Word(word));
            code.when(cube.lt(code.word(Word(word + 1))), || {
                self.member.write(&code.member(header, at * header.bindings.len(), Word(word + 2), cube));
            });
        }
    }
}

impl PartialEq for Batch {
    fn eq(&self, other: &Self) -> bool {
        (self.member.id(), self.count) == (other.member.id(), other.count)
    }
}

impl Eq for Batch {}

impl Hash for Batch {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.member.id().stable_hash(), self.count).hash(state);
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} times {:?}", self.count, self.member.id())
    }
}
