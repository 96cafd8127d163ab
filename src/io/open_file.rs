//! A file that stays open for later reads, which fail once another program has written to it.
//!
//! Files are read and never mapped: a mapping shows what is written later, and raises a signal when the file shrinks.

use crate::error::{Error, Result, ensure, error};
use crate::tensor::lazy::Backing;
use parking_lot::RwLock;
use std::fs::{File, Metadata};
use std::io::{Read, Seek};
#[cfg(unix)]
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Two writes that are further apart get different timestamps, unless the file system counts whole seconds.
const TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

pub(super) struct OpenFile {
    #[cfg_attr(not(unix), expect(dead_code))]
    path: PathBuf,
    opened: Metadata,
    handle: RwLock<Handle>,
}

struct Handle {
    file: File,
    /// Whether it is a copy without a name, to which nobody can write.
    is_snapshot: bool,
}

fn unread(cause: std::io::Error) -> Error {
    Error::io("cannot read it", cause)
}

pub(super) fn changed() -> Error {
    error!(Io, "it may have been written to since it was opened, or its attributes have changed; open it again")
}

/// Whether the length and the time of the last write are the same.
pub(super) fn is_same_version(before: &Metadata, after: &Metadata) -> bool {
    before.len() == after.len() && before.modified().ok() == after.modified().ok()
}

impl OpenFile {
    pub fn new(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for ever.
        ensure!(path.metadata().map_err(unread)?.is_file(), Io, "cannot read it: it is not a file");
        let mut options = File::options();
        // FILE_SHARE_READ | FILE_SHARE_DELETE: it can be replaced and not written to, which Windows would tell too late.
        #[cfg(windows)]
        std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 1 | 4);
        let file = options.read(true).open(path).map_err(unread)?;
        let (opened, path) = (file.metadata().map_err(unread)?, std::path::absolute(path).map_err(unread)?);
        Ok(Self { path, opened, handle: RwLock::new(Handle { file, is_snapshot: false }) })
    }

    pub fn len(&self) -> u64 {
        self.opened.len()
    }

    /// Reads a small file twice, which shows a write that has left the timestamp as it was.
    pub fn read_whole(&self) -> Result<Vec<u8>> {
        let [mut first, mut second] = [(); 2].map(|()| vec![0; self.len() as usize]);
        self.read_at(0, &mut first)?;
        self.read_at(0, &mut second)?;
        if first == second { Ok(first) } else { Err(changed()) }
    }

    /// If the file has just been written, waits until another write would change its timestamp.
    pub fn wait_for_next_timestamp(&self) {
        #[cfg(unix)]
        let last_change = Duration::new(self.opened.ctime().max(0) as u64, self.opened.ctime_nsec() as u32);
        #[cfg(not(unix))]
        let last_change = (self.opened.modified().ok())
            .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
            .unwrap_or_default();
        let tick = if last_change.subsec_nanos() == 0 { COARSE_TICK } else { TICK };
        let age = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().abs_diff(last_change);
        std::thread::sleep(tick.saturating_sub(age));
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        #[cfg(unix)]
        let Handle { file, is_snapshot } = &*self.handle.read();
        #[cfg(unix)]
        let outcome = file.read_exact_at(buffer, offset);
        // Elsewhere a file has one position, so threads take turns.
        #[cfg(not(unix))]
        let Handle { file, is_snapshot } = &mut *self.handle.write();
        #[cfg(not(unix))]
        let outcome = file.seek(std::io::SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer));
        // A write changes the timestamp before the bytes, so the check comes last.
        if !*is_snapshot {
            self.check_unchanged(file)?;
        }
        outcome
            .map_err(|cause| if cause.kind() == std::io::ErrorKind::UnexpectedEof { changed() } else { unread(cause) })
    }

    fn check_unchanged(&self, file: &File) -> Result<()> {
        let is_unchanged = || {
            let now = file.metadata().map_err(unread)?;
            Ok::<_, Error>(is_same_version(&self.opened, &now) && !self.hides_a_write(&now))
        };
        if is_unchanged()? {
            return Ok(());
        }
        // A rename that is under way looks like a write.
        std::thread::sleep(TICK);
        if is_unchanged()? { Ok(()) } else { Err(changed()) }
    }

    /// `cp -p` can put the time of the last write back, but not that of the last change of any kind. A rename, a new link or
    /// new permissions change that too, and do no harm. One that leaves no other trace cannot be told from a write.
    #[cfg(unix)]
    fn hides_a_write(&self, now: &Metadata) -> bool {
        let last_change = |metadata: &Metadata| (metadata.ctime(), metadata.ctime_nsec());
        let attributes = |metadata: &Metadata| (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid());
        last_change(now) != last_change(&self.opened)
            && attributes(now) == attributes(&self.opened)
            && self.path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (now.dev(), now.ino()))
    }

    #[cfg(not(unix))]
    fn hides_a_write(&self, _: &Metadata) -> bool {
        false
    }
}

impl Backing for OpenFile {
    fn size(&self) -> u64 {
        self.len()
    }

    fn snapshot(&self) -> bool {
        let mut handle = self.handle.write();
        if handle.is_snapshot {
            return true;
        }
        let copy = tempfile::tempfile().and_then(|mut copy| {
            handle.file.rewind()?;
            std::io::copy(&mut (&handle.file).take(self.len()), &mut copy).map(|len| (copy, len))
        });
        match copy {
            Ok((file, len)) if len == self.len() && self.check_unchanged(&handle.file).is_ok() => {
                *handle = Handle { file, is_snapshot: true };
                true
            }
            _ => false,
        }
    }
}
