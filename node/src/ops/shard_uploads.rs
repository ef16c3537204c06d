//! Publishes uploads of shard sets.

use std::path::Path;

use itertools::Itertools;
use surety_proto::{
    api,
    ids::{Content, OrgId, VersionId},
    limits,
    manifest::{Body, Version},
    name::Name,
    path::RelPath,
    ranking::SHARDS_ROOT,
    record::{Record, Topic},
    text::printable,
    time::FileTime,
};
use url::Url;

use super::{
    Shards,
    folders::dir_of,
    orgs::{any_writable_root, require_root_writer},
    select::{find_org, org_in},
};
use crate::{
    activity::Meter,
    env::disk::Kind,
    error::{Error, Result, shown},
    evidence::attest,
    inventory::Keep,
    ledger::{Caller, Draft},
    shards::{Cutting, Download, Input, MANIFEST_FILE, Manifest, Origin, Part, SetKey, Trouble},
    transfer::Received,
};

const HUB: &str = "https://huggingface.co";
const SMALLEST_SHARD: u64 = 1000;

/// `hf:OWNER/REPO/FILE`, where `@REVISION` may follow the repository.
fn hub_url(hub: &str, named: &str) -> Result<Url> {
    let wrong = || Error::Invalid("write hf:OWNER/REPO/FILE, or hf:OWNER/REPO@REVISION/FILE".to_owned());
    let parts = named.trim_start_matches('/').split('/').collect_vec();
    let [owner, repo, file @ ..] = &parts[..] else { return Err(wrong()) };
    (!file.is_empty() && parts.iter().all(|part| !matches!(*part, "" | "." | ".."))).ok_or_else(wrong)?;
    let ((repo, revision), mut url) =
        (repo.split_once('@').unwrap_or((repo, "main")), web_url(if hub.is_empty() { HUB } else { hub })?);
    url.path_segments_mut()
        .map_err(|()| wrong())?
        .pop_if_empty()
        .extend([owner, repo, "resolve", revision])
        .extend(file);
    Ok(url)
}

fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|why| Error::Invalid(format!("that is no URL: {why}")))?;
    matches!(url.scheme(), "http" | "https")
        .then_some(url)
        .ok_or_else(|| Error::Invalid("a URL must be http or https".to_owned()))
}

/// Puts these files in the place of this node's upload of a set. The manifest comes last.
fn publish(draft: &mut Draft<'_>, key: SetKey, shards: Vec<Content>, manifest: Content) -> Result<()> {
    let org = org_in(draft, key.0)?;
    let (id, folder) = (
        any_writable_root(draft, org, SHARDS_ROOT.parse()?)?,
        format!("{}/{:.16}", key.1, draft.me.to_string()),
    );
    let path = |name: &str| RelPath::new(format!("{folder}/{name}").as_bytes());
    let mut files = shards
        .iter()
        .enumerate()
        .map(|(index, &shard)| Ok((path(&format!("{index:05}.shard"))?, Some(shard))))
        .collect::<Result<Vec<_>>>()?;
    let root = org.find_root(id);
    let before = root.into_iter().flat_map(|root| {
        (shards.len()..limits::SHARDS)
            .filter_map(|index| path(&format!("{index:05}.shard")).ok())
            .take_while(|path| !org.state_at(root, path).heads().is_empty())
    });
    files.extend(before.map(|path| (path, None)).chain([(path(MANIFEST_FILE)?, Some(manifest))]));
    for (path, content) in files {
        let (state, body) = (
            root.map_or_default(|root| org.state_at(root, &path)),
            content.map_or(Body::Deleted, |content| Body::File { content, executable: false }),
        );
        let is_known = state.only().is_some_and(|head| {
            head.stamp.author == draft.me && head.body.clone().map(|blob| org.blobs[blob].content) == body
        });
        if !is_known {
            let mtime = FileTime { seconds: draft.now.wall.0 / 1000, nanos: 0 };
            let version =
                Version { id: VersionId(draft.random.id()), stamp: draft.stamp(org.id), mtime, body };
            draft.write(
                org.id,
                Topic::Manifest(id),
                Record::Version {
                    path,
                    version,
                    replaces: state.heads().iter().map(|head| head.id).collect(),
                },
            );
        }
        draft.inventory.unattested.extend(content.map(|content| (org.id, content)));
    }
    let holding = draft.inventory.edit_setup().sets.entry(key).or_default();
    // A set that is served already changes by a swap.
    holding.manifest.get_or_insert(manifest);
    shards.iter().for_each(|shard| _ = holding.removed.remove(&shard.hash));
    attest::restate(draft);
    Ok(())
}

