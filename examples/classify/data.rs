//! The images to train on and to test on.

use sporecast::prelude::*;
use std::error::Error;
use std::io::Read;
use std::path::Path;

/// Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.
/// Each line has 64 pixels from 0 to 16, and then the label.
const DIGITS: &str = include_str!("digits.csv");

#[derive(Argument)]
pub struct Images {
    /// `[count, 1, side, side]`, from 0 to 1.
    pub pixels: Tensor,
    pub labels: Tensor,
}

impl Images {
    pub fn len(&self) -> usize {
        self.labels.dim(0).get()
    }

    fn new(pixels: &Tensor, brightest: f64, side: usize, labels: &Tensor) -> Result<Self> {
        let images =
            Self { pixels: (pixels / brightest).reshape((-1, 1, side, side)), labels: labels.cast(DType::I64) };
        images.pixels.check().map(|()| images)
    }
}

/// Every fifth digit is held out for the test.
pub fn digits() -> Result<(Images, Images), Box<dyn Error>> {
    let part = |held_out: bool| -> Result<Images, Box<dyn Error>> {
        let lines = DIGITS.lines().enumerate().filter(|(row, _)| (row % 5 == 4) == held_out);
        let numbers: Vec<f32> =
            lines.flat_map(|(_, line)| line.split(',')).map(str::parse).collect::<Result<_, _>>()?;
        let table = Tensor::from_slice(&numbers, [numbers.len() / 65, 65]);
        Ok(Images::new(&table.narrow(1, 0, 64), 16.0, 8, &table.select(1, 64))?)
    };
    Ok((part(false)?, part(true)?))
}

pub fn mnist(folder: &Path) -> Result<(Images, Images), Box<dyn Error>> {
    let part = |name: &str| -> Result<Images, Box<dyn Error>> {
        let (pixels, labels) =
            (idx(folder, &format!("{name}-images"), &[28, 28])?, idx(folder, &format!("{name}-labels"), &[])?);
        if pixels.dim(0) != labels.dim(0) || labels.dim(0) == 0 {
            return Err(format!(
                "{} has {} {name} images and {} labels",
                folder.display(),
                pixels.dim(0),
                labels.dim(0)
            )
            .into());
        }
        Ok(Images::new(&pixels, 255.0, 28, &labels)?)
    };
    Ok((part("train")?, part("t10k")?))
}

/// Reads a file in the IDX format, whose items are bytes of the shape `item`.
fn idx(folder: &Path, stem: &str, item: &[usize]) -> Result<Tensor, String> {
    let rank = 1 + item.len();
    let names =
        ["-", "."].map(|joint| ["", ".gz"].map(|ending| format!("{stem}{joint}idx{rank}-ubyte{ending}"))).concat();
    let path = names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    let path = path.ok_or_else(|| format!("{} has neither {} nor {}", folder.display(), names[0], names[1]))?;
    let problem = |what: &dyn std::fmt::Display| format!("{}: {what}", path.display());

    let mut bytes = std::fs::read(&path).map_err(|error| problem(&error))?;
    if path.extension().is_some_and(|ending| ending == "gz") {
        let packed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes).map_err(|error| problem(&error))?;
    }
    let parts = bytes.strip_prefix(&[0, 0, 8, rank as u8]).and_then(|rest| rest.split_at_checked(4 * rank));
    let (header, data) = parts.ok_or_else(|| problem(&format!("not an IDX file of bytes with {rank} axes")))?;
    let shape: Vec<_> = header.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    if shape[1..] != *item {
        return Err(problem(&format!("its items are {:?}, but LeNet-5 needs {item:?}", &shape[1..])));
    }
    let promised = shape[0] * item.iter().product::<usize>();
    if data.len() != promised {
        return Err(problem(&format!("its header promises {promised} bytes, but {} follow", data.len())));
    }
    Ok(Tensor::from_slice(data, shape))
}
