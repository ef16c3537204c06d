//! Lists, reads, fetches, locks and removes the shards of sets.

use std::{os::unix::ffi::OsStrExt, sync::Arc};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use surety_proto::{
    api,
    ids::{BlobHash, Content},
    text::to_fields,
};

use super::{Blobs, describe::describe_removal, select::find_org};
use crate::{
    activity::Meter,
    error::{Error, Result},
    inventory::{Holding, Keep},
    ledger::Caller,
    removal::{Act, Order, Target},
    shards::{Catalog, Manifest, SetKey, Sets, Shard, Trouble, claims_of, names_in},
    upkeep::Replicator,
};

pub struct Shards {
    pub(crate) sets: Arc<Sets>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) replicator: Arc<Replicator>,
    pub(crate) is_bucket: bool,
}

fn chosen(manifest: &Manifest, choice: Option<&api::Choice>) -> Result<Vec<usize>> {
    let api::Choice { shards, layers } = choice.cloned().unwrap_or_default();
    Ok(manifest.choose(&shards, &layers)?)
}

/// By layer, it leaves out the shards that other layers need too.
fn chosen_to_go(manifest: &Manifest, choice: Option<&api::Choice>) -> Result<Vec<usize>> {
    let Some(api::Choice { shards, layers }) = choice.filter(|choice| !choice.layers.is_empty()) else {
        return chosen(manifest, choice);
    };
    let by_index = if shards.is_empty() { Vec::new() } else { manifest.choose(shards, "")? };
    Ok(by_index.into_iter().merge(manifest.only_of(layers)?).dedup().collect())
}

fn hashes(manifest: &Manifest, indices: &[usize]) -> Vec<BlobHash> {
    indices.iter().map(|&index| BlobHash(manifest.shards[index].sha256)).collect()
}

fn uploads(catalog: &Catalog) -> Vec<api::Upload> {
    let uploads = catalog.entries.iter().map(|entry| api::Upload {
        upload: entry.manifest.as_ref().map_or_default(|manifest| manifest.id.clone()),
        publisher: entry.claim.name.clone(),
        sha256: entry.manifest.as_ref().map_or_default(|manifest| hex::encode(manifest.sha256)),
        pinned: entry.is_pinned,
        trouble: entry.trouble.as_ref().map_or_default(Trouble::reason),
    });
    uploads.collect()
}

impl Shards {
    pub(super) fn require_node(&self) -> Result<()> {
        (!self.is_bucket).ok_or_else(|| {
            Error::Invalid("a bucket keeps shards like other files; run this on a node".to_owned())
        })
    }

    async fn key(&self, caller: Caller, org: String, name: String) -> Result<SetKey> {
        self.require_node()?;
        let find = self.sets.ledger.read(move |state, _| {
            let (org, name) = (find_org(state, caller, &org)?, name.try_into()?);
            let unknown =
                || Error::NotFound(format!("there is no set \"{name}\"; `surety shards list` shows them"));
            (!claims_of(org, &name).is_empty()).ok_or_else(unknown).map(|()| (org.id, name))
        });
        find.await
    }

    async fn amend(&self, key: &SetKey, change: impl FnOnce(&mut Holding) + Send + 'static) -> Result<()> {
        let key = key.clone();
        let commit = self.sets.ledger.commit(move |draft| {
            change(draft.inventory.edit_setup().sets.entry(key).or_default());
            Ok(())
        });
        commit.await.and(self.replicator.announce().await)
    }

    /// With the shards at `indices`, or else with all.
    pub(super) async fn describe(
        &self,
        caller: Caller,
        key: &SetKey,
        indices: Option<Vec<usize>>,
    ) -> Result<api::ShardSet> {
        self.describe_upload(caller, key, None, indices).await
    }

