//! Tells the files of PyTorch and NumPy by their contents, whatever their names are.

use super::extent::Extent;
use super::stored::{Contents, Unread};
use super::{archive, numpy, pytorch};
use crate::error::Result;

/// Nothing for another kind of file.
pub(super) fn read(file: Extent) -> Result<Option<Contents<Unread>>> {
    let start = file.slice(0, 9).to_vec()?;
    Ok(Some(match start[..] {
        // A safetensors file can start like the others, with the length of its header.
        [_, _, _, _, 0, 0, 0, 0, b'{'] => return Ok(None),
        _ if start.starts_with(numpy::SIGNATURE) => numpy::read_npy(file)?,
        [0x80, 2..=5, 0x8a | 0x95, ..] => pytorch::read_pickles(file)?,
        _ if start.starts_with(archive::SIGNATURE) || start.starts_with(archive::EMPTY) => {
            let entries = archive::entries(&file)?;
            match entries.keys().find(|name| name.split_once('/').is_some_and(|(_, rest)| rest == "data.pkl")).cloned()
            {
                Some(pickle) => pytorch::read_archive(entries, &pickle)?,
                None => numpy::read_npz(entries)?,
            }
        }
        _ => return Ok(None),
    }))
}
