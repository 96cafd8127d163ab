//! Compiled kernels on disk, in CubeCL's own store. CubeCL fills that with PTX by itself, and this file adds text:
//! WGSL, and the winners of contests.

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::hash::StableHasher;
use cubecl_environment::persistence::{Access, Database, Origin};
use std::path::Path;
use std::sync::LazyLock;

/// An entry that is written and read back to try the file.
const PROBE: &str = "sporecast/probe";

pub static CACHE: LazyLock<Option<Cache>> = LazyLock::new(|| {
    let folder = std::env::var_os("SPORECAST_CACHE_DIR");
    if folder.as_ref().is_some_and(|folder| folder.is_empty()) {
        return None;
    }
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache = true;
    config.environment.path = folder.map_or(CacheConfig::Global, |folder| CacheConfig::Directory(folder.into()));
    let path = config.environment.path.root().join(cubecl::environment::file_name(&config.environment.name));
    discard_if_damaged(&path);
    // A program that has configured CubeCL itself keeps its choices.
    CubeClRuntimeConfig::try_set(config);
    Database::open_active().filter(|_| CubeClRuntimeConfig::get().compilation.cache).map(Cache)
});

/// CubeCL would do without a file that it cannot use, in every later run too.
fn discard_if_damaged(path: &Path) {
    let try_out = || match Database::open_at(path, Access::ReadWrite) {
        Ok(database) => {
            database.replace(PROBE, b"", b"sound", Origin::Local);
            database.get(PROBE, b"").is_some() && !database.summary().is_empty()
        }
        // Another process is using it.
        Err(reason) => ["busy", "lock"].iter().any(|word| reason.to_lowercase().contains(word)),
    };
    if path.exists() && !std::panic::catch_unwind(try_out).unwrap_or(false) {
        log::warn!("the kernel cache {} is damaged, and will be rebuilt", path.display());
        for suffix in ["", "-wal", "-shm", "-tshm"] {
            let mut file = path.as_os_str().to_owned();
            file.push(suffix);
            // Some of them do not exist, and without the cache kernels are only compiled again.
            std::fs::remove_file(file).ok();
        }
    }
}

pub struct Cache(Database);

impl Cache {
    /// The text that is kept under `key` for this build of the program.
    pub fn get(&self, key: u128) -> Option<String> {
        let entry = self.0.get(NAMESPACE.as_ref()?, &key.to_le_bytes())?;
        let (_, text) = entry.split_first_chunk().filter(|(sum, text)| **sum == checksum(key, text))?;
        String::from_utf8(text.into()).ok()
    }

    pub fn put(&self, key: u128, text: &str) {
        let Some(namespace) = &*NAMESPACE else { return };
        #[cfg(test)]
        crate::backend::cube::tests::cache::MISSES.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let entry = [&checksum(key, text.as_bytes()), text.as_bytes()].concat();
        self.0.replace(namespace, &key.to_le_bytes(), &entry, Origin::Local);
    }

    /// What is kept under `key`, or else what `make` gives, which is then kept.
    #[cfg(any(test, feature = "wgpu"))]
    pub fn text(&self, key: u128, make: impl FnOnce() -> Option<String>) -> Option<String> {
        self.get(key).or_else(|| make().inspect(|text| self.put(key, text)))
    }
}

static NAMESPACE: LazyLock<Option<String>> = LazyLock::new(|| {
    let program = std::env::current_exe().and_then(std::fs::metadata).ok()?;
    Some(format!("sporecast/text/{:x}", StableHasher::hash_one(&(program.len(), program.modified().ok()?))))
});

fn checksum(key: u128, text: &[u8]) -> [u8; 16] {
    StableHasher::hash_one(&(key, text)).to_le_bytes()
}
