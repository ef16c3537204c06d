//! Pins and unpins.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use itertools::Itertools;
use surety_proto::{
    api,
    ids::{Content, OrgId},
    manifest::{Body, Version},
    name::Name,
    path::{self, RelPath},
    scope::Scope,
    text::{printable, to_fields},
};

use super::{
    Folders, describe,
    describe::describe_removal,
    folders::dir_of,
    orgs::{require_root_writer, require_unreserved, writable_root},
    select::{Address, address, org_in, scope_of},
};
use crate::{
    activity::Meter,
    env::writer::Access,
    error::{Doing, Error, Result, shown},
    evidence::{IndexRequest, Pinned, pinned_root},
    inventory::{Files, FolderId, FolderSetup, Inventory, Local},
    ledger::{Caller, Draft, State},
    removal::{Act, Order},
    storage::{self, IGNORE_FILE, Place},
    upkeep::Pins,
    views::Views,
};

const LISTED: usize = 100;
const LIST_BYTES: usize = 16 << 10;

fn inside_of(address: &Address) -> &[u8] {
    address.path.as_ref().map_or(b"", RelPath::as_bytes)
}

/// The pin that is there already, if there is one. A mirror of the same folder gives way.
fn check_place(
    views: &Views,
    inventory: &Inventory,
    address: &Address,
    dir: &Path,
) -> Result<Option<FolderId>> {
    let root = address.find(views).ok().map(|(_, root)| root.id);
    let mut found = None;
    for (id, setup, _) in inventory.folders().filter(|(_, setup, _)| !setup.place.is_store) {
        let (used, is_same_root) = (&setup.place.path, root.is_some() && setup.root == root);
        let is_same_pin = is_same_root && setup.pin.as_deref() == Some(inside_of(address));
        let name = shown(used);
        let why = match &setup.pin {
            Some(_) if is_same_pin && used == dir => {
                found = Some(id);
                continue;
            }
            None if used == dir && setup.org == address.org && setup.root.is_none() => continue,
            Some(_) if is_same_pin => format!("it is pinned at {name}; `surety unpin` that first"),
            Some(_) if dir.starts_with(used) || used.starts_with(dir) => {
                format!("{name} is pinned, and pins cannot overlap")
            }
            None if dir.starts_with(used) || used.starts_with(dir) => {
                format!("this node only reads {name}; `surety release` it first, or pin elsewhere")
            }
            None if is_same_root => format!("this node holds that root, in {name}"),
            _ => continue,
        };
        return Err(Error::Conflict(format!("cannot pin to {}: {why}", shown(dir))));
    }
    if let Some(((org, root), folder)) = address.find(views).ok().zip(address.path.as_ref()) {
        let mut above =
            std::iter::successors(Some(folder.clone()), |inner| RelPath::new(inner.split().0).ok());
        if let Some(file) = above
            .find(|name| org.resolve(root, name).is_some_and(|(_, version)| version.body != Body::Folder))
        {
            return Err(Error::Invalid(format!("{file} is no folder; pin the folder that it is in")));
        }
    }
    Ok(found)
}

fn register(draft: &mut Draft<'_>, address: Address, place: Place) -> Result<FolderId> {
    if let Some(id) = check_place(draft.views, draft.inventory, &address, &place.path)? {
        return Ok(id);
    }
    let (org, pin) = (org_in(draft, address.org)?, Some(inside_of(&address).into()));
    let root = match org.root_named(&address.root) {
        Some(root) => root.id,
        None => writable_root(draft, org, address.root)?,
    };
    let mirror =
        draft.inventory.folders().find(|(_, setup, _)| setup.place.path == place.path).map(|(id, ..)| id);
    mirror.inspect(|&id| draft.inventory.drop_folder(id));
    Ok(draft.inventory.add_folder(FolderSetup {
        org: org.id,
        root: Some(root),
        pin,
        place: Arc::new(Place { is_pin: true, ..place }),
    }))
}

