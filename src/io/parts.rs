//! A checkpoint that each rank has written a part of: a safetensors file for each, in a folder of their own, and beside that an index
//! of where each piece of each tensor is. The index is written last, and what it names is the checkpoint.

use super::files::{self, about};
use super::{Options, Weights};
use crate::backend::{Array, Device};
use crate::error::{Error, Result, ensure, error};
use crate::ir::Type;
use crate::shape::{Shard, Size};
use crate::tensor::Tensor;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

const INDEX: &str = "checkpoint.json";
pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    pub version: u32,
    pub step: u64,
    /// The subfolder of the ranks' files.
    pub folder: String,
    /// Each rank's random state.
    pub random: Vec<[u64; 2]>,
    pub pieces: Vec<Piece>,
}

/// A block of a tensor, which a rank's file has under the tensor's name.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub name: String,
    pub whole: Vec<usize>,
    pub corner: Vec<usize>,
    pub shape: Vec<usize>,
    pub rank: usize,
    pub checksum: u32,
}

pub(crate) fn file_name(rank: usize) -> String {
    format!("rank-{rank}.safetensors")
}

pub(crate) fn checksum(tensor: &Tensor) -> Result<u32> {
    tensor.uncached()?.array()?.read(|bytes| Ok(crc32fast::hash(bytes)))
}

pub(crate) fn is_checkpoint(folder: &Path) -> bool {
    folder.join(INDEX).symlink_metadata().is_ok()
}

impl Index {
    /// Whether the pieces of each tensor make it up, without a gap or an overlap.
    pub fn check(&self) -> Result<()> {
        let mut tensors = BTreeMap::<_, Vec<&Piece>>::new();
        self.pieces.iter().for_each(|piece| tensors.entry(&piece.name).or_default().push(piece));
        for (name, pieces) in tensors {
            let (whole, len) = (&pieces[0].whole, |shape: &[usize]| {
                shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size))
            });
            let is_inside = |piece: &&Piece| {
                let fits = |axis: usize| piece.corner[axis].saturating_add(piece.shape[axis]) <= whole[axis];
                piece.whole == *whole
                    && [piece.corner.len(), piece.shape.len()] == [whole.len(); 2]
                    && (0..whole.len()).all(fits)
            };
            let is_apart = |(at, piece): (usize, &&Piece)| {
                pieces[..at]
                    .iter()
                    .all(|other| overlap([[&other.corner, &other.shape], [&piece.corner, &piece.shape]]).is_none())
            };
            let covers = pieces.iter().all(is_inside)
                && pieces.iter().enumerate().all(is_apart)
                && pieces.iter().fold(0usize, |sum, piece| sum.saturating_add(len(&piece.shape))) == len(whole);
            ensure!(covers, Format, "the ranks' pieces of `{name}` do not make up one tensor of the shape {whole:?}");
        }
        Ok(())
    }

    pub fn commit(&self, folder: &Path) -> Result<()> {
        let (path, text) = (folder.join(INDEX), serde_json::to_vec(self).map_err(Error::other)?);
        about(&path, || files::write(&path, &Options::new(), |sink| sink(&text)))
    }
}

/// The whole tensors, each of which is put together when it is used, from the pieces that are needed.
pub(crate) fn open(folder: &Path) -> Result<(Weights, Index)> {
    let path = folder.join(INDEX);
    about(&path, || {
        let index: Index = serde_json::from_slice(&files::read(&path, &Options::new())?)
            .map_err(|cause| error!(Format, "it is not the index of a checkpoint: {cause}"))?;
        ensure!(
            index.version == VERSION,
            Format,
            "it has format version {}; update sporecast to read it",
            index.version
        );
        index.check()?;
        let (mut ranks, mut pieces) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for piece in &index.pieces {
            if let std::collections::btree_map::Entry::Vacant(entry) = ranks.entry(piece.rank) {
                entry.insert(Weights::open(files::beside(
                    &path,
                    &format!("{}/{}", index.folder, file_name(piece.rank)),
                )?)?);
            }
            let tensor =
                ranks[&piece.rank].tensors.get(&piece.name).filter(|tensor| tensor.shape().to_vec() == piece.shape);
            let lacking = || error!(Format, "the file of rank {} lacks its piece of `{}`", piece.rank, piece.name);
            pieces.entry(&piece.name).or_default().push((piece.clone(), tensor.ok_or_else(lacking)?.clone()));
        }
        let tensors =
            pieces.into_iter().map(|(name, pieces)| Ok((name.clone(), joined(pieces)?))).collect::<Result<_>>()?;
        Ok((Weights { tensors, ..Weights::default() }, index))
    })
}

