//! Holds a listing against the inventory, and decides what must be read and what
//! each file must then turn out to be. It does no I/O.

use std::collections::{BTreeMap, HashMap};

use fixedbitset::FixedBitSet;
use surety_proto::{
    ids::{Content, HolderId},
    manifest::Body,
    path::RelPath,
    time::{FileTime, Moment},
};

use super::pinned::Pinned;
use crate::{
    inventory::{Entry, Files, Health, Keep, NEVER_READ},
    storage::{Focus, Listed, blob_at},
    views::{OrgView, Root},
};

#[derive(Default)]
pub struct Differences {
    /// Entries that need no read: folders, symlinks, and files that moved with their folder.
    pub ready: Vec<(RelPath, Entry)>,
    /// The path that each renamed file had.
    pub renamed: BTreeMap<RelPath, RelPath>,
    pub to_read: Vec<Candidate>,
    pub newly_gone: Vec<RelPath>,
    /// Gone at the last look too.
    pub still_gone: Vec<RelPath>,
}

pub struct Candidate {
    pub listed: Listed,
    /// What it held under this same size and mtime, or in a store at all. Anything else is damage.
    pub expected: Option<Content>,
}

impl Listed {
    pub fn entry(&self, body: Body<Content>, read_at: Moment, health: Health) -> Entry {
        Entry { health, ..Entry::new(body, self.signs, self.object, read_at) }
    }

    /// The body that it has, if it is a file, with these bytes.
    pub(super) fn with(&self, content: Content) -> Body<Content> {
        self.body.clone().map(|()| content)
    }

    fn is_unchanged(&self, entry: &Entry) -> bool {
        let is_file = entry.content().is_some();
        self.body == entry.body.clone().map(|_| ())
            && entry.health != Health::Changing
            && (!is_file || (self.signs, self.object) == (entry.signs, entry.object))
    }
}

/// Copying tools and some file systems keep whole seconds only.
fn is_same_mtime(left: FileTime, right: FileTime) -> bool {
    left.seconds == right.seconds && (left.nanos == right.nanos || left.nanos == 0 || right.nanos == 0)
}

/// What the root says of a file that this folder has not seen before, as after a move.
fn published_as(listed: &Listed, org: &OrgView, root: &Root, path: &RelPath) -> Option<Content> {
    org.state_at(root, path).shown().find_map(|version| {
        let content = org.blobs[*version.body.content()?].content;
        (content.size == listed.signs.size && is_same_mtime(version.mtime, listed.signs.mtime))
            .then_some(content)
    })
}

