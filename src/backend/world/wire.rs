//! The calls of MPI. Before each collective the ranks compare headers, because MPI itself would hang, abort or mix up
//! elements if they did not mean the same one.

use super::{Array, World};
use crate::backend::cpu;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::{Collective, Exchange, Type};
use mpi::collective::SystemOperation;
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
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
    fn new(words: &str, exchange: Option<Exchange>) -> Self {
        let (mut bytes, checksum) = ([b' '; HEADER_BYTES], crc32fast::hash(format!("{words}{exchange:?}").as_bytes()));
        bytes.iter_mut().zip(checksum.to_le_bytes().into_iter().chain(words.bytes())).for_each(|(own, new)| *own = new);
        Self(bytes)
    }

    pub fn of(Collective { exchange, purpose }: Collective, ty: &Type) -> Self {
        let root = if let Exchange::Broadcast(root) = exchange { format!(" from rank {root}") } else { String::new() };
        Self::new(&format!("is at {purpose}{root}, with {ty}"), Some(exchange))
    }

    pub fn of_the_end() -> Self {
        Self::new("has ended", None)
    }
}

/// A communicator of our own, so that a program's other uses of MPI never meet ours. It is not freed, because such a
/// program may have finalised MPI by then.
pub(super) struct Wire(ManuallyDrop<SimpleCommunicator>);

impl Wire {
    pub fn open() -> (Self, World) {
        let all = SimpleCommunicator::world().duplicate();
        let (machine, mut seed) = (all.split_shared(all.rank()), RandomState::new().hash_one(0));
        all.process_at_rank(0).broadcast_into(&mut seed);
        cpu::limit_threads(super::cores::share(&machine));
        let [rank, size, local_rank] = [all.rank(), all.size(), machine.rank()].map(|own| own as usize);
        (Self(ManuallyDrop::new(all)), World { rank, size, local_rank, seed: Some(seed) })
    }

    /// It fails on every rank or on none.
    pub fn agree(&self, Header(own): &Header) -> Result<()> {
        let mut all = vec![0u8; HEADER_BYTES * self.0.size() as usize];
        scope(|scope| finish(self.0.immediate_all_gather_into(scope, &own[..], &mut all[..])));
        let Some((rank, other)) = all.chunks(HEADER_BYTES).enumerate().find(|(_, other)| other != own) else {
            return Ok(());
        };
        let [own, other] =
            [own, other].map(|header| String::from_utf8_lossy(header[CHECKSUM_BYTES..].trim_ascii_end()));
        Err(error!(
            Distributed,
            "rank {} {own}, but rank {rank} {other}; every rank must come to the same collectives, in the same order and \
             with the same types",
            self.0.rank()
        ))
    }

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
