//! Aligned blocks of host memory. Large ones are kept for reuse, because the system hands out fresh pages slowly.

use super::kernel::Address;
use super::pages::{self, Piece};
use crate::error::{Error, Result, error};
use parking_lot::Mutex;
use std::alloc::{Layout, alloc, dealloc};

/// The alignment of every block: one cache line.
pub(crate) const ALIGN: usize = 64;
/// Smaller blocks are left to the allocator, which serves them quickly.
const SMALLEST_KEPT: usize = 16 << 10;
const MOST_BYTES_KEPT: usize = 256 << 20;
const MOST_BLOCKS_KEPT: usize = 1024;

/// Spare allocations, the most recently used last, and the sum of their sizes.
static SPARE: Mutex<(Vec<Allocation>, usize)> = Mutex::new((Vec::new(), 0));

struct Allocation {
    start: Address,
    capacity: usize,
    /// Without one, the bytes are the allocator's. Asking it for the alignment would be several times slower than
    /// adding slack.
    piece: Option<Box<Piece>>,
}

impl Allocation {
    fn layout(capacity: usize) -> Option<Layout> {
        Layout::from_size_align(capacity.checked_add(ALIGN)?, 1).ok()
    }

    fn new(capacity: usize) -> Option<Self> {
        if capacity >= pages::SMALLEST {
            return Piece::new(capacity).map(|piece| Self { start: piece.start, capacity, piece: Some(piece.into()) });
        }
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc(Self::layout(capacity)?) };
        (!start.is_null()).then(|| Self { start: Address(start), capacity, piece: None })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(layout) = Self::layout(self.capacity).filter(|_| self.piece.is_none()) {
            // SAFETY: `new` allocated this address with this layout.
            unsafe { dealloc(self.start.0, layout) }
        }
    }
}

/// Uninitialised memory. Kernels also take their scratch space from here.
pub(crate) struct Block(Option<Allocation>);

impl Block {
    pub const EMPTY: Self = Self(None);

    pub fn new(bytes: usize) -> Result<Self> {
        let fresh = || Allocation::new(bytes);
        let allocation = take_spare(bytes).or_else(fresh).or_else(|| {
            release_spares();
            fresh()
        });
        allocation.map(|allocation| Self(Some(allocation))).ok_or_else(|| out_of_memory(bytes))
    }

    /// One that takes addresses, but no memory until it is written.
    pub fn untouched(capacity: usize) -> Option<Self> {
        Piece::alone(capacity)
            .map(|piece| Self(Some(Allocation { start: piece.start, capacity, piece: Some(piece.into()) })))
    }

    /// Frees the memory without keeping it for reuse.
    pub fn discard(mut self) {
        self.0 = None;
    }

    pub fn capacity(&self) -> usize {
        self.0.as_ref().map_or(0, |allocation| allocation.capacity)
    }

    #[inline]
    pub fn address(&self) -> Address {
        let start = self.0.as_ref().map_or(std::ptr::without_provenance_mut(ALIGN), |allocation| allocation.start.0);
        Address(start.map_addr(|address| address.next_multiple_of(ALIGN)))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let kept = SMALLEST_KEPT..=MOST_BYTES_KEPT / 2;
        let Some(allocation) = self.0.take_if(|allocation| kept.contains(&allocation.capacity)) else { return };
        let (spare, bytes) = &mut *SPARE.lock();
        *bytes += allocation.capacity;
        spare.push(allocation);
        while *bytes > MOST_BYTES_KEPT || spare.len() > MOST_BLOCKS_KEPT {
            *bytes -= spare.remove(0).capacity;
        }
    }
}

fn take_spare(bytes: usize) -> Option<Allocation> {
    if bytes < SMALLEST_KEPT {
        return None;
    }
    let fits = bytes..=bytes.saturating_add(bytes / 4);
    let (spare, kept) = &mut *SPARE.lock();
    let Some(position) = spare.iter().rposition(|allocation| fits.contains(&allocation.capacity)) else {
        // A tensor that grows, such as a cache, would otherwise leave a block behind at every size that it has had.
        let outgrown = spare.extract_if(.., |allocation| (bytes / 2..bytes).contains(&allocation.capacity));
        *kept -= outgrown.map(|allocation| allocation.capacity).sum::<usize>();
        return None;
    };
    let allocation = spare.remove(position);
    *kept -= allocation.capacity;
    Some(allocation)
}

/// Returns every spare block to the allocator.
pub(crate) fn release_spares() {
    *SPARE.lock() = (Vec::new(), 0);
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    error!(Memory, "cannot allocate {bytes} bytes; use a smaller tensor or batch")
}
