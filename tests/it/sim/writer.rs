//! Writes to the simulated disks, which can fill up and lose what was not synced.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use surety_node::env::{
    disk::Stat,
    writer::{Access, At, WritableFile, Writer},
};
use surety_proto::time::FileTime;

use super::disk::{self, Deed, Disks, SimDisk};

impl Disks {
    fn find(&self, At { top, inside }: At<'_>) -> io::Result<(&SimDisk, String)> {
        let disk = self.with(top);
        if disk.contents().is_unplugged {
            Err(ErrorKind::NotFound.into())
        } else {
            Ok((disk, disk.key(top, inside)))
        }
    }

    fn find_to_change(&self, at: At<'_>) -> io::Result<(&SimDisk, String)> {
        let (disk, path) = self.find(at)?;
        disk.power.draw()?;
        disk.report(Deed::Touched(&path));
        Ok((disk, path))
    }
}

impl SimDisk {
    /// The SHA-256 of each file that is in its place in the store.
    pub fn blobs(&self) -> Vec<String> {
        self.contents()
            .files
            .iter()
            .filter(|(path, _)| path.starts_with("blobs/") && !path.contains("/."))
            .map(|(_, file)| file.sha256.clone())
            .collect()
    }

    pub fn path_of_blob(&self, sha256: &str) -> Option<String> {
        self.contents().files.keys().find(|path| path.ends_with(sha256)).cloned()
    }
}

impl disk::At {
    fn change(&self, change: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        self.0.power.draw()?;
        let contents = &mut *self.0.contents();
        let mut bytes = contents.files.get(&self.1).ok_or(ErrorKind::NotFound)?.bytes.to_vec();
        let used = contents.files.values().map(|file| file.bytes.len()).sum::<usize>() - bytes.len();
        change(&mut bytes);
        if contents.fills_at.is_some_and(|limit| used + bytes.len() > limit) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.0.write_locked(contents, &self.1, bytes).is_dirty = true;
        // Bytes that are checked as they are written count as read.
        contents.note_read(&self.1, 0..usize::MAX);
        Ok(())
    }
}

impl WritableFile for disk::At {
    fn write_at(&self, new: &[u8], offset: u64) -> io::Result<()> {
        self.change(|bytes| {
            bytes.resize(bytes.len().max(offset as usize), 0);
            let rest = bytes.split_off(offset as usize);
            bytes.extend_from_slice(new);
            bytes.extend_from_slice(rest.get(new.len()..).unwrap_or_default());
        })
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.change(|bytes| bytes.resize(length as usize, 0))
    }
}

impl Writer for Disks {
    fn make_top(&self, top: &Path, _: Access) -> io::Result<()> {
        self.make_folder(At { top, inside: b"" })
    }

    fn make_folder(&self, at: At<'_>) -> io::Result<()> {
        let (disk, path) = self.find(at)?;
        if !disk.contents().folders.contains(&path) {
            self.find_to_change(at)?;
        }
        let contents = &mut *disk.contents();
        (!contents.files.contains_key(&path)).ok_or(ErrorKind::AlreadyExists)?;
        contents.folders.insert(path);
        Ok(())
    }

    fn make_symlink(&self, _: At<'_>, _: &[u8]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn open(&self, at: At<'_>, _: bool) -> io::Result<Box<dyn WritableFile>> {
        let (disk, path) = self.find_to_change(at)?;
        if disk.stat(&path).is_err() {
            disk.write_locked(&mut disk.contents(), &path, Vec::new());
        }
        Ok(Box::new(disk::At(disk.clone(), path)))
    }

    fn stat(&self, at: At<'_>) -> io::Result<Stat> {
        self.find(at).and_then(|(disk, path)| disk.stat(&path))
    }

    fn link_target(&self, _: At<'_>) -> io::Result<Vec<u8>> {
        Err(ErrorKind::InvalidInput.into())
    }

    fn copy_access(&self, _: At<'_>, to: At<'_>, _: bool) -> io::Result<()> {
        self.find_to_change(to).map(drop)
    }

    fn set_mtime(&self, at: At<'_>, mtime: FileTime) -> io::Result<()> {
        self.find_to_change(at).map(|(disk, path)| {
            disk.contents().files.get_mut(&path).into_iter().for_each(|file| file.signs.mtime = mtime)
        })
    }

    fn rename(&self, from: At<'_>, to: At<'_>, may_replace: bool) -> io::Result<()> {
        let ((disk, from), (_, to)) = (self.find_to_change(from)?, self.find(to)?);
        let mut contents = disk.contents();
        contents.before_setting_aside.take_if(|_| to.ends_with(".aside")).into_iter().for_each(|act| act());
        if !may_replace && (contents.files.contains_key(&to) || contents.folders.contains(&to)) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let mut file = contents.files.get(&from).ok_or(ErrorKind::NotFound)?.clone();
        contents.note_before(&[&from, &to]);
        contents.files.remove(&from);
        file.signs.ctime = disk.tick(&mut contents);
        let replaced = contents.files.insert(to.clone(), file.clone());
        drop(contents);
        replaced.iter().for_each(|replaced| disk.report(Deed::Deleted(&to, replaced)));
        if from.ends_with(".part") {
            disk.report(Deed::Named(&to, &file));
        } else if to.contains("a late save") {
            disk.report(Deed::TakenAway(&from, &file));
        }
        Ok(())
    }

    fn exchange(&self, one: At<'_>, other: At<'_>) -> io::Result<()> {
        let ((disk, one), (_, other)) = (self.find_to_change(one)?, self.find(other)?);
        let meddle = disk.contents().before_exchange.take();
        meddle.into_iter().for_each(|act| act());
        let contents = &mut *disk.contents();
        (contents.files.contains_key(&one) && contents.files.contains_key(&other))
            .ok_or(ErrorKind::NotFound)?;
        contents.note_before(&[&one, &other]);
        let mut files = [&other, &one].map(|path| contents.files.remove(path).unwrap());
        files.iter_mut().for_each(|file| file.signs.ctime = disk.tick(contents));
        contents.files.extend([one, other].into_iter().zip(files));
        Ok(())
    }

    fn remove_folder(&self, at: At<'_>) -> io::Result<()> {
        let (disk, path) = self.find_to_change(at)?;
        let (contents, inside) = (&mut *disk.contents(), format!("{path}/"));
        let is_empty =
            !contents.files.keys().chain(&contents.folders).any(|other| other.starts_with(&inside));
        is_empty
            .ok_or(ErrorKind::DirectoryNotEmpty)
            .map(|()| _ = contents.folders.remove(&path))
            .map_err(Into::into)
    }

    fn is_open_for_writing(&self, _: At<'_>) -> bool {
        false
    }

    fn remove(&self, at: At<'_>) -> io::Result<()> {
        let (disk, path) = self.find_to_change(at)?;
        let mut contents = disk.contents();
        contents.files.contains_key(&path).ok_or(ErrorKind::NotFound)?;
        contents.note_before(&[&path]);
        let file = contents.files.remove(&path).unwrap();
        drop(contents);
        disk.report(Deed::Deleted(&path, &file));
        Ok(())
    }

    fn sync(&self, paths: &[At<'_>]) -> io::Result<()> {
        paths.iter().try_for_each(|&at| {
            let (disk, path) = self.find(at)?;
            disk.power.draw().map(|()| disk.contents().sync(&path))
        })
    }
}
