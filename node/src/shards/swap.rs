//! Moves each set that this node holds to its canonical upload: stages, swaps, and lets the old shards go.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use parking_lot::Mutex;
use surety_proto::{
    api::SharedCopy,
    ids::{BlobHash, OrgId},
};
use tokio::{
    sync::{Notify, OwnedRwLockReadGuard, RwLock},
    time::timeout,
};

use super::{Manifest, SetKey, Sets, Shard, catalog::Upload, claims_of, names_in};
use crate::{
    backoff::Backoff,
    error::Result,
    inventory::{Inventory, Keep},
    removal::{Act, Order, Target},
};

const WORKER: &str = "shards";
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
/// A read is of a blob, so one that outlasts this can fail and cannot mix two uploads.
const STALLED_READ: Duration = Duration::from_mins(10);
const SETTLING: Duration = Duration::from_secs(2);

/// Orders what is done to one set.
#[derive(Default)]
pub struct Gate {
    /// Whoever changes which shards are held, or of which upload, has it.
    pub turn: tokio::sync::Mutex<()>,
    pub(super) choosing: tokio::sync::Mutex<()>,
    pub(super) at_origin: tokio::sync::Mutex<()>,
    pub(super) wake: Notify,
    reads: Mutex<Arc<RwLock<()>>>,
    /// What the swap waits for.
    pub note: Mutex<String>,
}

impl Gate {
    /// A read is open for as long as it has this.
    pub async fn open_read(&self) -> OwnedRwLockReadGuard<()> {
        let reads = self.reads.lock().clone();
        reads.read_owned().await
    }

    /// Waits for the reads that are open now. Later ones go ahead, so none pauses and they cannot starve a swap.
    async fn drain(&self) {
        let reads = std::mem::take(&mut *self.reads.lock());
        let _ = timeout(STALLED_READ, reads.write()).await;
    }
}

fn places(manifest: &Manifest, is_it: impl Fn(&Shard) -> bool) -> Vec<usize> {
    manifest.shards.iter().positions(is_it).collect()
}

/// The shards of `new` that stand for some of `old`.
fn carried(hashes: &BTreeSet<BlobHash>, old: &Manifest, new: &Manifest) -> BTreeSet<BlobHash> {
    let theirs = places(old, |shard| hashes.contains(&shard.content().hash));
    new.counterparts(old, &theirs).into_iter().map(|place| new.shards[place].content().hash).collect()
}

/// What was only cached needs no counterpart.
fn wanted(inventory: &Inventory, org: OrgId, old: &Manifest, new: &Manifest) -> Vec<usize> {
    new.counterparts(old, &places(old, |shard| is_kept(inventory, org, shard)))
}

fn is_kept(inventory: &Inventory, org: OrgId, shard: &Shard) -> bool {
    inventory.stored(org, shard.content()).any(|held| held.entry.is_sound() && held.entry.keep == Keep::Full)
}

impl Sets {
    pub fn gate(&self, key: &SetKey) -> Arc<Gate> {
        self.memory.gates.lock().entry(key.clone()).or_default().clone()
    }

    /// Gives each set a worker, and wakes it when its claims or the ranking have changed.
    pub async fn keep_following(self: Arc<Self>) {
        let (mut before, mut working) = (BTreeMap::new(), BTreeSet::new());
        loop {
            let changed = self.ledger.changed();
            let look = self.ledger.read(|state, _| {
                let sets = &state.inventory.setup().sets;
                let named = state.views.orgs().flat_map(|org| names_in(org).map(|name| (org.id, name)));
                let describe = |key: SetKey| {
                    let news = state.views.org(key.0).map(|org| (claims_of(org, &key.1), org.ranking()));
                    (key.clone(), (news, sets.get(&key).map(|holding| holding.manifest)))
                };
                named.chain(sets.keys().cloned()).map(describe).collect::<BTreeMap<_, _>>()
            });
            let now = look.await;
            for key in now.keys().filter(|&key| before.get(key) != now.get(key)) {
                if working.insert(key.clone()) {
                    self.activity.doing(WORKER, "keeps each set on its canonical upload");
                    self.tasks.spawn(self.clone().follow(key.clone()));
                } else {
                    self.gate(key).wake.notify_one();
                }
            }
            before = now;
            changed.await;
        }
    }

    /// Gives a swap that needs no fetch the time to finish, so that an answer shows its outcome.
    pub async fn settle(self: &Arc<Self>, key: &SetKey) {
        let swapped = async {
            loop {
                let changed = self.ledger.changed();
                if self.catalog(key).await.shared_copy() != SharedCopy::Staging {
                    break;
                }
                changed.await;
            }
        };
        let _ = timeout(SETTLING, swapped).await;
    }

