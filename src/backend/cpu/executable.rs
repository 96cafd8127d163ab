//! A plan bound to exact sizes: prepared kernels, and an offset for each of their operands.

use super::arena::{Arena, with_arena};
use super::memory::{ALIGN, out_of_memory};
use super::prepare::{Geometry, Launch, Weights, prepare};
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
    /// For each input, whether all kernels that read it can do so from a packed form in its place.
    is_replaceable: Vec<bool>,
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
    /// The input that holds the kernel's weights, and how it takes them.
    weights: Option<(usize, Weights)>,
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
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        let is_replaceable = settle_weights(plan, &mut steps);
        let outputs =
            plan.outputs.iter().map(|place| Ok((bases[place.buffer], sizes.ty(&place.ty)?))).collect::<Result<_>>()?;
        Ok(Self { plan: plan.clone(), steps, places, is_replaceable, arena_bytes, results, constants, outputs })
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
        let base =
            |(index, &is_replaceable)| if is_replaceable { input(index).place() } else { input(index).address() };
        arena.bases.extend(self.is_replaceable.iter().enumerate().map(base));
        for &(bytes, over) in &self.results {
            let is_free = |array: &Array| array.is_sole_owner() && array.storage.host().has_no_copies();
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
            let replacement;
            let packed = match step.weights.as_ref().map(|(index, weights)| (input(*index).storage.host(), weights)) {
                None => None,
                Some((storage, Weights::Copied(form))) => {
                    // SAFETY: the form is that of the second operand.
                    unsafe { storage.packings().copy(operands[1], form) }.map(|packing| (packing, 0))
                }
                Some((storage, Weights::Replaced { form, column, gains })) => {
                    // SAFETY: both are of one storage.
                    replacement = unsafe { storage.packings().replacement(form, *gains, storage.place()) };
                    replacement.as_ref().map(|replacement| (&replacement.packing, *column))
                }
            };
            // SAFETY: the plan gives each buffer memory of its own from the step that writes it to the last that
            // reads it, and lets only kernels that allow it write over an operand.
            let outcome = unsafe { step.launch.run(operands, results, packed) };
            outcome.map_err(|error| Sizes::new(symbols).blame(error, planned))?;
            stopwatch.iter_mut().for_each(Stopwatch::lap);
        }
        stopwatch.into_iter().for_each(Stopwatch::stop);
        Ok(())
    }
}

/// Finds the inputs that every step can read from one packed form in their place, and has the steps read the others plain.
fn settle_weights(plan: &Plan, steps: &mut [BoundStep]) -> Vec<bool> {
    let (mut forms, mut is_replaceable) = (vec![None; plan.roles.len()], vec![true; plan.roles.len()]);
    for (step, planned) in steps.iter().zip(&plan.steps) {
        for (operand, place) in planned.operands.iter().enumerate() {
            let Home::Input(input) = plan.buffers[place.buffer].home else { continue };
            is_replaceable[input] &= match &step.weights {
                Some((_, Weights::Replaced { form, .. })) if operand == 1 => *forms[input].get_or_insert(form) == form,
                _ => false,
            };
        }
    }
    for step in steps {
        step.weights.take_if(|(input, weights)| matches!(weights, Weights::Replaced { .. }) && !is_replaceable[*input]);
    }
    is_replaceable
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
        Home::Input(input) if plan.roles[input] == Role::Weight => {
            let [offset, len] =
                [&place.layout.offset, &plan.buffers[place.buffer].ty.len()].map(|size| sizes.value(size) as usize);
            Some((input, launch.weights(&operands[1], offset, len)?))
        }
        _ => None,
    });
    Ok(BoundStep { launch, operands: operands.len(), results: results.len(), weights })
}
