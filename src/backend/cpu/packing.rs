//! Weights in the layouts that kernels read best.
//!
//! A large weight is held once. When compiled code has used it a few times and nothing else has, its parameter gets new
//! storage that holds only the packed form. Whoever then needs the plain elements turns that storage back for good. Small
//! weights, and layouts that cannot be turned back, are kept as copies beside the plain elements, up to a budget.

use super::gemm::{self, Packed};
use super::kernel::{Address, Kernel, Operand};
use super::memory::Block;
use super::simd::Level;
use crate::dtype::DType;
use crate::error::Result;
use parking_lot::{Mutex, RwLock};
use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

/// Up to this size, a copy of a weight costs less than the bookkeeping of a replacement.
pub(super) const MAX_COPIED_BYTES: usize = 64 << 10;
/// All the copies of a process together. Past it, kernels pack as they go.
const MAX_BYTES_OF_COPIES: usize = 128 << 20;
/// One weight is read in few ways: as itself, transposed, or cut into the parts of a joint projection.
const MAX_COPIES: usize = 4;
/// The uses in a row after which a weight is replaced, and the same for one that has been turned back before.
const USES: [u32; 2] = [2, 64];

static BYTES_OF_COPIES: AtomicUsize = AtomicUsize::new(0);

/// A kernel that packs its weights, which are its second input, in a layout of its own.
pub(super) trait PackingKernel: Kernel + Any {
    /// Names that layout, if the kernel gains from it. Kernels that give the same name for the same weights can share them.
    fn layout(&self) -> Option<u64>;

    /// Those of the plain weights.
    fn weight_bytes(&self) -> usize;

    /// Those of the packed weights, if the kernel needs no others and they can be [unpacked](Self::unpack).
    fn replacing_bytes(&self) -> Option<usize>;

    /// # Safety
    /// `weights` is valid for the operand that the kernel was prepared with.
    unsafe fn pack(&self, weights: Address) -> Result<Block>;

    /// # Safety
    /// `weights` is writable for that operand, and [`Self::pack`] has made `packed`.
    unsafe fn unpack(&self, packed: &Block, weights: Address);

    /// # Safety
    /// As for [`Kernel::run`]. `packed` holds these weights, from a kernel with the same [`Self::layout`].
    unsafe fn run_with(&self, inputs: &[Address], outputs: &[Address], packed: Option<&Block>) -> Result<()>;

    /// What runs a chain of kernels that starts with this one faster than they run in turn.
    fn chained(&self, _chain: Vec<Arc<dyn PackingKernel>>) -> Option<Box<dyn Chained>> {
        None
    }
}

/// The operands, the result and the packed weights of one kernel in a chain.
pub(super) type Link<'a> = (&'a [Address], &'a [Address], Option<&'a Block>);

pub(super) trait Chained: Send + Sync {
    /// # Safety
    /// Each link is as for [`PackingKernel::run_with`], and the last result overlaps no operand of any.
    unsafe fn run(&self, links: &[Link]) -> Result<()>;
}

/// How to pack some weights.
pub(super) enum Form {
    /// The right operand of a product.
    Matrix { dtype: DType, shape: [usize; 2], strides: [isize; 2] },
    /// The weights of this kernel, and what tells its layout from others.
    Kernel(Arc<dyn PackingKernel>, u64),
}

pub(super) enum Packing {
    Matrix(Packed),
    Kernel(Block),
}

impl PartialEq for Form {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Matrix { shape, strides, .. }, Self::Matrix { shape: sizes, strides: steps, .. }) => {
                (shape, strides) == (sizes, steps)
            }
            (Self::Kernel(_, layout), Self::Kernel(_, other)) => layout == other,
            _ => false,
        }
    }
}

impl Form {
    /// Those of the plain weights, if it can replace them.
    fn bytes(&self) -> usize {
        match self {
            Self::Matrix { dtype, shape, .. } => shape[0] * shape[1] * dtype.size(),
            Self::Kernel(kernel, _) => kernel.weight_bytes(),
        }
    }

    /// # Safety
    /// `weights` is valid for the form.
    unsafe fn pack(&self, weights: Address) -> Result<Packing> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Matrix { dtype, shape, strides } => {
                    let matrix = Operand { dtype: *dtype, shape, strides };
                    gemm::pack(Level::chosen(), matrix, weights).map(Packing::Matrix)
                }
                Self::Kernel(kernel, _) => kernel.pack(weights).map(Packing::Kernel),
            }
        }
    }

    /// # Safety
    /// `weights` is writable for the form, which can be turned back and has made the packing.
    unsafe fn unpack(&self, packing: &Packing, weights: Address) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, packing) {
                (Self::Matrix { strides, .. }, Packing::Matrix(packed)) => {
                    packed.unpack(Level::chosen(), weights, *strides)
                }
                (Self::Kernel(kernel, _), Packing::Kernel(packed)) => kernel.unpack(packed, weights),
                _ => unreachable!("a packing is kept with its form"),
            }
        }
    }
}

impl Packing {
    fn block(&mut self) -> &mut Block {
        match self {
            Self::Matrix(Packed { block, .. }) | Self::Kernel(block) => block,
        }
    }
}