impl Shards {
    pub(super) async fn writable_org(&self, caller: Caller, org: String) -> Result<OrgId> {
        caller.require_operator().and_then(|()| self.require_node())?;
        self.sets.peers.refresh().await;
        let find = self.sets.ledger.read(move |state, _| {
            let org = find_org(state, caller, &org)?;
            require_root_writer(org, state.me, &SHARDS_ROOT.parse()?).map(|_| org.id)
        });
        find.await
    }

    async fn download(&self, origin: Origin, size: u64, token: Option<String>) -> Result<Download> {
        self.sets.tasks.blocking(move || Download::new(origin, size, token)).await
    }

    /// The origin as others can use it: with no login, and no secret in its URL.
    async fn public_origin(&self, used: &Download, has_token: bool) -> Result<Option<Origin>> {
        let mut origin = used.origin.clone();
        let _ = (origin.url.set_username(""), origin.url.set_password(None));
        origin.url.set_query(None);
        origin.url.set_fragment(None);
        // Without its query, a URL can be that of another file of the same size.
        if origin.url.query() != used.origin.url.query()
            && origin.revision.is_none()
            && origin.validator.is_none()
        {
            return Ok(None);
        }
        let (is_as_used, public) =
            (!has_token && origin == used.origin, self.download(origin, used.size, None).await?);
        match public.facts().await.map(|facts| {
            public.is_same(&facts)
                && (public.origin.revision.is_some() || facts.validator == public.origin.validator)
        }) {
            Ok(false) if is_as_used => Err(public.changed()),
            Err(_) if is_as_used => Ok(Some(public.origin)),
            is_same => Ok(is_same.unwrap_or(false).then_some(public.origin)),
        }
    }

