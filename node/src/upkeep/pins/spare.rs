//! Sees to it that a pin can do without the bytes that it is about to lose (P2), and removes whole pins.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, stream};
use itertools::Itertools;
use surety_proto::ids::{Content, OrgId};

use super::{Pins, Waiting, plan::Step, round::Site, write::Change};
use crate::{
    activity::Meter,
    error::{Error, Result},
    evidence::attest,
    inventory::{Entry, FolderId, Health, Local},
    ledger::State,
    removal::{Act, Order, Removed, Target},
    transfer::{Lot, Purpose, Suppliers, lots},
};

const LOTS_AT_ONCE: usize = 4;

/// The good copies among some of a pin's entries, if some version names them.
fn copies<'a>(
    state: &State,
    folder: FolderId,
    org: OrgId,
    steps: impl Iterator<Item = &'a Step>,
) -> Vec<Target> {
    let is_named =
        |content: &&Content| state.views.org(org).is_some_and(|org| org.blobs.find_named(content).is_some());
    Target::group(steps.filter_map(|step| {
        Some((org, *step.good_content().filter(is_named)?, Local { folder, path: step.name.clone() }))
    }))
}

impl Pins {
    /// Afterwards each good file that the changes would lose is given up, or has its bytes in the store.
    pub(super) async fn spare(&self, site: &mut Site, changes: &[Change]) -> Result<()> {
        let (folder, org, losing) =
            (site.folder, site.org, changes.iter().filter_map(Change::loses).cloned().collect_vec());
        if losing.is_empty() {
            return Ok(());
        }
        let sort = self.ledger.read(move |state, _| {
            let is_stored = |target: &Target| state.inventory.has_stored(org, target.content);
            let is_live_elsewhere = |target: &Target| {
                let names = state
                    .views
                    .org(org)
                    .and_then(|org| Some(org.blobs.files_with(org.blobs.find(&target.content)?).count()));
                names > Some(0) && !target.has_spare(state)
            };
            let copies = copies(state, folder, org, losing.iter()).into_iter();
            copies.partition::<Vec<_>, _>(|target| is_live_elsewhere(target) || is_stored(target))
        });
        let (kept, doubtful) = sort.await;
        let mut needed = kept.into_iter().map(|target| target.content).collect_vec();
        if !doubtful.is_empty() {
            let order = Order { enough_bytes: Some(u64::MAX), ..Order::new(Act::Archive, doubtful) };
            let refusals = self.remover.remove(order, Arc::default()).await?.refusals;
            needed.extend(refusals.into_iter().map(|refusal| refusal.content));
        }
        site.unkept = self.keep(org, needed, Purpose::Keepsake, Arc::default()).await.into_iter().collect();
        Ok(())
    }

    /// Copies this node's own bytes to its store, and gives those for which that failed.
    async fn keep(
        &self,
        org: OrgId,
        contents: Vec<Content>,
        purpose: Purpose,
        meter: Arc<Meter>,
    ) -> Vec<(Content, Error)> {
        let take = |contents: Vec<Content>| {
            let (intake, meter) = (self.intake.clone(), meter.clone());
            async move {
                let outcomes = intake
                    .take(
                        Lot { org, purpose, suppliers: Suppliers::own(), contents: contents.clone() },
                        meter,
                    )
                    .await;
                contents
                    .into_iter()
                    .zip(outcomes)
                    .filter_map(|(content, outcome)| Some((content, outcome.err()?)))
                    .collect_vec()
            }
        };
        let takes = lots(contents, |content| content.size).map(take).collect_vec();
        stream::iter(takes).buffer_unordered(LOTS_AT_ONCE).concat().await
    }

    /// Removes a pin's files and the pin, or else nothing. `terms` is an order with no targets.
    /// Also gives the names that are left as they are: the edits that stopped it, or files that changed at the last moment.
    pub async fn unpin(
        self: &Arc<Self>,
        folder: FolderId,
        terms: Order,
        keeps_cached: bool,
        meter: Arc<Meter>,
    ) -> Result<(Removed, Waiting)> {
        let (this, working) = (self.clone(), self.working(folder));
        let unpin = async move {
            let _turns = (working.turn.lock().await, this.indexer.turn(folder).await);
            this.remove_all(folder, terms, keeps_cached, meter).await
        };
        self.tasks.detached(unpin).await
    }

