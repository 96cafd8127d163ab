//! Jobs that are killed, and go on from their checkpoints.

use crate::decoder::by_hand;
use crate::launch::{folder, job};
use crate::meshes::{adam, batch, model, plain_step};
use crate::support::*;
use sporecast::distributed::{Checkpoints, Mesh, Sharded};
use sporecast::prelude::*;
use std::path::Path;
use std::time::{Duration, Instant};

const STEPS: u64 = 12;

/// With `KILL`, one rank kills itself at a moment that the number chooses, during a step or a save.
fn train(folder: &Path) -> Result<()> {
    distributed::init()?;
    let (rank, size) = (distributed::rank(), distributed::size());
    let sharded =
        Sharded::new(model(), &batch(0), &by_hand(&Mesh::new([("data", size.div_ceil(2)), ("model", size.min(2))])?))?;
    let (opt, checkpoints) = (adam(sharded.trainable_params()), Checkpoints::new(folder.join("saved")));
    let kill = std::env::var("KILL").ok().map(|number| number.parse::<u32>().unwrap());
    let first = checkpoints.restore(&(&sharded, &opt))?.unwrap_or(0);
    for step in first..STEPS {
        // The batch depends on the random state, which must come back too.
        let drawn = Tensor::randint(0, 1000, []).item::<i64>()?;
        plain_step(&sharded, &opt, &batch(drawn as u64))?.check()?;
        let start = Instant::now();
        checkpoints.save(&(&sharded, &opt), step + 1)?;
        match kill.filter(|number| *number as usize % size == rank) {
            Some(number) if step == first => {
                let delay = start.elapsed() * (number + 2) / 3;
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    std::process::Command::new("sh")
                        .args(["-c", &format!("kill -KILL {}", std::process::id())])
                        .status()
                });
            }
            Some(_) if step == first + 2 => std::thread::sleep(Duration::from_secs(60)),
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn a_killed_job_goes_on_to_the_same_bits_or_on_other_ranks() -> Result<()> {
    if let Some(folder) = folder() {
        return train(&folder);
    }
    let finish = |kills: &[&str], ranks: usize| {
        let folder = tempfile::tempdir().unwrap();
        for kill in kills {
            let ended = job(2, folder.path(), &[("KILL", kill)]);
            assert!(!ended.succeeded && ended.output.contains("signal 9"), "{}", ended.output);
        }
        let ended = job(ranks, folder.path(), &[]);
        assert!(ended.succeeded, "{}", ended.output);
        let tensors = io::load_checkpoint(folder.path().join("saved")).unwrap();
        Vec::from_iter(tensors.values().flat_map(values))
    };
    let undisturbed = finish(&[], 2);
    assert_eq!(finish(&["0", "1", "3"], 2), undisturbed);
    for ranks in [1, 4] {
        assert_near(&finish(&["2"], ranks), &undisturbed, 1e-5, "on other ranks");
    }
    Ok(())
}
