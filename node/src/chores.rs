//! What a node's settings have it do at its start, in place of typed commands.

use std::time::Duration;

use surety_proto::{api, name::Slug, text::to_fields};
use tokio::time::sleep;

use crate::{
    activity::Meter,
    backoff::Backoff,
    error::{Error, Result, shown},
    home::Placed,
    ledger::Caller,
    ops::Ops,
};

const WORKER: &str = "settings";
/// The org may not have arrived yet, or the folder's disk.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));

/// Founds the org, unless this node is or was in one of that name.
pub async fn found_org(ops: &Ops, slug: &Slug, has_founded: bool) -> Result<()> {
    let slug = slug.to_string();
    let status = ops.status.status(Caller::Operator).await?;
    if has_founded && status.orgs.is_empty() && status.revoked_from.is_empty() {
        tracing::warn!(
            "{slug} was founded here before, and is not founded again: `surety join` it, or `surety org create` another"
        );
    }
    if has_founded || status.revoked_from.contains(&slug) {
        return Ok(());
    }
    match ops.orgs.create(Caller::Operator, api::CreateOrgRequest { slug }).await {
        Ok(created) => tracing::warn!(
            "founded {}; move its recovery key off this machine: {}",
            created.slug,
            created.recovery_key_file
        ),
        Err(Error::Conflict(_)) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

async fn add(ops: &Ops, Placed { org, root, dir: path }: &Placed) -> Result<()> {
    let (org, (dir, dir_raw), meter) =
        (org.clone(), to_fields(path.as_os_str().as_encoded_bytes()), Meter::default());
    let added = match root.as_ref().map(ToString::to_string) {
        Some(root) => {
            let request = api::HoldRequest { org, root, dir, dir_raw, ..Default::default() };
            ops.folders.hold(Caller::Operator, request, &meter).await.map(drop)
        }
        None => {
            let request = api::MirrorRequest { org, dir, dir_raw, ..Default::default() };
            ops.folders.mirror(Caller::Operator, request, &meter).await.map(drop)
        }
    };
    added.map_err(|why| Error::Failed(format!("cannot use {} yet: {why}", shown(path))))
}

/// Holds and mirrors the folders. One that fails is tried again, and holds up no other.
pub async fn add_folders(ops: Ops, mut folders: Vec<Placed>) {
    let (activity, mut retries) = (ops.status.activity(), RETRIES);
    while !folders.is_empty() {
        activity.doing(WORKER, "adds the folders of the settings");
        let mut round = Ok(());
        for folder in std::mem::take(&mut folders) {
            round = round.and(add(&ops, &folder).await.inspect_err(|_| folders.push(folder)));
        }
        if activity.ended(WORKER, round).is_some() {
            return activity.doing(WORKER, "done");
        }
        sleep(retries.step()).await;
    }
}
