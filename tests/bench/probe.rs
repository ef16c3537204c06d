//! Makes one gRPC call many times over one connection, and prints its median time as JSON.

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};
use serde_json::json;
use surety_control::client::{Client, Target};
use surety_proto::api;
use tokio::time::Instant;

#[derive(Parser)]
struct Arguments {
    data: PathBuf,
    #[arg(long, default_value_t = 1)]
    runs: usize,
    #[command(subcommand)]
    call: Call,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Subcommand)]
enum Call {
    Status,
    Report,
    Search { query: String },
    Locate { file: String },
    Challenge { scope: String },
    Read { org: String, sha256: String },
    ReadShard { org: String, name: String, index: u32 },
}

/// Gives the time that the node says it took, where it does.
async fn make(call: Call, client: &Client) -> anyhow::Result<Duration> {
    match call {
        Call::Status => _ = client.admin().status(api::StatusRequest::default()).await?,
        Call::Report => _ = client.copies().report(api::ReportRequest::default()).await?,
        Call::Search { query } => {
            let found = client.registry().search(api::SearchRequest { query, ..Default::default() }).await?;
            return Ok(found.into_inner().took.unwrap_or_default().try_into()?);
        }
        Call::Locate { file } => {
            _ = client.registry().locate(api::LocateRequest { file, ..Default::default() }).await?
        }
        Call::Challenge { scope } => {
            let mut events = client
                .copies()
                .challenge(api::ChallengeRequest { scope, ..Default::default() })
                .await?
                .into_inner();
            while events.message().await?.is_some() {}
        }
        Call::Read { org, sha256 } => {
            let mut parts = client
                .blobs()
                .read(api::ReadRequest { org, sha256, ..Default::default() })
                .await?
                .into_inner();
            while parts.message().await?.is_some() {}
        }
        Call::ReadShard { org, name, index } => {
            let request = api::ReadShardRequest { org, name, index, ..Default::default() };
            let mut parts = client.shards().read_shard(request).await?.into_inner();
            while parts.message().await?.is_some() {}
        }
    }
    Ok(Duration::ZERO)
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times.get(times.len() / 2).map_or_default(Duration::as_secs_f64)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Arguments { data, runs, call, target } = Arguments::parse();
    let (client, mut whole, mut inside) = (target.resolve(&data)?.connect().await?, Vec::new(), Vec::new());
    for _ in 0..runs {
        let began = Instant::now();
        inside.push(make(call.clone(), &client).await?);
        whole.push(began.elapsed());
    }
    println!("{}", json!({ "whole": median(whole), "inside": median(inside) }));
    Ok(())
}
