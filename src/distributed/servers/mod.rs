//! Ranks that hold large tables, and update the rows that the workers have used.
//!
//! Rows are split among the servers in order. In each round, every worker sends every server one request and gets one reply.

mod cache;
mod table;

pub use table::ServedTable;

use super::messages;
use crate::backend::world::World;
use crate::cell::{Argument, Cell, Parameter, ParameterTuple, Walk};
use crate::error::{Result, ensure, error};
use crate::ops::concat;
use crate::optim::Optimizer;
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};
use std::sync::Arc;
use table::{Rows, Table};

const REQUEST: &str = "a request to the parameter servers";
const REPLY: &str = "the reply of the parameter servers";

#[derive(Clone, Copy)]
enum Request {
    /// Takes rows with their state, and then gives some with their state and some without.
    Pull,
    /// Takes rows of the gradient, and steps.
    Push,
    Release,
}

/// Makes the job's last ranks servers, and the others workers. Every rank makes the same one and adds the same tables. Then the servers
/// [`serve`](Self::serve), and the workers use the [tables](ServedTable) in step with one another.
///
/// As a cell it has the tables and their optimizers, for [`Checkpoints`](super::Checkpoints).
#[doc(alias = "set_param_ps", alias = "set_ps_context")]
pub struct ParameterServers {
    roles: Roles,
    tables: Vec<(String, Arc<Table>)>,
}

#[derive(Clone, Copy)]
struct Roles {
    workers: ProcessGroup,
    servers: ProcessGroup,
    rank: usize,
}

impl Roles {
    fn is_server(self) -> bool {
        self.rank >= self.workers.size()
    }

    /// A worker's round. `tensors` gives those for each server.
    fn ask(
        self,
        request: Request,
        table: usize,
        tensors: impl Fn(usize) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Vec<Tensor>>> {
        ensure!(!self.is_server(), Value, "this rank is a server; let it `serve`");
        let (head, first) = (Tensor::from_slice(&[request as i64, table as i64], [2]), self.workers.size());
        let message = |server: usize| Ok((first + server, [vec![head.clone()], tensors(server)?].concat()));
        messages::swap(REQUEST, (0..self.servers.size()).map(message).collect::<Result<_>>()?)?;
        messages::swap(REPLY, (0..self.servers.size()).map(|server| (first + server, Vec::new())).collect())
    }
}

impl ParameterServers {
    /// With so many servers.
    ///
    /// # Errors
    /// Unless that leaves at least one server and one worker.
    #[track_caller]
    pub fn new(servers: usize) -> Result<Self> {
        operation_with("ParameterServers::new", &[], || {
            let World { rank, size, .. } = World::get()?;
            let counts = ProcessGroup::all()?.gather_number("the start of the parameter servers", servers as u64)?;
            ensure!(
                counts.iter().all(|&count| count == counts[0]),
                Distributed,
                "the ranks want different numbers of servers: {counts:?}"
            );
            ensure!(
                (1..size).contains(&servers),
                Value,
                "a job of {size} ranks cannot have {servers} servers and a worker"
            );
            let (workers, servers) =
                (ProcessGroup::new(0, 1, size - servers), ProcessGroup::new(size - servers, 1, servers));
            Ok(Self { roles: Roles { workers, servers, rank }, tables: Vec::new() })
        })
    }

    /// Whether this rank is one.
    pub fn is_server(&self) -> bool {
        self.roles.is_server()
    }

    /// The workers, for [`DataParallel::among`](super::DataParallel::among).
    pub fn workers(&self) -> ProcessGroup {
        self.roles.workers
    }

