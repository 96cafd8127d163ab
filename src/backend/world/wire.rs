//! The calls of MPI. Before each collective the ranks compare headers, because MPI itself would hang, abort or mix up
//! elements if they did not mean the same one.

use super::{Array, World};
use crate::backend::{NETWORK, cpu};
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Collective, Exchange, Type};
use crate::shape::ProcessGroup;
use mpi::collective::SystemOperation;
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Equivalence, Group, Root, Source};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The threads that wait for a collective. While there is none, kernels need the cores.
pub(super) static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// A wait that takes longer than this is for another rank's computing, and not worth a core.
const SPIN: Duration = Duration::from_millis(20);
/// While a thread waits, and while kernels run.
const NAPS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(1)];
/// MPI moves data only while it is being called, and a little each time.
const TESTS_BETWEEN_NAPS: usize = 16;

/// Of one call, among all ranks. MPI's counts are 32-bit, and so are the offsets and numbers of bytes that it derives
/// from them, so a longer collective goes in pieces.
const MAX_ELEMENTS: usize = 1 << 24;

const HEADER_BYTES: usize = 128;
const CHECKSUM_BYTES: usize = 4;

/// A checksum of what a rank is doing, and as much of that in words as fits.
pub(super) struct Header([u8; HEADER_BYTES]);

impl Header {
    fn new(words: &str, exchange: Option<(Exchange, ProcessGroup)>) -> Self {
        let (mut bytes, checksum) = ([b' '; HEADER_BYTES], crc32fast::hash(format!("{words}{exchange:?}").as_bytes()));
        bytes
            .iter_mut()
            .zip(checksum.to_le_bytes().into_iter().chain(words.bytes()))
            .for_each(|(byte, new)| *byte = new);
        Self(bytes)
    }

    pub fn of(Collective { exchange, group, purpose }: Collective, ty: &Type) -> Self {
        let root = if let Exchange::Broadcast(root) = exchange { format!(" from rank {root}") } else { String::new() };
        Self::new(&format!("is at {purpose}{root}, with {ty}"), Some((exchange, group)))
    }

    pub fn of_bytes(purpose: &str) -> Self {
        Self::new(&format!("is at {purpose}"), None)
    }

    pub fn of_the_end() -> Self {
        Self::new("has ended", None)
    }
}

/// Communicators of our own, so that a program's other uses of MPI never meet ours. They are not freed, because such a
/// program may have finalised MPI by then.
pub(super) struct Wire {
    all: Channel,
    /// By their ranks.
    groups: HashMap<Vec<usize>, Channel>,
}

pub(super) struct Channel(ManuallyDrop<SimpleCommunicator>);

impl Wire {
    pub fn open() -> (Self, World) {
        let all = SimpleCommunicator::world().duplicate();
        let (machine, mut seed) = (all.split_shared(all.rank()), RandomState::new().hash_one(0));
        all.process_at_rank(0).broadcast_into(&mut seed);
        cpu::limit_threads(super::cores::share(&machine));
        let (has_network, mut all_have) = (u8::from(NETWORK.is_some_and(|network| network.is_installed())), 0);
        all.all_reduce_into(&has_network, &mut all_have, SystemOperation::min());
        let [rank, size, local_rank] = [all.rank(), all.size(), machine.rank()].map(|number| number as usize);
        let wire = Self { all: Channel(ManuallyDrop::new(all)), groups: HashMap::new() };
        (wire, World { rank, size, local_rank, seed: Some(seed), all_have_network: all_have == 1 })
    }

    /// Headers go from rank to rank in order, whatever group they are for. So two ranks that wait for each other in
    /// different groups find that out too, and whoever finds a difference tells every rank.
    pub fn agree(&self, peers: &[usize], Header(bytes): &Header) -> Result<()> {
        let (all, mut others) = (&*self.all.0, vec![vec![0; HEADER_BYTES]; peers.len()]);
        self.swap(peers, &vec![&bytes[..]; peers.len()], &mut others);
        let Some((rank, other)) = peers.iter().zip(&others).find(|(_, other)| *other != bytes) else { return Ok(()) };
        let Header(failure) = Header::new("has lost step with the others", None);
        (0..all.size())
            .filter(|&rank| rank != all.rank())
            .for_each(|rank| all.process_at_rank(rank).send(&failure[..]));
        let [text, other] =
            [&bytes[..], other].map(|header| String::from_utf8_lossy(header[CHECKSUM_BYTES..].trim_ascii_end()));
        let group = if text == other { " in another group" } else { "" };
        Err(error!(
            Distributed,
            "rank {} {text}, but rank {rank} {other}{group}; every rank must come to the same collectives, in the same order \
             and with the same types",
            all.rank()
        ))
    }

    /// Each peer gets its bytes, and fills a buffer that is as long as its own.
    fn swap(&self, peers: &[usize], sent: &[&[u8]], received: &mut [Vec<u8>]) {
        scope(|scope| {
            let mut requests = Vec::new();
            for ((&peer, sent), received) in peers.iter().zip(sent).zip(received) {
                let peer = self.all.0.process_at_rank(peer as i32);
                requests
                    .extend(received.chunks_mut(MAX_ELEMENTS).map(|piece| peer.immediate_receive_into(scope, piece)));
                requests.extend(sent.chunks(MAX_ELEMENTS).map(|piece| peer.immediate_send(scope, piece)));
            }
            requests.into_iter().for_each(finish);
        });
    }

