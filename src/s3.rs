//! The `s3` commands.

use std::{sync::Arc, time::Duration};

use clap::Subcommand;
use surety_control::{
    cli::{self, Output, RestoreArgs, progress},
    failure::{Exit, Failure},
};
use surety_holder_s3::{BucketOptions, ManagerOptions};
use surety_node::{activity::Meter, daemon::stop_signal, env::Tasks, home::Options};

const REDRAW_EVERY: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Verb {
    /// Run a bucket's manager; give other commands its --data [default: ~/.local/share/surety-s3]
    #[command(mut_args(manager_help))]
    Run {
        #[command(flatten, next_help_heading = "Options of the bucket")]
        bucket: ManagerOptions,
        #[command(flatten, next_help_heading = "Options of a node")]
        node: Box<Options>,
    },
    /// Rebuild files, with their names, from the bucket alone
    #[command(mut_arg("dir", |dir| dir.help("The folder; it is made if it is new")))]
    Restore {
        #[command(flatten)]
        what: RestoreArgs,
        #[command(flatten, next_help_heading = "Options of the bucket")]
        bucket: BucketOptions,
    },
}

/// A manager has other defaults than a node, and no disks.
fn manager_help(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "name" => flag.help("The name that people see [default: s3-BUCKET]"),
        "site" => flag.help("Where the bucket stands, such as cloud; it must be given"),
        "api" => flag.help("Where the gRPC API listens; off loopback it has TLS [default: 127.0.0.1:7470]"),
        "peer" => flag.help("Where peers connect, over UDP and TCP [default: port 7471 on all interfaces]"),
        "metrics" => {
            flag.help("Where /metrics listens; off loopback it needs a token [default: 127.0.0.1:7472]")
        }
        "mirror" => flag
            .help("Count the copies under this key prefix, as `surety mirror` does")
            .value_name("ORG=PREFIX"),
        "walk_interval" => flag.help("How often the bucket is listed, if the budget allows [default: 1h]"),
        "hold" | "kind" | "store" | "watch" | "reserve" | "cache_size" => flag.hide(true),
        _ => flag,
    }
}

pub async fn restore(bucket: BucketOptions, what: RestoreArgs, json: bool) -> Result<Output, Failure> {
    let stopped = stop_signal().map_err(crate::failure_of)?;
    let (tasks, meter, bar) = (Tasks::on_threads(), Arc::<Meter>::default(), progress::bar());
    let draw = async {
        loop {
            progress::draw(&bar, &meter.progress());
            tokio::time::sleep(REDRAW_EVERY).await;
        }
    };

    let restored = tokio::select! {
        restored = surety_holder_s3::restore(bucket, what.request()?, meter.clone(), &tasks) => restored.map_err(crate::failure_of),
        () = stopped => Err(Exit::Failed.because("the restore was stopped; run it again to go on from here")),
        never = draw => never,
    };
    tasks.stop().await;
    cli::restored(restored?, json)
}
