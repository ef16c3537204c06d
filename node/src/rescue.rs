//! `surety s3 restore`: a node that lives for one restore. It knows only what its bucket holds,
//! is in no org, and calls nobody.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use itertools::Itertools;
use surety_proto::{api, ids::HolderId, name::Address, record::Topic, text::from_fields};

use crate::{
    activity::Meter,
    assemble,
    env::{
        Env, Random, Tasks,
        link::{Incoming, Link},
    },
    error::{Doing, Error, Result},
    home::{Home, Options},
    ledger::{Caller, Ledger},
    storage::Remote,
    transfer::read_packs,
};

struct NoLink;

#[async_trait]
impl Link for NoLink {
    fn addresses(&self) -> Vec<Address> {
        Vec::new()
    }

    fn expect(&self, _: HolderId, _: Vec<Address>) {}

    fn forget(&self, _: HolderId) {}

    async fn call(&self, _: HolderId, _: Bytes) -> Result<Bytes, String> {
        Err("a restore from a bucket calls nobody".to_owned())
    }

    async fn accept(&self) -> Option<Incoming> {
        None
    }
}

/// Damaged names are among the result's failures, since files may then be missing or out of date.
pub async fn restore(
    remote: Arc<dyn Remote>,
    request: api::RestoreRequest,
    meter: Arc<Meter>,
    tasks: &Tasks,
) -> Result<api::TreeResult> {
    let packs = remote
        .packs()
        .ok_or_else(|| Error::NotFound("Surety has stored nothing in this bucket".to_owned()))?;
    let random = Random::from_system();
    let keys = random.clone();
    let open = tasks.blocking(move || {
        let scratch =
            tempfile::Builder::new().prefix("surety-restore-").tempdir().doing("make a temporary folder")?;
        let home = Home::open(&scratch.path().join("data"))?;
        Ok::<_, Error>((home.identity(&keys)?, Arc::new(home), scratch))
    });
    let (identity, home, _scratch) = open.await?;
    let mut settings = Options { name: Some("restore".parse()?), ..Default::default() }
        .over(Options::default(), home.dir())?;
    settings.store.dirs.clear();
    let env = Env::real(random, tasks.clone(), Arc::new(NoLink), home.databases());

    meter.begin("reading the names", 0, 0);
    let ledger = Ledger::open(&env, identity).await?;
    let faults = read_packs(&ledger, tasks, &*packs).await?;
    let ops = assemble::start_on(&env, ledger.clone(), &settings, home, Some(remote)).await?;
    let orgs = ledger
        .read(|state, _| state.views.orgs().map(|org| (org.id, org.slug().to_string())).collect_vec())
        .await;
    if let Some(bucket) = &ops.status.store.bucket {
        for (org, _) in &orgs {
            bucket.open(*org, &meter).await?;
        }
    }
    let unknown = |what: String| {
        // The node's own advice names commands that need a running node.
        let what = what.split("; ").next().unwrap_or_default().to_owned();
        let known = Some(orgs.iter().map(|(_, slug)| slug).join(", ")).filter(|slugs| !slugs.is_empty());
        let damage = faults.iter().map(|fault| format!("; {fault}")).join("");
        Error::NotFound(format!(
            "{what}; the bucket has files of {}{damage}",
            known.unwrap_or("no org".to_owned())
        ))
    };
    let named = String::from_utf8_lossy(from_fields(&request.scope, &request.scope_raw)).into_owned();
    let newest = ledger.read(move |state, _| {
        let is_named = |slug: &str| named.starts_with("sha:") || named.split(['/', '~']).next() == Some(slug);
        let feeds =
            state.views.orgs().filter(|org| is_named(org.slug())).flat_map(|org| state.feeds.of_org(org.id));
        let names = feeds.filter(|(feed, _)| matches!(feed.topic, Topic::Manifest(_)));
        names.flat_map(|(_, chain)| chain.batches()).map(|known| known.outline.signed_at).max()
    });
    let names_as_of = newest.await.map(Into::into);
    let mut result =
        ops.trees.restore(Caller::Operator, request, meter).await.map_err(|error| match error {
            Error::NotFound(what) => unknown(what),
            other => other,
        })?;
    result.failed_files += faults.len() as u64;
    let problem = |fault| api::FileProblem {
        path: "some names".to_owned(),
        reason: format!("{fault}, so files may be missing or out of date"),
        ..Default::default()
    };
    result.failed.splice(..0, faults.into_iter().map(problem));
    Ok(api::TreeResult { names_as_of, ..result })
}
