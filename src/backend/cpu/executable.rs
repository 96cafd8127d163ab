//! A plan bound to exact sizes: prepared kernels, and an offset for each of their operands.

use super::arena::{Arena, with_arena};
use super::kernel::Address;
use super::memory::{ALIGN, out_of_memory};
use super::packing::{Chained, Packing, Replacement};
use super::prepare::{Geometry, Launch, Weights, prepare};
use super::storage::Storage;
use super::threads::num_threads;
use crate::backend::growth::Claim;
use crate::backend::sizes::Sizes;
use crate::backend::timeline::Stopwatch;
use crate::backend::{Array, Device, contract};
use crate::compiler::{Home, Layout, Place, Plan, Role, Step};
use crate::error::{Result, ensure};
use crate::ir::Type;
use parking_lot::Mutex;
use std::sync::Arc;

/// Addresses are offsets from bases: the arena, then the inputs, the results and the constants.
pub(super) struct Executable {
    plan: Arc<Plan>,
    symbols: Vec<i64>,
    /// The number of threads that its kernels were cut for, and the same plan for the number that has been set since.
    threads: usize,
    successor: Mutex<Option<Arc<Self>>>,
    steps: Vec<BoundStep>,
    /// The base and the offset in bytes of each step's operands and results, one step after another.
    places: Vec<(usize, isize)>,
    inputs: Vec<Option<Input>>,
    arena_bytes: usize,
    results: Vec<Kept>,
    constants: Vec<Storage>,
    /// The base and the type of each output.
    outputs: Vec<(usize, Type)>,
}

/// An input that is read.
struct Input {
    ty: Type,
    /// Whether all kernels that read it can do so from a packed form in its place.
    is_replaceable: bool,
}

/// Memory that outlives the run. These are the homes of the same names.
enum Kept {
    Result { bytes: usize, over: Option<usize> },
    Appended { ty: Type, input: Option<usize>, old_len: i64 },
}

struct BoundStep {
    launch: Launch,
    operands: usize,
    results: usize,
    /// The input that holds the kernel's weights, and how it takes them.
    weights: Option<(usize, Weights)>,
    /// What runs it together with the next steps, and how many they are in all.
    chain: Option<(Box<dyn Chained>, usize)>,
}

impl BoundStep {
    /// Its packed weights and their first column, if there are any. `replacement` keeps them alive.
    ///
    /// # Safety
    /// `operands` are the step's, among these `inputs`.
    #[inline]
    unsafe fn packed<'a>(
        &'a self,
        inputs: &[&'a Array],
        operands: &[Address],
        replacement: &'a mut Option<Arc<Replacement>>,
    ) -> Option<(&'a Packing, usize)> {
        let (index, weights) = self.weights.as_ref()?;
        let storage = inputs[*index].storage.host();
        match weights {
            // SAFETY: the form is that of the second operand.
            Weights::Copied(form) => unsafe { storage.packings().copy(operands[1], form) }.map(|packing| (packing, 0)),
            Weights::Replaced { form, column, gains } => {
                // SAFETY: both are of one storage.
                *replacement = unsafe { storage.packings().replacement(form, *gains, storage.place()) };
                replacement.as_ref().map(|replacement| (&replacement.packing, *column))
            }
        }
    }
}

/// # Safety
/// `places` are the operands and the results of the chain's `members`.
#[inline(never)]
unsafe fn run_chain(
    chain: &dyn Chained,
    members: &[BoundStep],
    places: Vec<(&[Address], &[Address])>,
    inputs: &[&Array],
) -> Result<()> {
    let mut replacements = vec![None; members.len()];
    let links = members.iter().zip(places).zip(&mut replacements).map(|((step, (operands, results)), replacement)| {
        // SAFETY: the caller's promise.
        match unsafe { step.packed(inputs, operands, replacement) } {
            Some((Packing::Kernel(packed), _)) => (operands, results, Some(packed)),
            _ => (operands, results, None),
        }
    });
    // SAFETY: the caller's promise.
    unsafe { chain.run(&Vec::from_iter(links)) }
}

