//! A store that is a bucket. Each org's key prefix is in the inventory like a folder.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use surety_proto::ids::OrgId;

use super::{Bay, Packer};
use crate::{
    activity::Meter,
    error::{Error, Result},
    evidence::{IndexRequest, Indexer},
    inventory::{FolderId, FolderSetup, Inventory},
    ledger::Ledger,
    storage::{Place, Remote},
};

/// An upload harms nothing, so an older look at the marker will do for one.
const CONFIRMED_WITHIN: Duration = Duration::from_secs(10);

pub struct BucketStore {
    pub remote: Arc<dyn Remote>,
    pub packer: Arc<Packer>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) indexer: Arc<Indexer>,
}

fn folder_of(inventory: &Inventory, org: OrgId) -> Option<FolderId> {
    inventory.stores().find(|(_, setup, _)| setup.org == org).map(|(folder, ..)| folder)
}

impl BucketStore {
    pub(super) fn bay(&self, folder: FolderId, place: &Place) -> Result<Bay> {
        Ok(Bay { folder, stock: self.remote.stock(place)? })
    }

    /// Enters an org's prefix in the inventory, and lists what is there already.
    pub async fn open(&self, org: OrgId, meter: &Meter) -> Result<Bay> {
        let unused = || Error::Failed("this manager only reads its bucket".to_owned());
        let place = Arc::new(self.remote.store_place(org).ok_or_else(unused)?);
        let setup = FolderSetup { org, root: None, pin: None, place: place.clone() };
        let folder = match self.ledger.read(move |state, _| folder_of(&state.inventory, org)).await {
            Some(folder) => folder,
            None => {
                let register = self.ledger.commit(move |draft| {
                    Ok(folder_of(draft.inventory, org).unwrap_or_else(|| draft.inventory.add_folder(setup)))
                });
                register.await?
            }
        };
        let look =
            || self.indexer.outlook(folder, |outlook, _| (outlook.walked_at.is_some(), outlook.away.clone()));
        if !look().0 {
            self.indexer.index(vec![(folder, IndexRequest::default())], meter).await?;
        }
        match look() {
            (false, Some(why)) => Err(Error::Failed(why)),
            _ => self.bay(folder, &place),
        }
    }

    /// Names go first, so that no copy counts which the bucket alone could not restore.
    pub(super) async fn ready_for(&self, org: OrgId) -> Result<Bay> {
        self.remote.confirm(CONFIRMED_WITHIN).await?;
        self.packer.write_news(org).await?;
        self.open(org, &Meter::default()).await
    }

    /// Has the inventory follow a bucket that was moved to another prefix or name.
    pub(crate) async fn follow_move(&self) -> Result<()> {
        let remote = self.remote.clone();
        let commit = self.ledger.commit(move |draft| {
            let moved = draft.inventory.stores().filter_map(|(folder, setup, _)| {
                Some((folder, remote.store_place(setup.org).filter(|place| place.path != setup.place.path)?))
            });
            for (folder, place) in moved.collect_vec() {
                draft
                    .inventory
                    .edit_setup()
                    .folders
                    .entry(folder)
                    .and_modify(|setup| setup.place = Arc::new(place));
            }
            Ok(())
        });
        commit.await
    }

    pub(super) async fn adopt(&self) -> Result<()> {
        let new = self.ledger.read(|state, _| {
            state.joined_orgs().filter(|&org| folder_of(&state.inventory, org).is_none()).collect_vec()
        });
        for org in new.await.into_iter().filter(|&org| self.remote.store_place(org).is_some()) {
            self.open(org, &Meter::default()).await?;
        }
        Ok(())
    }
}