/// Refuses to hold or mirror a folder that a pin writes to, or to hold a root that is pinned here (P3).
pub(super) fn check_no_pin(draft: &Draft<'_>, org: OrgId, root: Option<&Name>, dir: &Path) -> Result<()> {
    let root = root.and_then(|name| Some(draft.views.org(org)?.root_named(name)?.id));
    let mut pins = draft.inventory.folders().map(|(_, setup, _)| setup).filter(|setup| setup.pin.is_some());
    let in_the_way = pins.find(|setup| {
        dir.starts_with(&setup.place.path)
            || setup.place.path.starts_with(dir)
            || (root.is_some() && setup.root == root)
    });
    in_the_way.map_or(Ok(()), |pin| {
        Err(Error::Conflict(format!(
            "{} is pinned; `surety release` it first, which leaves its files",
            shown(&pin.place.path)
        )))
    })
}

pub(super) fn describe_pin(
    state: &State,
    pins: &Pins,
    id: FolderId,
    pinned: &Pinned<'_>,
    files: &Files,
) -> api::Pin {
    let (Pinned { org, root, .. }, (inside, inside_raw)) = (pinned, to_fields(&pinned.inside));
    let list = |problems: &mut dyn Iterator<Item = (&[u8], String)>| {
        let described =
            problems.filter_map(|(name, why)| describe::problem(state, Caller::Operator, id, name, why));
        describe::first(described, LIST_BYTES)
    };
    let read_only = match root.holder() {
        _ if pinned.is_writable => String::new(),
        Some(holder) => format!("{} holds the root", org.members.name_of(holder)),
        None => "this node may only read the root".to_owned(),
    };
    let conflicts = pinned
        .top()
        .into_iter()
        .flat_map(|top| org.conflicts_under(root, top))
        .filter(|(name, _)| path::is_within(name.as_bytes(), &pinned.inside))
        .sorted()
        .collect_vec();
    let other_side = conflicts.iter().filter_map(|(name, own)| {
        let why =
            format!("it is another version of {}; keep the one that you want", printable(own.split().1));
        Some((path::below(name.as_bytes(), &pinned.inside)?, why))
    });
    let unpublished = if pinned.is_writable {
        "its path in the root would be too long"
    } else {
        "it was changed or added here; move it out of the folder to follow the root again"
    };
    let (waiting_files, waiting) = pins.waiting(id, LISTED);
    api::Pin {
        inside,
        inside_raw,
        read_only,
        conflict_files: conflicts.len() as u64,
        conflicts: list(&mut { other_side }),
        unpublished_files: files.unpublished.len() as u64,
        unpublished: list(
            &mut files.unpublished.iter().map(|name| (name.as_bytes(), unpublished.to_owned())),
        ),
        waiting_files,
        waiting: list(&mut waiting.iter().map(|(name, why)| (name.as_bytes(), why.to_string()))),
    }
}

/// The one pin that a scope names.
fn find_pin(state: &State, caller: Caller, scope: &Scope) -> Result<FolderId> {
    let unnamed =
        || Error::Invalid("unpin takes ORG/ROOT, ORG/ROOT/FOLDER or a pinned folder's path".to_owned());
    let address = address(state, caller, scope)?.ok_or_else(unnamed)?;
    let (_, root) = address.find(&state.views)?;
    let pins = state.inventory.folders().filter(|(_, setup, _)| setup.root == Some(root.id));
    let pins =
        pins.filter_map(|(id, setup, _)| Some((id, setup.pin.as_deref()?, &setup.place.path))).collect_vec();
    let exact = pins.iter().find(|(_, inside, _)| *inside == inside_of(&address));
    match (exact, &pins[..]) {
        (Some((id, ..)), _) => Ok(*id),
        (_, [(id, ..)]) if address.path.is_none() => Ok(*id),
        (_, []) => Err(Error::NotFound(format!("this node has no pin of the root \"{}\"", root.name()))),
        _ => Err(Error::Invalid(format!(
            "a pin is removed as a whole; give {}",
            pins.iter().map(|(.., dir)| shown(dir)).join(" or ")
        ))),
    }
}

