//! A cell on a mesh: its parts of the parameters, and a plan for each kind of call.

use super::cuts::{Cut, shape};
use super::plan::{Layout, Pin, Placement, Plan};
use super::run::run;
use super::strategy::Strategy;
use super::trace::{Traced, pinned};
use crate::cell::{Argument, Cell, CellSettings, Item, Output, Parameter, ParameterTuple, Parts, Walk, walk};
use crate::distributed::synchronize::{compare, start};
use crate::error::{Origin, Result};
use crate::jit::{Dispatch, Site};
use crate::nn::Construct;
use crate::ops::precision::{SCOPE, scope_word};
use crate::ops::{get_rng_state, set_rng_state};
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};
use crate::thread::isolated;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

/// The plans that are kept, each for one shape of the input, mode and precision.
const MAX_PLANS: usize = 64;
const RETIRED: &str = "this parameter has been split; use those of the `Sharded` cell";

/// A cell that the ranks of a mesh compute together, as a [`Strategy`] says. It gives every rank what the whole cell would, from the
/// same input on each, and its gradients are those of the one loss that they then all compute.
///
/// Its parameters are this rank's parts, under the cell's own names. Make the optimizer from those. Put the loss inside the cell, or
/// else every rank gathers all predictions.
///
/// The cell's code runs once for each shape, mode and precision, as with `compile_once`, and `recompute` inside it has no effect.
/// Where an operation is split, each part draws random numbers of its own.
///
/// ```
/// # use sporecast::prelude::*;
/// # use distributed::{Mesh, Sharded, Strategy};
/// let mesh = Mesh::new([("data", 1), ("model", distributed::size())])?;
/// let strategy = Strategy::new(&mesh).shard("input", 0, "data").shard("0.weight", 0, "model");
/// let net = nn::SequentialCell::new().append(nn::Dense::new(8, 32)).append(nn::GELU).append(nn::Dense::new(32, 2));
/// let x = Tensor::ones([4, 8]);
/// let net = Sharded::new(net, &x, &strategy)?;
/// let (_, gradients) = value_and_grad(&net, || net.call(&x).square().mean_all())?;
/// optim::Adam::new(net.trainable_params(), 1e-3).step(&gradients)?;
/// # Ok::<(), sporecast::Error>(())
/// ```
pub struct Sharded<C> {
    cell: C,
    strategy: Strategy,
    rank: usize,
    /// For each parameter of the cell, this rank's part and its layout, and the position of each by its identity.
    parts: Vec<(Parameter, Layout)>,
    positions: FxHashMap<usize, usize>,
    plans: Mutex<FxHashMap<Vec<u64>, Arc<Plan>>>,
    settings: CellSettings,
}

impl<C: Cell> Sharded<C> {
    /// Splits the cell's parameters as the strategy has them for inputs like `example`. Every rank must call it. Starting values and
    /// those of a file are computed or read for a rank's own parts alone. The ranks then take the other values, and the random
    /// state, of the first among them.
    ///
    /// A parameter that is split is used up: a clone of it that is read afterwards gives an error.
    ///
    /// # Errors
    /// As for [`Strategy::estimate`], or if the mesh is not as large as the job, or the ranks have different strategies or cells.
    #[track_caller]
    pub fn new<In: Argument + Output + 'static, Out: Output>(cell: C, example: &In, strategy: &Strategy) -> Result<Self>
    where
        C: Construct<In, Out>,
    {
        operation_with("Sharded::new", &[], || {
            let (rank, plan) = (strategy.mesh.own_rank()?, strategy.plan(Traced::new(&cell, example)?)?);
            let (pins, wholes) = (strategy.pins(&plan)?, plan.traced.parameters.clone());
            let lines = Vec::from_iter(strategy.to_string().lines().map(String::from));
            // Along an axis that nothing is split on, the ranks may have other cells, as stages do, but must agree on that too.
            let axes =
                Vec::from_iter((0..strategy.mesh.axes().len()).map(|along| pins.iter().any(|pin| pin.along == along)));
            let used = strategy
                .mesh
                .axes()
                .iter()
                .zip(&axes)
                .map(|(axis, is_used)| format!("{axis:?}, {}", if *is_used { "split" } else { "whole" }));
            compare(ProcessGroup::all()?, "strategies", &used.collect())?;
            let sharded = Self::of_rank(cell, &plan, strategy, rank)?;
            for group in (0..axes.len()).filter(|&along| axes[along]).map(|along| strategy.mesh.group_at(along)) {
                compare(group, "strategies", &lines)?;
                start(&sharded, Some(group), false)?;
                set_rng_state(&group.broadcast(&get_rng_state(), 0))?;
            }
            sharded.retire(&wholes).map(|()| sharded)
        })
    }

