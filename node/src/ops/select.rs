//! Resolves what a user typed to orgs, holders and files.

use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use itertools::Itertools;
use surety_proto::{ids::OrgId, manifest::Body, name::Name, path::RelPath, scope::Scope, text::printable};

use crate::{
    error::{Error, Result, shown},
    evidence::name_in_root,
    inventory::{Files, FolderSetup},
    ledger::{Caller, Draft, Ledger, State},
    views::{BlobIdx, FileRef, Group, HolderIdx, Member, OrgView, Root, RootIdx, Standing, Tally, Views},
};

/// The part of one org that a scope names.
pub struct Selection<'a> {
    pub org: &'a OrgView,
    /// The org's name, as the caller knows it.
    pub label: String,
    pub extent: Extent,
}

pub enum Extent {
    Org,
    Root(RootIdx),
    Folder(Vec<FileRef>),
    /// One blob, and the live files under which the scope names it.
    File(BlobIdx, Vec<FileRef>),
}

/// The selected blobs of one standing.
pub struct Lot<'a> {
    pub standing: &'a Standing,
    pub tally: Tally,
    pub blobs: Box<dyn Iterator<Item = BlobIdx> + 'a>,
}

impl<'a> Selection<'a> {
    fn new(state: &State, caller: Caller, org: &'a OrgView, extent: Extent) -> Self {
        Self { org, label: caller.label(state, org), extent }
    }

    fn listed(&self) -> Option<&[FileRef]> {
        match &self.extent {
            Extent::Org | Extent::Root(_) => None,
            Extent::Folder(files) | Extent::File(_, files) => Some(files),
        }
    }

    pub fn roots(&self) -> Vec<&'a Root> {
        let roots = match (&self.extent, self.listed()) {
            (Extent::Root(root), _) => vec![self.org.root(*root)],
            (_, Some(files)) => {
                files.iter().map(|file| file.root).sorted().dedup().map(|root| self.org.root(root)).collect()
            }
            _ => self.org.roots.iter().filter(|root| !self.org.is_forgotten(root)).collect(),
        };
        roots.into_iter().sorted_by_cached_key(|root| root.name()).collect()
    }

    fn has_root(&self, root: RootIdx) -> bool {
        !matches!(self.extent, Extent::Root(only) if only != root)
    }

    /// For an org or a root these come from the kept counts, with no look at any file.
    pub fn lots(&self) -> Vec<Lot<'a>> {
        let Some(files) = self.listed() else {
            let groups = self
                .org
                .counts
                .groups()
                .filter(|group| group.standing.roots.iter().any(|&root| self.has_root(root)));
            let lot = |group: &'a Group| {
                let (standing, mut tally) = (&group.standing, group.tally.clone());
                let by_root = standing.roots.iter().zip(&mut tally.by_root);
                by_root.filter(|(root, _)| !self.has_root(**root)).for_each(|(_, totals)| *totals = (0, 0));
                Lot { standing, tally, blobs: Box::new(self.org.counts.blobs_in(group)) }
            };
            return groups.map(lot).collect();
        };
        let mut lots = BTreeMap::<&Standing, (Tally, Vec<BlobIdx>)>::new();
        for (index, files) in &files.iter().sorted_by_key(|file| file.blob).chunk_by(|file| file.blob) {
            let blob = &self.org.blobs[index];
            let Some(Group { standing, .. }) = self.org.counts.group_of(index) else { continue };
            let (tally, blobs) = lots.entry(standing).or_default();
            blobs.push(index);
            tally.blob_bytes += blob.content.size;
            tally.by_root.resize(standing.roots.len(), (0, 0));
            for place in files.filter_map(|file| standing.roots.iter().position(|&root| root == file.root)) {
                tally.by_root[place].0 += 1;
                tally.by_root[place].1 += blob.content.size;
            }
        }
        lots.into_iter()
            .map(|(standing, (tally, blobs))| Lot { standing, tally, blobs: Box::new(blobs.into_iter()) })
            .collect()
    }

    pub fn blobs(&self) -> Vec<BlobIdx> {
        match self.extent {
            Extent::File(blob, _) => vec![blob],
            _ => self.lots().into_iter().flat_map(|lot| lot.blobs).sorted().collect(),
        }
    }

    /// The selected files that have these bytes.
    pub fn files_with(&self, blob: BlobIdx) -> impl Iterator<Item = FileRef> {
        let is_listed = |file: &FileRef| self.listed().is_none_or(|files| files.binary_search(file).is_ok());
        self.org.blobs.files_with(blob).filter(move |file| self.has_root(file.root) && is_listed(file))
    }
}

