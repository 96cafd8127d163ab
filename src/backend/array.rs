//! Elements that exist: a typed, strided view of memory that arrays share and nobody changes while it is shared.

use super::Device;
use super::cpu::Storage;
use super::growth::Room;
use crate::compiler::Layout;
use crate::dtype::{Convert, Element, Number, with_element};
use crate::error::{Result, ensure, error};
use crate::ir::{Literal, Op, Span, Type};
use crate::shape::{Size, Sizes};
use smallvec::SmallVec;
use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

/// Its sizes, offset and strides are all numbers.
#[derive(Clone)]
pub(crate) struct Array {
    pub(super) storage: Arc<Memory>,
    pub(super) layout: Layout,
    pub(super) ty: Type,
}

pub(crate) type Arrays = SmallVec<[Array; 1]>;

/// Fills a buffer with the bytes at an offset.
pub(crate) type ReadAt<'a> = dyn Fn(usize, &mut [u8]) -> Result<()> + Sync + 'a;

pub(super) struct Memory {
    pub contents: Contents,
    /// Set if arrays can grow in it.
    pub room: Option<Arc<Room>>,
}

pub(super) enum Contents {
    Host(Storage),
    /// Whatever the device's back end keeps.
    #[allow(dead_code, reason = "a build may have no other back end")]
    Device(Device, Box<dyn Any + Send + Sync>),
}

impl From<Contents> for Arc<Memory> {
    #[inline]
    fn from(contents: Contents) -> Self {
        Self::new(Memory { contents, room: None })
    }
}

impl From<Storage> for Arc<Memory> {
    #[inline]
    fn from(storage: Storage) -> Self {
        Contents::Host(storage).into()
    }
}

impl Memory {
    #[inline]
    pub fn host(&self) -> &Storage {
        match &self.contents {
            Contents::Host(storage) => storage,
            Contents::Device(..) => unreachable!("operands are checked to be on their operation's device"),
        }
    }
}

impl Array {
    /// `bytes` are valid elements in row-major order, exactly as many as the type has.
    pub fn from_bytes(device: Device, ty: Type, bytes: &[u8]) -> Result<Self> {
        assert!(ty.len().constant().is_some() && ty.bytes() == bytes.len());
        if ty.dtype.is_quantized() && device == Device::CPU {
            return Self::read_from(device, ty, &|offset, buffer| {
                buffer.copy_from_slice(&bytes[offset..][..buffer.len()]);
                Ok(())
            });
        }
        Ok(Self { storage: device.backend().upload(ty.dtype, bytes)?.into(), layout: Layout::ROW_MAJOR, ty })
    }

    /// As [`from_bytes`](Self::from_bytes), with the bytes that `read` gives from an offset on. It may be asked on several
    /// threads, for whole rows of a quantised type. The host takes no second copy.
    pub fn read_from(device: Device, ty: Type, read: &ReadAt) -> Result<Self> {
        let storage = match ty.dtype.is_quantized() && device == Device::CPU {
            true => Storage::of_blocks(&ty, read)?,
            false => Storage::read_from(ty.bytes(), read)?,
        };
        let storage = match device == Device::CPU {
            true => storage.into(),
            // SAFETY: so many bytes have just been written.
            false => device.backend().upload(ty.dtype, unsafe { storage.first_bytes(ty.bytes()) })?.into(),
        };
        Ok(Self { storage, layout: Layout::ROW_MAJOR, ty })
    }

    /// On the host they take memory only as they are overwritten.
    pub fn zeros(device: Device, ty: Type) -> Result<Self> {
        if device != Device::CPU {
            return Self::filled(device, Number::Int(0), ty)?.copied();
        }
        Ok(Self { storage: Storage::zeroed(ty.bytes())?.into(), layout: Layout::ROW_MAJOR, ty })
    }

    /// On the host, without a second copy of the elements at any time. They are exactly as many as the type has.
    pub fn from_vec<T: Element>(ty: Type, elements: Vec<T>) -> Result<Self> {
        assert_eq!((ty.dtype, ty.len().constant()), (T::DTYPE, Some(elements.len() as i64)));
        Ok(Self { storage: Storage::draining(elements)?.into(), layout: Layout::ROW_MAJOR, ty })
    }

    /// One stored element that stands for all.
    pub fn filled(device: Device, value: Number, ty: Type) -> Result<Self> {
        let upload = |bytes: &[u8]| device.backend().upload(ty.dtype, bytes);
        let storage = with_element!(ty.dtype, T => upload(bytemuck::bytes_of(&T::from_number(value))))?.into();
        Ok(Self { storage, layout: Layout::uniform(&ty.shape), ty })
    }

    /// A row-major array of a type that has one element.
    pub fn single(device: Device, value: Number, ty: Type) -> Result<Self> {
        Ok(Self { layout: Layout::ROW_MAJOR, ..Self::filled(device, value, ty)? })
    }

    #[inline]
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    #[inline]
    pub fn device(&self) -> Device {
        match self.storage.contents {
            Contents::Host(_) => Device::CPU,
            Contents::Device(device, _) => device,
        }
    }

