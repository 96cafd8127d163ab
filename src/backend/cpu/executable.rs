//! A plan bound to exact sizes: prepared kernels, and an offset for each of their operands.

use super::arena::{Arena, with_arena};
use super::memory::{ALIGN, out_of_memory};
use super::prepare::{Geometry, Launch, prepare};
use super::storage::Storage;
use crate::backend::Array;
use crate::backend::array::Memory;
use crate::backend::sizes::Sizes;
use crate::backend::timeline::Stopwatch;
use crate::compiler::{Home, Layout, Place, Plan, Role, Step};
use crate::error::Result;
use crate::ir::Type;
use std::sync::Arc;

/// Addresses are offsets from bases: the arena, then the inputs, the results and the constants.
pub(crate) struct Executable {
    plan: Arc<Plan>,
    steps: Vec<BoundStep>,
    /// The base and the offset in bytes of each step's operands and results, one step after another.
    places: Vec<(usize, isize)>,
    arena_bytes: usize,
    /// The size of each result, and the input whose memory it may take.
    results: Vec<(usize, Option<usize>)>,
    constants: Vec<Storage>,
    /// The base and the type of each output.
    outputs: Vec<(usize, Type)>,
}

struct BoundStep {
    launch: Launch,
    operands: usize,
    results: usize,
    /// The input that holds the kernel's weights, and their packed form.
    weights: Option<(usize, Box<[i64]>)>,
}

impl Executable {
    pub fn bind(plan: &Arc<Plan>, symbols: &[i64]) -> Result<Self> {
        let sizes = Sizes::new(symbols);
        let (mut slots, mut results, mut constants) = (vec![0; plan.slots], Vec::new(), Vec::new());
        let first_result = 1 + plan.roles.len();
        let first_constant =
            first_result + plan.buffers.iter().filter(|own| matches!(own.home, Home::Result { .. })).count();
        let mut bases = Vec::with_capacity(plan.buffers.len());
        for buffer in &plan.buffers {
            bases.push(match &buffer.home {
                Home::Input(input) => 1 + input,
                Home::Slot(slot) => {
                    slots[*slot] = sizes.bytes(&buffer.ty)?.max(slots[*slot]);
                    0
                }
                Home::Result { over } => {
                    results.push((sizes.bytes(&buffer.ty)?, *over));
                    first_result + results.len() - 1
                }
                Home::Constant(literal) => {
                    constants.push(Storage::holding(&literal.bytes)?);
                    first_constant + constants.len() - 1
                }
            });
        }
        // The gaps keep buffers whose sizes are powers of two from competing for the same cache sets.
        let mut arena_bytes = 0usize;
        for slot in &mut slots {
            let bytes = std::mem::replace(slot, arena_bytes).next_multiple_of(ALIGN) + 5 * ALIGN;
            arena_bytes = arena_bytes.checked_add(bytes).ok_or_else(|| out_of_memory(usize::MAX))?;
        }
        let locate = |place: &Place| {
            let start = if let Home::Slot(slot) = plan.buffers[place.buffer].home { slots[slot] as isize } else { 0 };
            let offset = (sizes.value(&place.layout.offset) as isize).wrapping_mul(place.ty.dtype.size() as isize);
            (bases[place.buffer], start.wrapping_add(offset))
        };
        let places = plan.steps.iter().flat_map(|step| step.operands.iter().chain(&step.results)).map(locate).collect();
        let steps =
            plan.steps.iter().map(|step| bind_step(plan, step, &sizes).map_err(|error| sizes.blame(error, step)));
        let steps = steps.collect::<Result<_>>()?;
        let outputs =
            plan.outputs.iter().map(|place| Ok((bases[place.buffer], sizes.ty(&place.ty)?))).collect::<Result<_>>()?;
        Ok(Self { plan: plan.clone(), steps, places, arena_bytes, results, constants, outputs })
    }

