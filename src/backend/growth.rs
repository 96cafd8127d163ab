//! Appending rows in constant time. The result gets memory with room to spare, and the first to append to it takes that
//! room. Arrays that exist see none of it, so they stay as they are.

use super::array::Memory;
use super::{Array, cpu};
use crate::compiler::Layout;
use crate::dtype::Number;
use crate::error::Result;
use crate::ir::{Op, Type};
use crate::shape::Size;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MIN_SPARE_ROWS: i64 = 16;
/// How many times its rows an array on the host has room for. Windows charges for memory that has not been written.
const HOST_GROWTH: i64 = if cfg!(windows) { 2 } else { 8 };

/// How many elements of some memory belong to arrays, and how many it holds.
pub(super) struct Room {
    used: AtomicUsize,
    capacity: usize,
}

impl Memory {
    pub(super) fn room(&self) -> Option<&Room> {
        match self {
            Self::Host(storage) => storage.room.as_deref(),
            #[cfg(feature = "__cube")]
            Self::Device(buffer) => buffer.room.as_deref(),
        }
    }

    fn set_room(&mut self, room: Room) {
        match self {
            Self::Host(storage) => storage.room = Some(room.into()),
            #[cfg(feature = "__cube")]
            Self::Device(buffer) => buffer.room = Some(room.into()),
        }
    }
}

impl Array {
    /// This array followed by the rows of `new`, which fit it.
    pub(super) fn append(&self, new: &Array) -> Result<Array> {
        let ty = self.ty.resized(0, &self.ty.shape[0] + &new.ty.shape[0]);
        let (len, total) = (self.len(), self.len() + new.len());
        let room = self.storage.room().filter(|_| self.layout.is_row_major());
        let room = room.filter(|_| self.layout.offset == Size::ZERO && !Arc::ptr_eq(&self.storage, &new.storage));
        let claim =
            |room: &Room| total <= room.capacity && room.used.compare_exchange(len, total, Relaxed, Relaxed).is_ok();
        if room.is_some_and(claim) {
            // SAFETY: the elements from `len` to `total` exist, and this thread has just claimed them.
            let storage = unsafe {
                match &*self.storage {
                    Memory::Host(_) => cpu::write_after(self, new).map(|()| self.storage.clone()),
                    #[cfg(feature = "__cube")]
                    Memory::Device(_) => super::cube::write_after(self, new),
                }
            };
            return Ok(Array { storage: storage?, layout: Layout::ROW_MAJOR, ty });
        }
        let rows = ty.shape[0].constant().unwrap_or(0);
        // A slice or a fork is often appended to only once, and fresh pages would be slower for it than used ones.
        let keeps_growing = len == 0 || room.is_some_and(|room| room.used.load(Relaxed) == len);
        let moved = match &*self.storage {
            Memory::Host(_) if keeps_growing => self.in_reserve(new, &ty, rows.max(MIN_SPARE_ROWS) * HOST_GROWTH),
            Memory::Host(_) => self.with_room(new, &ty, MIN_SPARE_ROWS),
            #[cfg(feature = "__cube")]
            Memory::Device(_) => self.with_room(new, &ty, (rows / 2).max(MIN_SPARE_ROWS)),
        };
        moved.or_else(|_| self.with_room(new, &ty, 0))
    }

    /// On the host, with addresses for so many `rows`. Memory is taken only as they are written.
    fn in_reserve(&self, new: &Array, ty: &Type, rows: i64) -> Result<Array> {
        let whole = ty.resized(0, rows.into());
        whole.check_limits()?;
        let capacity = whole.len().constant().unwrap_or(0) as usize;
        let mut memory = Memory::Host(cpu::Storage::reserved(capacity * ty.dtype.size())?);
        memory.set_room(Room { used: (self.len() + new.len()).into(), capacity });
        let storage = Arc::new(memory);
        let filled = |ty: Type| Array { storage: storage.clone(), layout: Layout::ROW_MAJOR, ty };
        // SAFETY: the memory is new, and has room for both.
        unsafe {
            cpu::write_after(&filled(ty.resized(0, Size::ZERO)), self)?;
            cpu::write_after(&filled(self.ty.clone()), new)?;
        }
        Ok(filled(ty.clone()))
    }

    fn with_room(&self, new: &Array, ty: &Type, spare: i64) -> Result<Array> {
        let spare = Array::filled(self.device(), Number::Int(0), ty.resized(0, spare.into()))?;
        let mut joined = self.device().apply(&Op::Concat(0), &[self, new, &spare])?.remove(0);
        let room = Room { used: (self.len() + new.len()).into(), capacity: joined.len() };
        Arc::get_mut(&mut joined.storage).expect("the memory is new").set_room(room);
        Ok(Array { ty: ty.clone(), ..joined })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Device;
    use crate::dtype::DType;

    #[test]
    fn appending_seldom_moves_and_changes_no_other_array() {
        let device = Device::default_device().unwrap();
        let rows = |value: i32, count: usize| {
            Array::filled(device, Number::Int(value.into()), Type::new(DType::I32, &[count.into(), Size::Const(3)]))
                .unwrap()
        };
        let mut stages = vec![rows(0, 0)];
        (0..300).for_each(|row| stages.push(stages[row as usize].append(&rows(row, 1)).unwrap()));
        let place = |array: &Array| array.storage.room().map(std::ptr::from_ref);
        let on_host = if cfg!(windows) { 5 } else { 2 };
        let moves = if device == Device::CPU { on_host } else { 8 };
        assert_eq!(stages.windows(2).filter(|pair| place(&pair[0]) != place(&pair[1])).count(), moves);

        let fork = stages[290].append(&rows(-1, 2)).unwrap();
        let expected: Vec<_> = (0..900).map(|element| element / 3).collect();
        assert_eq!(fork.to_vec::<i32>().unwrap(), [&expected[..870], &[-1; 6]].concat());
        [7, 291, 300].into_iter().for_each(|len| assert_eq!(stages[len].to_vec::<i32>().unwrap(), expected[..3 * len]));
    }
}