/// The start and the end, along each axis, of what two blocks share.
fn overlap(blocks: [[&[usize]; 2]; 2]) -> Option<Vec<[usize; 2]>> {
    let [[a, a_lens], [b, b_lens]] = blocks;
    let span = |axis: usize| [a[axis].max(b[axis]), (a[axis] + a_lens[axis]).min(b[axis] + b_lens[axis])];
    (0..a.len()).map(span).map(|[start, end]| (start < end).then_some([start, end])).collect()
}

fn joined(pieces: Vec<(Piece, Tensor)>) -> Result<Tensor> {
    let (Piece { name, whole, .. }, first) = pieces[0].clone();
    let ty = Type { dtype: first.dtype(), shape: whole.iter().copied().map(Size::from).collect() };
    ty.check_limits()?;
    let are_alike = pieces.iter().all(|(_, tensor)| tensor.dtype() == ty.dtype);
    ensure!(
        are_alike && (pieces.len() == 1 || !first.is_quantized()),
        Format,
        "the pieces of `{name}` do not make up {ty}"
    );
    let (files, device) = (pieces.iter().flat_map(|(_, tensor)| tensor.files()).collect(), Device::default_device()?);
    Ok(Tensor::lazy_from_files(ty.clone(), device, files, move |part| assemble(&pieces, &ty, part, device).into()))
}

fn assemble(pieces: &[(Piece, Tensor)], ty: &Type, part: Option<&Shard>, device: Device) -> Result<Tensor> {
    let read = |(piece, tensor): &(Piece, Tensor)| {
        let tensor = tensor.uncached()?;
        ensure!(
            checksum(&tensor)? == piece.checksum,
            Format,
            "the piece of `{}` from rank {} is damaged",
            piece.name,
            piece.rank
        );
        Ok(tensor)
    };
    if let ([only], None) = (pieces, part) {
        return read(only);
    }
    let (whole, size) = (&pieces[0].0.whole, ty.dtype.dequantized().size());
    let (corner, shape) =
        part.map_or_else(|| (vec![0; whole.len()], whole.clone()), |part| (part.corner(), part.own_shape()));
    let ty = Type { dtype: ty.dtype.dequantized(), shape: shape.iter().copied().map(Size::from).collect() };
    let mut bytes = super::extent::zeroed(ty.bytes() as u64)?;
    for entry @ (piece, _) in pieces {
        let Some(spans) = overlap([[&corner, &shape], [&piece.corner, &piece.shape]]) else { continue };
        let (&[start, end], outer) = spans.split_last().unwrap_or((&[0, 1], &[]));
        // The place in a block of one of the shared rows.
        let offset = |mut row: usize, corner: &[usize], shape: &[usize]| {
            let (mut offset, mut stride) = (start - corner.last().unwrap_or(&0), *shape.last().unwrap_or(&1));
            for (axis, [start, end]) in outer.iter().enumerate().rev() {
                offset += (start + row % (end - start) - corner[axis]) * stride;
                (row, stride) = (row / (end - start), stride * shape[axis]);
            }
            offset * size
        };
        read(entry)?.cast(ty.dtype).array()?.read(|from| {
            for row in 0..outer.iter().map(|[start, end]| end - start).product() {
                let from = &from[offset(row, &piece.corner, &piece.shape)..][..(end - start) * size];
                bytes[offset(row, &corner, &shape)..][..from.len()].copy_from_slice(from);
            }
            Ok(())
        })?;
    }
    Array::from_bytes(device, ty, &bytes).map(Tensor::stored)
}