    /// Moves a matrix to the servers, which compute or read only their own rows of it, and uses it up. `optimizer` makes what updates
    /// it, by sparse rows. The workers keep the `cached_rows` that they have used last, and update those themselves.
    ///
    /// # Errors
    /// If it is no matrix of floats or has fewer rows than there are servers, its name is taken, or the ranks differ in it.
    #[doc(alias = "cache_enable", alias = "cache_shape")]
    #[track_caller]
    pub fn add<O: Optimizer + 'static>(
        &mut self,
        name: &str,
        table: &Parameter,
        cached_rows: usize,
        optimizer: impl FnOnce(ParameterTuple) -> O,
    ) -> Result<ServedTable> {
        operation_with("ParameterServers::add", &[], || {
            let ty = table.value().ty()?.into_owned();
            super::synchronize::compare(
                ProcessGroup::all()?,
                "tables",
                &vec![format!("`{name}`, {ty} with {cached_rows} cached rows")],
            )?;
            let is_plain =
                ty.rank() == 2 && ty.dtype.is_float() && !ty.dtype.is_quantized() && table.layout().is_none();
            ensure!(is_plain, Value, "a served table must be a whole matrix of floats, not {ty}");
            ensure!(self.tables.iter().all(|(other, _)| other != name), Value, "two tables are named `{name}`");
            let rows = |parameter: Parameter| {
                parameter.set_sparse_grad(true);
                Rows::new(
                    parameter.clone(),
                    Box::new(optimizer(ParameterTuple::unchecked([("table".into(), parameter)]))),
                )
            };
            let served = Arc::new(Table::new(self.roles, self.tables.len(), table, cached_rows, rows)?);
            table.retire(ty.dtype, "this parameter is on the servers; use its `ServedTable`")?;
            self.tables.push((name.into(), served.clone()));
            Ok(ServedTable(served))
        })
    }

    /// On a server, answers the workers until they [release](Self::release) it.
    ///
    /// # Errors
    /// If this rank is a worker, or the workers fail or do not keep in step.
    #[track_caller]
    pub fn serve(&self) -> Result<()> {
        operation_with("ParameterServers::serve", &[], || {
            ensure!(self.is_server(), Value, "this rank is a worker, and cannot serve");
            let workers = || 0..self.roles.workers.size();
            loop {
                let requests = messages::swap(REQUEST, workers().map(|worker| (worker, Vec::new())).collect())?;
                let heads = requests.iter().map(|request| request[0].to_vec::<i64>()).collect::<Result<Vec<_>>>()?;
                ensure!(
                    heads.iter().all(|head| *head == heads[0]),
                    Distributed,
                    "the workers must pull and push the same tables in the same order"
                );
                let rows = || {
                    self.tables
                        .get(heads[0][1] as usize)
                        .map(|(_, table)| &table.rows)
                        .ok_or_else(|| error!(Value, "there is no such table"))
                };
                let replies = match [Request::Pull, Request::Push, Request::Release][heads[0][0] as usize] {
                    Request::Pull => {
                        let rows = rows()?;
                        // The workers' caches are alike, so the first one's rows stand for all.
                        rows.write(&requests[0][3], &requests[0][4..])?;
                        Vec::from_iter(
                            requests
                                .iter()
                                .map(|request| [vec![rows.values(&request[1])], rows.state(&request[2])].concat()),
                        )
                    }
                    Request::Push => {
                        let [ids, gradients] =
                            [1, 2].map(|at| concat(&Vec::from_iter(requests.iter().map(|request| &request[at])), 0));
                        rows()?.step(ids, gradients).map(|()| vec![Vec::new(); requests.len()])?
                    }
                    Request::Release => {
                        return messages::swap(REPLY, workers().map(|worker| (worker, Vec::new())).collect()).map(drop);
                    }
                };
                messages::swap(REPLY, workers().zip(replies).collect())?;
            }
        })
    }

    /// On the workers, gives the cached rows back and ends the servers' [`serve`](Self::serve). All ranks can then save a checkpoint
    /// together, and go on.
    ///
    /// # Errors
    /// If this rank is a server, or the ranks do not keep in step.
    #[track_caller]
    pub fn release(&self) -> Result<()> {
        operation_with("ParameterServers::release", &[], || {
            self.tables.iter().try_for_each(|(_, table)| table.flush())?;
            self.roles.ask(Request::Release, 0, |_| Ok(Vec::new())).map(drop)
        })
    }
}

/// A worker has only the counters of each table's optimizer, which are those of the servers.
impl Argument for ParameterServers {
    fn walk(&self, walk: &mut Walk<'_>) {
        walk.own_cell(self);
        for (name, table) in &self.tables {
            let all = table.rows.optimizer.get_parameters();
            let kept = all
                .names()
                .iter()
                .zip(&all)
                .filter(|(_, parameter)| self.is_server() || !table.rows.state.contains(parameter));
            kept.for_each(|(text, parameter)| walk.field(format_args!("{name}.{text}"), parameter));
        }
    }
}

impl Cell for ParameterServers {}

impl std::fmt::Debug for ParameterServers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParameterServers").field("is_server", &self.is_server()).finish_non_exhaustive()
    }
}
