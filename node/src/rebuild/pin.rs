//! Works out from history which version each file of a pin showed. Otherwise a file that is only out
//! of date would be published as a conflict, or revived after its deletion.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use surety_proto::{
    ids::Content,
    manifest::Version,
    path::{self, RelPath},
};

use crate::{
    env::disk::{Disk, Signs},
    error::{Error, Result},
    inventory::{Entry, FolderSetup, Health, NEVER_READ},
    ledger::Ledger,
    storage::{Focus, Folder, Listed, MountRule, Source},
};

/// What history has under one name.
struct Past {
    listed: Listed,
    /// A version with the file's kind, size and mtime.
    same: Option<Version<Content>>,
    /// The latest that this node wrote.
    own: Option<Version<Content>>,
}

fn looks_like(Listed { body, signs, .. }: &Listed, version: &Version<Content>) -> bool {
    *body == version.body.clone().map(drop)
        && version
            .body
            .content()
            .is_none_or(|content| (content.size, version.mtime) == (signs.size, signs.mtime))
}

/// The entries that a pin starts with; none for any other folder. Each file is still read. This blocks.
pub fn recall(ledger: &Ledger, disk: Arc<dyn Disk>, folder: &FolderSetup) -> Result<Vec<(RelPath, Entry)>> {
    let (Some(inside), Some(root)) = (&folder.pin, folder.root) else { return Ok(Vec::new()) };
    let listing =
        Folder::new(disk, folder.place.clone(), false).survey(&Focus::everything(), MountRule::Remembered);
    let pasts =
        listing.map_err(Error::Failed)?.entries.into_iter().map(|listed| {
            (path::join(inside, listed.path.as_bytes()), Past { listed, same: None, own: None })
        });
    let pasts = RefCell::new(pasts.collect::<BTreeMap<_, _>>());
    ledger.versions(folder.org, root, b"", |path, version| {
        if let Some(past) = pasts.borrow_mut().get_mut(path.as_bytes()) {
            let is_own = version.stamp.author == ledger.me();
            for (latest, fits) in
                [(&mut past.same, looks_like(&past.listed, version)), (&mut past.own, is_own)]
            {
                if fits && latest.as_ref().is_none_or(|latest| latest.stamp < version.stamp) {
                    *latest = Some(version.clone());
                }
            }
        }
        false
    })?;

    Ok(ledger.read_blocking(|state, _| {
        // A version in the store may have come by `put`, and never have reached the pin.
        let came_from_pin = |version: &Version<Content>| {
            version.body.content().is_some_and(|&content| !state.inventory.has_stored(folder.org, content))
        };
        let entry = |Past { listed, same, own }| {
            // With no signs, a file that differs from what it showed is an edit, and not damage.
            let edited = || Some((own.filter(came_from_pin)?, Signs::default()));
            let (version, signs) = same.map(|same| (same, listed.signs)).or_else(edited)?;
            let unread = Entry::new(version.body, signs, listed.object, NEVER_READ);
            Some((listed.path, Entry { health: Health::Changing, ..unread }))
        };
        pasts.into_inner().into_values().filter_map(entry).collect()
    }))
}
