//! The state of the node itself.

use std::{os::unix::ffi::OsStrExt, sync::Arc};

use itertools::Itertools;
use surety_proto::{
    api,
    text::{printable, to_fields},
    time::Now,
};

use super::{describe, pinning::describe_pin};
use crate::{
    activity::Activity,
    env::{Tasks, link::Link},
    error::{Result, shown},
    evidence::{Budget, Indexer, Outlook, Scrubber, describe_budget, pinned_root, published_root},
    home::Settings,
    inventory::{FolderId, FolderSetup},
    ledger::Caller,
    ledger::{Ledger, State},
    peers::Peers,
    storage::disk_of,
    transfer::{Fetcher, Store},
    upkeep::{Pins, unknown_scopes},
};

/// Small, since a node can have hundreds of folders.
const LIST_BYTES: usize = 4 << 10;
const DAMAGE: &str = "its bytes changed under the same size and mtime; `surety repair` restores it, and `touch` publishes it as an edit";

pub struct Status {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) indexer: Arc<Indexer>,
    pub(crate) pins: Arc<Pins>,
    pub(crate) scrubber: Arc<Scrubber>,
    pub(crate) store: Arc<Store>,
    pub(crate) fetcher: Arc<Fetcher>,
    pub(crate) budget: Option<Arc<Budget>>,
    pub(crate) link: Arc<dyn Link>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) settings: Settings,
    pub(crate) tasks: Tasks,
}

fn notes(state: &State, setup: &FolderSetup, outlook: &Outlook) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(why) = &outlook.away {
        notes
            .push(format!("{why}; nothing is published, and its copies count until their evidence runs out"));
    } else if outlook.is_gone && !setup.place.is_store {
        notes.push("the folder is gone from a disk that is there; its copies are withdrawn".to_owned());
    }
    for mount in outlook.away_mounts.tops().take(10) {
        notes.push(format!(
            "the disk at {} is not mounted; if it is gone for good, add the folder again with --new-disk",
            shown(&setup.place.locate(mount))
        ));
    }
    if outlook.missing_names > 0 {
        let names = outlook.missing_names;
        notes.push(format!("files are missing, and their names are kept ({names}); `surety repair` restores them, and `surety sync --accept-deletes` publishes their deletion"));
    }
    let org = state.views.org(setup.org);
    if let Some((org, holder)) = org
        .and_then(|org| Some((org, org.find_root(setup.root?)?.holder()?)))
        .filter(|&(_, holder)| holder != state.me && setup.pin.is_none())
    {
        notes.push(format!(
            "{} has taken the root over, so this folder now counts as a mirror",
            org.members.name_of(holder)
        ));
    }
    if let Some(why) = &outlook.unwatched {
        notes.push(format!("some changes are found only by the periodic walk: {why}"));
    }
    notes
}