fn folder(files: impl Iterator<Item = FileRef>) -> Extent {
    Extent::Folder(files.sorted().collect())
}

fn whole_blob(org: &OrgView, blob: BlobIdx) -> Extent {
    Extent::File(blob, org.blobs.files_with(blob).collect())
}

pub fn find_org<'a>(state: &'a State, caller: Caller, name: &str) -> Result<&'a OrgView> {
    let label = |org: &OrgView| caller.label(state, org);
    let is_it = |org: &&OrgView| &**org.slug() == name || label(org) == name || org.id.to_string() == name;
    match caller.orgs(state).filter(is_it).collect_vec()[..] {
        [org] => Ok(org),
        [] => {
            let next = match caller.orgs(state).map(label).sorted().join(", ") {
                none if none.is_empty() && caller != Caller::Operator => {
                    "this token is good for none here".to_owned()
                }
                known if caller != Caller::Operator => format!("this token is good for {known}"),
                none if none.is_empty() => {
                    "start one with `surety org create`, or `surety join` one".to_owned()
                }
                known => format!("this node is in {known}"),
            };
            Err(Error::NotFound(format!("there is no org \"{}\"; {next}", printable(name))))
        }
        ref several => {
            let labels = several.iter().map(|org| label(org)).join(" or ");
            Err(Error::Invalid(format!("several orgs are called {name}; write {labels}")))
        }
    }
}

/// What an operator typed may have been meant as a path in the working folder.
fn org_of_scope<'a>(state: &'a State, caller: Caller, name: &str) -> Result<&'a OrgView> {
    find_org(state, caller, name).map_err(|error| match error {
        Error::NotFound(why) if caller == Caller::Operator => {
            Error::NotFound(format!("{why}. A local path begins with ./ or /"))
        }
        other => other,
    })
}

pub async fn org_id(ledger: &Arc<Ledger>, caller: Caller, name: String) -> Result<OrgId> {
    ledger.read(move |state, _| find_org(state, caller, &name).map(|org| org.id)).await
}

/// An org that was found a moment ago.
pub fn org_in<'a>(draft: &Draft<'a>, id: OrgId) -> Result<&'a OrgView> {
    draft.views.org(id).ok_or_else(|| Error::NotFound("this node has just left the org".to_owned()))
}

fn find_root<'a>(org: &'a OrgView, name: &Name) -> Result<&'a Root> {
    org.root_named(name).ok_or_else(|| {
        Error::NotFound(format!("{} has no root \"{name}\"; `surety org list` shows its roots", org.slug()))
    })
}

/// A holder of any of the orgs, by its name or the start of its id.
pub fn find_holder<'a>(
    orgs: impl Iterator<Item = &'a OrgView>,
    name: &str,
) -> Result<surety_proto::ids::HolderId> {
    let members = orgs
        .flat_map(|org| org.members.iter())
        .map(|(_, member)| member)
        .unique_by(|member| member.id)
        .collect_vec();
    let is_called = |member: &&Member| {
        member.name() == name || member.bucket().is_some_and(|bucket| bucket.label == name)
    };
    let found = surety_proto::report::named(&members, name, is_called, |member| member.id.to_string());
    match found[..] {
        [member] => Ok(member.id),
        [] => Err(Error::NotFound(format!(
            "there is no holder \"{}\"; `surety holders` lists them",
            printable(name)
        ))),
        _ => {
            let ids = found.iter().map(|member| member.id.short()).join(", ");
            Err(Error::Invalid(format!("\"{name}\" fits several holders; give one of the ids {ids}")))
        }
    }
}