/// `listing` is complete within `focus` except for `unseen`.
pub fn compare(
    listing: Vec<Listed>,
    focus: &Focus,
    unseen: &Focus,
    files: &Files,
    root: Option<(&OrgView, &Root)>,
    pinned: Option<&Pinned<'_>>,
    is_store: bool,
) -> Differences {
    let (mut differences, mut seen) =
        (Differences::default(), FixedBitSet::with_capacity(files.paths.len() as usize));
    let mut moved = Vec::new();
    for listed in listing {
        let known = files.find(listed.path.as_bytes()).inspect(|(row, _)| seen.insert(row.bit()));
        let before = known.map(|(_, entry)| entry);
        // A store's marked blobs are the removal's to deal with.
        let has_moved = |entry: &Entry| {
            let is_back = entry.is_gone || (pinned.is_some() && entry.keep == Keep::GivenUp);
            (is_back || !listed.is_unchanged(entry)) && !(is_store && entry.is_evicting)
        };
        if before.is_none_or(has_moved) {
            moved.push((listed, before));
        }
    }
    moved.sort_by(|left, right| left.0.path.cmp(&right.0.path));
    // A folder that changes while it is listed can give a name twice.
    moved.dedup_by(|left, right| left.0.path == right.0.path);

    let mut gone_from = HashMap::new();
    let mut departed: Vec<_> = moved.iter().filter_map(|&(_, before)| before).collect();
    for (row, entry) in focus.tops().flat_map(|top| files.within(top)).filter(|(row, _)| !seen[row.bit()]) {
        let path = files.path(row);
        if !unseen.covers(path.as_bytes()) && entry.keep != Keep::GivenUp && !(is_store && entry.is_evicting)
        {
            gone_from.extend(
                (pinned.is_some() && entry.content().is_some()).then(|| (entry.object, path.clone())),
            );
            if entry.is_gone { &mut differences.still_gone } else { &mut differences.newly_gone }.push(path);
            departed.push(entry);
        } else if pinned.is_some() && entry.keep == Keep::GivenUp {
            // A crash may have left it under another name, where its rot must not pass for a new file (P4).
            departed.push(entry);
        }
    }
    let left: HashMap<_, _> = departed
        .into_iter()
        .filter(|entry| entry.content().is_some())
        .map(|entry| (entry.object, entry))
        .collect();

    for (listed, before) in moved {
        // The same stored object comes first: it knows best what a renamed file held.
        let same_object = left.get(&listed.object).copied().filter(|_| !is_store);
        if listed.body.content().is_some() {
            differences
                .renamed
                .extend(gone_from.remove(&listed.object).map(|from| (listed.path.clone(), from)));
        }
        let body = match &listed.body {
            Body::File { .. } => None,
            Body::Symlink(target) => Some(Body::Symlink(target.clone())),
            Body::Folder | Body::Deleted => Some(Body::Folder),
        };
        if let Some(body) = body {
            differences
                .ready
                .push((listed.path.clone(), listed.entry(body, Moment::default(), Health::Good)));
        } else if let Some(entry) = same_object.filter(|entry| listed.is_unchanged(entry)) {
            differences
                .ready
                .push((listed.path, Entry { is_gone: false, is_evicting: false, ..entry.clone() }));
        } else {
            let unedited = [same_object, before]
                .into_iter()
                .flatten()
                .find(|entry| is_store || listed.signs.look_unedited(&entry.signs));
            let expected = match (unedited, before, root) {
                (Some(entry), ..) => entry.content().copied(),
                // After a restore, the root knows of edits that the inventory does not.
                (None, _, Some((org, root))) => published_as(&listed, org, root, &listed.path),
                (None, None, None) if let Some(pinned) = pinned => pinned
                    .in_root(&listed.path)
                    .and_then(|path| published_as(&listed, pinned.org, pinned.root, &path)),
                _ => None,
            };
            differences.to_read.push(Candidate { listed, expected });
        }
    }
    differences
}

impl Differences {
    /// Takes a bucket's new objects for the blobs that their keys name, unread. They count only
    /// once a sample has proved them. One that names no blob of the org is left alone.
    pub fn adopt(&mut self, org: &OrgView, me: HolderId) {
        self.to_read.retain_mut(|Candidate { listed, expected }| {
            if expected.is_some() {
                return true;
            }
            let mut blobs =
                blob_at(listed.path.as_bytes()).into_iter().flat_map(|hash| org.blobs.with_hash(hash));
            let Some(blob) = blobs.find(|&blob| {
                org.blobs[blob].is_named() && org.blobs[blob].content.size == listed.signs.size
            }) else {
                return false;
            };
            let content = org.blobs[blob].content;
            // A sample of an earlier object would vouch for this one.
            let was_sampled = org.members.find(me).and_then(|me| org.claims.sample(blob, me)).is_some();
            if was_sampled {
                *expected = Some(content);
            } else {
                self.ready.push((
                    listed.path.clone(),
                    listed.entry(listed.with(content), NEVER_READ, Health::Good),
                ));
            }
            was_sampled
        });
    }
}

/// Whether so much is gone at once that it looks more like an accident than a wish.
pub fn is_mass_loss(lost_files: u64, files_before: u64) -> bool {
    lost_files >= 100 && lost_files * 2 > files_before
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mass_loss_is_over_half_and_at_least_a_hundred_files() {
        assert!(is_mass_loss(100, 199) && is_mass_loss(100, 100));
        assert!(!is_mass_loss(100, 200) && !is_mass_loss(99, 99));
    }
}
