//! One served table: a server's share of its rows, or a worker's cache of them.

use super::cache::{Cache, Place};
use super::{Request, Roles};
use crate::cell::{Gradients, Parameter};
use crate::distributed::{ReduceOp, messages};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ir::Op;
use crate::jit;
use crate::ops::concat;
use crate::optim::Optimizer;
use crate::shape::Shard;
use crate::tensor::{Tensor, apply, operation_with};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;

/// Some rows, with their optimizer.
pub(super) struct Rows {
    table: Parameter,
    pub optimizer: Box<dyn Optimizer>,
    /// The table, and whatever else the optimizer has for each row.
    pub state: Vec<Parameter>,
}

/// Only compiled code writes into a parameter's own memory.
#[jit(compile_once)]
fn put_rows(state: &Vec<Parameter>, at: &Tensor, rows: &Vec<Tensor>) -> Result<()> {
    state.iter().zip(rows).try_for_each(|(whole, rows)| whole.assign(&apply(Op::PutRows, &[&whole.value(), at, rows])?))
}

impl Rows {
    pub fn new(table: Parameter, optimizer: Box<dyn Optimizer>) -> Self {
        let state = optimizer
            .get_parameters()
            .into_iter()
            .filter(|get_parameter| get_parameter.value().shape() == table.value().shape())
            .collect();
        Self { table, optimizer, state }
    }

    fn here(&self, x: &Tensor) -> Tensor {
        x.to(self.table.value().device())
    }

    pub fn values(&self, at: &Tensor) -> Tensor {
        self.table.value().index_select(0, &self.here(at))
    }

    pub fn state(&self, at: &Tensor) -> Vec<Tensor> {
        self.state.iter().map(|parameter| parameter.value().index_select(0, &self.here(at))).collect()
    }

    pub fn write(&self, at: &Tensor, state: &[Tensor]) -> Result<()> {
        if at.numel() == 0 {
            Ok(())
        } else {
            put_rows(&self.state, &self.here(at), &state.iter().map(|rows| self.here(rows)).collect())
        }
    }

    /// It counts as a step even without rows.
    pub fn step(&self, at: Tensor, gradients: Tensor) -> Result<()> {
        self.optimizer.step(&Gradients::of_rows(&self.table, self.here(&at), self.here(&gradients))?)
    }
}

pub(super) struct Table {
    roles: Roles,
    number: usize,
    /// The rows of each server.
    shares: Vec<Range<i64>>,
    pub rows: Rows,
    worker: Mutex<Worker>,
}

struct Worker {
    cache: Cache,
    pulled: Option<Pulled>,
}

/// The rows of the latest pull: first all that any worker has from the cache, and then this one's others.
struct Pulled {
    slots: Vec<i64>,
    others: Vec<i64>,
    /// The position among those of each id that was asked for.
    positions: Tensor,
}

fn indices(numbers: impl IntoIterator<Item = i64>) -> Tensor {
    let numbers = Vec::from_iter(numbers);
    Tensor::from_slice(&numbers, [numbers.len()])
}

impl Table {
    pub fn new(
        roles: Roles,
        number: usize,
        whole: &Parameter,
        capacity: usize,
        rows: impl FnOnce(Parameter) -> Rows,
    ) -> Result<Self> {
        let (value, first) = (whole.value(), roles.workers.size());
        let share = |rank| {
            Shard::new(value.shape().to_vec(), 0, roles.servers, rank)
                .map(|shard| shard.range.start as i64..shard.range.end as i64)
        };
        let shares = (first..first + roles.servers.size()).map(share).collect::<Result<_>>()?;
        let capacity = capacity.min(value.dim(0).try_get()?);
        let parameter = match roles.is_server() {
            true => whole.shard_among(roles.servers, 0),
            false => {
                Parameter::new(Tensor::zeros((capacity.max(1), value.dim(1))).cast(value.dtype()).to(value.device()))
            }
        };
        parameter.value().check()?;
        Ok(Self {
            roles,
            number,
            shares,
            rows: rows(parameter),
            worker: Mutex::new(Worker { cache: Cache::new(capacity), pulled: None }),
        })
    }

    /// Where a server's ids are among ascending ones, and those as its own rows.
    fn of_server(&self, ids: &[i64], server: usize) -> (Range<usize>, Tensor) {
        let share = &self.shares[server];
        let [start, end] = [share.start, share.end].map(|bound| ids.partition_point(|&id| id < bound));
        (start..end, indices(ids[start..end].iter().map(|id| id - share.start)))
    }