    async fn follow(self: Arc<Self>, key: SetKey) {
        let (gate, mut retries) = (self.gate(&key), RETRIES);
        loop {
            let round = self.converge(&key, &gate).await;
            *gate.note.lock() = round.as_ref().err().map_or_default(ToString::to_string);
            if round.is_ok() {
                retries = RETRIES;
                gate.wake.notified().await;
            } else {
                let _ = timeout(retries.step(), gate.wake.notified()).await;
            }
        }
    }

    async fn converge(self: &Arc<Self>, key: &SetKey, gate: &Gate) -> Result<()> {
        loop {
            let (catalog, named) = (self.choose(key).await, key.clone());
            match (catalog.shared_copy(), catalog.held.clone()) {
                _ if catalog.entries.is_empty() => {
                    let forget = self.ledger.commit(move |draft| {
                        let is_gone =
                            draft.views.org(named.0).is_none_or(|org| claims_of(org, &named.1).is_empty());
                        if is_gone && draft.inventory.setup().sets.contains_key(&named) {
                            draft.inventory.edit_setup().sets.remove(&named);
                        }
                        Ok(())
                    });
                    return forget.await;
                }
                (SharedCopy::Staging, Some(old)) => self.swap(key, gate, old, catalog.canonical()?).await?,
                (SharedCopy::Choosing, _) => return catalog.canonical().map(drop),
                _ => return Ok(()),
            }
        }
    }

    /// It does nothing if the choice or the held shards have changed meanwhile.
    async fn swap(
        self: &Arc<Self>,
        key: &SetKey,
        gate: &Gate,
        (from, old): Upload,
        upload: Upload,
    ) -> Result<()> {
        let ((to, new), named, theirs) = (upload.clone(), key.clone(), old.clone());
        let staged = self.ledger.read(move |state, _| wanted(&state.inventory, named.0, &theirs, &new)).await;
        self.acquire(key, &upload, &staged, &Arc::default()).await?;
        *gate.note.lock() = "the new shards are here, and a read of the old ones is open".to_owned();
        gate.drain().await;

        let turn = gate.turn.lock().await;
        if self.catalog(key).await.canonical()?.0 != to {
            return Ok(());
        }
        let (named, (_, new)) = (key.clone(), upload);
        let commit = self.ledger.commit(move |draft| {
            let is_all_in = wanted(draft.inventory, named.0, &old, &new)
                .iter()
                .all(|&place| is_kept(draft.inventory, named.0, &new.shards[place]));
            let holding = draft
                .inventory
                .edit_setup()
                .sets
                .get_mut(&named)
                .filter(|holding| is_all_in && holding.manifest == Some(from));
            let Some(holding) = holding else { return Ok(Vec::new()) };
            // A service may still have the paths of the locked ones.
            let going = old.shards.iter().map(Shard::content).filter(|content| {
                !holding.locked.contains(&content.hash)
                    && new.shards.iter().all(|shard| shard.sha256 != content.hash.0)
            });
            let going = going.collect_vec();
            holding.locked = carried(&holding.locked, &old, &new);
            let removed = carried(&holding.removed, &old, &new);
            let staged: BTreeSet<_> = staged.iter().map(|&place| new.shards[place].content().hash).collect();
            holding.removed = &(&holding.removed | &removed) - &staged;
            holding.manifest = Some(to);
            Ok(going)
        });
        let (going, (org, set)) = (commit.await?, key.clone());
        drop(turn);

        gate.drain().await;
        let targets = self.ledger.read(move |state, _| {
            // Another set or root may want the same bytes here.
            let is_only_its = |content: &_| {
                state.views.org(org).and_then(|view| Some((view, view.blobs.find(content)?))).is_none_or(
                    |(view, blob)| {
                        let (paths, folder) = (
                            &view.names.paths,
                            view.shards_root()
                                .and_then(|root| view.names.paths.child(root.top, set.as_bytes())),
                        );
                        view.blobs
                            .files_with(blob)
                            .all(|file| Some(paths.parent(paths.parent(file.path))) == folder)
                    },
                )
            };
            Target::stored(state, going.into_iter().filter(is_only_its).map(|content| (org, content)))
        });
        let order = Order { enough_bytes: Some(u64::MAX), ..Order::new(Act::Drop, targets.await) };
        self.remover.remove(order, Arc::default()).await.map(drop)
    }
}
