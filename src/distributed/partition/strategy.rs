//! Which inputs and parameters are split along which axes of a mesh.

use super::cost::{Cluster, CostModel, Estimate};
use super::cuts::shape;
use super::plan::{Pin, Placement, Plan};
use super::search::search;
use super::trace::Traced;
use crate::cell::{Argument, Output};
use crate::distributed::Mesh;
use crate::error::{Error, Result, ensure, error};
use crate::nn::Construct;
use crate::tensor::operation_with;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::Path;

const VERSION: u32 = 1;

/// How a [`Sharded`](super::Sharded) cell is spread over a mesh: a few splits, from which all other layouts follow.
///
/// A split also splits whatever shares its axis. So splitting the outputs of one `Dense` splits its bias, its activation, and the
/// inputs of the next layer, whose partial results are then summed. Where an operation could follow two splits along one axis of the
/// mesh, it follows that of an input, then that of a [`shard`](super::shard) in the code, and then the earlier.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Strategy {
    version: u32,
    pub(super) mesh: Mesh,
    splits: Vec<Split>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Split {
    name: String,
    axis: usize,
    along: String,
    propagates: bool,
}

/// Whether a name fits a pattern, in which `*` stands for any text.
fn fits(name: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return name == pattern };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    between.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
}

impl Strategy {
    /// Nothing is split yet, so every rank computes everything.
    pub fn new(mesh: &Mesh) -> Self {
        Self { version: VERSION, mesh: mesh.clone(), splits: Vec::new() }
    }

    /// Splits an `axis` of the parameters or the inputs of this name `along` an axis of the mesh. A `*` stands for any text. The inputs
    /// are `input`, or `input.0` and so on.
    #[doc(alias = "semi_auto_parallel", alias = "sharding_propagation")]
    pub fn shard(mut self, name: &str, axis: usize, along: &str) -> Self {
        self.splits.push(Split { name: name.into(), axis, along: along.into(), propagates: true });
        self
    }

    /// As [`shard`](Self::shard), for memory alone: the parameters are kept in parts, and gathered for each call.
    #[doc(alias = "FSDP")]
    pub fn shard_storage(mut self, name: &str, axis: usize, along: &str) -> Self {
        self.splits.push(Split { name: name.into(), axis, along: along.into(), propagates: false });
        self
    }