    async fn store(&self, key: &SetKey, manifest: &Manifest, mut drafts: Vec<Received>) -> Result<Content> {
        let (entries, me) = (self.sets.catalog(key).await.entries, self.sets.ledger.me());
        let own = entries
            .iter()
            .filter(|entry| entry.is_pinned && entry.claim.publisher == me)
            .filter_map(|entry| entry.manifest.as_ref());
        if own.into_iter().any(|own| own.sha256 != manifest.sha256) {
            return Err(Error::Conflict(
                "this would replace the pinned upload; have the owner `surety shards unpin` it first"
                    .to_owned(),
            ));
        }
        let file =
            manifest.seal().map_err(|why| Error::Failed(format!("cannot write the manifest: {why}")))?;
        if file.len() as u64 > limits::SHARD_MANIFEST_BYTES {
            return Err(Error::Invalid(
                "its manifest would be too large; give a larger --shard-size".to_owned(),
            ));
        }
        let receiving = self.sets.intake.receive(key.0, file.len() as u64, &self.sets.random).await?;
        let sealed = receiving.write(file.into()).await?.finish().await?;
        let (named, shards, content) =
            (key.clone(), drafts.iter().map(|draft| draft.content).collect(), sealed.content);
        drafts.push(sealed);
        let follows = self.sets.follows_canonical;
        let name_them = move |draft: &mut Draft<'_>| {
            if !follows {
                draft.inventory.edit_setup().sets.entry(named.clone()).or_default().manifest = None;
            }
            publish(draft, named, shards, content)
        };
        self.sets.intake.land_and(drafts, Keep::Full, name_them).await?;
        self.replicator.announce().await?;
        self.sets.settle(key).await;
        Ok(content)
    }

    pub async fn add(
        &self,
        caller: Caller,
        request: api::AddSetRequest,
        meter: &Meter,
    ) -> Result<api::ShardSet> {
        let api::AddSetRequest { org, name, source, source_raw, shard_size, hub, hub_token } = request;
        let org = self.writable_org(caller, org).await?;
        if (1..SMALLEST_SHARD).contains(&shard_size) {
            return Err(Error::Invalid("a shard size needs its unit, as in 256MiB".to_owned()));
        }
        let (url, token) = match source.strip_prefix("hf:") {
            Some(named) => (Some(hub_url(&hub, named)?), Some(hub_token).filter(|token| !token.is_empty())),
            None => ((!source.starts_with('/')).then(|| web_url(&source)).transpose()?, None),
        };
        let path = dir_of(&source, &source_raw);
        let file_name = match &url {
            Some(url) => {
                percent_encoding::percent_decode_str(url.path().rsplit('/').next().unwrap_or_default())
                    .decode_utf8_lossy()
                    .into_owned()
            }
            None => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        };
        // Every repository has its model.safetensors.
        let repo = source
            .strip_prefix("hf:")
            .filter(|_| file_name.starts_with("model."))
            .and_then(|named| named.split(['/', '@']).nth(1));
        let stem = Path::new(&file_name).file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
        let unnamed = |why| Error::Invalid(format!("{why}; name the set with --name"));
        let name = if name.is_empty() {
            repo.unwrap_or(stem).parse::<Name>().map_err(unnamed)?
        } else {
            name.try_into()?
        };

        let (has_token, mut stated) = (token.is_some(), None);
        let part = match url {
            Some(url) => {
                let mut download =
                    self.download(Origin { url, revision: None, validator: None }, 0, token).await?;
                stated = download.pin().await?;
                Part::Origin(Box::new(download.clone()), 0..download.size)
            }
            None => {
                let sets = self.sets.clone();
                let open = move || {
                    let real = sets.disk.resolve(&path).map_err(|why| {
                        Error::NotFound(format!("the node cannot open {}: {why}", shown(&path)))
                    })?;
                    let stat = sets.open_file(&real)?.stat().ok().filter(|stat| stat.kind == Kind::File);
                    stat.map(|stat| Part::File(real, stat.signs))
                        .ok_or_else(|| Error::Invalid(format!("{} is no file", shown(&path))))
                };
                self.sets.tasks.blocking(open).await?
            }
        };
        let (input, key) = (Input { org, file_name, parts: vec![part] }, (org, name.clone()));
        let drafted = self
            .sets
            .draft(&input, name, Cutting::BySize((shard_size > 0).then_some(shard_size)), meter)
            .await;
        let (mut manifest, drafts) = drafted.map_err(|error| match error {
            Error::Invalid(why) => {
                Error::Invalid(format!("cannot add {}: {why}", printable(&input.file_name)))
            }
            other => other,
        })?;
        if stated.is_some_and(|stated| stated != manifest.sha256) {
            return Err(Error::Lost(
                "the bytes that came do not have the SHA-256 that the hub states".to_owned(),
            ));
        }
        if let [Part::Origin(download, _)] = &input.parts[..] {
            manifest.origin = self.public_origin(download, has_token).await?;
        }
        let added = self.store(&key, &manifest, drafts).await?;
        self.describe_upload(caller, &key, Some(added), None).await
    }

    /// The file is put together from the upload's shards, with the header from its origin if this node may call that.
    pub async fn repair(
        &self,
        caller: Caller,
        request: api::RepairSetRequest,
        meter: &Meter,
    ) -> Result<api::ShardSet> {
        let key = (self.writable_org(caller, request.org).await?, request.name.try_into()?);
        let catalog = self.sets.choose(&key).await;
        let entry = catalog.entries.iter().find(|entry| match &*request.publisher {
            "" => matches!(entry.trouble, Some(Trouble::Rejected(_))),
            publisher => entry.claim.name == publisher,
        });
        let claim = entry
            .ok_or_else(|| {
                Error::NotFound(match &*request.publisher {
                    "" => "no upload of this set is rejected, so there is nothing to repair".to_owned(),
                    publisher => format!("\"{}\" has no upload of this set", printable(publisher)),
                })
            })?
            .claim
            .clone();
        let (org, folder) = (key.0, claim.folder);
        let files = self.sets.ledger.read(move |state, _| {
            let (org, names) = state.views.org(org).map(|org| (org, &org.names))?;
            let shards =
                names.paths.children(folder).filter(|&file| names.paths.name(file).ends_with(b".shard"));
            let shards = shards
                .sorted_by_key(|&file| names.paths.name(file))
                .filter_map(|file| names.live(file).1.first().copied());
            Some(shards.map(|blob| org.blobs[blob].content).collect_vec())
        });
        let files = files.await.unwrap_or_default();
        let said = match claim.manifest.size <= limits::SHARD_MANIFEST_BYTES {
            true => Manifest::read_unchecked(
                &self.sets.read_manifest(org, claim.manifest, Some(claim.publisher)).await?,
            )
            .ok(),
            false => None,
        };
        let said = said.map(|(manifest, _)| manifest);
        let (mut parts, mut expected) =
            (files.iter().copied().map(Part::Blob).collect_vec(), said.as_ref().map(|said| said.sha256));
        let mut origin = said.as_ref().and_then(|said| said.origin.clone());
        if let Some(said) =
            said.as_ref().filter(|said| said.shards.first().is_some_and(|first| first.holds.header))
            && let Ok(mut download) = self.sets.download(said).await
        {
            expected = download.pin().await?.or(expected);
            let header = download.size.checked_sub(files.iter().skip(1).map(|file| file.size).sum());
            origin = Some(download.origin.clone());
            parts.splice(
                ..parts.len().min(1),
                header.map(|length| Part::Origin(Box::new(download), 0..length)),
            );
        }
        let beyond =
            || Error::Lost("its shards are not those of the file, so it must be added again".to_owned());
        let input = Input { org, file_name: String::new(), parts };
        let (mut manifest, drafts) = self.sets.draft(&input, key.1.clone(), Cutting::AsParts, meter).await?;
        expected.is_none_or(|expected| expected == manifest.sha256).ok_or_else(beyond)?;
        manifest.origin = origin;
        let added = self.store(&key, &manifest, drafts).await?;
        self.describe_upload(caller, &key, Some(added), None).await
    }
}
