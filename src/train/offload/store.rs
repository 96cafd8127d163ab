//! Tensors that wait on the host or on disk. Each is a lazy tensor, so any code can still read it.

use crate::backend::{Array, Device};
use crate::error::{Error, Result};
use crate::nn::Swap;
use crate::tensor::Tensor;
use parking_lot::Mutex;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

/// On disk it is one file without a name, which goes with the last of its tensors.
pub(super) struct Store(Option<Arc<Mutex<File>>>);

impl Store {
    pub fn new(place: &Swap) -> Result<Self> {
        let Swap::Disk(folder) = place else { return Ok(Self(None)) };
        let file = tempfile::tempfile_in(folder)
            .map_err(|cause| Error::io(format_args!("cannot offload to {}", folder.display()), cause))?;
        Ok(Self(Some(Arc::new(file.into()))))
    }

    /// A tensor that comes back to its device when it is read.
    pub fn put(&self, tensor: &Tensor) -> Result<Tensor> {
        let (tensor, device) = (tensor.uncached()?, tensor.device());
        let ty = tensor.ty()?.into_owned();
        let Some(file) = self.0.clone() else {
            let kept = Tensor::stored(tensor.array()?.to(Device::CPU)?);
            return Ok(Tensor::lazy(ty, device, move |part| {
                part.map_or(kept.clone(), |part| kept.shard_of(part)).to(device)
            }));
        };
        let start = tensor.array()?.read(|bytes| {
            let file = &mut *file.lock();
            let written = file.seek(SeekFrom::End(0)).and_then(|start| file.write_all(bytes).map(|()| start));
            written.map_err(|cause| Error::io("cannot offload a tensor", cause))
        })?;
        Ok(Tensor::lazy(ty.clone(), device, move |part| {
            let read = |offset: usize, buffer: &mut [u8]| {
                let file = &mut *file.lock();
                let read = file.seek(SeekFrom::Start(start + offset as u64)).and_then(|_| file.read_exact(buffer));
                read.map_err(|cause| Error::io("cannot read an offloaded tensor", cause))
            };
            let whole = Tensor::from(Array::read_from(device, ty.clone(), &read).map(Tensor::stored));
            part.map_or(whole.clone(), |part| whole.shard_of(part))
        }))
    }
}

/// Gives `work` each list of tensors in turn, in memory. Another thread fetches the next meanwhile.
pub(super) fn fetching(
    lists: Vec<(usize, Vec<Tensor>)>,
    mut work: impl FnMut(usize, Vec<Tensor>) -> Result<()>,
) -> Result<()> {
    std::thread::scope(|scope| {
        let (sender, fetched) = std::sync::mpsc::sync_channel(0);
        let fetch = |(number, list): (usize, Vec<Tensor>)| {
            (number, list.iter().map(Tensor::uncached).collect::<Result<Vec<_>>>())
        };
        let fetcher = move || _ = lists.into_iter().map(fetch).try_for_each(|list| sender.send(list).map_err(drop));
        let started = std::thread::Builder::new().name("sporecast-offload".into()).spawn_scoped(scope, fetcher);
        started.map_err(|cause| Error::io("cannot start a thread to fetch weights", cause))?;
        fetched.into_iter().try_for_each(|(number, list)| work(number, list?))
    })
}