impl Folders {
    pub async fn pin(
        self: &Arc<Self>,
        caller: Caller,
        request: api::PinRequest,
        meter: &Meter,
    ) -> Result<api::Folder> {
        caller.require_operator()?;
        if self.store.bucket.is_some() {
            return Err(Error::Invalid(
                "a bucket manager has no working folders; run this on a node".to_owned(),
            ));
        }
        let (scope, dir) =
            (scope_of(&request.scope, &request.scope_raw)?, dir_of(&request.dir, &request.dir_raw));
        // Files that are there already are held against the latest names.
        self.peers.refresh().await;
        let this = self.clone();
        let admit = self.tasks.blocking(move || {
            let dir = storage::real_path(&*this.disk, &dir)
                .map_err(|why| Error::Invalid(format!("cannot pin to {}: {why}", shown(&dir))))?;
            let (address, is_away) = this.ledger.read_blocking(|state, _| {
                let named =
                    if matches!(scope, Scope::Local(_)) { None } else { address(state, caller, &scope)? };
                let address = named.ok_or_else(|| {
                    Error::Invalid("name what to pin as ORG/ROOT or ORG/ROOT/FOLDER".to_owned())
                })?;
                if let Some(org) =
                    state.views.org(address.org).filter(|org| org.root_named(&address.root).is_none())
                {
                    require_root_writer(org, state.me, &address.root)?;
                }
                require_unreserved(&address.root)?;
                let known = check_place(&state.views, &state.inventory, &address, &dir)?;
                let is_away =
                    known.is_some_and(|id| this.indexer.outlook(id, |outlook, _| outlook.away.is_some()));
                Ok::<_, Error>((address, is_away))
            })?;
            if !is_away || request.new_disk {
                this.writer.make_top(&dir, Access::Usual).doing(format_args!("make {}", shown(&dir)))?;
            }
            Ok::<_, Error>((address, storage::admit(&*this.disk, &dir, request.exclusive_share)?))
        });
        let (address, place) = admit.await?;
        self.plant_ignore_files(&address, &place).await?;
        let id = self.ledger.commit(move |draft| register(draft, address, place)).await?;
        self.index_new(id, request.new_disk, meter).await?;
        self.ledger
            .commit(move |draft| {
                let pin = draft.inventory.folder(id).into_iter().flat_map(|(_, files)| {
                    files.iter().filter(|(_, entry)| entry.went_missing()).map(|(row, _)| files.path(row))
                });
                // Pinning again asks for what went missing.
                pin.collect_vec()
                    .into_iter()
                    .for_each(|path| _ = draft.inventory.put(Local { folder: id, path }, None));
                Ok(())
            })
            .await?;
        self.pins.settle(id, meter).await?;
        Ok(self.describe(vec![id]).await.pop().unwrap_or_default())
    }