/// The holders of an org at a site.
pub fn at_site<'a>(org: &'a OrgView, site: &'a str) -> impl Iterator<Item = HolderIdx> + 'a {
    org.members.iter().filter(move |(_, member)| member.site() == Some(site)).map(|(holder, _)| holder)
}

fn in_root(org: &OrgView, root: &Root, name: &RelPath) -> Result<Extent> {
    let whole = || format!("{}/{}/{name}", org.slug(), root.name());
    let found = org.resolve(root, name);
    if let Some((path, Body::File { content: blob, .. })) =
        found.clone().map(|(path, version)| (path, version.body))
    {
        return Ok(Extent::File(blob, vec![FileRef { root: root.index, path, blob }]));
    }
    match org.names.paths.find(root.top, name.as_bytes()).filter(|&path| org.names.has_live_children(path)) {
        None if found.is_none() => Err(Error::NotFound(format!("there is no file or folder {}", whole()))),
        path => Ok(folder(path.into_iter().flat_map(|path| org.files_under(root.index, path)))),
    }
}

/// A mirror's paths mean nothing to the org, so they stand for the files with the same bytes.
fn in_mirror(org: &OrgView, files: &Files, inside: &[u8], whole: &Path) -> Result<Extent> {
    let named = |entry: &crate::inventory::Entry| org.blobs.find_named(entry.content()?);
    match files.get(inside) {
        None if !inside.is_empty() => Err(Error::NotFound(format!("{} has not been indexed", shown(whole)))),
        Some(entry) if entry.content().is_some() => {
            named(entry).map(|blob| whole_blob(org, blob)).ok_or_else(|| {
                Error::NotFound(format!(
                    "no root of {} has a file with the bytes of {}",
                    org.slug(),
                    shown(whole)
                ))
            })
        }
        _ => {
            let blobs = files.within(inside).filter_map(|(_, entry)| named(entry)).sorted().dedup();
            Ok(folder(blobs.flat_map(|blob| org.blobs.files_with(blob))))
        }
    }
}

fn local<'a>(state: &'a State, whole: &Path) -> Result<Vec<Selection<'a>>> {
    let around = state.inventory.folders().filter(|(_, setup, _)| whole.starts_with(&setup.place.path));
    let depth = |setup: &FolderSetup| setup.place.path.as_os_str().len();
    let innermost = around
        .sorted_by_key(|(_, setup, _)| depth(setup))
        .map(|(_, setup, files)| (setup.org, (setup, files)));
    let select = |(setup, files): (&FolderSetup, &Files)| {
        let org = state.views.org(setup.org)?;
        let inside: std::path::PathBuf = whole.strip_prefix(&setup.place.path).ok()?.components().collect();
        let inside = inside.as_os_str().as_bytes();
        let extent = match name_in_root(&state.views, state.me, setup, inside) {
            Some((root, path)) if path.is_empty() => Ok(Extent::Root(root.index)),
            Some((root, path)) => {
                RelPath::new(&path).map_err(Error::from).and_then(|path| in_root(org, root, &path))
            }
            None => in_mirror(org, files, inside, whole),
        };
        Some(extent.map(|extent| Selection::new(state, Caller::Operator, org, extent)))
    };
    let (found, errors): (Vec<_>, Vec<_>) =
        innermost.collect::<BTreeMap<_, _>>().into_values().filter_map(select).partition_result();
    let outside = || {
        Error::NotFound(format!("{} is not in a folder that this node holds, mirrors or pins", shown(whole)))
    };
    if found.is_empty() { Err(errors.into_iter().next().unwrap_or_else(outside)) } else { Ok(found) }
}

fn by_hash<'a>(state: &'a State, caller: Caller, digits: &str) -> Result<Vec<Selection<'a>>> {
    let fits = |org: &'a OrgView| org.blobs.with_prefix(digits).sorted().map(move |blob| (org, blob));
    let found = caller.orgs(state).flat_map(fits).collect_vec();
    match found.iter().map(|&(org, blob)| org.blobs[blob].content.hash).unique().count() {
        0 => Err(Error::NotFound(format!("no file has the SHA-256 {digits}"))),
        1 => Ok(found
            .into_iter()
            .map(|(org, blob)| Selection::new(state, caller, org, whole_blob(org, blob)))
            .collect()),
        _ => Err(Error::Invalid(format!("several SHA-256s begin with {digits}; give more digits"))),
    }
}

