//! The owner's word on which upload of a set comes first.

use itertools::Itertools;
use surety_proto::{
    api,
    ids::BlobHash,
    ranking::SHARDS_ROOT,
    record::{Record, Topic},
    text::printable,
};

use super::{
    Shards,
    orgs::{any_writable_root, require_owner},
    select::{find_holder, find_org, org_in},
};
use crate::{
    error::{Error, Result},
    ledger::Caller,
    shards::SetKey,
};

impl Shards {
    async fn find_pinned(&self, key: &SetKey, named: &str) -> Result<BlobHash> {
        let catalog = self.sets.catalog(key).await;
        let files = catalog
            .entries
            .iter()
            .filter_map(|entry| Some((&entry.claim.name, BlobHash(entry.manifest.as_ref()?.sha256))));
        let fitting = files.filter(|(publisher, hash)| {
            *publisher == named || (named.len() >= 8 && hash.to_string().starts_with(named))
        });
        let unclear = |_| {
            Error::NotFound(format!(
                "\"{}\" does not name one upload; `surety shards show` lists them",
                printable(named)
            ))
        };
        fitting.map(|(_, hash)| hash).unique().exactly_one().map_err(unclear)
    }

    pub async fn rank(&self, caller: Caller, request: api::RankRequest) -> Result<api::RankResponse> {
        let (api::RankRequest { org, trusted, pin }, ledger) = (request, &self.sets.ledger);
        let (named, is_change) = (org.clone(), trusted.is_some() || !pin.is_empty());
        if is_change {
            let (org, mut pins) = (self.writable_org(caller, org).await?, Vec::new());
            for (set, upload) in pin {
                let key = (org, set.try_into()?);
                pins.push((
                    if upload.is_empty() { None } else { Some(self.find_pinned(&key, &upload).await?) },
                    key.1,
                ));
            }
            let change = ledger.commit(move |draft| {
                let view = org_in(draft, org)?;
                require_owner(view, draft.me, "ranks uploads")?;
                let mut ranking = view.ranking();
                if let Some(trusted) = trusted {
                    let ids: Vec<_> = trusted
                        .names
                        .iter()
                        .map(|name| find_holder([view].into_iter(), name))
                        .try_collect()?;
                    ranking.trusted = ids.into_iter().unique().collect();
                }
                for (hash, set) in pins {
                    ranking.pinned.remove(&set);
                    ranking.pinned.extend(hash.map(|hash| (set, hash)));
                }
                let root = any_writable_root(draft, view, SHARDS_ROOT.parse()?)?;
                draft.write(
                    org,
                    Topic::Manifest(root),
                    Record::Ranking { clock: draft.stamp(org).clock, ranking },
                );
                Ok(())
            });
            change.await?;
        }
        let read = ledger.read(move |state, _| {
            let org = find_org(state, caller, &named)?;
            let ranking = org.ranking();
            Ok(api::RankResponse {
                trusted: ranking.trusted.iter().map(|&id| org.members.name_of(id)).collect(),
                pinned: ranking
                    .pinned
                    .iter()
                    .map(|(set, hash)| (set.to_string(), hash.to_string()))
                    .collect(),
            })
        });
        read.await
    }
}
