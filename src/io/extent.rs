//! A range of bytes that is read on demand: of a file, of what a file decrypts to, or of memory.

use super::open_file::OpenFile;
use crate::error::{Result, ensure, error};
use bytes::Bytes;
use std::path::Path;
use std::sync::Arc;

/// So much is read or written at a time, and a file of no more is read whole.
pub(super) const BUFFER_LEN: usize = 1 << 20;

/// Takes the bytes of a file in order.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// Fills a buffer with the bytes at an offset.
type ReadAt = dyn Fn(u64, &mut [u8]) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(super) struct Extent {
    read_at: Arc<ReadAt>,
    start: u64,
    len: u64,
    /// Where the bytes come from, unless they are in memory.
    file: Option<Arc<OpenFile>>,
}

impl From<Bytes> for Extent {
    fn from(bytes: Bytes) -> Self {
        let len = bytes.len() as u64;
        let read_at = move |offset: u64, buffer: &mut [u8]| {
            buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file: None }
    }
}

impl Extent {
    /// All of a file. Every read gives the bytes that it has now, or an error.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(OpenFile::new(path)?);
        if file.len() <= BUFFER_LEN as u64 {
            return file.read_whole().map(|bytes| Bytes::from(bytes).into());
        }
        file.wait_for_next_timestamp();
        let (len, reader) = (file.len(), file.clone());
        let read_at = move |offset, buffer: &mut [u8]| reader.read_at(offset, buffer);
        Ok(Self { read_at: Arc::new(read_at), start: 0, len, file: Some(file) })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn file(&self) -> Option<&Arc<OpenFile>> {
        self.file.as_ref()
    }

    /// At most `len` bytes, from an offset on.
    pub fn slice(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start + offset, len: len.min(self.len - offset), ..self.clone() }
    }

    /// Removes its first bytes and gives them, if it has so many.
    pub fn take(&mut self, len: u64) -> Option<Self> {
        let front = (len <= self.len).then(|| self.slice(0, len))?;
        (self.start, self.len) = (self.start + len, self.len - len);
        Some(front)
    }

    /// As [`take`](Self::take), and reads them.
    pub fn take_array<const LEN: usize>(&mut self) -> Result<Option<[u8; LEN]>> {
        let mut bytes = [0; LEN];
        self.take(LEN as u64).map(|front| front.read_at(0, &mut bytes).map(|()| bytes)).transpose()
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        ensure!(offset.saturating_add(buffer.len() as u64) <= self.len, Format, "it is cut short");
        (self.read_at)(self.start + offset, buffer)
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.len)?;
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    /// Hands on all its bytes, and holds few at a time.
    pub fn stream(&self, sink: Sink) -> Result<()> {
        let mut buffer = vec![0; self.len.min(BUFFER_LEN as u64) as usize];
        for offset in (0..self.len).step_by(BUFFER_LEN) {
            let part = &mut buffer[..(self.len - offset).min(BUFFER_LEN as u64) as usize];
            self.read_at(offset, part)?;
            sink(part)?;
        }
        Ok(())
    }

    /// Each byte as two: its low four bits and its high ones, with their signs.
    pub fn nibbles(self) -> Self {
        let (len, file) = (2 * self.len, self.file.clone());
        let read_at = move |offset: u64, buffer: &mut [u8]| {
            let pairs = self.slice(offset / 2, (offset % 2 + buffer.len() as u64).div_ceil(2)).to_vec()?;
            let integers = pairs.into_iter().flat_map(|pair| [pair << 4, pair]).map(|high| (high as i8 >> 4) as u8);
            buffer.iter_mut().zip(integers.skip(offset as usize % 2)).for_each(|(byte, integer)| *byte = integer);
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file }
    }

    /// With the bytes of each element of this size in reverse.
    pub fn byte_swapped(self, size: usize) -> Self {
        let (len, file) = (self.len, self.file.clone());
        let read_at = move |offset: u64, buffer: &mut [u8]| {
            let skipped = (offset % size as u64) as usize;
            let mut bytes =
                self.slice(offset - skipped as u64, (skipped + buffer.len()).next_multiple_of(size) as u64).to_vec()?;
            bytes.chunks_mut(size).for_each(<[u8]>::reverse);
            buffer.copy_from_slice(&bytes[skipped..][..buffer.len()]);
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file }
    }

    /// The `len` bytes, in row-major order, of an array whose axes have these sizes and strides. The last axis is the bytes of an
    /// element, and all lie within this. Each read takes all of this, so it is best read at once.
    pub fn strided(self, axes: Vec<(u64, u64)>, len: u64) -> Self {
        let file = self.file.clone();
        let read_at = move |offset: u64, buffer: &mut [u8]| {
            let digit = |rest: &mut u64, &(size, _): &(u64, u64)| Some(std::mem::replace(rest, *rest / size) % size);
            let (source, mut index) = (self.to_vec()?, Vec::from_iter(axes.iter().rev().scan(offset, digit)));
            let mut at: u64 = index.iter().zip(axes.iter().rev()).map(|(index, (_, stride))| index * stride).sum();
            for byte in buffer {
                *byte = source[at as usize];
                for (index, &(size, stride)) in index.iter_mut().zip(axes.iter().rev()) {
                    if *index + 1 < size {
                        (*index, at) = (*index + 1, at + stride);
                        break;
                    }
                    at -= std::mem::take(index) * stride;
                }
            }
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file }
    }

    /// Parts of one file, one after another.
    #[cfg(feature = "mindspore")]
    pub fn concat(parts: Vec<Self>) -> Self {
        let add = |end: &mut u64, part: &Self| {
            *end += part.len;
            Some(*end)
        };
        let ends = Vec::from_iter(parts.iter().scan(0, add));
        let (len, file) = (ends.last().copied().unwrap_or(0), parts.first().and_then(|part| part.file.clone()));
        let read_at = move |mut offset: u64, mut buffer: &mut [u8]| {
            while !buffer.is_empty() {
                let index = ends.partition_point(|&end| end <= offset);
                let (part, left) = (&parts[index], ends[index] - offset);
                let (front, rest) = buffer.split_at_mut(left.min(buffer.len() as u64) as usize);
                part.read_at(part.len - left, front)?;
                (offset, buffer) = (offset + front.len() as u64, rest);
            }
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file }
    }

    /// What `decrypt` makes of each chunk of this length, in place. It also gets the chunk's number.
    #[cfg(feature = "encryption")]
    pub fn decrypted(
        self,
        chunk_len: usize,
        decrypt: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (len, file, chunk_len) = (self.len, self.file.clone(), chunk_len as u64);
        let read_at = move |mut offset: u64, mut buffer: &mut [u8]| {
            while !buffer.is_empty() {
                let (index, skipped) = (offset / chunk_len, (offset % chunk_len) as usize);
                let mut chunk = self.slice(index * chunk_len, chunk_len).to_vec()?;
                decrypt(index, &mut chunk)?;
                let (front, rest) = buffer.split_at_mut(buffer.len().min(chunk.len() - skipped));
                front.copy_from_slice(&chunk[skipped..][..front.len()]);
                (offset, buffer) = (offset + front.len() as u64, rest);
            }
            Ok(())
        };
        Self { read_at: Arc::new(read_at), start: 0, len, file }
    }
}

/// A buffer to read into.
pub(super) fn zeroed(len: u64) -> Result<Vec<u8>> {
    let bytes = usize::try_from(len).ok().and_then(|len| bytemuck::allocation::try_zeroed_vec(len).ok());
    bytes.ok_or_else(|| error!(Memory, "cannot allocate {len} bytes to read it"))
}
