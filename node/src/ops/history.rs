//! Lists a path's versions, and clears those that are past `keep_history`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    api,
    grant::Role,
    ids::{HolderId, OrgId, RootId},
    manifest::Body,
    policy::FOREVER,
    record::{Record, Topic},
    text::to_fields,
    time::{Now, WallTime},
};

use super::{
    describe,
    describe::describe_removal,
    select::{Extent, address, scope_of, select},
};
use crate::{
    activity::Meter,
    env::Tasks,
    error::{Error, Result},
    ledger::{Caller, Ledger, PastVersion},
    peers::Peers,
    removal::{Act, Order, Remover, Target},
    views::OrgView,
};

const PAGE: usize = 10_000;

pub struct History {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) remover: Arc<Remover>,
    pub(crate) tasks: Tasks,
}

/// One org's part of a prune.
struct Pruning {
    org: OrgId,
    roots: Vec<RootId>,
    writers: Vec<(HolderId, String)>,
}

/// A version is old only if it is by every measure, so no one wrong clock can clear it early.
fn is_old(past: &PastVersion, keep: Duration, now: Now) -> bool {
    keep != FOREVER
        && past.replaced.is_some_and(|replaced| {
            now.wall.since(replaced.signed_at).min(now.moment.since(replaced.seen_at)) >= keep
        })
}

fn describe_version(
    org: &OrgView,
    PastVersion { version, published, replaced, .. }: PastVersion,
    now: Now,
) -> api::Version {
    let content = version.body.content();
    let verdict = content
        .and_then(|content| org.blobs.find(content))
        .map(|blob| org.judge(&org.standing_of(blob, now.moment), &[]));
    api::Version {
        published_at: Some(published.signed_at.into()),
        author: org.members.name_of(version.stamp.author),
        kind: i32::from(match version.body {
            Body::File { .. } => api::EntryKind::File,
            Body::Folder => api::EntryKind::Folder,
            Body::Symlink(_) => api::EntryKind::Symlink,
            Body::Deleted => api::EntryKind::Deleted,
        }),
        current: replaced.is_none(),
        sha256: content.map(|content| content.hash.to_string()).unwrap_or_default(),
        size: content.map_or(0, |content| content.size),
        verified: verdict.map_or(0, |verdict| verdict.count.verified),
        modified_at: (version.body != Body::Deleted).then(|| WallTime::from(version.mtime).into()),
    }
}

impl History {
    pub async fn list(&self, caller: Caller, request: api::HistoryRequest) -> Result<api::HistoryResponse> {
        let (scope, first) = (
            scope_of(&request.file, &request.file_raw)?,
            describe::page_start(&request.page_token)? as usize,
        );
        let ledger = self.ledger.clone();
        let list = move || {
            let not_a_file = || Error::Invalid("name one file, as ORG/ROOT/PATH".to_owned());
            let (address, root, path) = ledger.read_blocking(|state, _| {
                let address = address(state, caller, &scope)?.ok_or_else(not_a_file)?;
                let ((org, root), name) =
                    (address.find(&state.views)?, address.path.clone().ok_or_else(not_a_file)?);
                let path =
                    org.resolve(root, &name).map_or(name, |(path, _)| org.names.paths.path(root.top, path));
                Ok::<_, Error>((address, root.id, path))
            })?;
            let versions = ledger.versions(address.org, root, path.as_bytes(), |other, _| *other == path)?;
            ledger.read_blocking(|state, now| {
                let (org, root) = address.find(&state.views)?;
                if versions.is_empty() {
                    return Err(Error::NotFound(format!(
                        "there has never been a file {}/{}/{path}",
                        org.slug(),
                        root.name()
                    )));
                }
                let keep = org.policies.of(Some(root.id)).keep_history;
                let is_cleared = |past: &PastVersion| {
                    is_old(past, keep, now)
                        && past.replaced.map(|replaced| replaced.signed_at) <= root.pruned_before
                };
                let listed = versions
                    .into_iter()
                    .filter(|past| !is_cleared(past))
                    .sorted_by_key(|past| past.version.stamp)
                    .rev()
                    .collect_vec();
                let (path, path_raw) = to_fields(path.as_bytes());
                Ok(api::HistoryResponse {
                    org: caller.label(state, org),
                    root: root.name(),
                    path,
                    path_raw,
                    next_page_token: if first + PAGE < listed.len() {
                        (first + PAGE).to_string()
                    } else {
                        String::new()
                    },
                    versions: listed
                        .into_iter()
                        .skip(first)
                        .take(PAGE)
                        .map(|past| describe_version(org, past, now))
                        .collect(),
                })
            })
        };
        self.tasks.blocking(list).await
    }

