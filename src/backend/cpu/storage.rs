//! The memory behind arrays, and the packed copies of weights that are kept with it and go when it does.

use super::gemm::Packed;
use super::kernel::Address;
use super::memory::Block;
use crate::backend::Array;
use crate::backend::growth::Room;
use crate::error::Result;
use std::sync::OnceLock;

/// One weight is read in few ways: as itself, transposed, or cut into the parts of a joint projection.
const MOST_PACKINGS: usize = 4;

pub(crate) struct Storage {
    block: Block,
    pub(in crate::backend) room: Option<Box<Room>>,
    /// Filled in order and never changed, so threads that share a model share no lock.
    packings: OnceLock<Box<[OnceLock<Kept>; MOST_PACKINGS]>>,
}

/// Weights in the layout that a kernel wants.
pub(super) enum Packing {
    Product(Packed),
    Convolution(Block),
}

struct Kept {
    start: usize,
    form: Box<[i64]>,
    /// Unset until the second use: weights that change at every step are not worth a copy. Without the memory for
    /// one, the kernel does without.
    packing: OnceLock<Option<Packing>>,
}

impl Storage {
    /// Uninitialised memory. No array may read it until a kernel has written it all.
    pub(super) fn new(bytes: usize) -> Result<Self> {
        Ok(Self { block: Block::new(bytes)?, room: None, packings: OnceLock::new() })
    }

    pub fn holding(bytes: &[u8]) -> Result<Self> {
        let storage = Self::new(bytes.len())?;
        // SAFETY: the block is new, and as long as `bytes`.
        unsafe { storage.address().0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(storage)
    }

    #[inline]
    pub(super) fn address(&self) -> Address {
        self.block.address()
    }

    /// The packing of the weights at `start`, if there is one by now. `form` tells their sizes and strides, and the
    /// packed layout, from all others.
    pub(super) fn packing(
        &self,
        start: Address,
        form: &[i64],
        pack: impl FnOnce() -> Result<Packing>,
    ) -> Option<&Packing> {
        let mut is_first_use = false;
        let mut kept = self.packings.get_or_init(Box::default).iter().map(|place| {
            place.get_or_init(|| {
                is_first_use = true;
                Kept { start: start.0.addr(), form: form.into(), packing: OnceLock::new() }
            })
        });
        let kept = kept.find(|kept| kept.start == start.0.addr() && *kept.form == *form).filter(|_| !is_first_use)?;
        kept.packing.get_or_init(|| pack().ok()).as_ref()
    }

    /// Whether the elements can change without leaving a packing stale.
    pub(super) fn has_no_packings(&self) -> bool {
        self.packings.get().is_none()
    }
}

impl Array {
    /// Where the first element is.
    #[inline]
    pub(super) fn address(&self) -> Address {
        let offset = self.layout.offset.constant().unwrap_or(0) as isize;
        self.storage.host().address().offset(offset.wrapping_mul(self.ty.dtype.size() as isize))
    }

    /// The elements of a row-major array.
    pub(in crate::backend) fn bytes(&self) -> &[u8] {
        assert!(self.is_row_major());
        // An empty view may start anywhere.
        let start = if self.len() == 0 { self.storage.host().address() } else { self.address() };
        // SAFETY: the elements were written before the array was made, and change only when no one else holds them.
        unsafe { std::slice::from_raw_parts(start.0, self.len() * self.ty.dtype.size()) }
    }

    /// The same, of an array whose memory is new.
    #[cfg(feature = "mpi")]
    pub(in crate::backend) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_sole_owner() && self.storage.host().has_no_packings());
        let len = self.bytes().len();
        // SAFETY: the elements have been written, and no one else holds them.
        unsafe { std::slice::from_raw_parts_mut(self.address().0, len) }
    }
}
