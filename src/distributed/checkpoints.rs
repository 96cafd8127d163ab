//! Checkpoints of which each rank writes its own part.

use crate::cell::Cell;
use crate::cell::state::read_together;
use crate::error::{Error, Result, ensure, error};
use crate::io::parts::{self, Index, Piece};
use crate::io::{restore_from, save_tensors};
use crate::ops::{get_rng_state, set_rng_state, state_of, words_of};
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};
use rustc_hash::FxHashSet;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

const PREFIX: &str = "sporecast-step-";

/// A folder, which all ranks see, that holds a job's latest checkpoint. Each rank writes only its own parts, and a new checkpoint counts
/// only once all have. So whenever a rank is killed, the folder has a whole one.
///
/// Any number of ranks can restore it, however they split the tensors, and [`io::restore`](crate::io::restore) reads the folder too.
///
/// ```
/// # use sporecast::prelude::*;
/// # let folder = tempfile::tempdir().unwrap();
/// let (net, checkpoints) = (nn::Dense::new(4, 2), distributed::Checkpoints::new(folder.path()));
/// let opt = optim::Adam::new(net.trainable_params(), 1e-3);
/// for step in checkpoints.restore(&(&net, &opt))?.unwrap_or(0)..3 {
///     opt.step(&value_and_grad(&net, || net.call(&Tensor::randn([8, 4])).square().mean_all())?.1)?;
///     checkpoints.save(&(&net, &opt), step + 1)?;
/// }
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
}

/// Gives every rank each one's result, or an error if any has failed.
fn on_all<T: Serialize + DeserializeOwned>(purpose: &'static str, outcome: Result<T>) -> Result<Vec<T>> {
    let told = outcome.as_ref().map_err(ToString::to_string);
    let all = ProcessGroup::all()?.gather_value(purpose, &serde_json::to_value(told).map_err(Error::other)?);
    outcome?;
    let parsed = |(rank, told): (usize, serde_json::Value)| {
        let told: Result<T, String> = serde_json::from_value(told).map_err(Error::other)?;
        told.map_err(|cause| error!(Distributed, "rank {rank} has failed at {purpose}: {cause}"))
    };
    all?.into_iter().enumerate().map(parsed).collect()
}

impl Checkpoints {
    /// The folder is made when it is first needed. Only one job may use it.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// Saves the cell's parameters, this thread's random state, and a number such as that of the steps done. Every rank must call it.
    /// Their cells may differ, as the stages of a pipeline do. Of a tensor that several have under one name, the first rank's is kept.
    ///
    /// # Errors
    /// On every rank, if one cannot write or they give different numbers. The earlier checkpoint then stays.
    #[track_caller]
    pub fn save(&self, cell: &(impl Cell + ?Sized), step: u64) -> Result<()> {
        operation_with("Checkpoints::save", &[], || self.write(&cell, step))
    }

    fn write(&self, cell: &dyn Cell, step: u64) -> Result<()> {
        let (parameters, rank) = (cell.get_parameters(), ProcessGroup::all()?.rank());
        let values = read_together(&parameters);
        let describe = || {
            parameters.check_names()?;
            let piece = |((name, parameter), value): ((&String, &crate::Parameter), &Tensor)| {
                let (whole, shape) = (parameter.whole_shape()?, value.shape().to_vec());
                let corner = parameter.layout().map_or_else(|| vec![0; whole.len()], |layout| layout.corner());
                Ok(Piece { name: name.clone(), whole, corner, shape, rank, checksum: 0 })
            };
            let pieces =
                parameters.names().iter().zip(&parameters).zip(&values).map(piece).collect::<Result<Vec<_>>>()?;
            Ok((step, RandomState::new().hash_one(0), pieces))
        };
        let all = on_all("the start of a save", describe())?;
        ensure!(
            all.iter().all(|entry| entry.0 == step),
            Distributed,
            "the ranks save different steps; this one has {step}"
        );
        // No save writes into the folder of another, even of the same step.
        let (name, mut taken) = (format!("{PREFIX}{step}-{:016x}", all[0].1), FxHashSet::default());
        taken.extend(all[..rank].iter().flat_map(|entry| &entry.2).map(|piece| (&piece.name, &piece.corner)));
        let write = || {
            let local = Vec::from_iter(
                all[rank].2.iter().zip(&values).filter(|(piece, _)| !taken.contains(&(&piece.name, &piece.corner))),
            );
            let folder = self.folder.join(&name);
            std::fs::create_dir_all(&folder)
                .map_err(|cause| Error::io(format_args!("cannot make {}", folder.display()), cause))?;
            save_tensors(
                local.iter().map(|(piece, value)| (&piece.name, *value)),
                folder.join(parts::file_name(rank)),
            )?;
            let summed =
                |(piece, value): (&Piece, &Tensor)| Ok(Piece { checksum: parts::checksum(value)?, ..piece.clone() });
            Ok((local.into_iter().map(summed).collect::<Result<Vec<_>>>()?, state_of(&get_rng_state())?))
        };
        let (pieces, random): (Vec<_>, _) = on_all("the writing of its part", write())?.into_iter().unzip();
        let index = Index { version: parts::VERSION, step, folder: name.clone(), random, pieces: pieces.concat() };
        let commit =
            || index.check().and_then(|()| index.commit(&self.folder)).map(|()| remove_others(&self.folder, &name));
        on_all("the end of a save", if rank == 0 { commit() } else { Ok(()) }).map(drop)
    }

    /// Loads the cell and the random state from the latest checkpoint, if there is one, and gives its number. Every rank must call
    /// it, and reads only the pieces that it needs. A rank that the saving job did not have takes the random state of rank 0.
    ///
    /// # Errors
    /// As for [`io::restore`](crate::io::restore), on every rank, or if a piece is damaged or the ranks see different checkpoints.
    #[track_caller]
    pub fn restore(&self, cell: &(impl Cell + ?Sized)) -> Result<Option<u64>> {
        operation_with("Checkpoints::restore", &[], || {
            let rank = ProcessGroup::all()?.rank();
            let read = || {
                let (weights, Index { step, folder, random, .. }) = parts::open(&self.folder)?;
                restore_from(&cell, &weights.tensors, &self.folder)?;
                // The next save removes these files.
                cell.get_parameters()
                    .iter()
                    .filter(|get_parameter| !get_parameter.value().files().is_empty())
                    .try_for_each(|parameter| parameter.value().check())?;
                random
                    .get(rank)
                    .or(random.first())
                    .map_or(Ok(()), |&numbers| set_rng_state(&words_of(numbers, crate::Device::CPU)?))?;
                Ok((step, folder))
            };
            let all =
                on_all("the restoring of a checkpoint", parts::is_checkpoint(&self.folder).then(read).transpose())?;
            let are_alike = all.iter().all(|entry| *entry == all[0]);
            ensure!(
                are_alike,
                Distributed,
                "the ranks see different checkpoints in {}; they must share it",
                self.folder.display()
            );
            Ok(all[0].as_ref().map(|(step, _)| *step))
        })
    }
}

/// What cannot be removed now is at the next save.
fn remove_others(folder: &Path, kept: &str) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name != kept) {
            _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
