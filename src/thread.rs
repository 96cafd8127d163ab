//! What a thread is doing, as one value. Each layer keeps its own parts of it, whose types this one need not know, and
//! [`isolated`] sets all of them aside at once.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

/// The parts of a thread's state, in the order of the layers that keep them.
#[derive(Clone, Copy)]
pub(crate) enum Name {
    Operation,
    CellCalls,
    Trace,
    Symbols,
    Timeline,
    Observations,
    Journal,
    Collectives,
    #[cfg(feature = "mpi")]
    Buckets,
    Recorder,
    Tapes,
    AwaitedTapes,
    IsBackward,
    IsHidden,
    FindsNan,
    Precision,
    BatchInvariance,
    Generator,
    GeneratorForks,
    Transactions,
    JitMode,
    CompiledAhead,
    Inspected,
    ShardHints,
}

const PARTS: usize = Name::ShardHints as usize + 1;

/// A part that has been used, in a box of its own, with its type.
type Slot = Cell<Option<(TypeId, NonNull<dyn Any>)>>;

/// It has no destructor, so it is there for those of other thread-locals. [`Cleanup`] frees the parts.
struct State([Slot; PARTS]);

struct Cleanup;

thread_local! {
    static STATE: State = const { State::new() };
    static CLEANUP: Cleanup = const { Cleanup };
}

impl State {
    const fn new() -> Self {
        Self([const { Cell::new(None) }; PARTS])
    }

    /// # Safety
    /// None of its parts is borrowed.
    unsafe fn clear(&self) {
        // Dropping one part may use another.
        while let Some((_, part)) = self.0.iter().rev().find_map(Cell::take) {
            // SAFETY: `Part::create` has leaked this box, and the caller vouches for the rest.
            drop(unsafe { Box::from_raw(part.as_ptr()) });
        }
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // SAFETY: the thread is ending, so no call of `Part::with` is under way.
        STATE.with(|state| unsafe { state.clear() });
    }
}

/// Runs `work` as a new thread would: outside every trace, gradient call, transaction and scope.
pub(crate) fn isolated<R>(work: impl FnOnce() -> R) -> R {
    struct Outer(State);
    impl Outer {
        fn swap(&self) {
            STATE.with(|state| state.0.iter().zip(&self.0.0).for_each(|(current, outer)| current.swap(outer)));
        }
    }
    impl Drop for Outer {
        fn drop(&mut self) {
            // SAFETY: these parts were made during `work`, whose borrows have ended. Those borrowed outside are set aside.
            STATE.with(|state| unsafe { state.clear() });
            self.swap();
        }
    }
    let outer = Outer(State::new());
    outer.swap();
    work()
}

/// One part of the calling thread's state. It starts as its default.
pub(crate) struct Part<T>(Name, std::marker::PhantomData<fn() -> T>);

impl<T: Default + 'static> Part<T> {
    pub const fn new(name: Name) -> Self {
        Self(name, std::marker::PhantomData)
    }

    #[inline]
    fn with<R>(&self, work: impl FnOnce(&T) -> R) -> R {
        let part = match STATE.with(|state| state.0[self.0 as usize].get()) {
            Some((ty, part)) if ty == TypeId::of::<T>() => part.cast(),
            _ => self.create(),
        };
        // SAFETY: the box holds a `T`, and is not freed while `work` borrows it.
        work(unsafe { part.as_ref() })
    }

    #[cold]
    fn create(&self) -> NonNull<T> {
        // A thread that has been cleaned up already keeps these few bytes.
        _ = CLEANUP.try_with(|_| ());
        let part = NonNull::from(Box::leak(Box::<T>::default()));
        let earlier = STATE.with(|state| state.0[self.0 as usize].replace(Some((TypeId::of::<T>(), part))));
        assert!(earlier.is_none(), "two parts have one name");
        part
    }
}

impl<T: Copy + Default + 'static> Part<Cell<T>> {
    #[inline]
    pub fn get(&self) -> T {
        self.with(Cell::get)
    }

    #[inline]
    pub fn set(&self, value: T) {
        self.with(|part| part.set(value));
    }

    #[inline]
    pub fn replace(&self, value: T) -> T {
        self.with(|part| part.replace(value))
    }

    /// Runs `work` with it set to `value`.
    pub fn during<R>(&self, value: T, work: impl FnOnce() -> R) -> R {
        struct Restore<'a, T: Copy + Default + 'static>(&'a Part<Cell<T>>, T);
        impl<T: Copy + Default> Drop for Restore<'_, T> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }
        let _restore = Restore(self, self.replace(value));
        work()
    }
}

impl<T: Default + 'static> Part<RefCell<T>> {
    #[inline]
    pub fn with_borrow<R>(&self, work: impl FnOnce(&T) -> R) -> R {
        self.with(|part| work(&part.borrow()))
    }

    #[inline]
    pub fn with_borrow_mut<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.with(|part| work(&mut part.borrow_mut()))
    }

    #[inline]
    pub fn replace(&self, value: T) -> T {
        self.with(|part| part.replace(value))
    }

    #[inline(never)]
    pub fn set(&self, value: T) {
        self.replace(value);
    }

    #[inline]
    pub fn take(&self) -> T {
        self.replace(T::default())
    }
}

#[cfg(test)]
mod tests {
    use crate::tensor::tape;
    use crate::{DType, Tensor, amp, grad};

    #[test]
    fn isolated_work_sees_no_outer_state_and_leaves_it_even_by_a_panic() {
        let x = Tensor::ones([2, 2]);
        let loss = |x: &Tensor| {
            super::isolated(|| {
                assert_eq!((tape::depth(), x.stop_gradient().matmul(&x.stop_gradient()).dtype()), (0, DType::F32))
            });
            assert!(std::panic::catch_unwind(|| super::isolated(|| std::panic::resume_unwind(Box::new(())))).is_err());
            assert_eq!((tape::depth(), x.matmul(x).dtype()), (1, DType::BF16));
            x.sum_all()
        };
        let gradient = amp::autocast(amp::Policy::new(amp::Level::O1, DType::BF16), || grad(&x, loss)).unwrap();
        assert_eq!(gradient.to_vec::<f32>().unwrap(), [1.0; 4]);
    }
}
