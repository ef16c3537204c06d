//! The databases' files: when a new one may be made, and what is said of one that is lost.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use redb::{Database, DatabaseError, StorageError, backends::FileBackend};

use super::{DATABASE, Home, durable};
use crate::{
    env::{Databases, OpenDatabase},
    error::{Doing, Error, Result, shown},
};

/// Only while this file is there may a database be made, so a lost one never passes for a first start.
const WANTED: &str = "db.wanted";
pub(super) const SPARE: &str = "db.spare";
const REGISTRY: &str = "registry.redb";
/// The hot state is in memory already, so a database needs little of its own.
const CACHE_BYTES: usize = 1 << 20;

fn open(dir: &Path, checks_every_page: bool) -> Result<Database, DatabaseError> {
    let may_be_new = dir.join(WANTED).exists();
    let file = durable::open_private(&dir.join(DATABASE), may_be_new)?;
    if !may_be_new && file.metadata()?.len() == 0 {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "it is empty").into());
    }
    open_file(file, checks_every_page)
}

/// It is only a cache, so one that is lost is begun anew.
fn open_registry(dir: &Path) -> Result<Database, DatabaseError> {
    let path = dir.join(REGISTRY);
    let open = || open_file(durable::open_private(&path, true)?, true);
    open().or_else(|fault| {
        let Some(loss) = loss_in(&fault) else { return Err(fault) };
        tracing::warn!("{} {loss}, and is made anew from {DATABASE}", shown(&path));
        durable::remove(&path)?;
        open()
    })
}

fn open_file(file: fs::File, checks_every_page: bool) -> Result<Database, DatabaseError> {
    redb::Builder::new()
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(checks_every_page)
        .create_with_backend(FileBackend::new(file))
}

/// What has become of the file, unless the fault lies elsewhere, as with a full disk.
fn loss_in(fault: &DatabaseError) -> Option<String> {
    let cause = match fault {
        DatabaseError::Storage(StorageError::Corrupted(cause)) => cause.clone(),
        DatabaseError::Storage(StorageError::Io(cause)) => match cause.kind() {
            ErrorKind::NotFound => return Some("is missing".to_owned()),
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => cause.to_string(),
            _ if cause.raw_os_error() == Some(libc::EIO) => cause.to_string(),
            _ => return None,
        },
        DatabaseError::UpgradeRequired(_) => fault.to_string(),
        _ => return None,
    };
    Some(format!("is damaged ({cause})"))
}

impl Home {
    pub fn databases(&self) -> Databases {
        let dir = self.dir.clone();
        Databases { main: self.database(), registry: Arc::new(move || open_registry(&dir)) }
    }

    /// The first opening checks every page, since redb may panic on a damaged one, or believe it.
    fn database(&self) -> OpenDatabase {
        let (dir, is_checked) = (self.dir.clone(), AtomicBool::new(false));
        Arc::new(move || {
            let database = open(&dir, !is_checked.load(Ordering::Relaxed)).map_err(|fault| {
                let Some(loss) = loss_in(&fault) else { return fault };
                let (file, dir) = (shown(&dir.join(DATABASE)), shown(&dir));
                let advice = format!(
                    "{file} {loss}; run `surety rebuild --data {dir}`, and then start as before. \
                     That keeps this node's id and its store, and gets the rest from its peers"
                );
                StorageError::Backend(advice.into()).into()
            })?;
            is_checked.store(true, Ordering::Relaxed);
            Ok(database)
        })
    }

    /// Moves a damaged database out of the way, and gives where to. A sound one is refused.
    pub(crate) fn set_database_aside(&self) -> Result<Option<PathBuf>> {
        let (path, name) = (self.dir.join(DATABASE), self.name_of(DATABASE));
        if !path.exists() {
            return Ok(None);
        }
        match open(&self.dir, true) {
            Ok(_) => {
                return Err(Error::Conflict(format!(
                    "{name} passes its checks; to rebuild it all the same, move it away first"
                )));
            }
            Err(fault) if loss_in(&fault).is_none() => return Err(fault).doing(format_args!("open {name}")),
            Err(_) => {}
        }
        let aside_as = |number: u32| self.dir.join(format!("{DATABASE}.damaged-{number}"));
        let aside = aside_as((1..u32::MAX).find(|&number| !aside_as(number).exists()).unwrap_or(0));
        durable::rename(&path, &aside).doing(format_args!("move {name} aside")).map(|()| Some(aside))
    }

    pub(crate) fn want_database(&self) -> Result<()> {
        self.write(WANTED, b"").map(drop)
    }

    /// From here on, a missing database is a lost one.
    pub(crate) fn note_database_made(&self) -> Result<()> {
        durable::remove(&self.dir.join(WANTED)).doing(format_args!("remove {}", self.name_of(WANTED)))
    }

    /// Whether this is the first start after `surety rebuild`.
    pub fn is_rebuilding(&self) -> bool {
        [WANTED, SPARE].iter().all(|file| self.dir.join(file).exists())
    }

    /// What a rebuild starts from; nothing at first.
    pub(crate) fn spare(&self) -> Result<Vec<u8>> {
        match fs::read(self.dir.join(SPARE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.doing(format_args!("read {}", self.name_of(SPARE))),
        }
    }

    pub(crate) fn save_spare(&self, spare: &[u8]) -> Result<()> {
        self.write(SPARE, spare).map(drop)
    }
}