    pub fn run<'a>(
        &self,
        symbols: &[i64],
        input: &dyn Fn(usize) -> &'a Array,
        expendable: &dyn Fn(usize) -> bool,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        with_arena(|arena| {
            let outcome = self.place(arena, input, expendable).and_then(|()| self.launch(arena, symbols, input));
            let inputs = self.plan.roles.len();
            for (base, ty) in self.outputs.iter().filter(|_| outcome.is_ok()) {
                let (storage, layout) = match base.checked_sub(1 + inputs) {
                    None => (input(base - 1).storage.clone(), input(base - 1).layout.clone()),
                    Some(result) => match self.results[result].1.map(input) {
                        Some(old) if Arc::ptr_eq(&old.storage, &arena.results[result]) => {
                            (old.storage.clone(), old.layout.clone())
                        }
                        _ => (arena.results[result].clone(), Layout::ROW_MAJOR),
                    },
                };
                emit(Array { storage, layout, ty: ty.clone() });
            }
            arena.results.clear();
            outcome
        })
    }

    /// Finds memory for everything before any kernel runs.
    fn place<'a>(
        &self,
        arena: &mut Arena,
        input: &dyn Fn(usize) -> &'a Array,
        expendable: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let start = arena.reserve(self.arena_bytes)?;
        arena.bases.clear();
        arena.bases.push(start);
        arena.bases.extend((0..self.plan.roles.len()).map(|index| input(index).address()));
        for &(bytes, over) in &self.results {
            let is_free = |array: &Array| array.is_sole_owner() && array.storage.host().has_no_packings();
            let (storage, address) = match over.filter(|&index| expendable(index) && is_free(input(index))) {
                Some(index) => (input(index).storage.clone(), input(index).address()),
                None => Storage::new(bytes)
                    .map(|storage| (storage.address(), storage))
                    .map(|(at, own)| (Arc::new(Memory::Host(own)), at))?,
            };
            arena.results.push(storage);
            arena.bases.push(address);
        }
        arena.bases.extend(self.constants.iter().map(Storage::address));
        arena.addresses.clear();
        arena.addresses.extend(self.places.iter().map(|&(base, offset)| arena.bases[base].offset(offset)));
        Ok(())
    }

    fn launch<'a>(&self, arena: &Arena, symbols: &[i64], input: &dyn Fn(usize) -> &'a Array) -> Result<()> {
        let (mut addresses, mut stopwatch) = (&arena.addresses[..], Stopwatch::new(&self.plan, symbols));
        stopwatch.iter_mut().for_each(Stopwatch::lap);
        for (step, planned) in self.steps.iter().zip(&self.plan.steps) {
            let (operands, rest) = addresses.split_at(step.operands);
            let (results, rest) = rest.split_at(step.results);
            addresses = rest;
            let weights = step.weights.as_ref().map(|(index, form)| (input(*index).storage.host(), &**form));
            // SAFETY: the plan gives each buffer memory of its own from the step that writes it to the last that
            // reads it, and lets only kernels that allow it write over an operand.
            let outcome = unsafe { step.launch.run(operands, results, weights) };
            outcome.map_err(|error| Sizes::new(symbols).blame(error, planned))?;
            stopwatch.iter_mut().for_each(Stopwatch::lap);
        }
        stopwatch.into_iter().for_each(Stopwatch::stop);
        Ok(())
    }
}

fn bind_step(plan: &Plan, step: &Step, sizes: &Sizes) -> Result<BoundStep> {
    let describe = |places: &[Place]| -> Vec<_> {
        places.iter().map(|place| Geometry::new(&place.ty, &place.layout, |size| sizes.value(size))).collect()
    };
    // Results are buffers, which have been checked; a broadcast operand can be larger than any.
    step.operands
        .iter()
        .filter(|place| !place.layout.is_row_major())
        .try_for_each(|place| sizes.ty(&place.ty).map(drop))?;
    let (operands, results) = (describe(&step.operands), describe(&step.results));
    sizes.check()?;
    let launch = prepare(&step.op, &operands, &results, &|size| sizes.value(size))?;
    sizes.check()?;
    let weights = step.operands.get(1).and_then(|place| match plan.buffers[place.buffer].home {
        Home::Input(input) if plan.roles[input] == Role::Weight => Some((input, launch.packed_form(&operands[1])?)),
        _ => None,
    });
    Ok(BoundStep { launch, operands: operands.len(), results: results.len(), weights })
}
