//! Runs one cell on a mesh of ranks. Its whole graph is [traced](trace), each node says how it can be [cut](cuts), a
//! [strategy] picks among those, and the [plan] that follows is [run] with the collectives between its layouts.

mod cost;
mod cuts;
mod files;
mod plan;
mod run;
mod search;
mod sharded;
mod strategy;
mod trace;

pub use cost::{Cluster, Estimate};
pub use files::split_graph;
pub use sharded::Sharded;
pub use strategy::Strategy;
pub use trace::shard;
