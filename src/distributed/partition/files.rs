//! A graph as one file for each rank.

use super::sharded::Sharded;
use super::strategy::Strategy;
use super::trace::Traced;
use crate::cell::{Argument, Cell, Walk};
use crate::error::{Result, ensure};
use crate::io::{self, GraphCell};
use crate::jit::{Dispatch, Site};
use crate::nn::Construct;
use crate::tensor::{Tensor, operation_with};
use std::path::{Path, PathBuf};

/// Writes a graph as one file for each rank of the strategy's mesh, with that rank's weights and the collectives, and gives their
/// paths: `FOLDER/rank-0.sporecast` and so on. It needs no other ranks. In a job, each [loads](io::load) its own file, and all run it on
/// the same inputs, which have the shapes of `example`. The strategy calls them `input.0` and so on.
///
/// # Errors
/// As for [`Strategy::estimate`] and [`io::export`].
#[doc(alias = "SplitMindIR")]
#[track_caller]
pub fn split_graph(
    graph: &GraphCell,
    example: &[Tensor],
    strategy: &Strategy,
    folder: impl AsRef<Path>,
) -> Result<Vec<PathBuf>> {
    operation_with("split_graph", &[], || {
        ensure!(!example.is_empty(), Value, "the graph must have an input");
        let whole = || Several { graph: graph.clone() };
        let (example, size) = (example.to_vec(), strategy.mesh.size());
        let plan = strategy.plan(Traced::new(&whole(), &example)?)?;
        let options = io::Options::new()
            .input_names(graph.inputs().iter().map(|input| &input.name))
            .output_names(graph.outputs());
        let write = |rank: usize| {
            let path = folder.as_ref().join(format!("rank-{rank}.sporecast"));
            let part = Sharded::of_rank(whole(), &plan, strategy, rank)?;
            io::export_with(&part, &example, &path, &options.clone().for_rank([rank, size])).map(|()| path)
        };
        (0..size).map(write).collect()
    })
}

/// A graph as a cell of any number of inputs and outputs.
struct Several {
    graph: GraphCell,
}

impl Argument for Several {
    fn walk(&self, walk: &mut Walk<'_>) {
        self.graph.walk(walk);
    }
}

impl Cell for Several {}

impl Dispatch for Several {
    fn jit_site(&self) -> Option<&'static Site> {
        None
    }
}

impl Construct<Vec<Tensor>, Vec<Tensor>> for Several {
    fn construct(&self, inputs: &Vec<Tensor>) -> Vec<Tensor> {
        self.graph.run(inputs).unwrap_or_else(|error| vec![Tensor::failed(error)])
    }
}
