//! Appending rows in constant time. The result gets memory with room to spare, and the first to append to it takes that
//! room. Arrays that exist see none of it, so they stay as they are.

use super::array::Memory;
use super::{Array, Device};
use crate::compiler::Layout;
use crate::error::Result;
use crate::ir::Type;
use crate::shape::Size;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MIN_SPARE_ROWS: i64 = 16;

/// How many elements of some memory belong to arrays, and how many it holds.
pub(super) struct Room {
    used: AtomicUsize,
    capacity: usize,
}

/// Memory for an array, which has yet to be written from some element on. Nothing else touches that part.
pub(super) struct Claim(pub Arc<Memory>);

fn len_of(ty: &Type) -> usize {
    ty.len().constant().unwrap_or(0) as usize
}

impl Claim {
    /// New memory for the whole of an array of the type `ty`. A slice or a fork is often appended to only once, and the
    /// room that suits one that `keeps_growing` would be slower for it.
    pub fn new(device: Device, ty: &Type, keeps_growing: bool) -> Result<Self> {
        let (backend, rows) = (device.backend(), ty.shape[0].constant().unwrap_or(0));
        let reserve = |spare: i64, keeps_growing| {
            let whole = ty.resized(0, rows.saturating_add(spare).into());
            whole.check_limits()?;
            let room = Room { used: len_of(ty).into(), capacity: len_of(&whole) };
            let contents = backend.reserve(ty.dtype, room.capacity, keeps_growing)?;
            Ok(Self(Arc::new(Memory { contents, room: Some(room.into()) })))
        };
        let spare = backend.spare_rows(rows.max(MIN_SPARE_ROWS), keeps_growing).max(MIN_SPARE_ROWS);
        reserve(spare, keeps_growing).or_else(|_: crate::Error| reserve(0, false))
    }

    /// Memory for an array of the type `ty` that starts with the elements of `old`: its own, if the room after it is free.
    pub fn after(old: &Array, ty: &Type) -> Result<Self> {
        let (len, total) = (old.len(), len_of(ty));
        let room = old.storage.room.as_deref().filter(|_| old.layout == Layout::ROW_MAJOR);
        let claim =
            |room: &Room| total <= room.capacity && room.used.compare_exchange(len, total, Relaxed, Relaxed).is_ok();
        if room.is_some_and(claim) {
            return Ok(Self(old.storage.clone()));
        }
        let keeps_growing = len == 0 || room.is_some_and(|room| room.used.load(Relaxed) == len);
        let empty = Self::new(old.device(), ty, keeps_growing)?.array(ty.resized(0, Size::ZERO));
        // SAFETY: the memory is new.
        unsafe { old.device().backend().write_after(&empty, old) }.map(Self)
    }

    /// For a plan's buffer of the type `ty`, whose home is `Appended`.
    pub fn for_plan(device: Device, old: Option<&Array>, old_len: i64, ty: &Type) -> Result<Self> {
        old.map_or_else(|| Self::new(device, ty, old_len == 0), |old| Self::after(old, ty))
    }

    /// The first elements, which nothing may read before they have been written.
    pub fn array(&self, ty: Type) -> Array {
        Array { storage: self.0.clone(), layout: Layout::ROW_MAJOR, ty }
    }
}

impl Array {
    /// This array followed by the rows of `new`, which fit it and are on its device.
    pub(super) fn append(&self, new: &Array) -> Result<Array> {
        let shared_room = self.storage.room.as_ref().zip(new.storage.room.as_ref());
        if shared_room.is_some_and(|(room, other)| Arc::ptr_eq(room, other)) {
            return self.append(&new.copied()?);
        }
        let ty = self.ty.resized(0, &self.ty.shape[0] + &new.ty.shape[0]);
        let old = Claim::after(self, &ty)?.array(self.ty.clone());
        // SAFETY: the rest has just been claimed.
        let storage = unsafe { self.device().backend().write_after(&old, new) }?;
        Ok(Array { storage, layout: Layout::ROW_MAJOR, ty })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::{DType, Number};

    #[test]
    fn appending_seldom_moves_and_changes_no_other_array() {
        let device = Device::default_device().unwrap();
        let rows = |value: i32, count: usize| {
            Array::filled(device, Number::Int(value.into()), Type::new(DType::I32, &[count.into(), Size::Const(3)]))
                .unwrap()
        };
        let mut stages = vec![rows(0, 0)];
        (0..300).for_each(|row| stages.push(stages[row as usize].append(&rows(row, 1)).unwrap()));
        let place = |array: &Array| array.storage.room.as_ref().map(Arc::as_ptr);
        let on_host = if cfg!(windows) { 5 } else { 2 };
        let moves = if device == Device::CPU { on_host } else { 8 };
        assert_eq!(stages.windows(2).filter(|pair| place(&pair[0]) != place(&pair[1])).count(), moves);

        let fork = stages[290].append(&rows(-1, 2)).unwrap();
        let expected: Vec<_> = (0..900).map(|element| element / 3).collect();
        assert_eq!(fork.to_vec::<i32>().unwrap(), [&expected[..870], &[-1; 6]].concat());
        [7, 291, 300].into_iter().for_each(|len| assert_eq!(stages[len].to_vec::<i32>().unwrap(), expected[..3 * len]));
    }
}
