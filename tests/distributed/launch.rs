//! Runs the calling test as a job.

use sporecast::prelude::*;
use std::path::{Path, PathBuf};
use std::process::Command;

const FOLDER: &str = "SPORECAST_TEST_FOLDER";

/// One that all ranks of all the test's jobs see, if this process is a rank.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER).map(PathBuf::from)
}

pub struct Ended {
    pub succeeded: bool,
    pub output: String,
}

pub fn job(ranks: usize, folder: &Path, variables: &[(&str, &str)]) -> Ended {
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new("mpirun")
        .args([
            "-n",
            &ranks.to_string(),
            "--timeout",
            "300",
            "--oversubscribe",
            "--bind-to",
            "none",
            "--allow-run-as-root",
        ])
        .args(["--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"])
        .arg(std::env::current_exe().unwrap())
        .args([&test, "--exact", "--nocapture"])
        .envs(variables.iter().copied())
        .env(FOLDER, folder)
        // Jobs that start at once race for Open MPI's own folder.
        .env("TMPDIR", folder)
        .output()
        .expect("these tests need Open MPI's mpirun");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!text.contains("time limit for job execution"), "the job hangs:\n{text}");
    Ended { succeeded: output.status.success(), output: text }
}

/// Runs `body`, which gets its rank and their number, in a job of each size in turn. Every rank must pass.
pub fn on_ranks(sizes: &[usize], body: impl FnOnce(usize, usize) -> Result<()>) {
    if folder().is_some() {
        distributed::init().unwrap();
        return body(distributed::rank(), distributed::size()).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    for &ranks in sizes {
        let Ended { succeeded, output } = job(ranks, folder.path(), &[]);
        assert!(succeeded && output.matches("1 passed").count() == ranks, "on {ranks} ranks:\n{output}");
    }
}
