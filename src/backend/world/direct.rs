//! Collectives that go from device to device, as work on their queues. The ranks agree on each one through MPI, and take the way
//! through the host wherever any of them cannot do otherwise.

use super::{World, swap_bytes};
use crate::backend::{Array, Device, NETWORK};
use crate::dtype::DType;
use crate::error::{Result, ensure, error, warn};
use crate::ir::{Collective, Exchange, Type};
use parking_lot::Mutex;
use std::collections::BTreeMap;

/// A back end's library for this.
pub(in crate::backend) trait Network: Sync {
    fn is_installed(&self) -> bool;

    fn serves(&self, device: Device) -> bool;

    /// What the members of a new group all [`join`](Self::join) by.
    fn new_name(&self) -> Result<Vec<u8>>;

    /// `place` is this rank's position, and the size of the group. It waits for the others.
    fn join(&self, device: Device, name: &[u8], place: [usize; 2]) -> Result<Box<dyn Communicator>>;
}

pub(in crate::backend) trait Communicator: Send {
    fn device(&self) -> Device;

    /// `x` is row-major, not empty and on its device. The elements of a sum are `f32`, `f64` or 64-bit integers.
    fn queue(&self, exchange: Exchange, x: &Array) -> Result<Array>;
}

/// By their members. One that has failed its trial is `None`.
type Groups = BTreeMap<Vec<usize>, Option<Box<dyn Communicator>>>;

static GROUPS: Mutex<Groups> = Mutex::new(BTreeMap::new());

/// The result, unless the collective has to go through the host. `sent` gives the operand in a type that can be exchanged.
pub(super) fn exchange(
    collective @ Collective { exchange, purpose, .. }: Collective,
    members: &[usize],
    x: &Array,
    sent: impl FnOnce() -> Result<Array>,
) -> Result<Option<Array>> {
    let World { rank, all_have_network, .. } = World::get()?;
    let Some(network) = NETWORK.filter(|_| all_have_network && members.len() > 1) else { return Ok(None) };
    let mut groups = GROUPS.lock();
    let is_served = match groups.get(members) {
        Some(None) => return Ok(None),
        Some(Some(group)) => group.device() == x.device(),
        None => network.serves(x.device()),
    };
    // Whatever can fail comes first, because a rank that has begun waits for all the others.
    let sent = (is_served && x.len() > 0).then(|| x.check_fault().and_then(|()| sent())).transpose()?;
    let tell = |letter: &[u8]| swap_bytes(purpose, members.iter().map(|&peer| (peer, letter.to_vec())).collect());
    let letter = sent.iter().map(|_| format!("{collective:?} {}", x.ty())).collect::<String>().into_bytes();
    // The other way says what the ranks disagree about.
    let (true, Some(sent)) = (tell(&letter)?.iter().all(|other| *other == letter), sent) else { return Ok(None) };
    if !groups.contains_key(members) {
        let position = members.iter().position(|&member| member == rank).unwrap_or_default();
        let name = if position == 0 { network.new_name() } else { Ok(Vec::new()) };
        let first = tell(name.as_deref().unwrap_or_default())?.swap_remove(0);
        let group = name.and_then(|_| {
            ensure!(!first.is_empty(), Distributed, "rank {} cannot start the group", members[0]);
            network.join(x.device(), &first, [position, members.len()])
        });
        let agreed = |outcome: Result<_>| -> Result<Result<Box<dyn Communicator>>> {
            let all_can = tell(&[outcome.is_ok().into()])?.iter().all(|letter| letter == &[1]);
            Ok(outcome.and_then(|group| {
                all_can.then_some(group).ok_or_else(|| error!(Distributed, "another rank has failed"))
            }))
        };
        let group = agreed(agreed(group)?.and_then(|group| try_out(&*group, position, members.len()).map(|()| group)))?;
        let group = group
            .inspect_err(|cause| warn(&format!("the ranks {members:?} exchange tensors through the host: {cause}")));
        groups.insert(members.to_vec(), group.ok());
    }
    groups[members].as_ref().map(|group| group.queue(exchange, &sent)).transpose()
}

/// Checks a sum of numbers that differ between the ranks and between the elements.
fn try_out(group: &dyn Communicator, position: usize, size: usize) -> Result<()> {
    const LEN: usize = 1000;
    let numbers = |factor: usize| Vec::from_iter((1..=LEN).map(|at| (at % 7 * factor) as f32));
    let (ty, sent) = (Type::new(DType::F32, &[LEN.into()]), numbers(position + 1));
    let sum = group.queue(Exchange::Sum, &Array::from_bytes(group.device(), ty, bytemuck::cast_slice(&sent))?)?;
    ensure!(sum.to_vec::<f32>()? == numbers(size * (size + 1) / 2), Distributed, "a trial gave the wrong sum");
    Ok(())
}