pub(super) fn describe_folder(
    state: &State,
    indexer: &Indexer,
    pins: &Pins,
    id: FolderId,
    now: Now,
) -> Option<api::Folder> {
    let (setup, files) = state.inventory.folder(id)?;
    let root = published_root(&state.views, state.me, setup).map(|(_, root)| root.name());
    let (path, path_raw) = to_fields(setup.place.path.as_os_str().as_bytes());
    let pinned = pinned_root(&state.views, state.me, setup);
    let (role, damage) = match root {
        None if pinned.is_some() => (api::FolderRole::Pin, DAMAGE),
        Some(_) => (api::FolderRole::Hold, DAMAGE),
        None if setup.place.is_store => (
            api::FolderRole::Store,
            "it is damaged or missing, and is rebuilt once holders with its chunks answer",
        ),
        None if setup.place.is_remote => {
            (api::FolderRole::Mirror, "its bytes changed under the same ETag; upload it again")
        }
        None => (
            api::FolderRole::Mirror,
            "its bytes changed under the same size and mtime; `surety repair` restores it",
        ),
    };
    let damaged = files.damaged.iter().filter_map(|path| {
        let is_mended =
            pinned.is_some() && files.get(path.as_bytes()).is_some_and(|entry| !entry.is_unpublished);
        let why = if is_mended {
            "it has rotted, and is restored once a holder with a good copy answers"
        } else {
            damage
        };
        describe::problem(state, Caller::Operator, id, path.as_bytes(), why.to_owned())
    });
    let org = Caller::Operator.label(state, state.views.org(setup.org)?);
    let (pin, fetching) =
        (pinned.as_ref().map(|pinned| describe_pin(state, pins, id, pinned, files)), pins.progress(id));
    let ignored = files.ignored.iter().find(|name| {
        pinned.as_ref().and_then(|pinned| pinned.shows(name)).is_some_and(|body| body.content().is_some())
    });
    let ignored = ignored.map(|name| format!("files such as {name} are ignored here and so are no copies, but the root has their names; `surety forget` takes those out"));
    Some(indexer.outlook(id, |outlook, progress| {
        let problems = outlook.flaky.iter().chain(&outlook.problems);
        let folder_state = match outlook {
            Outlook { away: Some(_), .. } => api::FolderState::Away,
            Outlook { is_gone: true, .. } => api::FolderState::Gone,
            _ if fetching.is_some() => api::FolderState::Fetching,
            _ if progress.is_some() || outlook.walked_at.is_none() => api::FolderState::Indexing,
            _ => api::FolderState::Ready,
        };
        api::Folder {
            org,
            role: role.into(),
            root: root.or_else(|| Some(pinned.as_ref()?.root.name())).unwrap_or_default(),
            pin,
            path,
            path_raw,
            state: folder_state.into(),
            files: files.count,
            bytes: files.bytes,
            missing_names: outlook.missing_names,
            damaged_files: files.damaged.len() as u64,
            damaged: describe::first(damaged, LIST_BYTES),
            problem_files: (outlook.flaky.len() + outlook.problems.len()) as u64,
            problems: describe::first(
                problems.filter_map(|(path, why)| {
                    describe::problem(state, Caller::Operator, id, path, why.clone())
                }),
                LIST_BYTES,
            ),
            notes: notes(state, setup, outlook).into_iter().chain(ignored).collect(),
            walked_at: describe::time(now, outlook.walked_at),
            progress: fetching.or(progress),
        }
    }))
}

fn describe_store(store: &Store, state: &State) -> api::Store {
    let ((stored_bytes, cached_bytes), (offered_bytes, room_bytes)) =
        (Store::used_bytes(state), store.room(state));
    let unknown = unknown_scopes(&store.settings, state)
        .into_iter()
        .map(|scope| format!("the scope {scope} in its settings names nothing that this node knows"));
    let dirs = state
        .inventory
        .stores()
        .filter(|(_, setup, files)| files.count > 0 && !setup.place.is_remote)
        .map(|(_, setup, _)| disk_of(&setup.place))
        .unique();
    let retired = dirs.filter(|dir| store.settings.dirs.iter().all(|used| used != dir)).map(|dir| {
        format!("{} is not in its settings, so it gets no new blobs; those in it still count", shown(dir))
    });
    let released = state.inventory.setup().released_stores.iter().map(|dir| {
        format!(
            "{} was released; to use it again, first start once without it in the settings",
            printable(dir)
        )
    });
    let unjoined = state.views.orgs().filter(|org| store.bucket.is_some() && org.members.get(state.me).is_none()).map(|org| {
format!("the bucket has files of {0}, which this manager is not in; `surety join` it, or `surety org recover {0} KEYFILE`", org.slug())
});
    let notes = store
        .space()
        .problems
        .into_iter()
        .chain(unjoined)
        .chain(released)
        .chain(unknown)
        .chain(retired)
        .collect();
    api::Store {
        stored_bytes,
        offered_bytes,
        room_bytes,
        cached_bytes,
        cache_limit_bytes: store.settings.cache_bytes,
        notes,
    }
}

impl Status {
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    pub(super) fn totals(&self) -> api::NodeTotals {
        let done = &self.activity;
        let challenges = [
            ("passed", &done.challenges_passed),
            ("failed", &done.challenges_failed),
            ("unanswered", &done.challenges_unanswered),
        ];
        api::NodeTotals {
            scrubbed_bytes: done.scrubbed_bytes.get() + done.indexed_bytes.get(),
            indexed_bytes: done.indexed_bytes.get(),
            fetched_bytes: done.fetched_bytes.get(),
            removed_bytes: done.removed_bytes.get(),
            bad_chunks: done.bad_chunks.get(),
            flaky_reads: done.flaky_reads.get(),
            refused_batches: done.refused_batches.get(),
            challenges: challenges.map(|(result, copies)| (result.to_owned(), copies.get())).into(),
            scrub: Some(self.scrubber.pace()),
            bucket: self.bucket(),
        }
    }

