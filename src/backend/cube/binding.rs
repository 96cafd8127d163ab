//! A plan at exact sizes as launches over a table of buffers.
//!
//! Parameters are always updated in place, and only by launches that do nothing after a fault: either the kernel that
//! computes the new value, where the compiler has found that safe, or a copy at the very end.

use super::capabilities::Capabilities;
use super::kernels::{
    self,
    transfer::{self, Move},
};
use super::launch::{self, Judge, Launches, Schedule, StepContext};
use super::runtime::Sites;
use super::view::View;
use crate::backend::sizes::Sizes;
use crate::compiler::{self, ElementTypes, Home, Place, Plan, Role};
use crate::error::Result;
use crate::ir::{Literal, Op, Type};
use std::sync::Arc;

/// What a buffer of the table is.
pub(super) enum BufferKind {
    Record,
    /// The input of this number, which follows the record in the table.
    Input(usize),
    Constant(Arc<Literal>),
    /// So many bytes that the caller keeps.
    Result(u64),
    Temporary(u64),
    /// As the plan's home of this name.
    Appended {
        bytes: u64,
        ty: Type,
        input: Option<usize>,
        old_len: i64,
    },
}

impl BufferKind {
    /// Whether it is memory that this run gives to the caller.
    pub fn is_kept(&self) -> bool {
        matches!(self, Self::Result(_) | Self::Appended { .. })
    }
}

/// Where a step of the plan ends among the launches.
pub(super) struct StepEnd {
    pub launches: usize,
    /// If the host runs it, the buffers of its operands and then of its results.
    pub on_host: Option<Vec<usize>>,
}

pub(super) struct Binding {
    pub sources: Vec<BufferKind>,
    pub launches: Launches,
    /// The same in fewer launches, for a run that need not stop between steps.
    pub batched: Launches,
    pub step_ends: Vec<StepEnd>,
    pub roles: Vec<Role>,
    pub is_never_replayed: bool,
    pub sites: Option<Arc<Sites>>,
    /// For each input that is touched, the bytes that its elements take.
    pub inputs: Vec<Option<u64>>,
    /// The buffer and the type of each output.
    pub outputs: Vec<(usize, Type)>,
}