    /// The strategy for which the [estimate](Self::estimate) of a step on inputs like `example` is shortest, among those that fit
    /// the memory. It needs no ranks and computes no weight. The search is greedy, but never worse than data parallelism.
    ///
    /// # Errors
    /// As for [`estimate`](Self::estimate), or if it finds none that fits.
    #[doc(alias = "auto_parallel")]
    #[track_caller]
    pub fn search<In: Argument + Output + 'static, Out: Output>(
        mesh: &Mesh,
        cell: &impl Construct<In, Out>,
        example: &In,
        cluster: &Cluster,
    ) -> Result<Self> {
        operation_with("Strategy::search", &[], || Self::search_graph(mesh, Traced::new(cell, example)?, cluster))
    }

    fn search_graph(mesh: &Mesh, traced: Traced, cluster: &Cluster) -> Result<Self> {
        check(mesh, cluster)?;
        let mut plan = Plan::new(traced, mesh);
        let hints = Self::new(mesh).pins(&plan)?;
        let pins = search(&mut plan, cluster, &hints);
        let split = |&Pin { node, axis, along, propagates }: &Pin| Split {
            name: plan.traced.name(node).into(),
            axis,
            along: mesh.axes()[along].0.clone(),
            propagates,
        };
        let mut found = Self { splits: pins.iter().map(split).collect(), ..Self::new(mesh) };
        // A pin that its own parameter cannot take still has its effect on the others, but a strategy would be refused for it.
        plan.choose_all(&found.pins(&plan)?);
        let mut are_held = pins.iter().map(|pin| is_held(&plan, pin));
        found.splits.retain(|_| are_held.next() == Some(true));
        plan.choose_all(&found.pins(&plan)?);
        let (needed, memory) = (CostModel::new(&plan, cluster).total(&plan).memory(), cluster.memory);
        ensure!(
            needed <= memory,
            Memory,
            "the best strategy needs {needed:.3e} bytes on each rank, which has {memory:.3e}"
        );
        Ok(found)
    }

    /// What a training step on inputs like `example` would cost each rank.
    ///
    /// # Errors
    /// If the cell fails or is not one graph of known sizes; a name fits nothing; the ranks do not divide an axis; or a figure of the
    /// cluster is not positive.
    #[track_caller]
    pub fn estimate<In: Argument + Output + 'static, Out: Output>(
        &self,
        cell: &impl Construct<In, Out>,
        example: &In,
        cluster: &Cluster,
    ) -> Result<Estimate> {
        operation_with("Strategy::estimate", &[], || {
            check(&self.mesh, cluster)?;
            let plan = self.plan(Traced::new(cell, example)?)?;
            Ok(CostModel::new(&plan, cluster).total(&plan))
        })
    }

    /// Writes it as JSON.
    ///
    /// # Errors
    /// If the file cannot be written. An earlier one then stays.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        operation_with("Strategy::save", &[], || {
            let text = serde_json::to_vec_pretty(self).map_err(Error::other)?;
            crate::io::replace(path, &text)
                .map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
        })
    }

    /// Reads what [`save`](Self::save) has written.
    ///
    /// # Errors
    /// If the file cannot be read or holds no strategy.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, shown) = (path.as_ref(), path.as_ref().display());
        operation_with("Strategy::load", &[], || {
            let text =
                std::fs::read_to_string(path).map_err(|cause| Error::io(format_args!("cannot read {shown}"), cause))?;
            let strategy: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|cause| error!(Format, "{shown} is not a strategy: {cause}"))?;
            let version = strategy.version;
            ensure!(version == VERSION, Format, "{shown} has format version {version}; update sporecast to read it");
            Ok(strategy)
        })
    }

    /// Those of the splits and of the cell's own hints, the first to be followed first.
    pub(super) fn pins(&self, plan: &Plan) -> Result<Vec<Pin>> {
        let (traced, mut pins) = (&plan.traced, Vec::new());
        for hint in &traced.hints {
            let (node, axis, along) = (hint.value.node, hint.axis, self.mesh.position(&hint.along)?);
            pins.extend((axis < plan.dimensions[node].len()).then_some(Pin { node, axis, along, propagates: true }));
        }
        for &Split { ref name, axis, ref along, propagates } in &self.splits {
            let (along, before) = (self.mesh.position(along)?, pins.len());
            for node in traced.named().filter(|&node| fits(traced.name(node), name)) {
                let ty = &traced.graph.nodes[node].types[0];
                ensure!(axis < ty.rank(), Shape, "`{}` is {ty}, which has no axis {axis}", traced.name(node));
                pins.push(Pin { node, axis, along, propagates });
            }
            ensure!(
                pins.len() > before,
                Value,
                "no parameter is named {name:?}, and the inputs are {:?}",
                traced.inputs
            );
        }
        pins.sort_by_key(|pin| pin.node >= traced.inputs.len());
        Ok(pins)
    }

    /// Refuses what it cannot do for a parameter. An input that the ranks do not divide stays whole.
    pub(super) fn plan(&self, traced: Traced) -> Result<Plan> {
        let mut plan = Plan::new(traced, &self.mesh);
        let pins = self.pins(&plan)?;
        plan.choose_all(&pins);
        let Some(&Pin { node, axis, along, .. }) = pins.iter().find(|pin| !is_held(&plan, pin)) else {
            return Ok(plan);
        };
        let (name, shape, (along, ranks)) =
            (plan.traced.name(node), shape(&plan.traced.graph.nodes[node].types[0]), &self.mesh.axes()[along]);
        Err(error!(
            Shape,
            "axis {axis} of `{name}`, which is {shape:?}, cannot be split along {along:?}: its {ranks} ranks must divide that axis, \
             and split no other"
        ))
    }
}

/// Whether a pin of a parameter has had its way.
fn is_held(plan: &Plan, &Pin { node, axis, along, .. }: &Pin) -> bool {
    plan.traced.parameter(node).is_none()
        || plan.mesh.axes()[along].1 == 1
        || plan.of_results(node)[along] == Placement::Split(axis)
}

fn check(mesh: &Mesh, cluster: &Cluster) -> Result<()> {
    ensure!(cluster.is_valid(), Value, "a cluster's speeds and memory must be positive, and its latency finite");
    cluster.links.iter().map(|link| &link.0).chain(&cluster.reserved).try_for_each(|axis| mesh.position(axis).map(drop))
}

/// The mesh, and a line for each split.
impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mesh {}", self.mesh)?;
        self.splits.iter().try_for_each(|Split { name, axis, along, propagates }| {
            write!(f, "\n{name:?}: axis {axis} along {along:?}{}", if *propagates { "" } else { ", storage only" })
        })
    }
}