    /// `added` is described in the place of the upload that is served.
    pub(super) async fn describe_upload(
        &self,
        caller: Caller,
        key: &SetKey,
        added: Option<Content>,
        indices: Option<Vec<usize>>,
    ) -> Result<api::ShardSet> {
        let (catalog, (org, name)) = (self.sets.catalog(key).await, key.clone());
        if catalog.entries.is_empty() {
            catalog.canonical()?;
        }
        let added = catalog
            .entries
            .iter()
            .find(|entry| Some(entry.claim.manifest) == added)
            .and_then(|entry| Some((entry.claim.manifest, entry.manifest.clone()?)));
        let note = match (catalog.shared_copy(), catalog.canonical()) {
            (_, Ok((best, _))) if added.as_ref().is_some_and(|(own, _)| *own != best) => {
                let winner = catalog
                    .entries
                    .iter()
                    .find(|entry| entry.claim.manifest == best)
                    .map_or_default(|entry| entry.claim.name.clone());
                format!("the upload of {winner} outranks this one; `surety shards pin` changes that")
            }
            (api::SharedCopy::Staging, _) => self.sets.gate(key).note.lock().clone(),
            (_, best) => best.err().map_or_default(|why| why.to_string()),
        };
        let describe = self.sets.ledger.read(move |state, now| {
            let view = find_org(state, caller, &org.to_string())?;
            let set = api::ShardSet {
                org: caller.label(state, view),
                name: name.to_string(),
                shared_copy: catalog.shared_copy().into(),
                note,
                uploads: uploads(&catalog),
                ..Default::default()
            };
            let Some((_, manifest)) = added.or_else(|| catalog.served().ok()) else { return Ok(set) };
            let describe = |(index, shard): (u32, &Shard)| {
                let stored = state.inventory.stored(org, shard.content()).find(|held| held.entry.is_sound());
                let file = stored.filter(|_| caller == Caller::Operator).and_then(|held| {
                    Some(state.inventory.place(held.folder)?.locate(held.local().path.as_bytes()))
                });
                let (path, path_raw) = to_fields(file.unwrap_or_default().as_os_str().as_bytes());
                api::Shard {
                    index,
                    offset: shard.offset,
                    size: shard.size,
                    sha256: hex::encode(shard.sha256),
                    blake3: hex::encode(shard.blake3),
                    header: shard.holds.header,
                    layers: shard.holds.layers.iter().copied().collect(),
                    other_tensors: shard.holds.other_tensors,
                    verified: view.verified_copies(&shard.content(), now.moment),
                    held: stored.is_some(),
                    locked: catalog.holding.locked.contains(&BlobHash(shard.sha256)),
                    path,
                    path_raw,
                }
            };
            let shards = (0..).zip(&manifest.shards).map(describe).collect_vec();
            let is_asked_for = |shard: &api::Shard| {
                indices.as_ref().is_none_or(|indices| indices.binary_search(&(shard.index as usize)).is_ok())
            };
            Ok(api::ShardSet {
                upload: manifest.id.clone(),
                size: manifest.size,
                sha256: hex::encode(manifest.sha256),
                format: format!("{:?}", manifest.format).to_lowercase(),
                origin: manifest.origin.as_ref().map_or_default(|origin| origin.url.to_string()),
                verified: shards.iter().map(|shard| shard.verified).min().unwrap_or(0),
                shard_count: shards.len() as u32,
                held_count: shards.iter().filter(|shard| shard.held).count() as u32,
                shards: shards.into_iter().filter(is_asked_for).collect(),
                ..set
            })
        });
        describe.await
    }

    pub async fn list(&self, caller: Caller, request: api::ListSetsRequest) -> Result<api::ListSetsResponse> {
        self.require_node()?;
        let find = self.sets.ledger.read(move |state, _| {
            let orgs = if request.org.is_empty() {
                caller.orgs(state).collect()
            } else {
                vec![find_org(state, caller, &request.org)?]
            };
            Ok::<_, Error>(
                orgs.into_iter().flat_map(|org| names_in(org).map(|name| (org.id, name))).collect_vec(),
            )
        });
        let mut sets = Vec::new();
        for key in find.await? {
            sets.extend(self.describe(caller, &key, Some(Vec::new())).await);
        }
        sets.sort_by(|left, right| (&left.org, &left.name).cmp(&(&right.org, &right.name)));
        Ok(api::ListSetsResponse { sets })
    }

    pub async fn get(&self, caller: Caller, request: api::GetSetRequest) -> Result<api::GetSetResponse> {
        let key = self.key(caller, request.org, request.name).await?;
        let is_chosen = request.choice.as_ref().is_some_and(|choice| *choice != api::Choice::default());
        let served = if is_chosen { self.sets.catalog(&key).await.served().ok() } else { None };
        let indices = served.map(|(_, manifest)| chosen(&manifest, request.choice.as_ref())).transpose()?;
        Ok(api::GetSetResponse { set: Some(self.describe(caller, &key, indices).await?) })
    }

    pub async fn read(
        &self,
        caller: Caller,
        request: api::ReadShardRequest,
    ) -> Result<impl Stream<Item = Result<api::ReadShardResponse>> + use<>> {
        let api::ReadShardRequest { org, name, index, offset, length, upload } = request;
        let key = self.key(caller, org, name).await?;
        let (open, served) = (self.sets.gate(&key).open_read().await, self.sets.upload(&key, &upload).await?);
        let shard = &served.1.shards[served.1.choose(&index.to_string(), "")?[0]];
        let request =
            api::ReadRequest { org: key.0.to_string(), sha256: hex::encode(shard.sha256), offset, length };
        // Only a first block shows that some holder has it.
        let begin = async || {
            let mut blocks = self.blobs.read(caller, request.clone()).await?;
            Ok(stream::iter(blocks.try_next().await?.map(Ok)).chain(blocks))
        };
        let blocks = match begin().await {
            Err(Error::Unreachable(why)) => {
                self.sets
                    .take_from_origin(&key, &served, index as usize, Keep::Cached, why, &Meter::default())
                    .await?;
                begin().await
            }
            begun => begun,
        };
        let (blocks, upload) = (blocks?, served.1.id.clone());
        Ok(blocks.map(move |data| {
            let _open = &open;
            Ok(api::ReadShardResponse { data: data?, upload: upload.clone() })
        }))
    }

