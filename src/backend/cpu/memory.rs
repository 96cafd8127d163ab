//! Aligned blocks of host memory. Large ones are kept for reuse, because the system hands out fresh pages slowly.

use super::kernel::Address;
use crate::error::{Error, Result, error};
use parking_lot::Mutex;
use std::alloc::{Layout, alloc, dealloc};

/// The alignment of every block: one cache line.
pub(crate) const ALIGN: usize = 64;
/// Smaller blocks are left to the allocator, which serves them quickly.
const SMALLEST_KEPT: usize = 16 << 10;
const MOST_BYTES_KEPT: usize = 256 << 20;
const MOST_BLOCKS_KEPT: usize = 256;

/// Spare allocations, the most recently used last, and the sum of their sizes.
static SPARE: Mutex<(Vec<Allocation>, usize)> = Mutex::new((Vec::new(), 0));

/// Bytes from the allocator. Asking it for the alignment would be several times slower than adding slack.
struct Allocation {
    start: Address,
    layout: Layout,
}

impl Allocation {
    fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.checked_add(ALIGN)?, 1).ok()?;
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc(layout) };
        (!start.is_null()).then(|| Self { start: Address(start), layout })
    }

    fn capacity(&self) -> usize {
        self.layout.size() - ALIGN
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address with this layout.
        unsafe { dealloc(self.start.0, self.layout) }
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

    /// Frees the memory without keeping it for reuse.
    pub fn discard(mut self) {
        self.0 = None;
    }

    pub fn capacity(&self) -> usize {
        self.0.as_ref().map_or(0, Allocation::capacity)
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
        let Some(allocation) = self.0.take_if(|allocation| kept.contains(&allocation.capacity())) else { return };
        let (spare, bytes) = &mut *SPARE.lock();
        *bytes += allocation.capacity();
        spare.push(allocation);
        while *bytes > MOST_BYTES_KEPT || spare.len() > MOST_BLOCKS_KEPT {
            *bytes -= spare.remove(0).capacity();
        }
    }
}

fn take_spare(bytes: usize) -> Option<Allocation> {
    if bytes < SMALLEST_KEPT {
        return None;
    }
    let fits = bytes..=bytes.saturating_add(bytes / 4);
    let (spare, kept) = &mut *SPARE.lock();
    let allocation = spare.remove(spare.iter().rposition(|allocation| fits.contains(&allocation.capacity()))?);
    *kept -= allocation.capacity();
    Some(allocation)
}

/// Returns every spare block to the allocator.
pub(crate) fn release_spares() {
    *SPARE.lock() = (Vec::new(), 0);
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    error!(Memory, "cannot allocate {bytes} bytes; use a smaller tensor or batch")
}
