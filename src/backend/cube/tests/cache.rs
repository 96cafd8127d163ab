//! The cache on disk is opened once for a process, so this test starts some.

use super::*;
use crate::backend::cube::launch::cache::CACHE;
use crate::ir::Unary;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

pub static MISSES: AtomicUsize = AtomicUsize::new(0);

const NAME: &str = "backend::cube::tests::cache::kernels_are_kept_and_a_damaged_cache_is_rebuilt";
const CHILD: &str = "SPORECAST_TEST_CHILD";

/// Runs a kernel in a new process, and gives the number of entries that the cache lacked.
fn misses(folder: &Path) -> usize {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--exact", NAME, "--nocapture"])
        .env(CHILD, "1")
        .env("SPORECAST_CACHE_DIR", folder)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text.split("misses: ").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).expect(&text)
}

#[test]
fn kernels_are_kept_and_a_damaged_cache_is_rebuilt() {
    if std::env::var_os(CHILD).is_some() {
        agree(&actual(), CLOSE, "a cached kernel", |device| vec![run(Op::Unary(Unary::Exp), &[&random(device, &[9])])]);
        let kept = CACHE.as_ref().unwrap().text(7, || Some("let kept = 1;".into()));
        assert_eq!(kept.unwrap(), "let kept = 1;");
        return println!("misses: {} ", MISSES.load(Ordering::Relaxed));
    }
    let folder = tempfile::tempdir().unwrap();
    let entries = 1 + runtimes().iter().filter(|runtime| runtime.capabilities.takes_wgsl).count();
    assert_eq!([misses(folder.path()), misses(folder.path())], [entries, 0]);
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.fill(0x5a),
        |bytes| bytes.truncate(bytes.len().min(5000)),
        |bytes| bytes.iter_mut().skip(4096).for_each(|byte| *byte = !*byte),
        |bytes| bytes.iter_mut().filter(|byte| **byte == b'=').for_each(|byte| *byte = b'<'),
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        for entry in std::fs::read_dir(folder.path()).unwrap() {
            let path = entry.unwrap().path();
            let mut bytes = std::fs::read(&path).unwrap();
            damage(&mut bytes);
            std::fs::write(path, bytes).unwrap();
        }
        assert_eq!([misses(folder.path()), misses(folder.path())], [entries, 0], "after damage {index}");
    }
}