    /// What each peer has for this rank, of any length.
    pub fn swap_bytes(&self, peers: &[usize], letters: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let lens = Vec::from_iter(letters.iter().map(|letter| (letter.len() as u64).to_ne_bytes()));
        let mut received = vec![vec![0; size_of::<u64>()]; peers.len()];
        self.swap(peers, &Vec::from_iter(lens.iter().map(|len| &len[..])), &mut received);
        received.iter_mut().for_each(|item| *item = vec![0; bytemuck::pod_read_unaligned::<u64>(item) as usize]);
        self.swap(peers, &Vec::from_iter(letters.iter().map(Vec::as_slice)), &mut received);
        received
    }

    /// Only the members take part in making a group's communicator, and they have just agreed to be here.
    pub fn among(&mut self, members: Vec<usize>) -> &Channel {
        if members.len() == self.all.0.size() as usize {
            return &self.all;
        }
        self.groups.entry(members).or_insert_with_key(|members| {
            let group = self.all.0.group().include(&Vec::from_iter(members.iter().map(|&rank| rank as i32)));
            Channel(ManuallyDrop::new(self.all.0.split_by_subgroup_with_tag(&group, 1).expect("this rank is a member")))
        })
    }
}

impl Channel {
    /// The elements of a sum are `f32`, `f64` or 64-bit integers.
    pub fn transfer(&self, exchange: Exchange, sent: &Array, received: &mut Array) {
        let transfer = match (sent.ty.dtype, sent.ty.dtype.size()) {
            (DType::F32, _) => Self::transfer_as::<f32>,
            (DType::F64, _) => Self::transfer_as::<f64>,
            (_, 1) => Self::transfer_as::<u8>,
            (_, 2) => Self::transfer_as::<u16>,
            (_, 4) => Self::transfer_as::<u32>,
            _ => Self::transfer_as::<u64>,
        };
        if sent.len() > 0 {
            transfer(self, exchange, sent.bytes(), received.bytes_mut());
        }
    }

    fn transfer_as<T: Equivalence + bytemuck::Pod>(&self, exchange: Exchange, sent: &[u8], received: &mut [u8]) {
        let (sent, received) = (bytemuck::cast_slice::<u8, T>(sent), bytemuck::cast_slice_mut::<u8, T>(received));
        let ranks = self.0.size() as usize;
        if sent.len().max(received.len()) <= MAX_ELEMENTS {
            return self.transfer_piece(exchange, sent, received);
        }
        // A gather and a scatter have a row for each rank on one side. A piece has the same columns of each.
        let (columns, mut staged) = ((MAX_ELEMENTS / ranks).max(1), Vec::new());
        match exchange {
            Exchange::Gather(_) => {
                let width = sent.len();
                for (start, sent) in (0..).step_by(columns).zip(sent.chunks(columns)) {
                    staged.resize(ranks * sent.len(), T::zeroed());
                    self.transfer_piece(exchange, sent, &mut staged);
                    for (row, piece) in received.chunks_mut(width).zip(staged.chunks(sent.len())) {
                        row[start..][..piece.len()].copy_from_slice(piece);
                    }
                }
            }
            Exchange::Scatter => {
                let width = received.len();
                for (start, received) in (0..).step_by(columns).zip(received.chunks_mut(columns)) {
                    staged.clear();
                    sent.chunks(width).for_each(|row| staged.extend_from_slice(&row[start..][..received.len()]));
                    self.transfer_piece(exchange, &staged, received);
                }
            }
            Exchange::Sum | Exchange::Begin(_) | Exchange::End(_) | Exchange::Broadcast(_) => {
                for (sent, received) in sent.chunks(MAX_ELEMENTS).zip(received.chunks_mut(MAX_ELEMENTS)) {
                    self.transfer_piece(exchange, sent, received);
                }
            }
        }
    }

    fn transfer_piece<T: Equivalence + Copy>(&self, exchange: Exchange, sent: &[T], received: &mut [T]) {
        let (all, sum) = (&*self.0, SystemOperation::sum());
        scope(|scope| match exchange {
            Exchange::Sum | Exchange::Begin(_) | Exchange::End(_) => {
                finish(all.immediate_all_reduce_into(scope, sent, received, sum));
            }
            Exchange::Gather(_) => finish(all.immediate_all_gather_into(scope, sent, received)),
            Exchange::Scatter => finish(all.immediate_reduce_scatter_block_into(scope, sent, received, sum)),
            Exchange::Broadcast(root) => {
                received.copy_from_slice(sent);
                finish(all.process_at_rank(root as i32).immediate_broadcast_into(scope, received));
            }
        });
    }
}

fn finish<'a, D: ?Sized>(mut request: Request<'a, D, impl Scope<'a>>) {
    let start = Instant::now();
    loop {
        for _ in 0..TESTS_BETWEEN_NAPS {
            match request.test() {
                Ok(_) => return,
                Err(unfinished) => request = unfinished,
            }
        }
        let is_awaited = WAITERS.load(Relaxed) > 0;
        if is_awaited && start.elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            std::thread::park_timeout(NAPS[usize::from(!is_awaited)]);
        }
    }
}
