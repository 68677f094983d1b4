//! A folder with one snapshot file for each rank.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use warmlane_core::Target;

use crate::format::{HEADER_BYTES, Header, MAX_SNAPSHOT_BYTES, RankKey};
use crate::{FormatError, Snapshot};

const EXTENSION: &str = "index";
const LOCK_FILE: &str = "warmlane.lock";
/// One name will do, as there is one writer. So crashes leave one such file at most.
const PARTIAL_FILE: &str = "warmlane.partial";
const NAME_CHARACTERS: usize = 48;

/// Keeps snapshots on disk. Any number of processes may read one folder, and one at a time writes.
///
/// All methods that touch the folder block.
#[derive(Debug)]
pub struct StateDir {
    path: PathBuf,
    /// The lock file, once this process has it. Also held through each change to the folder.
    writer: Mutex<Option<File>>,
}

/// Why a [`StateDir`] could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// Another process writes to this folder.
    #[error("another router keeps its state in {}", .0.display())]
    Taken(PathBuf),
    /// This file or folder cannot be read, and why.
    #[error("cannot read {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    /// This file or folder cannot be written, and why.
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    /// This file holds no usable snapshot, and why.
    #[error("cannot use {}: {}", .0.display(), .1)]
    Format(PathBuf, FormatError),
}

impl StateDir {
    /// The folder at `path`, which is not touched yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), writer: Mutex::default() }
    }

    /// The file for `target`. Any worker's name gives a plain file name of its own.
    pub fn file(&self, target: &Target) -> PathBuf {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let name: String = target.worker().chars().take(NAME_CHARACTERS).map(plain).collect();
        let (dp_rank, RankKey(key)) = (target.dp_rank(), RankKey::of(target));
        self.path.join(format!("{name}-{dp_rank}-{key:016x}.{EXTENSION}"))
    }

    /// The snapshot of `target`, if it has a file.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, is in a newer format, or holds another rank's index.
    pub fn load(&self, target: &Target) -> Result<Option<Snapshot>, StateError> {
        let path = self.file(target);
        let bytes = match read_start(&path, MAX_SNAPSHOT_BYTES + 1) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(StateError::Read(path, error)),
        };
        let snapshot = Snapshot::decode(&bytes).and_then(|snapshot| {
            let (worker, dp_rank) = (snapshot.target.worker(), snapshot.target.dp_rank());
            let why = format!("it is the index of {worker:?}, rank {dp_rank}");
            if snapshot.target == *target { Ok(snapshot) } else { Err(FormatError::Malformed(why)) }
        });
        snapshot.map(Some).map_err(|error| StateError::Format(path, error))
    }

    /// Makes the folder if need be, and becomes its writer until this is dropped or the process
    /// ends. [`save`](Self::save) does so too; this finds out earlier.
    ///
    /// # Errors
    /// If another process writes to the folder, or if the folder cannot be made or written.
    pub fn claim(&self) -> Result<(), StateError> {
        self.lock().map(drop)
    }

    /// Replaces a rank's file in one step, so that a crash leaves the old one or the new one. A
    /// file in a newer format is first renamed to end in `.format-N`.
    ///
    /// # Errors
    /// If the folder cannot be [claimed](Self::claim), the snapshot is over 1 GiB, or the file
    /// cannot be written.
    pub fn save(&self, snapshot: &Snapshot) -> Result<(), StateError> {
        let _writer = self.lock()?;
        let (path, partial) = (self.file(&snapshot.target), self.path.join(PARTIAL_FILE));
        let bytes = snapshot.encode().map_err(|error| StateError::Format(path.clone(), error))?;
        let write = || {
            let mut file = private().truncate(true).open(&partial)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            if let Some(version) = header(&path).and_then(|header| header.newer_version()) {
                fs::rename(&path, path.with_added_extension(format!("format-{version}")))?;
            }
            fs::rename(&partial, &path)?;
            File::open(&self.path)?.sync_all()
        };
        write().map_err(|error| {
            let _ = fs::remove_file(&partial);
            StateError::Write(path, error)
        })
    }

    /// Deletes the snapshots, other than those of `keep`, that were last written over `age` ago.
    /// Other files, and those in a newer format, stay.
    ///
    /// # Errors
    /// If the folder cannot be [claimed](Self::claim) or listed, or a file cannot be deleted.
    pub fn prune(&self, keep: &[Target], age: Duration) -> Result<(), StateError> {
        let _writer = self.lock()?;
        let keep: HashSet<PathBuf> = keep.iter().map(|target| self.file(target)).collect();
        let entries = fs::read_dir(&self.path);
        for entry in entries.map_err(|error| StateError::Read(self.path.clone(), error))?.flatten()
        {
            let path = entry.path();
            let written = entry.metadata().and_then(|metadata| metadata.modified());
            if path.extension().is_some_and(|extension| extension == EXTENSION)
                && !keep.contains(&path)
                && written.is_ok_and(|at| at.elapsed().is_ok_and(|elapsed| elapsed > age))
                && header(&path).is_some_and(|header| header.newer_version().is_none())
            {
                fs::remove_file(&path).map_err(|error| StateError::Write(path, error))?;
            }
        }
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Option<File>>, StateError> {
        let mut writer = self.writer.lock();
        let path = self.path.join(LOCK_FILE);
        // The folder may have been emptied or deleted since.
        if writer.is_none() || !path.exists() {
            *writer = None;
            let unwritable = |error| StateError::Write(self.path.clone(), error);
            fs::create_dir_all(&self.path).map_err(unwritable)?;
            let file = private().open(path).map_err(unwritable)?;
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => StateError::Taken(self.path.clone()),
                TryLockError::Error(error) => unwritable(error),
            })?;
            *writer = Some(file);
        }
        Ok(writer)
    }
}

/// A block's hash can confirm a guess at a prompt, so the files are their owner's alone.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

fn header(path: &Path) -> Option<Header> {
    Header::read(&read_start(path, HEADER_BYTES).ok()?)
}

fn read_start(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::with_capacity(metadata.len().min(most as u64) as usize);
    File::open(path)?.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
