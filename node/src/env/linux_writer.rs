//! Writes to the real disk.

use std::{
    ffi::OsStr,
    fs::{DirBuilder, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, FileExt},
        },
    },
    path::Path,
};

use itertools::Itertools;
use rustix::{
    fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid},
    io::Errno,
};
use surety_proto::{path, time::FileTime};

use super::{
    disk::{Kind, Stat},
    linux_disk::{LinuxFile, indirect_kind, open_inside, stat_at},
    writer::*,
};

/// Past this many paths, one sync of their file system is quicker than one of each.
const SYNCED_ONE_BY_ONE: usize = 8;

/// From fcntl(2).
const F_SETSIG: libc::c_int = 10;

pub struct LinuxWriter;

fn parent_of(at: At<'_>) -> io::Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path::split(at.inside);
    Ok((open_inside(at.top, folder, OFlags::PATH | OFlags::DIRECTORY)?, OsStr::from_bytes(name)))
}

fn open_to_read(At { top, inside }: At<'_>) -> io::Result<OwnedFd> {
    open_inside(top, if inside.is_empty() { b"." } else { inside }, OFlags::RDONLY | OFlags::NONBLOCK)
}

impl Writer for LinuxWriter {
    fn make_top(&self, top: &Path, access: Access) -> io::Result<()> {
        let new = top.ancestors().take_while(|folder| !folder.is_dir()).count();
        DirBuilder::new()
            .recursive(true)
            .mode(if access == Access::Private { 0o700 } else { 0o777 })
            .create(top)?;
        top.ancestors().skip(1).take(new).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    fn make_folder(&self, at: At<'_>) -> io::Result<()> {
        let (parent, name) = parent_of(at)?;
        match fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
            Err(Errno::EXIST) if stat_at(parent.as_fd(), name)?.kind == Kind::Folder => Ok(()),
            made => Ok(made?),
        }
    }

    fn make_symlink(&self, at: At<'_>, target: &[u8]) -> io::Result<()> {
        let (parent, name) = parent_of(at)?;
        Ok(fs::symlinkat(target, parent, name)?)
    }

    fn open(&self, at: At<'_>, executable: bool) -> io::Result<Box<dyn WritableFile>> {
        let (parent, name) = parent_of(at)?;
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file =
            fs::openat(parent, name, flags, Mode::from_raw_mode(if executable { 0o777 } else { 0o666 }))?;
        // Through a hard link, a write would change a file that lies elsewhere.
        if fs::fstat(&file)?.st_nlink > 1 {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        Ok(Box::new(LinuxFile(file.into())))
    }

    fn stat(&self, at: At<'_>) -> io::Result<Stat> {
        let (parent, name) = parent_of(at)?;
        stat_at(parent.as_fd(), name)
    }

    fn link_target(&self, at: At<'_>) -> io::Result<Vec<u8>> {
        let (parent, name) = parent_of(at)?;
        Ok(fs::readlinkat(parent, name, Vec::new())?.into_bytes())
    }

    fn copy_access(&self, from: At<'_>, to: At<'_>, executable: bool) -> io::Result<()> {
        let (model, file) = (fs::fstat(open_to_read(from)?)?, open_to_read(to)?);

        let mode = match model.st_mode & 0o777 {
            mode if executable == (mode & 0o100 != 0) => mode,
            mode if executable => mode | 0o100 | (mode & 0o044) >> 2,
            mode => mode & !0o111,
        };
        // Through a hard link, it would change a file that lies elsewhere.
        if fs::fstat(&file)?.st_nlink > 1 {
            return (model.st_mode & 0o777 == mode).ok_or(io::ErrorKind::TooManyLinks.into());
        }
        let _ = fs::fchown(&file, None, Some(Gid::from_raw(model.st_gid)));
        let _ = fs::fchown(&file, Some(Uid::from_raw(model.st_uid)), None);
        Ok(fs::fchmod(&file, Mode::from_raw_mode(mode))?)
    }

    fn set_mtime(&self, at: At<'_>, mtime: FileTime) -> io::Result<()> {
        let (parent, name) = parent_of(at)?;
        let last_modification = Timespec { tv_sec: mtime.seconds, tv_nsec: mtime.nanos.into() };
        let times =
            Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification };
        Ok(fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn rename(&self, from: At<'_>, to: At<'_>, may_replace: bool) -> io::Result<()> {
        let ((old_parent, old), (new_parent, new)) = (parent_of(from)?, parent_of(to)?);
        let flags = if may_replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        match fs::renameat_with(&old_parent, old, &new_parent, new, flags) {
            // NFS and older ZFS take no flags.
            Err(Errno::INVAL) if self.stat(to).is_ok() => Err(io::ErrorKind::AlreadyExists.into()),
            Err(Errno::INVAL) => Ok(fs::renameat(old_parent, old, new_parent, new)?),
            renamed => Ok(renamed?),
        }
    }

    fn remove(&self, at: At<'_>) -> io::Result<()> {
        let (parent, name) = parent_of(at)?;
        Ok(fs::unlinkat(parent, name, AtFlags::empty())?)
    }

    fn exchange(&self, one: At<'_>, other: At<'_>) -> io::Result<()> {
        let ((parent, name), (other_parent, other)) = (parent_of(one)?, parent_of(other)?);
        match fs::renameat_with(parent, name, other_parent, other, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL) => Err(io::ErrorKind::Unsupported.into()),
            exchanged => Ok(exchanged?),
        }
    }

    fn remove_folder(&self, at: At<'_>) -> io::Result<()> {
        let (parent, name) = parent_of(at)?;
        Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
    }

    /// The kernel refuses a read lease on such a file. One that it grants ends with `file`.
    #[allow(unsafe_code)]
    fn is_open_for_writing(&self, at: At<'_>) -> bool {
        let Ok(file) = open_to_read(at) else { return false };
        // Network file systems refuse leases for reasons of their own.
        if fs::fstatfs(&file).is_ok_and(|found| indirect_kind(found.f_type as u32).is_some()) {
            return false;
        }
        // SAFETY: these calls take integers only, and `file` is open.
        // A broken lease sends a signal: SIGURG is ignored, where the usual one would end the process.
        let is_refused = unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
                && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
        };
        is_refused && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
    }

    fn sync(&self, paths: &[At<'_>]) -> io::Result<()> {
        if paths.len() <= SYNCED_ONE_BY_ONE {
            return paths.iter().try_for_each(|&at| Ok(fs::fsync(open_to_read(at)?)?));
        }
        let devices: Vec<_> =
            paths.iter().map(|&at| self.stat(at).map(|stat| (stat.device, at))).try_collect()?;
        devices
            .into_iter()
            .unique_by(|&(device, _)| device)
            .try_for_each(|(_, at)| Ok(fs::syncfs(open_to_read(at)?)?))
    }
}

impl WritableFile for LinuxFile {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.0.set_len(length)
    }

    fn write_behind(&self) {
        let _ = fs::fadvise(&self.0, 0, None, fs::Advice::DontNeed);
    }
}