/// What one storage knows of its packed forms.
#[derive(Default)]
pub(super) struct Packings {
    /// Filled in order and never changed, so threads that share a small model share no lock.
    copies: [OnceLock<Copy>; MAX_COPIES],
    /// The form that kernels would like in place of the plain elements.
    wanted: Mutex<Option<Arc<Form>>>,
    /// How often they have wanted it since anyone else read those.
    uses: AtomicU32,
    /// What the storage holds for as long as it `is_blank`.
    replacement: RwLock<Option<Arc<Replacement>>>,
    is_blank: AtomicBool,
    was_blank: bool,
}

struct Copy {
    start: usize,
    form: Arc<Form>,
    /// Unset until the second use: weights that change at every step are not worth a copy. Without the memory for
    /// one, the kernel does without.
    packing: OnceLock<Option<Packing>>,
}

impl Drop for Copy {
    fn drop(&mut self) {
        if let Some(Some(packing)) = self.packing.get_mut() {
            BYTES_OF_COPIES.fetch_sub(packing.block().capacity(), Relaxed);
        }
    }
}

pub(super) struct Replacement {
    form: Arc<Form>,
    pub packing: Packing,
}

impl Packings {
    /// The kept copy of the weights at `start`, if there is one by now.
    ///
    /// # Safety
    /// `start` is valid for the form.
    #[inline]
    pub unsafe fn copy(&self, start: Address, form: &Arc<Form>) -> Option<&Packing> {
        let mut is_first_use = false;
        let mut copies = self.copies.iter().map(|place| {
            place.get_or_init(|| {
                is_first_use = true;
                Copy { start: start.0.addr(), form: form.clone(), packing: OnceLock::new() }
            })
        });
        let copy = copies.find(|copy| copy.start == start.0.addr() && copy.form == *form).filter(|_| !is_first_use)?;
        let pack = || {
            // SAFETY: the caller's promise.
            let mut packing = unsafe { form.pack(start) }.ok()?;
            let bytes = packing.block().capacity();
            let reserve = |total: usize| Some(total + bytes).filter(|&total| total <= MAX_BYTES_OF_COPIES);
            BYTES_OF_COPIES.fetch_update(Relaxed, Relaxed, reserve).ok().map(|_| packing)
        };
        copy.packing.get_or_init(pack).as_ref()
    }

    pub fn has_copies(&self) -> bool {
        self.copies[0].get().is_some()
    }

    /// What stands in for the plain elements, if that has this form. Otherwise they are there when it returns, and if the
    /// kernel `gains` from the form, that counts towards a replacement.
    ///
    /// # Safety
    /// `plain` is the memory of the storage that this belongs to.
    pub unsafe fn replacement(&self, form: &Arc<Form>, gains: bool, plain: Address) -> Option<Arc<Replacement>> {
        if self.is_blank.load(Acquire) {
            let replacement = self.replacement.read().clone();
            if let Some(replacement) = replacement.filter(|replacement| replacement.form == *form) {
                return Some(replacement);
            }
            // SAFETY: the caller's promise.
            unsafe { self.unpack(plain) };
        }
        if gains && !self.is_due() {
            let last = self.wanted.lock().replace(form.clone());
            let uses = if last.is_some_and(|last| last == *form) { self.uses.load(Relaxed) } else { 0 };
            self.uses.store(uses + 1, Relaxed);
        }
        None
    }

    /// Makes sure that the plain elements are there, for anyone but a kernel that takes them packed.
    ///
    /// # Safety
    /// As for [`Self::replacement`].
    #[inline]
    pub unsafe fn before_read(&self, plain: Address) {
        if self.uses.load(Relaxed) > 0 {
            self.uses.store(0, Relaxed);
        }
        if self.is_blank.load(Acquire) {
            // SAFETY: the caller's promise.
            unsafe { self.unpack(plain) };
        }
    }

    #[cold]
    unsafe fn unpack(&self, plain: Address) {
        let mut place = self.replacement.write();
        let Some(replacement) = place.take() else { return };
        // SAFETY: the caller's promise. Nobody reads the memory while it is blank, and others wait for the lock.
        unsafe { replacement.form.unpack(&replacement.packing, plain) };
        self.is_blank.store(false, Release);
        // Kept for reuse, the blocks of a whole model would pile up.
        if let Some(mut replacement) = Arc::into_inner(replacement) {
            std::mem::replace(replacement.packing.block(), Block::EMPTY).discard();
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.uses.load(Relaxed) >= USES[usize::from(self.was_blank)]
    }

    /// Those of a blank storage that holds these weights in the form that is wanted. Counting starts again.
    ///
    /// # Safety
    /// `weights` are so many bytes of the storage that this belongs to.
    pub unsafe fn replaced(&self, weights: Address, bytes: usize) -> Option<Self> {
        self.uses.store(0, Relaxed);
        let form = self.wanted.lock().take().filter(|form| form.bytes() == bytes)?;
        // SAFETY: the caller's promise. A form is only wanted once the plain elements are there, and has no gaps.
        let packing = unsafe { form.pack(weights) }.ok()?;
        let replacement = RwLock::new(Some(Arc::new(Replacement { form, packing })));
        Some(Self { replacement, is_blank: true.into(), was_blank: true, ..Self::default() })
    }
}