    pub async fn prune(
        &self,
        caller: Caller,
        request: api::PruneRequest,
        meter: Arc<Meter>,
    ) -> Result<api::RemovalResult> {
        caller.require_operator()?;
        let scope = scope_of(&request.scope, &request.scope_raw)?;
        // A writer that this node has not heard of yet must be waited for too.
        self.peers.refresh().await;
        let find = self.ledger.read(move |state, _| {
            let selections = select(state, caller, &scope)?.into_iter().map(|selection| {
                let org = selection.org;
                let roots = match selection.extent {
                    Extent::Org => org.roots.iter().map(|root| root.id).collect_vec(),
                    Extent::Root(root) => vec![org.root(root).id],
                    _ => {
                        return Err(Error::Invalid(
                            "history is pruned by org or root: give ORG or ORG/ROOT".to_owned(),
                        ));
                    }
                };
                if roots.iter().all(|&root| org.policies.of(Some(root)).keep_history == FOREVER) {
                    return Ok(None);
                } else if org.roster.grant(state.me).and_then(|grant| grant.role_in(None)).is_none() {
                    return Err(Error::Denied(format!(
                        "this node has only some roots of {}, so it cannot tell what the others need",
                        selection.label
                    )));
                }
                let writes = |id| {
                    org.roster
                        .grant(id)
                        .is_some_and(|grant| grant.rights().any(|(_, role)| role == Role::Writer))
                };
                let writers =
                    org.members.iter().filter(|(_, member)| member.id != state.me && writes(member.id));
                Ok(Some(Pruning {
                    org: org.id,
                    roots,
                    writers: writers.map(|(_, member)| (member.id, member.name())).collect(),
                }))
            });
            selections.flatten_ok().collect::<Result<Vec<_>>>()
        });
        let prunings = find.await?;
        let writers =
            prunings.iter().flat_map(|pruning| pruning.writers.clone()).sorted().dedup().collect_vec();
        for ((_, name), synced) in
            writers.iter().zip(join_all(writers.iter().map(|&(id, _)| self.peers.pull_from(id))).await)
        {
            synced.map_err(|why| {
                Error::Unreachable(format!(
                    "prune must first sync with every writer, and {name} cannot be reached: {why}"
                ))
            })?;
        }
        let behind =
            writers.iter().filter_map(|&(id, _)| self.peers.presence(id).clock_skew_ms).fold(0, i64::min);

        let ledger = self.ledger.clone();
        let survey = move || {
            let now = ledger.now();
            let now = Now { wall: now.wall - Duration::from_millis(behind.unsigned_abs()), ..now };
            let old: Vec<_> = prunings.iter().map(|pruning| find_old(&ledger, pruning, now)).try_collect()?;
            Ok::<_, Error>((now, old))
        };
        let (now, old) = self.tasks.blocking(survey).await?;
        let (targets, cleared): (Vec<_>, Vec<_>) = old.into_iter().unzip();
        let cleared = cleared.into_iter().flatten().collect_vec();
        let versions = cleared.iter().map(|&(_, versions)| versions).sum();
        let order = Order {
            is_dry_run: request.dry_run,
            keeps_history: false,
            enough_bytes: Some(u64::MAX),
            ..Order::new(Act::Drop, targets.concat())
        };
        let removed = self.remover.remove(order, meter).await?;
        let say = self.ledger.commit(move |draft| {
            for ((org, root), _) in cleared.into_iter().filter(|_| !request.dry_run) {
                let view = draft
                    .views
                    .org(org)
                    .filter(|view| view.roster.grant(draft.me).is_some_and(|grant| grant.writes(Some(root))));
                view.inspect(|view| {
                    draft.write(
                        org,
                        Topic::Manifest(root),
                        Record::Pruned { before: now.wall - view.policies.of(Some(root)).keep_history },
                    )
                });
            }
            Ok(())
        });
        say.await?;
        Ok(api::RemovalResult {
            versions,
            ..describe_removal(&self.ledger, caller, removed, request.dry_run).await
        })
    }
}

type Cleared = BTreeMap<(OrgId, RootId), u64>;

/// The stored blobs that only old versions have, and how many versions of each root are newly cleared.
fn find_old(
    ledger: &Ledger,
    Pruning { org, roots, .. }: &Pruning,
    now: Now,
) -> Result<(Vec<Target>, Cleared)> {
    let survey = ledger.read_blocking(|state, _| {
        let view = state.views.org(*org)?;
        let stored = state
            .inventory
            .stores()
            .filter(|(_, setup, _)| setup.org == *org)
            .flat_map(|(.., files)| files.iter());
        let contents =
            stored.filter(|(_, entry)| entry.is_here()).filter_map(|(_, entry)| entry.content().copied());
        let is_past = |content: &_| {
            view.blobs.find(content).is_some_and(|blob| {
                view.counts.group_of(blob).is_none()
                    && view.blobs.named_in(blob).any(|(root, _)| roots.contains(&view.root(root).id))
            })
        };
        let all = view
            .roots
            .iter()
            .map(|root| (root.id, (view.policies.of(Some(root.id)).keep_history, root.pruned_before)));
        Some((contents.filter(is_past).collect::<BTreeSet<_>>(), all.collect::<BTreeMap<_, _>>()))
    });
    let (mut contents, all) = survey.unwrap_or_default();

    let mut cleared = Cleared::new();
    for (&root, &(keep, pruned_before)) in &all {
        for past in ledger.versions(*org, root, b"", |_, version| version.body != Body::Deleted)? {
            if !is_old(&past, keep, now) {
                past.version.body.content().inspect(|content| _ = contents.remove(content));
            } else if roots.contains(&root)
                && past.replaced.map(|replaced| replaced.signed_at) > pruned_before
            {
                *cleared.entry((*org, root)).or_default() += 1;
            }
        }
    }
    let stored = ledger
        .read_blocking(|state, _| Target::stored(state, contents.into_iter().map(|content| (*org, content))));
    Ok((stored, cleared))
}
