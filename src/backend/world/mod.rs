//! The processes that a launcher has started together, and the running of collectives among them.

#[cfg(feature = "mpi")]
mod cores;
#[cfg(feature = "mpi")]
mod direct;
mod journal;
#[cfg(feature = "mpi")]
mod link;
#[cfg(feature = "mpi")]
mod wire;

use super::{Array, Device};
use crate::error::{Result, ensure, error};
use crate::ir::{Collective, Exchange, Op};
use crate::shape::ProcessGroup;
use crate::thread::{Name, Part};
#[cfg(feature = "mpi")]
#[allow(unused_imports, reason = "not every build has a back end that implements them")]
pub(super) use direct::{Communicator, Network};
pub(crate) use journal::Attempt;
use std::cell::Cell;
use std::sync::LazyLock;

/// Where Open MPI, MPICH and Slurm announce the number of ranks. `mpirun` under Slurm sets the last too.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

const MET: Part<Cell<Met>> = Part::new(Name::Collectives);

/// The purposes of the collectives of split layers.
pub(crate) const SUM_OF_PARTS: &str = "the sum of a split layer";
pub(crate) const JOINING_OF_PARTS: &str = "the joining of a split tensor";

/// The numbers of the collectives that this thread has run or recorded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Met {
    pub all: u64,
    pub of_split_layers: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct World {
    pub rank: usize,
    pub size: usize,
    /// Among the ranks of this machine.
    pub local_rank: usize,
    /// A random number that all of several ranks have.
    pub seed: Option<u64>,
    /// Whether every rank has the library for [`direct`] collectives.
    #[cfg(feature = "mpi")]
    all_have_network: bool,
}

impl World {
    pub const ALONE: Self = Self {
        rank: 0,
        size: 1,
        local_rank: 0,
        seed: None,
        #[cfg(feature = "mpi")]
        all_have_network: false,
    };

    /// The first call joins the other ranks, and waits for them.
    pub fn get() -> Result<Self> {
        static WORLD: LazyLock<Result<World>> =
            LazyLock::new(|| match SIZE_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()) {
                None if std::env::var_os("PMIX_RANK").is_some() => World::join(None),
                None | Some(0 | 1) => Ok(World::ALONE),
                size => World::join(size),
            });
        WORLD.clone()
    }

    #[cfg(feature = "mpi")]
    fn join(announced: Option<usize>) -> Result<Self> {
        let world = link::connect()?;
        match announced.filter(|&size| size != world.size) {
            None => Ok(world),
            Some(size) => Err(error!(
                Distributed,
                "the launcher has started {size} ranks, but MPI sees {}; use the `mpirun` of the MPI that the program \
                 was built with, or `srun --mpi=pmix`",
                world.size
            )),
        }
    }

    #[cfg(not(feature = "mpi"))]
    fn join(_: Option<usize>) -> Result<Self> {
        Err(error!(
            Distributed,
            "a launcher has started this program, which lacks MPI; turn on sporecast's feature `mpi`"
        ))
    }
}

impl ProcessGroup {
    /// That of all ranks.
    pub(crate) fn all() -> Result<Self> {
        World::get().map(|world| Self::new(0, 1, world.size))
    }

    /// This process's number within the group, from 0.
    pub fn rank(self) -> usize {
        self.position(World::get().map_or(0, |world| world.rank))
    }
}

/// Gives each of some ranks its bytes, and takes those that it has for this one. Each must name this rank too.
pub(crate) fn swap_bytes(purpose: &'static str, letters: Vec<(usize, Vec<u8>)>) -> Result<Vec<Vec<u8>>> {
    let rank = World::get()?.rank;
    if letters.iter().all(|(peer, _)| *peer == rank) {
        return Ok(letters.into_iter().map(|(_, bytes)| bytes).collect());
    }
    #[cfg(feature = "mpi")]
    return link::post_bytes(purpose, letters)?.wait();
    #[cfg(not(feature = "mpi"))]
    Err(error!(Distributed, "{purpose} needs other ranks, and the program runs alone"))
}