    /// Without the forecast, which takes a look at every copy.
    fn bucket(&self) -> Option<api::Bucket> {
        let (limit, spent) = self.budget.as_ref().map(|budget| (budget.limit(), budget.spent()))?;
        let budget = api::Budget {
            bytes: limit.bytes,
            requests: limit.requests,
            spent_bytes: spent.bytes,
            spent_requests: spent.requests,
            ..Default::default()
        };
        Some(api::Bucket { budget: Some(budget), ..self.store.bucket.as_ref()?.remote.describe() })
    }

    pub async fn status(&self, caller: Caller) -> Result<api::StatusResponse> {
        caller.require_operator()?;
        let known = api::StatusResponse {
            id: self.ledger.me().to_string(),
            name: self.settings.name.to_string(),
            site: self.settings.site.to_string(),
            kind: describe::holder_kind(self.settings.kind),
            api: self.settings.api.to_string(),
            metrics: self.settings.metrics.to_string(),
            addresses: self.link.addresses().iter().map(ToString::to_string).collect(),
            workers: self.activity.workers(),
            scrub: Some(self.scrubber.pace()),
            indexed_bytes: self.activity.indexed_bytes.get(),
            refused_batches: self.activity.refused_batches.get(),
            fetched_bytes: self.activity.fetched_bytes.get(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        };
        let (indexer, pins, presences) = (self.indexer.clone(), self.pins.clone(), self.peers.presences());
        let (store, fetcher, bucket) =
            (self.store.clone(), self.fetcher.clone(), self.bucket().zip(self.budget.clone()));
        let read = self.ledger.read(move |state, now| {
            let members =
                state.views.orgs().flat_map(|org| org.members.iter().map(move |(_, member)| (org, member)));
            let peers = members.filter(|(_, member)| member.id != state.me);
            let folders = state
                .inventory
                .folders()
                .filter_map(|(id, ..)| describe_folder(state, &indexer, &pins, id, now));
            let mirrors = state.inventory.folders().filter(|(_, setup, _)| !setup.place.is_store);
            let mut status = api::StatusResponse {
                orgs: Caller::Peer(state.me)
                    .orgs(state)
                    .map(|org| caller.label(state, org))
                    .sorted()
                    .collect(),
                folders: folders.collect(),
                store: Some(describe_store(&store, state)),
                bucket: bucket.map(|(bucket, budget)| api::Bucket {
                    budget: Some(describe_budget(
                        state,
                        &budget,
                        mirrors.map(|(id, ..)| indexer.outlook(id, |outlook, _| outlook.unread_bytes)).sum(),
                    )),
                    ..bucket
                }),
                peers: surety_proto::report::merge_holders(peers.map(|(org, member)| api::Holder {
                    trust: Some(fetcher.trust_in(member.id)),
                    ..describe::holder(state.me, org, member, &presences, now)
                })),
                forked: state.views.orgs().any(|org| org.members.get(state.me).is_some_and(|me| me.forked)),
                dropped_records: state
                    .feeds
                    .arrivals(Default::default())
                    .map(|known| u64::from(known.outline.dropped))
                    .sum(),
                cloned: describe::is_recent(state.twin_signed_at, now),
                revoked_from: state
                    .inventory
                    .setup()
                    .revoked_from
                    .values()
                    .map(ToString::to_string)
                    .sorted()
                    .collect(),
                ..known
            };
            let busy = status
                .folders
                .iter()
                .filter(|folder| folder.state() == api::FolderState::Indexing && folder.progress.is_some())
                .count();
            for worker in
                status.workers.iter_mut().filter(|worker| worker.name == Indexer::WORKER && busy > 0)
            {
                worker.activity = format!("indexing {busy} of its folders");
            }
            (status, state.views.orgs.keys().copied().collect_vec())
        });
        let ((mut status, orgs), ledger) = (read.await, self.ledger.clone());
        // A database that is closed after a failed write is just when a status is wanted.
        let sizes = self
            .tasks
            .blocking(move || orgs.into_iter().flat_map(|org| ledger.saved_bytes(org)).collect_vec());
        for (registry, evidence) in sizes.await {
            status.registry_bytes += registry;
            status.saved_evidence_bytes += evidence;
        }
        Ok(status)
    }
}
