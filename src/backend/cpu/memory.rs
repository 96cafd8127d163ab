//! Aligned blocks of host memory. Large ones are kept for reuse, because the system hands out fresh pages slowly.

use super::kernel::Address;
use super::pages::{self, Piece};
use crate::error::{Error, Result, error};
use crate::platform::IS_BARE;
use parking_lot::Mutex;
use std::alloc::{Layout, alloc, dealloc};

/// The alignment of every block: one cache line.
pub(crate) const ALIGN: usize = 64;
/// Smaller blocks are left to the allocator, which serves them quickly.
const MIN_KEPT: usize = 16 << 10;
const MAX_BYTES_KEPT: usize = 256 << 20;
const MAX_BLOCKS_KEPT: usize = 1024;

/// Spare allocations, the most recently used last, and the sum of their sizes.
static SPARE: Mutex<(Vec<Allocation>, usize)> = Mutex::new((Vec::new(), 0));

struct Allocation {
    start: Address,
    capacity: usize,
    /// Without one, the bytes are the allocator's. Asking it for the alignment would be several times slower than
    /// adding slack.
    piece: Option<Box<Piece>>,
    is_reusable: bool,
}

impl Allocation {
    fn layout(capacity: usize) -> Option<Layout> {
        Layout::from_size_align(capacity.checked_add(ALIGN)?, 1).ok()
    }

    fn new(capacity: usize) -> Option<Self> {
        if capacity >= pages::SMALLEST && !IS_BARE {
            return Piece::new(capacity).map(|piece| Self {
                start: piece.start,
                capacity,
                piece: Some(piece.into()),
                is_reusable: true,
            });
        }
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc(Self::layout(capacity)?) };
        (!start.is_null()).then(|| Self { start: Address(start), capacity, piece: None, is_reusable: true })
    }
}

impl Drop for Allocation {
    #[inline(never)]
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
        let allocation = take_spare(bytes).map_or_else(Allocation::new, Some).or_else(|| {
            release_spares();
            Allocation::new(bytes)
        });
        allocation.map(|allocation| Self(Some(allocation))).ok_or_else(|| out_of_memory(bytes))
    }

    /// One that takes addresses, but memory only as it is written. It is not kept for reuse.
    pub fn untouched(capacity: usize) -> Result<Self> {
        if IS_BARE {
            return Self::new(capacity);
        }
        let piece = Piece::alone(capacity, true).ok_or_else(|| out_of_memory(capacity))?;
        Ok(Self(Some(Allocation { start: piece.start, capacity, piece: Some(piece.into()), is_reusable: false })))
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
        let kept = MIN_KEPT..=MAX_BYTES_KEPT / 2;
        let Some(allocation) =
            self.0.take_if(|allocation| allocation.is_reusable && kept.contains(&allocation.capacity))
        else {
            return;
        };
        let (spare, bytes) = &mut *SPARE.lock();
        *bytes += allocation.capacity;
        spare.push(allocation);
        while *bytes > MAX_BYTES_KEPT || spare.len() > MAX_BLOCKS_KEPT {
            *bytes -= spare.remove(0).capacity;
        }
    }
}

/// A spare allocation for so many bytes, or else the capacity to ask for.
fn take_spare(bytes: usize) -> std::result::Result<Allocation, usize> {
    if bytes < MIN_KEPT {
        return Err(bytes);
    }
    let (spare, kept) = &mut *SPARE.lock();
    let mut take = |capacities: std::ops::RangeInclusive<usize>| {
        let allocation = spare.remove(spare.iter().rposition(|allocation| capacities.contains(&allocation.capacity))?);
        *kept -= allocation.capacity;
        Some(allocation)
    };
    // A block that is a little too small gives way to a roomier one. A tensor that keeps growing would otherwise leave a
    // block behind at every size, and need fresh pages at every step.
    take(bytes..=bytes.saturating_add(bytes / 4))
        .ok_or_else(|| take(bytes / 2..=bytes).map_or(bytes, |_| bytes + bytes / 8))
}

/// Returns every spare block to the allocator.
pub(crate) fn release_spares() {
    *SPARE.lock() = (Vec::new(), 0);
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    error!(Memory, "cannot allocate {bytes} bytes; use a smaller tensor or batch")
}
