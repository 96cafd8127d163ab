//! Compiled graphs on disk, so that a new process neither optimises nor plans them. An entry holds its whole key, which is all
//! that the compiler was given, and a checksum. One that differs in either is ignored, and replaced.

mod foreign;

pub(crate) use foreign::shared;

use super::{Compiled, Level, Role};
use crate::ir::Graph;
use foreign::Tables;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

struct Store {
    folder: PathBuf,
    program: PathBuf,
    /// Tells one build of the program from the next.
    build: String,
}

static STORE: LazyLock<Option<Store>> = LazyLock::new(|| {
    let folder = match std::env::var_os("SPORECAST_CACHE_DIR") {
        Some(folder) => Some(PathBuf::from(folder)).filter(|folder| !folder.as_os_str().is_empty())?,
        None => dirs::cache_dir()?.join("sporecast"),
    };
    let program = std::env::current_exe().ok()?;
    let file = std::fs::metadata(&program).ok()?;
    Some(Store { folder: folder.join("graphs"), program, build: format!("{} {:?}", file.len(), file.modified().ok()?) })
});

/// What is to be compiled.
pub(crate) struct Request<'a> {
    pub graph: &'a Graph,
    pub roles: &'a [Role],
    pub level: Level,
    /// The number of symbols that are not late.
    pub symbols: usize,
    /// All that the compiler's questions to the back end depend on.
    pub target: &'a str,
}

/// What `compile` has given for this request before, with `true`, or else what it gives now.
pub(crate) fn load_or(request: &Request, compile: impl FnOnce() -> Compiled) -> (Compiled, bool) {
    let (Request { graph, roles, level, symbols, target }, mut tables) = (request, Tables::default());
    let Some((store, key)) =
        STORE.as_ref().and_then(|store| Some((store, tables.write(&(graph, roles, *level as u8, symbols, target))?)))
    else {
        return (compile(), false);
    };
    // A new build takes the place of the old one's entry.
    let name = [store.program.as_os_str().as_encoded_bytes(), &key].map(crc32fast::hash);
    let path = store.folder.join(format!("{:08x}{:08x}{:x}", name[0], name[1], key.len()));
    let key = [store.build.as_bytes(), &key].concat();
    let mut load = || {
        let entry = std::fs::read(&path).ok()?;
        let (checksum, contents) = entry.split_first_chunk()?;
        tables.read(contents.strip_prefix(&key[..]).filter(|_| crc32fast::hash(contents).to_le_bytes() == *checksum)?)
    };
    if let Some(compiled) = load() {
        return (compiled, true);
    }
    let compiled = compile();
    let save = |contents: Vec<u8>| {
        std::fs::create_dir_all(&store.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&store.folder)?;
        file.write_all(&[&crc32fast::hash(&contents).to_le_bytes()[..], &contents].concat())?;
        file.persist(&path).map_err(std::io::Error::from)
    };
    if let Some(Err(error)) = tables.write_known(&compiled).map(|bytes| save([key, bytes].concat())) {
        log::warn!("cannot keep a compiled graph in {}: {error}", store.folder.display());
    }
    (compiled, false)
}
