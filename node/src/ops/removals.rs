//! Evicts and archives. Each names its copies, and the one removal routine decides.

use std::sync::Arc;

use surety_proto::{api, scope::Scope};

use super::{
    describe::describe_removal,
    select::{Selection, address, scope_of, select},
};
use crate::{
    activity::Meter,
    env::{Tasks, disk::Disk},
    error::{Error, Result},
    evidence::{IndexRequest, Indexer, published_root},
    inventory::{Health, Held, Local},
    ledger::{Caller, Ledger, State},
    peers::{Announcer, Peers},
    removal::{Act, Order, Remover, Target},
    storage::Remote,
};

pub struct Removals {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) announcer: Arc<Announcer>,
    pub(crate) remover: Arc<Remover>,
    pub(crate) remote: Option<Arc<dyn Remote>>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) tasks: Tasks,
}

pub(super) fn stored_copies(state: &State, selections: &[Selection<'_>]) -> Vec<Target> {
    Target::stored(
        state,
        selections.iter().flat_map(|selection| {
            let org = selection.org;
            selection.blobs().into_iter().map(move |blob| (org.id, org.blobs[blob].content))
        }),
    )
}

/// The held files in a scope, and every other name that this node has for the same stored bytes.
/// Also gives its folders and symlinks.
fn originals(state: &State, caller: Caller, scope: &Scope) -> Result<(Vec<Target>, Vec<Local>)> {
    let unheld = || Error::Invalid("archive takes a root that this node holds, or files in one".to_owned());
    let address = address(state, caller, scope)?.ok_or_else(unheld)?;
    let (org, root) = address.find(&state.views)?;
    let holds_it =
        |setup: &_| published_root(&state.views, state.me, setup).is_some_and(|(_, held)| held.id == root.id);
    let (folder, _, files) = state
        .inventory
        .folders()
        .find(|(_, setup, _)| setup.org == org.id && holds_it(setup))
        .ok_or_else(unheld)?;
    select(state, caller, scope)?;
    let within = || {
        files
            .within(address.path.as_ref().map_or(b"", |path| path.as_bytes()))
            .filter(|(_, entry)| entry.is_here())
    };
    if let Some((row, _)) = within().find(|(_, entry)| entry.health == Health::Changing) {
        return Err(Error::Conflict(format!(
            "{} is being changed, so its new bytes have no copy yet",
            files.path(row)
        )));
    }
    let others = within()
        .filter(|(_, entry)| entry.content().is_none())
        .map(|(row, _)| Local { folder, path: files.path(row) });
    let entries = within().map(|(_, entry)| entry);
    let names =
        entries.filter_map(|entry| Some((*entry.content()?, entry.object))).flat_map(|(content, object)| {
            let same = state
                .inventory
                .all_with(content.hash)
                .filter(move |held| held.entry.object == object && held.entry.is_here());
            same.filter_map(move |held: Held<'_>| {
                Some((state.inventory.folder(held.folder)?.0.org, content, held.local()))
            })
        });
    Ok((Target::group(names), others.collect()))
}

impl Removals {
    pub async fn evict(
        &self,
        caller: Caller,
        request: api::EvictRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_writer()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        if scope == Scope::Everything {
            return Err(Error::Invalid(
                "name what to evict; `surety drain` empties the whole store".to_owned(),
            ));
        }
        self.peers.refresh().await;
        let targets = self
            .ledger
            .read(move |state, _| {
                select(state, caller, &scope).map(|selections| stored_copies(state, &selections))
            })
            .await?;
        let order = Order {
            is_dry_run: request.dry_run,
            trusts_offline: request.trust_offline,
            ..Order::new(Act::Evict, targets)
        };
        Ok(describe_removal(&self.ledger, caller, self.remover.remove(order, meter).await?, request.dry_run)
            .await)
    }

    pub async fn archive(
        &self,
        caller: Caller,
        request: api::ArchiveRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_operator()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        // The user is about to delete these files, so an edit that was not seen yet must be.
        let named = scope.clone();
        let folders = self.ledger.read(move |state, _| {
            let address = address(state, caller, &named)?;
            let root =
                address.map(|address| address.find(&state.views).map(|(_, root)| root.id)).transpose()?;
            let held = state.inventory.folders().filter(|(_, setup, _)| root.is_some() && setup.root == root);
            Ok::<_, Error>(held.map(|(folder, ..)| (folder, IndexRequest::default())).collect())
        });
        self.indexer.index(folders.await?, &meter).await?;
        self.peers.refresh().await;
        let (targets, others) = self.ledger.read(move |state, _| originals(state, caller, &scope)).await?;
        let order = Order {
            is_dry_run: request.dry_run,
            trusts_offline: request.trust_offline,
            ..Order::new(Act::Archive, targets)
        };
        let removed = self.remover.remove(order, meter).await?;
        if removed.refusals.is_empty() && !request.dry_run {
            self.remover.give_up_the_rest(others).await?;
        }
        Ok(describe_removal(&self.ledger, caller, removed, request.dry_run).await)
    }
}
