//! Brings back the awaited orgs: the store first, then the feeds, and the user's folders last.
//!
//! Until the store is read, the node would withdraw its copies and fetch them again. Until the
//! names are here, it would publish a folder's files as new.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::ids::OrgId;
use tokio::time::sleep;

use super::{
    Keeper, pin,
    spare::{Part, other_members},
};
use crate::{
    activity::Meter,
    backoff::Backoff,
    error::{Error, Result, shown},
    evidence::IndexRequest,
    inventory::{FolderSetup, Inviter, Local},
};

const WORKER: &str = "rebuild";
const LONGEST_RETRY: Duration = Duration::from_secs(10);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), LONGEST_RETRY);

/// Whether a folder that was added meanwhile has taken an awaited one's place.
fn displaces(added: &FolderSetup, awaited: &FolderSetup) -> bool {
    let (one, other) = (&added.place.path, &awaited.place.path);
    let (is_same_root, overlaps) = (
        added.root.is_some() && added.root == awaited.root,
        one.starts_with(other) || other.starts_with(one),
    );
    match (&added.pin, &awaited.pin) {
        _ if added.place.is_store => false,
        (None, None) => is_same_root || (added.org == awaited.org && one == other),
        (Some(inside), Some(wanted)) => overlaps || (is_same_root && inside == wanted),
        _ => overlaps || is_same_root,
    }
}

impl Keeper {
    pub(super) async fn resume(self: Arc<Self>) {
        if self.awaited.lock().is_empty() {
            return;
        }
        let (activity, mut retries) = (self.ops.status.activity(), RETRIES);
        activity.doing(WORKER, "reads the store");
        while activity.ended(WORKER, self.read_store_and_enter_orgs().await).is_none() {
            sleep(LONGEST_RETRY).await;
        }
        activity.doing(WORKER, "asks the other members");
        loop {
            let awaited = self.awaited.lock().clone();
            let rounds = join_all(awaited.into_iter().map(|(org, part)| self.resume_org(org, part))).await;
            if activity.ended(WORKER, rounds.into_iter().collect::<Result<()>>()).is_some() {
                return activity.doing(WORKER, "done");
            }
            sleep(retries.step()).await;
        }
    }

    async fn read_store_and_enter_orgs(&self) -> Result<()> {
        let stores = self.ledger.read(|state, _| {
            let on_disks = state.inventory.stores().filter(|(_, setup, _)| !setup.place.is_remote);
            on_disks.map(|(folder, ..)| (folder, IndexRequest::default())).collect()
        });
        self.ops.folders.indexer.index(stores.await, &Meter::default()).await?;
        let awaited = self.awaited.lock().clone();
        let enter = self.ledger.commit(move |draft| {
            let (nobody, setup) =
                (Inviter { id: draft.me, addresses: Vec::new() }, draft.inventory.edit_setup());
            for (org, part) in awaited.into_iter().filter(|(org, _)| !setup.revoked_from.contains_key(org)) {
                setup.orgs.entry(org).or_insert_with(|| part.members.first().unwrap_or(&nobody).clone());
            }
            Ok(())
        });
        enter.await
    }

    async fn resume_org(&self, org: OrgId, Part { slug, members, folders }: Part) -> Result<()> {
        let look = self.ledger.read(move |state, _| {
            let known = state.views.org(org).map_or_default(|view| other_members(state, view));
            (known, state.inventory.setup().revoked_from.contains_key(&org))
        });
        let (known, is_revoked) = look.await;
        if !is_revoked {
            let members = members.iter().chain(&known).unique_by(|member| member.id);
            if !join_all(members.map(|member| self.catch_up(org, member))).await.contains(&true) {
                return Err(Error::Unreachable(format!("no other member of {slug} has answered yet")));
            }
            let mut round = Ok(());
            for folder in folders.into_iter().filter(|folder| !folder.place.is_store) {
                let path = folder.place.path.clone();
                let added = self.add(folder).await.map(|()| {
                    self.awaited.lock().entry(org).and_modify(|part| {
                        part.folders.retain(|awaited| awaited.place.path != path);
                    });
                });
                let unused = |why| Error::Failed(format!("cannot use {} yet: {why}", shown(&path)));
                round = round.and(added.map_err(unused));
            }
            round?;
        }
        self.awaited.lock().remove(&org);
        self.ledger.announce_reshaping();
        Ok(())
    }

    /// Gives whether this node now has all that the member has.
    async fn catch_up(&self, org: OrgId, &Inviter { id, ref addresses }: &Inviter) -> bool {
        let peers = &self.ops.orgs.peers;
        peers.expect_also(id, addresses);
        // A member that finds this node ignorant of the org sends it the membership.
        if let Err(Error::Unreachable(_)) = peers.push_to(id).await {
            return false;
        }
        let is_member = self
            .ledger
            .read(move |state, _| state.views.org(org).is_some_and(|org| org.members.get(id).is_some()));
        is_member.await && peers.pull_from(id).await.is_ok()
    }

    async fn add(&self, folder: FolderSetup) -> Result<()> {
        let (ledger, disk) = (self.ledger.clone(), self.ops.folders.disk.clone());
        let recall = self.tasks.blocking(move || {
            let is_known = |root| {
                ledger.read_blocking(|state, _| {
                    state.views.org(folder.org).is_some_and(|org| org.find_root(root).is_some())
                })
            };
            folder.root.is_none_or(is_known).ok_or_else(|| {
                Error::Unreachable("no member that has answered has the names of its root".to_owned())
            })?;
            Ok::<_, Error>((pin::recall(&ledger, disk, &folder)?, folder))
        });
        let (entries, folder) = recall.await?;
        let add = self.ledger.commit(move |draft| {
            if !draft.inventory.folders().any(|(_, added, _)| displaces(added, &folder)) {
                let folder = draft.inventory.add_folder(folder);
                for (path, entry) in entries {
                    draft.inventory.put(Local { folder, path }, Some(entry));
                }
            }
            Ok(())
        });
        add.await
    }
}