    #[inline(never)]
    pub(super) fn len(&self) -> usize {
        self.ty.shape.iter().map(|size| size.constant().unwrap_or(0) as usize).product()
    }

    pub fn is_row_major(&self) -> bool {
        self.layout.is_row_major()
    }

    /// Whether it is a matrix whose columns, not its rows, lie together.
    pub fn is_column_major(&self) -> bool {
        self.ty.rank() == 2 && !self.is_row_major() && self.layout.strides(&self.ty.shape)[0].constant() == Some(1)
    }

    /// Whether no other array sees this memory.
    pub fn is_sole_owner(&self) -> bool {
        let sole = Arc::strong_count(&self.storage) == 1 && self.storage.room.is_none();
        // Whoever let go of the memory has finished reading it.
        fence(Ordering::Acquire);
        sole
    }

    #[inline]
    pub fn view(&self, op: &Op, ty: Type) -> Result<Self> {
        Ok(match self.layout.view(op, &self.ty.shape, &ty.shape) {
            Some(layout) => Self { storage: self.storage.clone(), layout, ty },
            None => Self { ty, ..self.copied()? },
        })
    }

    /// The slice at one position of the first axis, without that axis.
    pub fn row(&self, position: i64) -> Result<Self> {
        let span = Span { axis: 0, start: position.into(), step: 1, len: Size::ONE };
        self.view(&Op::Slice(span), self.ty.resized(0, Size::ONE))?.view(&Op::Reshape(Sizes::new()), self.ty.row())
    }

    /// The element of an `i64` without axes, as the size of an axis.
    pub fn to_size(&self) -> Result<i64> {
        let size = self.to_vec::<i64>()?[0];
        ensure!(size >= 0, Value, "a size cannot be negative, as {size} is");
        Ok(size)
    }

    pub(super) fn copied(&self) -> Result<Self> {
        if self.ty.dtype.is_quantized() {
            return self.read(|bytes| Self::from_bytes(self.device(), self.ty.clone(), bytes));
        }
        Ok(self.device().apply(&Op::Copy, &[self])?.remove(0))
    }

    #[inline(never)]
    pub fn row_major(&self) -> Result<Cow<'_, Self>> {
        if self.is_row_major() { Ok(Cow::Borrowed(self)) } else { self.copied().map(Cow::Owned) }
    }

    /// Shows `reader` the elements in row-major order, or the blocks of a quantised type as files have them.
    pub fn read<R>(&self, reader: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        let array = self.row_major()?;
        match array.storage.contents {
            Contents::Host(_) if self.ty.dtype.is_quantized() => reader(array.blocks()?.bytes()),
            Contents::Host(_) => reader(array.bytes()),
            Contents::Device(device, _) => reader(device.backend().download(&array)?.bytes()),
        }
    }

    /// `T` is the type of the elements.
    #[inline(never)]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read(|bytes| collect(bytemuck::checked::cast_slice(bytes)))
    }

    /// The same elements on `device`.
    pub fn to(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        self.read(|bytes| Self::from_bytes(device, self.ty.clone(), bytes))
    }

    /// Waits until the elements exist, and gives the error that a kernel met on the way to them.
    pub fn wait(&self) -> Result<()> {
        self.device().backend().wait(self)
    }

    /// As [`Self::wait`], but it waits only if some kernel could have met an error.
    pub fn check_fault(&self) -> Result<()> {
        self.device().backend().check_fault(self)
    }

    /// Refuses it as an input of a plan on `device`, unless it is there, row-major and of the type `wanted`.
    #[inline]
    pub(super) fn check_input(&self, device: Device, wanted: &Type) -> Result<()> {
        #[cold]
        fn refuse(array: &Array, device: Device, wanted: &Type) -> Result<()> {
            device.check_holds(array)?;
            ensure!(array.is_row_major(), Compile, "a compiled graph was given {} that is not row-major", array.ty);
            Err(error!(Compile, "a compiled graph was given {} where {wanted} belongs", array.ty))
        }
        let (shape, sizes) = (&self.ty.shape[..], &wanted.shape[..]);
        // Both are numbers, which compare faster than sizes do.
        let is_equal = |sizes: (&Size, &Size)| matches!(sizes, (Size::Const(a), Size::Const(b)) if a == b);
        let has_shape = shape.len() == sizes.len() && shape.iter().zip(sizes).all(is_equal);
        let fits = has_shape && self.ty.dtype == wanted.dtype && self.is_row_major() && self.device() == device;
        if fits { Ok(()) } else { refuse(self, device, wanted) }
    }

    pub fn to_literal(&self) -> Result<Literal> {
        Ok(Literal { ty: self.ty.clone(), bytes: self.read(collect)? })
    }
}

fn collect<T: Copy>(elements: &[T]) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    let reserved = vec.try_reserve_exact(elements.len());
    reserved.map_err(|_| error!(Memory, "cannot allocate {} bytes to read the tensor", size_of_val(elements)))?;
    vec.extend_from_slice(elements);
    Ok(vec)
}