    pub async fn fetch(
        &self,
        caller: Caller,
        request: api::FetchShardsRequest,
        meter: Arc<Meter>,
    ) -> Result<api::ShardSet> {
        caller.require_writer()?;
        // A better upload may have been published.
        self.sets.peers.refresh().await;
        let key = self.key(caller, request.org, request.name).await?;
        let gate = self.sets.gate(&key);
        let _turn = gate.turn.lock().await;
        let mut upload = self.sets.upload(&key, "").await?;
        let indices = loop {
            let indices = chosen(&upload.1, request.choice.as_ref())?;
            let (acquired, next) =
                (self.sets.acquire(&key, &upload, &indices, &meter).await, self.sets.upload(&key, "").await);
            match (acquired, next) {
                (Ok(()), _) => break indices,
                (Err(Error::Lost(_)), Ok(next)) if next.0 != upload.0 => upload = next,
                (Err(why), _) => return Err(why),
            }
        };
        let (manifest, fetched) = (upload.0, hashes(&upload.1, &indices));
        let note = self.amend(&key, move |holding| {
            holding.manifest = Some(manifest);
            fetched.iter().for_each(|hash| _ = holding.removed.remove(hash));
            holding.locked.extend(fetched.into_iter().filter(|_| request.lock));
        });
        note.await?;
        // One may have been evicted before it was locked.
        self.sets.acquire(&key, &upload, &indices, &meter).await?;
        self.describe(caller, &key, Some(indices)).await
    }

    pub async fn unlock(
        &self,
        caller: Caller,
        request: api::UnlockShardsRequest,
    ) -> Result<api::UnlockShardsResponse> {
        caller.require_writer()?;
        let key = self.key(caller, request.org, request.name).await?;
        let gate = self.sets.gate(&key);
        let _turn = gate.turn.lock().await;
        let (_, manifest) = self.sets.upload(&key, "").await?;
        let indices = chosen_to_go(&manifest, request.choice.as_ref())?;
        let is_all = indices.len() == manifest.shards.len();
        let freed = hashes(&manifest, &indices);
        let locked = self.sets.catalog(&key).await.holding.locked.clone();
        let indices = indices
            .into_iter()
            .filter(|&index| locked.contains(&BlobHash(manifest.shards[index].sha256)))
            .collect();
        self.amend(&key, move |holding| holding.locked.retain(|hash| !is_all && !freed.contains(hash)))
            .await?;
        Ok(api::UnlockShardsResponse { set: Some(self.describe(caller, &key, Some(indices)).await?) })
    }

    pub async fn remove(
        self: &Arc<Self>,
        caller: Caller,
        request: api::RemoveShardsRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_writer()?;
        let (key, this) = (self.key(caller, request.org, request.name).await?, self.clone());
        self.sets.peers.refresh().await;
        let remove = async move {
            let gate = this.sets.gate(&key);
            let _turn = gate.turn.lock().await;
            let catalog = this.sets.catalog(&key).await;
            let ((_, manifest), org) = (catalog.served()?, key.0);
            let indices = chosen_to_go(&manifest, request.choice.as_ref())?;
            let (going, contents) = (
                hashes(&manifest, &indices),
                indices.iter().map(|&index| manifest.shards[index].content()).collect_vec(),
            );
            let targets = this.sets.ledger.read(move |state, _| {
                Target::stored(state, contents.into_iter().map(|content| (org, content)))
            });
            let order = Order {
                is_dry_run: request.dry_run,
                trusts_offline: request.trust_offline,
                ..Order::new(Act::Drop, targets.await)
            };
            if request.dry_run {
                return this.sets.remover.remove(order, meter).await;
            }
            // It is said first, or replication could bring them back at once.
            this.amend(&key, move |holding| holding.removed.extend(going)).await?;
            let removed = this.sets.remover.remove(order, meter).await;
            if !removed.as_ref().is_ok_and(|removed| removed.refusals.is_empty()) {
                this.amend(&key, move |holding| holding.removed = catalog.holding.removed).await?;
            }
            removed
        };
        Ok(describe_removal(
            &self.sets.ledger,
            caller,
            self.sets.tasks.detached(remove).await?,
            request.dry_run,
        )
        .await)
    }
}
