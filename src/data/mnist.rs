//! Images and labels in MNIST's IDX format.

use super::Dataset;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::operation_with;
use crate::{DType, Tensor};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// MNIST has 47 million, and the largest of its kin 640 million.
const MAX_BYTES: u64 = 1 << 33;

/// A part of a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// The files whose names start with `train`.
    Train,
    /// Those with `t10k`.
    Test,
}

/// Reads a part of MNIST or Fashion-MNIST from the folder that has its four files, as [`mnist_files`] does.
///
/// # Errors
/// As for [`mnist_files`], or if a file is not there.
#[track_caller]
pub fn mnist(folder: impl AsRef<Path>, usage: Usage) -> Result<Dataset<(Tensor, Tensor)>> {
    let (folder, part) = (folder.as_ref(), if usage == Usage::Train { "train" } else { "t10k" });
    let find = |kind: &str, rank: u8| {
        let names = ["-", "."]
            .map(|joint| ["", ".gz"].map(|ending| format!("{part}-{kind}{joint}idx{rank}-ubyte{ending}")))
            .concat();
        let path = names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
        path.ok_or_else(|| error!(Io, "{} has neither {} nor {}", folder.display(), names[0], names[1]))
    };
    operation_with("mnist", &[], || mnist_files(find("images", 3)?, find("labels", 1)?))
}

/// Reads two IDX files of at most 8 GiB, which are gzipped if their names end in `.gz`. Each item is an `f32` image
/// `[1, height, width]` from 0 to 1, and an `i64` label. The bytes stay on the host until an item is read.
///
/// # Errors
/// If a file cannot be read or is damaged, or the two differ in their numbers of items.
#[track_caller]
pub fn mnist_files(images: impl AsRef<Path>, labels: impl AsRef<Path>) -> Result<Dataset<(Tensor, Tensor)>> {
    let (images, labels) = (images.as_ref(), labels.as_ref());
    operation_with("mnist_files", &[], || {
        let (([count, height, width], pixels), ([labelled], classes)) = (read(images)?, read(labels)?);
        ensure!(
            count == labelled,
            Format,
            "{} has {count} images, but {} has {labelled} labels",
            images.display(),
            labels.display()
        );
        let gather = Arc::new(move |indices: &[usize]| {
            let picked =
                Vec::from_iter(indices.iter().map(|index| &pixels[index * height * width..][..height * width]));
            let images = Tensor::from_vec(picked.concat(), [indices.len(), 1, height, width]).cast(DType::F32) / 255;
            let labels =
                Tensor::from_vec(indices.iter().map(|&index| i64::from(classes[index])).collect(), indices.len());
            Ok((images.into_checked()?, labels.into_checked()?))
        });
        let one = gather.clone();
        let read =
            move |[_, index]: [usize; 2]| one(&[index]).map(|(image, label)| (image.squeeze(0), label.squeeze(0)));
        Ok(Dataset::indexed(count, Arc::new(read), Some(gather)))
    })
}

fn read<const RANK: usize>(path: &Path) -> Result<([usize; RANK], Vec<u8>)> {
    let (shown, unread) = (path.display(), |cause| Error::io(format_args!("cannot read {}", path.display()), cause));
    let file = std::fs::File::open(path).map_err(unread)?;
    let is_packed = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
    let mut reader: Box<dyn Read> =
        if is_packed { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut next = |len: u64| {
        let mut bytes = Vec::new();
        reader.by_ref().take(len).read_to_end(&mut bytes).map(|_| bytes).map_err(unread)
    };
    let header = next(4 + 4 * RANK as u64)?;
    let sizes = header
        .strip_prefix(&[0, 0, 8, RANK as u8])
        .and_then(|sizes| <[[u8; 4]; RANK]>::try_from(sizes.as_chunks().0).ok());
    let sizes = sizes
        .ok_or_else(|| error!(Format, "{shown} is not an IDX file of bytes with {RANK} axes"))?
        .map(u32::from_be_bytes);
    let promised = sizes.iter().fold(1u64, |len, &size| len.saturating_mul(size.into()));
    ensure!(promised <= MAX_BYTES, Memory, "the header of {shown} promises the shape {sizes:?}, which is over 8 GiB");
    let bytes = next(promised + 1)?;
    let found = if bytes.len() as u64 > promised { "more".into() } else { bytes.len().to_string() };
    ensure!(
        bytes.len() as u64 == promised,
        Format,
        "the header of {shown} promises {promised} bytes, but {found} follow"
    );
    Ok((sizes.map(|size| size as usize), bytes))
}