impl Binding {
    pub fn new(device: &Capabilities, judge: &dyn Judge, plan: &Plan, symbols: &[i64]) -> Result<Self> {
        let sizes = Sizes::new(symbols);
        let bytes = |ty: &Type| device.bytes(ty.dtype, sizes.bytes(ty)? / ty.dtype.size());
        let mut sources = vec![BufferKind::Record];
        sources.extend((0..plan.roles.len()).map(BufferKind::Input));
        let (first_slot, mut inputs) = (sources.len(), vec![None; plan.roles.len()]);
        sources.extend((0..plan.slots).map(|_| BufferKind::Temporary(0)));
        let mut buffers = Vec::with_capacity(plan.buffers.len());
        for (index, buffer) in plan.buffers.iter().enumerate() {
            let writer = || plan.steps.iter().find(|step| step.results.iter().any(|place| place.buffer == index));
            let bytes = bytes(&buffer.ty)
                .map_err(|error| writer().into_iter().fold(error, |error, step| sizes.blame(error, step)))?;
            buffers.push(match &buffer.home {
                Home::Input(input) | Home::Result { over: Some(input) } => {
                    inputs[*input] = Some(bytes);
                    1 + input
                }
                Home::Slot(slot) => {
                    if let BufferKind::Temporary(size) = &mut sources[first_slot + slot] {
                        *size = bytes.max(*size);
                    }
                    first_slot + slot
                }
                Home::Appended { input, old_len } => {
                    let (ty, old_len) = (sizes.ty(&buffer.ty)?, sizes.value(old_len));
                    push(&mut sources, BufferKind::Appended { bytes, ty, input: *input, old_len })
                }
                Home::Constant(literal) => push(&mut sources, BufferKind::Constant(literal.clone())),
                Home::Result { over: None } => push(&mut sources, BufferKind::Temporary(bytes)),
            });
        }

        let is_updated = |buffer: usize| matches!(plan.roles.get(buffer.wrapping_sub(1)), Some(Role::Updated(_)));
        let (mut outputs, mut rescues, mut commits) = (Vec::new(), Vec::new(), Vec::new());
        let mut parameters = vec![Vec::new(); plan.outputs.len()];
        for (input, role) in plan.roles.iter().enumerate() {
            if let Role::Updated(output) = role {
                parameters[*output].push(1 + input);
            }
        }
        for (place, parameters) in plan.outputs.iter().zip(parameters) {
            let (mut from, bytes) = (buffers[place.buffer], bytes(&place.ty)?);
            // What lies in a parameter's memory must leave it before anything else can be copied there.
            if is_updated(from) && parameters != [from] {
                let to = push(&mut sources, BufferKind::Temporary(bytes));
                rescues.push(Move { from: std::mem::replace(&mut from, to), to, bytes });
            }
            for &to in parameters.iter().filter(|&&to| to != from) {
                inputs[to - 1] = Some(bytes);
                commits.push(Move { from, to, bytes });
            }
            if parameters.is_empty() && from >= first_slot && !sources[from].is_kept() {
                sources[from] = BufferKind::Result(bytes);
            }
            outputs.push((parameters.first().copied().unwrap_or(from), sizes.ty(&place.ty)?));
        }

        let (mut schedule, mut sites) = (Schedule::new(device, sources.len()), Sites::reserve(plan.steps.len()));
        schedule.judge = Some(judge);
        let mut step_ends = Vec::with_capacity(plan.steps.len());
        for step in &plan.steps {
            if runs_on_host(device, step) {
                let places = step.operands.iter().chain(&step.results).map(|place| buffers[place.buffer]);
                step_ends.push(StepEnd { launches: schedule.launches.len(), on_host: Some(places.collect()) });
                continue;
            }
            let view = |place: &Place| {
                sizes.ty(&place.ty)?;
                Ok(View::new(buffers[place.buffer], &place.ty, &place.layout, |size| sizes.value(size)))
            };
            let mut add = || {
                let operands = step.operands.iter().map(view).collect::<Result<Vec<_>>>()?;
                let results = step.results.iter().map(view).collect::<Result<Vec<_>>>()?;
                sizes.check()?;
                let can_fail = kernels::can_fail(device, &step.op, &results);
                let site = if can_fail { sites.add(step.origin.clone(), sizes.operands(step)) } else { 0 };
                schedule.step = StepContext {
                    site,
                    can_fail,
                    is_gated: results.iter().any(|view| is_updated(view.buffer)),
                    is_wide: false,
                };
                kernels::add(&mut schedule, &step.op, [&operands, &results], &|size| sizes.value(size))?;
                sizes.check()
            };
            add().map_err(|error| sizes.blame(error, step))?;
            step_ends.push(StepEnd { launches: schedule.launches.len(), on_host: None });
        }
        for (moves, is_gated) in [(rescues, false), (commits, true)] {
            schedule.step = StepContext { is_gated, ..StepContext::default() };
            transfer::add(&mut schedule, &moves)?;
        }
        sources.extend(schedule.scratch.into_iter().map(BufferKind::Temporary));
        let is_never_replayed = plan.is_never_replayed || step_ends.iter().any(|end| end.on_host.is_some());
        let (launches, roles) = (schedule.launches, plan.roles.clone());
        let batched = launch::batched(device, &launches);
        Ok(Self {
            sources,
            launches,
            batched,
            step_ends,
            roles,
            is_never_replayed,
            sites: sites.finish(),
            inputs,
            outputs,
        })
    }
}

fn runs_on_host(device: &Capabilities, step: &compiler::Step) -> bool {
    let types = || ElementTypes::from_iter(step.operands.iter().chain(&step.results).map(|place| place.ty.dtype));
    match &step.op {
        Op::Heavy(heavy) => !kernels::has_kernel(device, heavy, &types()),
        op => matches!(op, Op::Collective(_)),
    }
}

fn push(sources: &mut Vec<BufferKind>, source: BufferKind) -> usize {
    sources.push(source);
    sources.len() - 1
}