    async fn remove_all(
        self: &Arc<Self>,
        folder: FolderId,
        terms: Order,
        keeps_cached: bool,
        meter: Arc<Meter>,
    ) -> Result<(Removed, Waiting)> {
        self.ledger.recover().await?;
        let look = self.ledger.read(move |state, _| {
            let (setup, files) = state.inventory.folder(folder)?;
            let steps = files.iter().filter(|(_, entry)| !entry.is_ignored()).map(|(row, entry)| Step {
                name: files.path(row),
                have: Some(entry.clone()),
                want: None,
            });
            let steps = steps.sorted_by(|left, right| right.name.cmp(&left.name)).collect_vec();
            Some((setup.org, setup.place.path.clone(), copies(state, folder, setup.org, steps.iter()), steps))
        });
        let (org, top, targets, steps) =
            look.await.ok_or_else(|| Error::NotFound("it was unpinned meanwhile".to_owned()))?;
        let planter = self.planter.clone();
        let find_edits = move || {
            let tree = planter.tree(top)?;
            let edit = |step: &Step| {
                let why = match step.there()? {
                    Entry { health: Health::Damaged, is_unpublished: true, .. } => {
                        "its bytes changed under the same size and mtime".to_owned()
                    }
                    Entry { health: Health::Changing, .. } => "it is being changed".to_owned(),
                    Entry { is_unpublished: true, .. } => "it has an edit that is not published".to_owned(),
                    _ => step.as_seen(&tree).err()?.to_string(),
                };
                Some((step.name.clone(), (step.clone(), Error::Conflict(why))))
            };
            Ok::<_, Error>((steps.iter().filter_map(edit).collect::<Waiting>(), steps, tree))
        };
        let (edits, steps, tree) = self.tasks.blocking(find_edits).await?;
        if !edits.is_empty() {
            return Ok((Removed::default(), edits));
        } else if keeps_cached && terms.is_dry_run {
            return Ok((Removed::of(&targets, Vec::new()), edits));
        } else if keeps_cached {
            let contents: BTreeSet<_> = targets.iter().map(|target| target.content).collect();
            meter.begin("caching", contents.len() as u64, contents.iter().map(|content| content.size).sum());
            let failed = self.keep(org, contents.into_iter().collect(), Purpose::Cache, meter.clone()).await;
            if let Some((_, why)) = failed.into_iter().next() {
                return Err(Error::Failed(format!(
                    "cannot move the files to the cache, so the pin stays: {why}"
                )));
            }
        }
        let mut removed = self.remover.remove(Order { targets, ..terms.clone() }, meter.clone()).await?;
        if terms.is_dry_run || !removed.refusals.is_empty() {
            return Ok((removed, edits));
        }

        // After a crash, all else that is gone would pass for the user's deletion (P5).
        let rest = steps.iter().map(|step| Local { folder, path: step.name.clone() });
        self.remover.give_up_the_rest(rest.collect()).await?;
        let mut site = Site::new(folder, org, tree, meter, self.ledger.now().moment);
        let (tree, drafts) = (site.tree.clone(), self.indexer.take_drafts(folder));
        self.tasks.blocking(move || drafts.iter().for_each(|draft| tree.clear_draft(draft))).await;
        self.write(&mut site, steps.into_iter().map(Change::Remove).collect()).await?;
        self.ledger
            .commit(move |draft| {
                draft.inventory.release(&[folder]);
                Ok(())
            })
            .await?;
        for content in site.failed.values().filter_map(|(step, _)| step.good_content()) {
            (removed.files, removed.bytes) =
                (removed.files.saturating_sub(1), removed.bytes.saturating_sub(content.size));
        }
        attest::settle(&self.ledger).await.map(|()| (removed, site.failed))
    }
}