/// The selections come in the order of their orgs' names.
pub fn select<'a>(state: &'a State, caller: Caller, scope: &Scope) -> Result<Vec<Selection<'a>>> {
    let mut selections = match scope {
        Scope::Everything => {
            caller.orgs(state).map(|org| Selection::new(state, caller, org, Extent::Org)).collect()
        }
        Scope::Hash(digits) => by_hash(state, caller, digits)?,
        Scope::Local(path) => {
            caller.require_operator().and_then(|()| local(state, Path::new(OsStr::from_bytes(path))))?
        }
        Scope::Org(org) | Scope::Root(org, _) | Scope::Path(org, ..) => {
            let org = org_of_scope(state, caller, org)?;
            let extent = match scope {
                Scope::Root(_, root) => Extent::Root(find_root(org, root)?.index),
                Scope::Path(_, root, path) => in_root(org, find_root(org, root)?, path)?,
                _ => Extent::Org,
            };
            vec![Selection::new(state, caller, org, extent)]
        }
    };
    selections.sort_by(|left, right| left.label.cmp(&right.label));
    Ok(selections)
}

/// The scope in a request's two fields.
pub fn scope_of(text: &str, raw: &[u8]) -> Result<Scope> {
    Ok(Scope::parse(surety_proto::text::from_fields(text, raw))?)
}

/// A root, or a path in one, whether or not anything is there now.
pub struct Address {
    pub org: OrgId,
    pub root: Name,
    pub path: Option<RelPath>,
}

/// None for a scope that is wider than a root, or is a hash.
pub fn address(state: &State, caller: Caller, scope: &Scope) -> Result<Option<Address>> {
    let (org, root, path) = match scope {
        Scope::Root(org, root) => (org, root, None),
        Scope::Path(org, root, path) => (org, root, Some(path.clone())),
        Scope::Local(whole) => {
            return caller
                .require_operator()
                .and_then(|()| held_address(state, Path::new(OsStr::from_bytes(whole))))
                .map(Some);
        }
        _ => return Ok(None),
    };
    Ok(Some(Address { org: org_of_scope(state, caller, org)?.id, root: root.clone(), path }))
}

fn held_address(state: &State, whole: &Path) -> Result<Address> {
    let held = state.inventory.folders().filter_map(|(_, setup, _)| {
        let inside: std::path::PathBuf = whole.strip_prefix(&setup.place.path).ok()?.components().collect();
        let (root, path) = name_in_root(&state.views, state.me, setup, inside.as_os_str().as_bytes())?;
        Some((inside, setup.org, root.given_name.clone()?, path))
    });
    let outside =
        || Error::NotFound(format!("{} is not in a folder that this node holds or pins", shown(whole)));
    let (_, org, root, path) =
        held.min_by_key(|(inside, ..)| inside.as_os_str().len()).ok_or_else(outside)?;
    let path = (!path.is_empty()).then(|| RelPath::new(&path)).transpose()?;
    Ok(Address { org, root, path })
}

impl Address {
    pub fn find<'a>(&self, views: &'a Views) -> Result<(&'a OrgView, &'a Root)> {
        let org = views
            .org(self.org)
            .ok_or_else(|| Error::NotFound("this node has just left the org".to_owned()))?;
        Ok((org, find_root(org, &self.root)?))
    }
}

/// A named blob of an org, by its whole SHA-256.
pub fn find_blob<'a>(
    state: &'a State,
    caller: Caller,
    org: &str,
    sha256: &str,
) -> Result<(&'a OrgView, BlobIdx)> {
    let (org, hash) = (find_org(state, caller, org)?, sha256.parse()?);
    let named = org.blobs.with_hash(hash).filter(|&blob| org.blobs[blob].is_named());
    let blob = named.max_by_key(|&blob| (org.claims.standing(blob).count(), blob));
    Ok((org, blob.ok_or_else(|| Error::NotFound(format!("no file has the SHA-256 {hash}")))?))
}
