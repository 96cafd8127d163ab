//! Replaces a file whole or not at all: the new one is written under a temporary name, and then renamed.
//!
//! A writer holds a lock on its temporary file. So one without a lock is what a killed process has left, and the next save
//! in that folder removes it.

use parking_lot::Mutex;
use std::fs::{DirEntry, File, Permissions, TryLockError};
use std::io::{BufWriter, Error, ErrorKind, Result, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use tempfile::TempPath;

const PREFIX: &str = ".sporecast-";
const SUFFIX: &str = ".tmp";

/// The prefix, and a hash of this machine's name: not every shared file system shows the locks of other machines.
static LOCAL_PREFIX: LazyLock<String> = LazyLock::new(|| {
    format!("{PREFIX}{:08x}-", crc32fast::hash(&std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default()))
});

/// Where no lock can tell, a temporary file is abandoned once it has not been written to for so long.
const MAX_IDLE: Duration = Duration::from_secs(3600);

/// A folder is searched once in as many saves as it has thousands of entries, so that filling one takes linear time.
const ENTRIES_PER_SAVE: usize = 1000;

/// Dropping it leaves the earlier file, and nothing else.
pub(super) struct Replacement {
    file: BufWriter<File>,
    temporary: TempPath,
    path: PathBuf,
}

impl Replacement {
    /// A link is itself replaced, and the file that it leads to stays as it is. The permissions are kept.
    pub fn begin(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let (permissions, folder) = (permissions_to_keep(&path)?, path.parent().unwrap_or(&path));
        remove_abandoned(folder);
        let (file, temporary) = locked_temporary(folder)?;
        permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
        Ok(Self { file: BufWriter::with_capacity(64 << 10, file), temporary, path })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes)
    }

    pub fn commit(mut self) -> Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        // Unlike `TempPath::persist`, this replaces a file that is open on Windows too.
        std::fs::rename(&self.temporary, &self.path)?;
        self.temporary.disable_cleanup(true);
        // It makes the new name outlast a power cut. Not every system can.
        _ = File::open(self.path.parent().unwrap_or(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Writes a whole file as a [`Replacement`].
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut replacement = Replacement::begin(path)?;
    replacement.write(bytes)?;
    replacement.commit()
}

/// Gives the error that [`replace`] would for what is at `path`.
pub(crate) fn check_replaceable(path: &Path) -> Result<()> {
    permissions_to_keep(&std::path::absolute(path)?).map(drop)
}

/// Those of the file that is there. Whatever is not a file is refused.
fn permissions_to_keep(path: &Path) -> Result<Option<Permissions>> {
    let refuse = |cause| Err(Error::new(ErrorKind::InvalidInput, cause));
    match path.metadata() {
        Ok(target) if target.is_dir() => refuse("it is a folder"),
        Ok(target) if !target.is_file() => refuse("it is a pipe, a socket or a device, not a file"),
        Ok(_) if is_descriptor(path) => refuse("it stands for a stream of the process; give the file's own name"),
        Ok(target) => Ok(Some(target.permissions())),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        Err(_) if path.is_symlink() => refuse("it is a link to a file that does not exist"),
        Err(_) => Ok(None),
    }
}

/// Whether it leads to a file by way of an open descriptor, as `/dev/stdout` does when the output is redirected.
fn is_descriptor(path: &Path) -> bool {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let mut folders = std::iter::successors(Some(path.to_owned()), follow)
        .take(64)
        .filter_map(|hop| hop.parent()?.canonicalize().ok());
    folders.any(|folder| folder.starts_with("/proc") || folder == Path::new("/dev/fd"))
}

fn locked_temporary(folder: &Path) -> Result<(File, TempPath)> {
    loop {
        let created = (tempfile::Builder::new().prefix(&*LOCAL_PREFIX).rand_bytes(12).suffix(SUFFIX))
            .make_in(folder, |path| File::create_new(path));
        let (file, temporary) = created?.into_parts();
        // Until it has its lock, another save can take it for abandoned. Some file systems have no locks.
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && temporary.try_exists()? {
            return Ok((file, temporary));
        }
    }
}

fn remove_abandoned(folder: &Path) {
    /// The last large folder, and the saves in it that are still to go without a search.
    static SKIPS: Mutex<Option<(PathBuf, usize)>> = Mutex::new(None);
    if let Some((_, skips)) = SKIPS.lock().as_mut().filter(|(last, skips)| last == folder && *skips > 0) {
        *skips -= 1;
        return;
    }
    // What cannot be removed does not hinder the save.
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let count = entries.inspect(|entry| _ = remove_if_abandoned(entry)).count();
    if count >= ENTRIES_PER_SAVE {
        *SKIPS.lock() = Some((folder.into(), count / ENTRIES_PER_SAVE));
    }
}

fn remove_if_abandoned(entry: &DirEntry) -> Result<()> {
    let name = entry.file_name().into_string().unwrap_or_default();
    if !(name.starts_with(PREFIX) && name.ends_with(SUFFIX) && entry.file_type()?.is_file()) {
        return Ok(());
    }
    let file = File::open(entry.path())?;
    let is_abandoned = match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => false,
        Ok(()) if name.starts_with(&*LOCAL_PREFIX) => true,
        _ => file.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > MAX_IDLE),
    };
    if is_abandoned { std::fs::remove_file(entry.path()) } else { Ok(()) }
}