    pub(super) fn of_rank(cell: C, plan: &Plan, strategy: &Strategy, rank: usize) -> Result<Self> {
        let Traced { inputs, parameters, .. } = &plan.traced;
        let part = |(node, whole): (usize, &Parameter)| {
            let split = |part: Parameter, (along, cut): (usize, &Cut)| {
                part.split(cut.result.unwrap_or(0), Ok((plan.mesh.group_at(along), rank)))
            };
            let part = plan.taken(node).fold(whole.clone(), split);
            part.value().ty().map(drop).map(|()| (part, plan.of_results(node)))
        };
        let parts = (inputs.len()..).zip(parameters).map(part).collect::<Result<_>>()?;
        let positions = parameters.iter().map(Parameter::identity).zip(0..).collect();
        Ok(Self {
            cell,
            strategy: strategy.clone(),
            rank,
            parts,
            positions,
            plans: Mutex::default(),
            settings: CellSettings::new(),
        })
    }

    fn retire(&self, wholes: &ParameterTuple) -> Result<()> {
        let mut split = wholes.iter().zip(&self.parts).filter(|(whole, (part, _))| *whole != part);
        split.try_for_each(|(whole, _)| whole.retire(whole.value().dtype(), RETIRED))
    }

    /// Whatever the sizes, the parameters stay as they are split.
    fn plan(&self, trace: impl FnOnce() -> Result<Traced>) -> Result<Plan> {
        // The cell's own parameters are only asked for their types, which follow those of the parts.
        for (whole, (part, _)) in self.cell.get_parameters().iter().zip(&self.parts) {
            let dtype = part.value().dtype();
            let is_stale = || whole != part && whole.slot().read().dtype() != dtype;
            isolated(|| if is_stale() { whole.retire(dtype, RETIRED) } else { Ok(()) })?;
        }
        let mut plan = Plan::new(trace()?, &self.strategy.mesh);
        plan.choose_all(&self.strategy.pins(&plan)?);
        for (node, (_, layout)) in (plan.traced.inputs.len()..).zip(&self.parts) {
            let pin = |(along, placement): (usize, &Placement)| match *placement {
                Placement::Split(axis) => Some(Pin { node, axis, along, propagates: false }),
                _ => None,
            };
            plan.choose(node, &Vec::from_iter(layout.iter().enumerate().filter_map(pin)));
        }
        Ok(plan)
    }

    /// All that the cell's graph depends on.
    fn key(&self, input: &dyn Argument) -> Result<Vec<u64>> {
        let (mut words, mut tensors) = (vec![scope_word()], Vec::new());
        walk(&(input, self), &mut |item| match item {
            Item::Word(word) => words.push(word),
            Item::Tensor(tensor) => tensors.push(tensor.clone()),
            Item::Parameter(parameter) => words.push(parameter.value().dtype() as u64),
            Item::Mode(mode) => words.push(mode.is_training().into()),
            Item::Settings(settings) => words.push(settings.0.load().0),
            Item::Constant(..) | Item::Cell(..) => {}
        });
        for tensor in tensors {
            let ty = pinned(&tensor)?;
            words.extend([ty.dtype as u64, ty.rank() as u64, rustc_hash::FxBuildHasher.hash_one(tensor.device())]);
            words.extend(shape(&ty).iter().map(|&size| size as u64));
        }
        Ok(words)
    }
}

impl<C: Cell> Argument for Sharded<C> {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        walk.local(|walk| walk.key(&(&self.strategy, self.rank)));
        walk.substituting(&self.cell, |whole| Some(&self.parts[*self.positions.get(&whole.identity())?].0));
        self.settings.walk(walk);
    }
}

impl<C: Cell> Cell for Sharded<C> {
    fn own_settings(&self) -> Option<&CellSettings> {
        Some(&self.settings)
    }
}

impl<C> Dispatch for Sharded<C> {
    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

impl<C: Construct<In, Out>, In: Argument + Output + 'static, Out: Output> Construct<In, Out> for Sharded<C> {
    #[track_caller]
    fn construct(&self, input: &In) -> Out {
        let origin = Origin::of("Sharded");
        let plan = origin.run(|| {
            let key = self.key(input)?;
            if let Some(plan) = self.plans.lock().get(&key) {
                return Ok(plan.clone());
            }
            let (plan, mut plans) = (Arc::new(self.plan(|| Traced::new(&self.cell, input))?), self.plans.lock());
            if plans.len() == MAX_PLANS {
                plans.clear();
            }
            Ok(plans.entry(key).or_insert(plan).clone())
        });
        let parts = Vec::from_iter(self.parts.iter().map(|(part, _)| part.clone()));
        let run = |plan: &Plan| origin.run(|| run(plan, self.rank, &Parts::of(input).to_tensors(), &parts));
        match plan.map(|plan| (SCOPE.during(None, || run(&plan)), plan)) {
            Ok((Ok(tensors), plan)) => plan.traced.result.with(tensors).build(),
            Ok((Err(error), plan)) => Parts { failure: Some(error), ..plan.traced.result.clone() }.build(),
            // Only the cell's own code can make a result of its type, and on a failed input that computes nothing.
            Err(error) => {
                let failed = Parts::of(input).with(std::iter::repeat(Tensor::failed(error.clone())));
                Parts { failure: Some(error), ..Parts::of(&self.cell.construct(&failed.build())) }.build()
            }
        }
    }
}

impl<C> std::fmt::Debug for Sharded<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sharded").field("strategy", &self.strategy).finish_non_exhaustive()
    }
}
