//! An org's views as pages, so that a start need not replay its manifests and ledgers.
//!
//! The other feeds are short, and are always replayed. The counts are always made anew.

use serde::{Deserialize, Serialize};
use surety_proto::{ids::HolderId, time::Moment};

use super::{OrgView, Root, blobs::Blobs, claims::Claims, members::Members, names::Names};
use crate::{
    feeds::Slot,
    tables::{Page, Shelf, load_summary, summary},
};

/// The batches that saved pages reflect.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub before: Slot,
    /// Except these, which were void.
    pub void: Vec<Slot>,
}

type Holders = Vec<(HolderId, Option<Moment>)>;

/// What an org's pages hold.
#[derive(Deserialize)]
pub struct SavedView {
    pub coverage: Coverage,
    clock: u64,
    holders: Holders,
    roots: Vec<Root>,
    names: Names,
    blobs: Blobs,
    claims: Claims,
}

impl SavedView {
    pub fn load(shelf: &dyn Shelf, is_wanted: impl FnOnce(&Coverage) -> bool) -> anyhow::Result<Self> {
        let mut saved: Self = load_summary(shelf)?;
        anyhow::ensure!(is_wanted(&saved.coverage), "it reflects other batches");
        let Self { names, blobs, claims, .. } = &mut saved;
        let (loaded, also) =
            rayon::join(|| names.load(shelf), || blobs.load(shelf).and_then(|()| claims.load(shelf)));
        loaded.and(also).map(|()| saved)
    }

    pub fn blob_count(&self) -> u32 {
        self.blobs.len()
    }
}

impl OrgView {
    /// The pages that changed since they were last taken.
    pub fn take_changed(&self, coverage: &Coverage) -> anyhow::Result<Vec<Page>> {
        let holders: Holders =
            self.members.all().iter().map(|member| (member.id, member.last_signed_at)).collect();
        let mut pages = vec![summary(&(
            coverage,
            self.clock,
            holders,
            &self.roots,
            &self.names,
            &self.blobs,
            &self.claims,
        ))?];
        self.names.take_changed(&mut pages)?;
        self.blobs.take_changed(&mut pages)?;
        self.claims.take_changed(&mut pages)?;
        Ok(pages)
    }

    /// Has a new view go on from a saved one.
    pub fn resume(&mut self, SavedView { coverage, clock, holders, roots, names, blobs, claims }: SavedView) {
        self.members = Members::default();
        for (id, last_signed_at) in holders {
            self.members
                .intern(id)
                .inspect(|&holder| self.members.edit(holder).last_signed_at = last_signed_at);
        }
        self.members.admit(&self.roster);
        self.root_by_id = roots.iter().map(|root| (root.id, root.index)).collect();
        self.counts.touch_all(&blobs);
        (self.saved, self.clock, self.roots) = (Some(coverage), clock, roots);
        (self.names, self.blobs, self.claims) = (names, blobs, claims);
    }
}
