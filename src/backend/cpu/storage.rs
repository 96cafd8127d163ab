//! The memory behind arrays, and the packed copies of weights that are kept with it and go when it does.

use super::gemm::Packed;
use super::kernel::Address;
use super::memory::Block;
use crate::backend::Array;
use crate::error::Result;
use parking_lot::RwLock;

/// One weight is read in few ways: as itself, transposed, or cut into the parts of a joint projection.
const MOST_PACKINGS: usize = 4;

pub(crate) struct Storage {
    block: Block,
    packings: RwLock<Vec<Kept>>,
}

/// Weights in the layout that a kernel wants.
pub(super) enum Packing {
    Product(Packed),
    Convolution(Block),
}

struct Kept {
    start: usize,
    form: Box<[i64]>,
    /// `None` until the second use: weights that change at every step are not worth a copy.
    packing: Option<Packing>,
}

impl Storage {
    /// Uninitialised memory. No array may read it until a kernel has written it all.
    pub(super) fn new(bytes: usize) -> Result<Self> {
        Ok(Self { block: Block::new(bytes)?, packings: RwLock::default() })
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

    /// Calls `work` with the packing of the weights at `start`, if there is one by now. `form` tells their sizes and
    /// strides, and the packed layout, from all others.
    pub(super) fn with_packing<R>(
        &self,
        start: Address,
        form: &[i64],
        pack: impl FnOnce() -> Result<Packing>,
        work: impl FnOnce(Option<&Packing>) -> R,
    ) -> R {
        let matches = |kept: &Kept| kept.start == start.0.addr() && *kept.form == *form;
        if let Some(packing) =
            self.packings.read().iter().find(|kept| matches(kept)).and_then(|kept| kept.packing.as_ref())
        {
            return work(Some(packing));
        }
        let mut packings = self.packings.write();
        let at = packings.iter().position(matches);
        match at {
            // Without the memory for a copy, the kernel does without.
            Some(at) if packings[at].packing.is_none() => packings[at].packing = pack().ok(),
            None if packings.len() < MOST_PACKINGS => {
                packings.push(Kept { start: start.0.addr(), form: form.into(), packing: None });
            }
            _ => {}
        }
        let packings = parking_lot::RwLockWriteGuard::downgrade(packings);
        work(at.and_then(|at| packings[at].packing.as_ref()))
    }

    /// To be called when the elements are about to change.
    pub(super) fn forget_packings(&self) {
        self.packings.write().clear();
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
}