pub(crate) fn count_collective(purpose: &str) {
    let (Met { all, of_split_layers }, is_split) = (MET.get(), [SUM_OF_PARTS, JOINING_OF_PARTS].contains(&purpose));
    MET.set(Met { all: all + 1, of_split_layers: of_split_layers + u64::from(is_split) });
}

pub(crate) fn collectives_met() -> Met {
    MET.get()
}

/// Runs one collective among several ranks.
pub(super) fn communicate(collective: Collective, x: &Array) -> Result<Array> {
    count_collective(collective.purpose);
    if journal::is_pretending() {
        return match collective.exchange {
            Exchange::Gather(ranks) => {
                let one = x.view(&Op::Reshape(Default::default()), x.ty.stacked(1usize.into()))?;
                Ok(x.device().apply(&Op::Broadcast(x.ty.stacked(ranks.into()).shape), &[&one])?.remove(0))
            }
            Exchange::Scatter => x.row(0),
            _ => Ok(x.clone()),
        };
    }
    journal::once(collective, x, || exchange(collective, x))
}

fn members(Collective { group, purpose, .. }: Collective) -> Result<Vec<usize>> {
    let World { rank, size, .. } = World::get()?;
    let members = Vec::from_iter((0..group.size()).map(|position| group.member(rank, position)));
    let fit = members.iter().all(|&member| member < size);
    ensure!(fit, Distributed, "{purpose} needs the ranks {members:?}, but the job has {size}; start it with `mpirun`");
    Ok(members)
}

#[cfg(not(feature = "mpi"))]
fn exchange(collective: Collective, x: &Array) -> Result<Array> {
    members(collective).and_then(|_| x.to(Device::CPU))
}

#[cfg(feature = "mpi")]
fn exchange(collective: Collective, x: &Array) -> Result<Array> {
    use crate::dtype::DType;
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    /// A sum that MPI has begun, or that is on a device's queue.
    enum Pending {
        Host(link::Ticket<Array>),
        Queued(Array),
    }
    const BUCKETS: Part<RefCell<BTreeMap<usize, Pending>>> = Part::new(Name::Buckets);
    let cast = |array: Array, dtype: DType| match array.ty.dtype == dtype {
        true => Ok(array),
        false => array.device().apply(&Op::Cast(dtype), &[&array]).map(|mut results| results.remove(0)),
    };
    // MPI has no half precision, and Open MPI's sums of narrow integers saturate.
    let sent_type = match (collective.exchange, x.ty.dtype) {
        (Exchange::Gather(_) | Exchange::Broadcast(_), dtype) | (_, dtype @ (DType::F64 | DType::U64)) => dtype,
        (_, dtype) if dtype.is_float() => DType::F32,
        _ => DType::I64,
    };
    let post = || {
        let (members, sent) = (members(collective)?, |x| Ok(cast(x, sent_type)?.row_major()?.into_owned()));
        match direct::exchange(collective, &members, x, || sent(x.clone()))? {
            Some(result) => Ok(Pending::Queued(result)),
            None => link::post(collective, members, &x.ty, sent(x.to(Device::CPU)?)?).map(Pending::Host),
        }
    };
    let pending = match collective.exchange {
        Exchange::Begin(bucket) => {
            let pending = post()?;
            BUCKETS.with_borrow_mut(|buckets| buckets.insert(bucket, pending));
            return Ok(x.clone());
        }
        Exchange::End(bucket) => BUCKETS
            .with_borrow_mut(|buckets| buckets.remove(&bucket))
            .ok_or_else(|| error!(Distributed, "the sum of bucket {bucket} has not begun on this thread"))?,
        _ => post()?,
    };
    let result = match pending {
        Pending::Host(ticket) => ticket.wait()?,
        Pending::Queued(result) => result,
    };
    cast(result, x.ty.dtype)?.to(x.device())
}