    /// Without the root's ignore files, the first pass would publish what they are to hide.
    async fn plant_ignore_files(&self, address: &Address, place: &Place) -> Result<()> {
        let (org, root, inside) = (address.org, address.root.clone(), inside_of(address).to_vec());
        let (ledger, disk, pinned) = (self.ledger.clone(), self.disk.clone(), place.clone());
        let find = move || {
            let mut sprouts = ledger
                .read_blocking(|state, _| {
                    let is_pinned = state
                        .inventory
                        .folders()
                        .any(|(_, setup, _)| setup.pin.is_some() && setup.place.path == pinned.path);
                    let org = state.views.org(org).filter(|_| !is_pinned)?;
                    let (root, paths) = (org.root_named(&root)?, &org.names.paths);
                    let files = paths
                        .under(paths.find(root.top, &inside)?)
                        .filter(|&file| paths.name(file) == IGNORE_FILE.as_bytes());
                    let sprout = |(name, version): (RelPath, Version<_>)| {
                        // Its author may only have named the hash of a file in another root (P6).
                        org.has_every_root_of(version.stamp.author, *version.body.content()?).then_some(())?;
                        let path = RelPath::new(path::below(name.as_bytes(), &inside)?)
                            .ok()
                            .filter(|path| path.split().1 == IGNORE_FILE.as_bytes())?;
                        Some(super::trees::sprout(org, path, version))
                    };
                    Some(files.flat_map(|file| org.shown(root, file)).filter_map(sprout).collect_vec())
                })
                .unwrap_or_default();
            sprouts.retain(|sprout| {
                let folder = pinned.locate(sprout.path.split().0);
                disk.resolve(&folder).is_ok()
                    && storage::real_path(&*disk, &folder).is_ok_and(|real| real == folder)
            });
            sprouts
        };
        let sprouts = self.tasks.blocking(find).await;
        let planted = self.pins.planter.plant(org, place.path.clone(), sprouts, Arc::default()).await?;
        let unfetched = planted.failed.into_iter().find(|(_, why)| matches!(why, Error::Unreachable(_)));
        unfetched.map_or(Ok(()), |(file, why)| {
            Err(Error::Unreachable(format!("cannot pin without the root's {file}: {why}")))
        })
    }

    pub async fn unpin(
        &self,
        caller: Caller,
        request: api::UnpinRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_operator()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        let id = self.ledger.read(move |state, _| find_pin(state, caller, &scope)).await?;
        // An edit that was not seen yet must be.
        self.indexer.index(vec![(id, IndexRequest::default())], &meter).await?;
        if let Some(why) = self.indexer.outlook(id, |outlook, _| {
            outlook.away.clone().or_else(|| {
                (!outlook.away_mounts.is_empty()).then(|| "a disk inside it is not mounted".to_owned())
            })
        }) {
            return Err(Error::Failed(format!(
                "cannot unpin: {why}; if that is gone for good, use `surety release --lost`"
            )));
        }
        self.peers.refresh().await;
        let place = self.ledger.read(move |state, _| {
            let (setup, _) = state.inventory.folder(id)?;
            let Pinned { org, root, inside, .. } = pinned_root(&state.views, state.me, setup)?;
            Some((caller.label(state, org), root.name(), inside))
        });
        let (org, root, inside) = place.await.unwrap_or_default();
        let terms = Order {
            is_dry_run: request.dry_run,
            trusts_offline: request.trust_offline,
            ..Order::new(Act::Archive, Vec::new())
        };
        let (removed, left) = self.pins.unpin(id, terms, request.keep_cached, meter).await?;
        self.announcer.announce().await?;

        let refused = removed.refusals.iter().take(LISTED).map(|refusal| refusal.content).collect_vec();
        let own_names = self.ledger.read(move |state, _| {
            let name = |content: Content| {
                Some((
                    content.hash.to_string(),
                    state.inventory.all_with(content.hash).find(|held| held.folder == id)?.local().path,
                ))
            };
            refused.into_iter().filter_map(name).collect::<BTreeMap<_, _>>()
        });
        let own_names = own_names.await;
        let mut result = describe_removal(&self.ledger, caller, removed, request.dry_run).await;
        // The bytes may be an earlier version's, or have another name elsewhere.
        for refusal in &mut result.refused {
            if let Some(name) = own_names.get(&refusal.sha256) {
                (refusal.root, (refusal.path, refusal.path_raw)) =
                    (root.clone(), to_fields(&path::join(&inside, name.as_bytes())));
            }
        }
        result.refused_files += left.len() as u64;
        result.refused.extend(left.into_iter().take(LISTED).map(|(name, (_, why))| {
            let (path, path_raw) = to_fields(&path::join(&inside, name.as_bytes()));
            api::Refusal {
                org: org.clone(),
                root: root.clone(),
                path,
                path_raw,
                reason: why.to_string(),
                ..Default::default()
            }
        }));
        Ok(result)
    }
}
