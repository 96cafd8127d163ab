//! The memory behind arrays, with the packed forms of weights that go when it does.

use super::kernel::Address;
use super::memory::Block;
use super::packing::Packings;
use super::{pages, threads};
use crate::backend::Array;
use crate::backend::array::{Contents, ReadAt};
use crate::compiler::Layout;
use crate::error::Result;
use std::sync::OnceLock;

/// The bytes that are worth a thread to read.
pub(super) const READING_GRAIN: usize = 64 << 10;

pub(crate) struct Storage {
    block: Block,
    packings: OnceLock<Box<Packings>>,
}

impl Storage {
    /// Uninitialised memory. No array may read it until a kernel has written it all.
    pub(super) fn new(bytes: usize) -> Result<Self> {
        Ok(Self { block: Block::new(bytes)?, packings: OnceLock::new() })
    }

    /// As [`new`](Self::new), for elements of which only the first may ever be written. The rest takes no memory.
    pub(super) fn reserved(bytes: usize) -> Result<Self> {
        let block = if bytes < pages::SMALLEST { Block::new(bytes) } else { Block::untouched(bytes) }?;
        Ok(Self { block, packings: OnceLock::new() })
    }

    pub fn zeroed(bytes: usize) -> Result<Self> {
        // New pages are zero.
        Ok(Self { block: Block::untouched(bytes)?, packings: OnceLock::new() })
    }

    /// So many bytes, of which each thread reads a part.
    pub fn read_from(bytes: usize, read: &ReadAt) -> Result<Self> {
        let (storage, tasks) = (Self::new(bytes)?, threads::tasks_for(bytes, READING_GRAIN));
        threads::try_run(tasks, &|task| {
            let part = threads::share(bytes, task, tasks);
            // SAFETY: the block is new, and tasks have different parts of it.
            read(part.start, unsafe { storage.cleared(part) })
        })?;
        Ok(storage)
    }

    /// # Safety
    /// It has these bytes, and nothing else touches them.
    #[expect(clippy::mut_from_ref, reason = "threads fill different parts")]
    pub(super) unsafe fn cleared(&self, part: std::ops::Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe {
            let start = self.place().0.add(part.start);
            start.write_bytes(0, part.len());
            std::slice::from_raw_parts_mut(start, part.len())
        }
    }

    /// # Safety
    /// So many have been written, and nothing writes them now.
    pub unsafe fn first_bytes(&self, len: usize) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address().0, len) }
    }

    pub fn holding(bytes: &[u8]) -> Result<Self> {
        let storage = Self::new(bytes.len())?;
        // SAFETY: the block is new, and as long as `bytes`.
        unsafe { storage.address().0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(storage)
    }

    /// Where the elements are. If it has held them packed, they are unpacked first.
    #[inline]
    pub(super) fn address(&self) -> Address {
        if let Some(packings) = self.packings.get() {
            // SAFETY: this is their storage.
            unsafe { packings.before_read(self.block.address()) };
        }
        self.block.address()
    }

    /// Where they are or would be. Only [`Packings::replacement`] tells whether they can be read there.
    #[inline]
    pub(super) fn place(&self) -> Address {
        self.block.address()
    }

    /// As [`holding`](Self::holding), but the vector is freed a piece at a time, so the two are never whole together.
    pub fn draining<T: Copy>(mut elements: Vec<T>) -> Result<Self> {
        let (storage, piece) = (Self::new(size_of_val(&elements[..]))?, (elements.len() / 16).max(1 << 18));
        while !elements.is_empty() {
            let start = elements.len().saturating_sub(piece);
            let tail = &elements[start..];
            // SAFETY: the block is new, aligned for any element, and as long as the vector was.
            unsafe { storage.address().0.cast::<T>().add(start).copy_from_nonoverlapping(tail.as_ptr(), tail.len()) };
            elements.truncate(start);
            elements.shrink_to_fit();
        }
        Ok(storage)
    }

    #[inline]
    pub(super) fn packings(&self) -> &Packings {
        self.packings.get_or_init(Box::default)
    }

    /// Whether the elements can change without leaving a packed copy stale.
    pub(super) fn has_no_copies(&self) -> bool {
        self.packings.get().is_none_or(|packings| !packings.has_copies())
    }
}

impl Array {
    /// Where the first element is.
    #[inline]
    pub(super) fn address(&self) -> Address {
        self.storage.host().address().offset(self.offset_bytes())
    }

    /// As [`Storage::place`], for the first element.
    #[inline]
    pub(super) fn place(&self) -> Address {
        self.storage.host().place().offset(self.offset_bytes())
    }

    #[inline]
    fn offset_bytes(&self) -> isize {
        (self.layout.offset.constant().unwrap_or(0) as isize).wrapping_mul(self.ty.dtype.size() as isize)
    }

    /// Whether it is a weight that should give way to its [packed](Self::packed) form. If others shared its memory, that
    /// would not be freed.
    #[inline]
    pub fn wants_packing(&self) -> bool {
        let is_due = |storage: &Storage| storage.packings.get().is_some_and(|packings| packings.is_due());
        matches!(&self.storage.contents, Contents::Host(storage) if is_due(storage)) && self.is_sole_owner()
    }

    /// The same elements in the form that kernels have wanted, if there is the memory for that.
    pub fn packed(&self) -> Option<Self> {
        let (storage, bytes) = (self.storage.host(), self.len() * self.ty.dtype.size());
        // SAFETY: a row-major array has those bytes.
        let packings =
            unsafe { storage.packings.get().filter(|_| self.is_row_major())?.replaced(self.place(), bytes) }?;
        let storage = Storage { block: Block::untouched(bytes).ok()?, packings: Box::new(packings).into() };
        Some(Self { storage: storage.into(), layout: Layout::ROW_MAJOR, ty: self.ty.clone() })
    }

    /// The elements of a row-major array.
    pub(in crate::backend) fn bytes(&self) -> &[u8] {
        assert!(self.is_row_major() && !self.ty.dtype.is_quantized());
        // An empty view may start anywhere.
        let start = if self.len() == 0 { self.storage.host().address() } else { self.address() };
        // SAFETY: the elements were written before the array was made, and change only when no one else holds them.
        unsafe { std::slice::from_raw_parts(start.0, self.len() * self.ty.dtype.size()) }
    }

    /// The same, of an array whose memory is new.
    #[cfg(feature = "mpi")]
    pub(in crate::backend) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_sole_owner() && self.storage.host().has_no_copies());
        let len = self.bytes().len();
        // SAFETY: the elements have been written, and no one else holds them.
        unsafe { std::slice::from_raw_parts_mut(self.address().0, len) }
    }
}