impl contract::Executable for Executable {
    fn run(&self, inputs: &[&Array], expendable: &dyn Fn(usize) -> bool, emit: &mut dyn FnMut(Array)) -> Result<()> {
        if self.threads != num_threads() {
            return self.successor()?.run_as_bound(inputs, expendable, emit);
        }
        self.run_as_bound(inputs, expendable, emit)
    }
}

impl Executable {
    /// Refuses values of the symbols at which a step would reach outside a buffer.
    pub fn bind(plan: &Arc<Plan>, symbols: &[i64]) -> Result<Self> {
        let (sizes, threads) = (Sizes::new(symbols), num_threads());
        let (mut slots, mut results, mut constants) = (vec![0; plan.slots], Vec::new(), Vec::new());
        let first_result = 1 + plan.roles.len();
        let is_kept = |home: &Home| matches!(home, Home::Result { .. } | Home::Appended { .. });
        let first_constant = first_result + plan.buffers.iter().filter(|buffer| is_kept(&buffer.home)).count();
        let mut bases = Vec::with_capacity(plan.buffers.len());
        for buffer in &plan.buffers {
            let mut keep = |kept| {
                results.push(kept);
                first_result + results.len() - 1
            };
            bases.push(match &buffer.home {
                Home::Input(input) => 1 + input,
                Home::Slot(slot) => {
                    slots[*slot] = sizes.bytes(&buffer.ty)?.max(slots[*slot]);
                    0
                }
                Home::Result { over } => keep(Kept::Result { bytes: sizes.bytes(&buffer.ty)?, over: *over }),
                Home::Appended { input, old_len } => {
                    keep(Kept::Appended { ty: sizes.ty(&buffer.ty)?, input: *input, old_len: sizes.value(old_len) })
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
        for chain in &plan.chains {
            let kernel =
                |step: &BoundStep| if let Launch::Packing(kernel) = &step.launch { Some(kernel.clone()) } else { None };
            let kernels: Option<Vec<_>> = steps[chain.clone()].iter().map(kernel).collect();
            let chained = kernels.and_then(|kernels| kernels[0].clone().chained(kernels));
            steps[chain.start].chain = chained.map(|chained| (chained, chain.len()));
        }
        let inputs = sizes.inputs(plan)?.into_iter().zip(settle_weights(plan, &mut steps));
        let inputs = inputs.map(|(ty, is_replaceable)| Some(Input { ty: ty?, is_replaceable })).collect();
        let outputs =
            plan.outputs.iter().map(|place| Ok((bases[place.buffer], sizes.ty(&place.ty)?))).collect::<Result<_>>()?;
        let (plan, symbols, successor) = (plan.clone(), symbols.into(), Mutex::default());
        Ok(Self { plan, symbols, threads, successor, steps, places, inputs, arena_bytes, results, constants, outputs })
    }

    #[cold]
    fn successor(&self) -> Result<Arc<Self>> {
        let mut successor = self.successor.lock();
        match successor.clone().filter(|successor| successor.threads == num_threads()) {
            Some(successor) => Ok(successor),
            None => Ok(successor.insert(Self::bind(&self.plan, &self.symbols)?.into()).clone()),
        }
    }

    #[inline]
    fn run_as_bound(
        &self,
        inputs: &[&Array],
        expendable: &dyn Fn(usize) -> bool,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        with_arena(|arena| {
            let outcome = self.place(arena, inputs, expendable).and_then(|()| self.launch(arena, inputs));
            for (base, ty) in self.outputs.iter().filter(|_| outcome.is_ok()) {
                let old = match base.checked_sub(1 + self.inputs.len()).map(|result| (result, &self.results[result])) {
                    None => Ok(inputs[base - 1]),
                    Some((result, &Kept::Result { over: Some(old), .. })) => {
                        Some(inputs[old]).filter(|old| Arc::ptr_eq(&old.storage, &arena.results[result])).ok_or(result)
                    }
                    Some((result, _)) => Err(result),
                };
                emit(match old {
                    Ok(old) => Array { storage: old.storage.clone(), layout: old.layout.clone(), ty: ty.clone() },
                    Err(new) => {
                        Array { storage: arena.results[new].clone(), layout: Layout::ROW_MAJOR, ty: ty.clone() }
                    }
                });
            }
            arena.results.clear();
            outcome
        })
    }

    /// Checks the inputs and finds memory for everything, before any kernel runs.
    fn place(&self, arena: &mut Arena, inputs: &[&Array], expendable: &dyn Fn(usize) -> bool) -> Result<()> {
        let start = arena.reserve(self.arena_bytes)?;
        // A kernel that has panicked has left these.
        arena.results.clear();
        arena.bases.clear();
        arena.bases.push(start);
        for (index, wanted) in self.inputs.iter().enumerate() {
            arena.bases.push(match wanted {
                Some(Input { ty, is_replaceable }) => {
                    let array = inputs[index];
                    array.check_input(Device::CPU, ty)?;
                    if *is_replaceable { array.place() } else { array.address() }
                }
                None => start,
            });
        }
        let is_free = |array: &Array| array.is_sole_owner() && array.storage.host().has_no_copies();
        for kept in &self.results {
            let storage = match *kept {
                Kept::Result { over: Some(old), .. } if expendable(old) && is_free(inputs[old]) => {
                    arena.bases.push(inputs[old].address());
                    arena.results.push(inputs[old].storage.clone());
                    continue;
                }
                Kept::Result { bytes, .. } => Storage::new(bytes)?.into(),
                Kept::Appended { ref ty, input: old, old_len } => {
                    Claim::for_plan(Device::CPU, old.map(|old| inputs[old]), old_len, ty)?.0
                }
            };
            arena.bases.push(storage.host().address());
            arena.results.push(storage);
        }
        arena.bases.extend(self.constants.iter().map(Storage::address));
        arena.addresses.clear();
        arena.addresses.extend(self.places.iter().map(|&(base, offset)| arena.bases[base].offset(offset)));
        Ok(())
    }

    fn launch(&self, arena: &Arena, inputs: &[&Array]) -> Result<()> {
        let (mut addresses, mut stopwatch) = (&arena.addresses[..], Stopwatch::new(&self.plan, &self.symbols));
        stopwatch.iter_mut().for_each(Stopwatch::lap);
        let mut next = |step: &BoundStep| {
            let (operands, rest) = addresses.split_at(step.operands);
            let (results, rest) = rest.split_at(step.results);
            addresses = rest;
            (operands, results)
        };
        let mut index = 0;
        while let Some(step) = self.steps.get(index) {
            let planned = &self.plan.steps[index];
            // SAFETY: the plan gives each buffer memory of its own from the step that writes it to the last that
            // reads it, or to the end of a chain, and lets only kernels that allow it write over an operand.
            let outcome = unsafe {
                // A profile times the steps of a chain one by one.
                if let Some((chain, len)) = step.chain.as_ref().filter(|_| stopwatch.is_none()) {
                    let members = &self.steps[index..][..*len];
                    index += len;
                    run_chain(&**chain, members, members.iter().map(&mut next).collect(), inputs)
                } else {
                    let ((operands, results), mut replacement) = (next(step), None);
                    index += 1;
                    step.launch.run(operands, results, step.packed(inputs, operands, &mut replacement))
                }
            };
            outcome.map_err(|error| Sizes::new(&self.symbols).blame(error, planned))?;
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
    for (place, geometry) in step.operands.iter().zip(&operands).chain(step.results.iter().zip(&results)) {
        let buffer = &plan.buffers[place.buffer].ty;
        let fits = geometry.lies_within(sizes.value(&place.layout.offset), sizes.elements(buffer));
        ensure!(fits && place.ty.dtype == buffer.dtype, Compile, "a compiled graph does not fit these sizes");
    }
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
    Ok(BoundStep { launch, operands: operands.len(), results: results.len(), weights, chain: None })
}
