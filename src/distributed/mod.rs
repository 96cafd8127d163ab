#![doc = include_str!("../../docs/distributed.md")]

mod checkpoints;
mod collectives;
mod data_parallel;
mod devices;
mod layers;
mod mesh;
mod messages;
mod partition;
mod pipeline;
mod servers;
mod synchronize;

pub use crate::shape::{ProcessGroup, Shard};
pub use checkpoints::Checkpoints;
pub use collectives::{ReduceOp, all_gather, all_gather_uneven, all_reduce, broadcast, reduce_scatter};
pub use data_parallel::DataParallel;
pub(crate) use data_parallel::{check_whole, in_step};
pub use devices::all_reduce_devices;
pub use mesh::Mesh;
pub use partition::{Cluster, Estimate, Sharded, Strategy, shard, split_graph};
pub use pipeline::Pipeline;
pub use servers::{ParameterServers, ServedTable};
pub(crate) use synchronize::start;
pub use synchronize::synchronize;

use crate::backend::world::World;
use crate::cell::Cell;
use crate::error::Result;
use crate::tensor::operation_with;

/// Joins the processes that the launcher has started, and waits for them. Without a launcher the program is a world of
/// one. Call it first in `main`; later calls do nothing.
///
/// The ranks of a machine share out its cores. Unless [`set_seed`](crate::set_seed) is called, all get one random seed.
///
/// # Errors
/// If there is a launcher, but the feature `mpi` is off or the launcher belongs to another MPI.
#[track_caller]
pub fn init() -> Result<()> {
    operation_with("distributed::init", &[], World::get)
        .map(|world| world.seed.into_iter().for_each(crate::ops::suggest_seed))
}

/// If [`init`] fails, so does every collective.
fn world() -> World {
    World::get().unwrap_or(World::ALONE)
}

/// This process's number, from 0.
#[doc(alias = "get_rank")]
pub fn rank() -> usize {
    world().rank
}

/// The number of processes.
#[doc(alias = "get_group_size", alias = "world_size")]
pub fn size() -> usize {
    world().size
}

/// This process's number among those of its machine, by which to choose a GPU.
pub fn local_rank() -> usize {
    world().local_rank
}

/// Waits until every rank has come here.
///
/// # Errors
/// If one has ended, is at another collective, or takes longer than `SPORECAST_TIMEOUT`.
#[track_caller]
pub fn barrier() -> Result<()> {
    operation_with("barrier", &[], || ProcessGroup::all()?.gather_number("barrier", 0).map(drop))
}

/// The name and the layout of each split parameter of a cell or an optimizer.
pub fn layouts(cell: &(impl Cell + ?Sized)) -> Vec<(String, Shard)> {
    cell.parameters_and_names()
        .into_iter()
        .filter_map(|(name, parameter)| Some((name, parameter.layout()?.clone())))
        .collect()
}