    /// Gives the servers the rows that leave the cache, takes those that come, and gives the values of ascending `others`.
    fn trade(&self, [mut evicted, admitted]: [Vec<Place>; 2], others: &[i64]) -> Result<Tensor> {
        evicted.retain(|_| self.roles.rank == 0);
        evicted.sort_unstable();
        let [(evicted, freed), (admitted, filled)] =
            [evicted, admitted].map(|places| places.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
        let replies = self.roles.ask(Request::Pull, self.number, |server| {
            let (leaving, at) = self.of_server(&evicted, server);
            let wanted = vec![self.of_server(others, server).1, self.of_server(&admitted, server).1, at];
            Ok([wanted, self.rows.state(&indices(freed[leaving].iter().copied()))].concat())
        })?;
        let joined = |at: usize| concat(&Vec::from_iter(replies.iter().map(|reply| &reply[at])), 0);
        self.rows.write(&indices(filled), &Vec::from_iter((1..=self.rows.state.len()).map(joined)))?;
        Ok(self.rows.here(&joined(0)))
    }

    pub fn flush(&self) -> Result<()> {
        let mut worker = self.worker.lock();
        worker.pulled = None;
        self.trade([worker.cache.clear(), Vec::new()], &[]).map(drop)
    }
}

/// A worker's way to a table on the [`ParameterServers`](super::ParameterServers). All workers must pull and push together.
#[derive(Clone)]
pub struct ServedTable(pub(super) Arc<Table>);

fn ascending(mut ids: Vec<i64>) -> Vec<i64> {
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl ServedTable {
    /// The rows at these integers, as an [`Embedding`](crate::nn::Embedding) gives them. Call it outside `#[jit]`.
    ///
    /// # Errors
    /// If an id is out of range, or the ranks do not keep in step.
    #[track_caller]
    pub fn pull(&self, ids: &Tensor) -> Result<Tensor> {
        let Table { roles, shares, rows, worker, .. } = &*self.0;
        operation_with("ServedTable::pull", &[ids], || {
            ensure!(!roles.is_server(), Value, "this rank is a server; let it `serve`");
            let (asked, len) = (crate::ops::positions(ids)?.to_vec::<i64>()?, shares[shares.len() - 1].end);
            if let Some(id) = asked.iter().find(|&id| !(0..len).contains(id)) {
                return Err(error!(Index, "index {id} is out of range for a table of {len} rows"));
            }
            let (numbers, worker, mut all) = (ascending(asked.clone()), &mut *worker.lock(), Vec::new());
            if worker.cache.capacity() > 0 {
                let letters =
                    (0..roles.workers.size()).map(|rank| (rank, vec![indices(numbers.iter().copied())])).collect();
                all = ascending(concat(&messages::swap("the ids of a pull", letters)?.concat(), 0).to_vec()?);
            }
            let changes = worker.cache.admit(&all);
            let (cached, slots): (Vec<_>, Vec<_>) =
                all.iter().filter_map(|&id| Some((id, worker.cache.slot(id)?))).unzip();
            let others = Vec::from_iter(numbers.into_iter().filter(|&id| worker.cache.slot(id).is_none()));
            let fetched = self.0.trade(changes, &others)?;
            let position = |id| {
                cached.binary_search(id).unwrap_or_else(|_| cached.len() + others.partition_point(|other| other < id))
            };
            let positions = rows.here(&indices(asked.iter().map(|id| position(id) as i64)).reshape(ids.shape()));
            let vectors =
                concat(&[rows.values(&indices(slots.iter().copied())), fetched], 0).index_select(0, &positions);
            worker.pulled = Some(Pulled { slots, others, positions });
            vectors.into_checked()
        })
    }

    /// Takes the optimizer's step with the sum of the workers' gradients for the result of the latest [`pull`](Self::pull).
    ///
    /// # Errors
    /// If there has been no pull since the last push, the gradient has another shape, or the ranks do not keep in step.
    #[track_caller]
    pub fn push(&self, gradient: &Tensor) -> Result<()> {
        let Table { roles, number, rows, worker, .. } = &*self.0;
        operation_with("ServedTable::push", &[gradient], || {
            let mut worker = worker.lock();
            let Pulled { slots, others, positions } =
                worker.pulled.as_ref().ok_or_else(|| error!(Value, "pull some rows first"))?;
            let wanted = [positions.shape().to_vec(), vec![rows.table.value().dim(1).try_get()?]].concat();
            ensure!(
                gradient.shape().to_vec() == wanted,
                Shape,
                "the rows had the shape {wanted:?}, not {}",
                gradient.shape()
            );
            let dtype = if rows.table.value().dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let terms =
                rows.here(&gradient.stop_gradient().cast(dtype).reshape((positions.numel(), wanted[wanted.len() - 1])));
            let sums = terms.zeros_shaped((slots.len() + others.len(), terms.dim(1)));
            let sums = sums.index_add(0, &positions.reshape([positions.numel()]), &terms);
            roles.ask(Request::Push, *number, |server| {
                let (span, at) = self.0.of_server(others, server);
                Ok(vec![at, sums.narrow(0, slots.len() + span.start, span.len())])
            })?;
            rows.step(
                indices(slots.iter().copied()),
                roles.workers.all_reduce(&sums.narrow(0, 0, slots.len()), ReduceOp::Sum),
            )?;
            worker.pulled = None;
            Ok(())
        })
    }
}

impl std::fmt::Debug for ServedTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ServedTable").field("shares", &self.0.shares).finish_non_exhaustive()
    }
}
