//! The `surety` binary: wiring only.

mod demo;
mod rebuild;
mod s3;
mod serve;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use etcetera::BaseStrategy;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use surety_control::{
    cli,
    client::Target,
    failure::{Exit, Failure},
};
use surety_node::{error::Error, home::Options};
use tokio::runtime::Builder;
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

/// Knows how many good copies of each file exist, and where.
#[derive(Parser)]
#[command(version, after_help = "New here? `surety demo` shows the main job on sample files.")]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten, next_help_heading = "Options of every command")]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// The node's data directory [default: ~/.local/share/surety]
    #[arg(long, global = true, env = "SURETY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Verb {
    /// Start a small rack on loopback, and show the main job
    Demo(demo::Demo),
    /// Run a storage node; the first start sets up the data directory
    Node(Box<Options>),
    /// Keep copies in an S3 bucket, or restore from one
    #[command(subcommand)]
    S3(Box<s3::Verb>),
    /// Serve pages, metrics and actions for the whole rack [default --data: ~/.local/share/surety-serve]
    Serve(Box<surety_control::serve::Options>),
    /// Let a stopped node or bucket manager that has lost its db.redb start again, as the same holder
    Rebuild,
    #[command(flatten)]
    Client(cli::Command),
    /// Print a script that completes commands in a shell
    Completions {
        /// The shell that the script is for
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let exit = run(Arguments::parse()).unwrap_or_else(|failure| {
        let _ = writeln!(io::stderr(), "error: {failure}");
        failure.exit
    });
    ExitCode::from(exit as u8)
}

fn run(Arguments { verb, common }: Arguments) -> Result<Exit, Failure> {
    let failed = |cause: io::Error| Exit::Failed.because(cause.to_string());
    let runtime = |mut builder: Builder| builder.enable_all().build().map_err(failed);
    match verb {
        Verb::Demo(demo) => {
            let shown = runtime(Builder::new_current_thread())?.block_on(demo.run(common.json));
            shown.map(|()| Exit::Done).map_err(|fault| Exit::Failed.because(format!("{fault:#}")))
        }
        Verb::Node(options) => {
            prepare_to_serve();
            let runtime = runtime(Builder::new_multi_thread())?;
            let node = surety_node::daemon::run(data_directory(common.data, "surety")?, *options);
            runtime.block_on(node).map(|()| Exit::Done).map_err(failure_of)
        }
        Verb::S3(verb) => match *verb {
            s3::Verb::Run { bucket, node } => {
                prepare_to_serve();
                let manager = surety_holder_s3::run(data_directory(common.data, "surety-s3")?, *node, bucket);
                runtime(Builder::new_multi_thread())?
                    .block_on(manager)
                    .map(|()| Exit::Done)
                    .map_err(failure_of)
            }
            s3::Verb::Restore { bucket, what } => show(
                runtime(Builder::new_multi_thread())?.block_on(s3::restore(bucket, what, common.json))?,
            )
            .map_err(failed),
        },
        Verb::Serve(options) => {
            prepare_to_serve();
            let usual = ["surety", "surety-s3"]
                .into_iter()
                .filter_map(|name| data_directory(None, name).ok())
                .collect();
            let serve = serve::run(data_directory(common.data, "surety-serve")?, *options, usual);
            runtime(Builder::new_multi_thread())?.block_on(serve).map(|()| Exit::Done)
        }
        Verb::Rebuild => {
            let said = rebuild::run(&data_directory(common.data, "surety")?, common.json)?;
            print(said.as_bytes()).map(|()| Exit::Done).map_err(failed)
        }
        Verb::Client(command) => {
            let door = common.target.resolve(&data_directory(common.data, "surety")?)?;
            let call = async { cli::run(command, door.connect().await?, common.json).await };
            show(runtime(Builder::new_current_thread())?.block_on(call)?).map_err(failed)
        }
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "surety", &mut script);
            print(&script).map(|()| Exit::Done).map_err(failed)
        }
    }
}

fn failure_of(error: Error) -> Failure {
    let exit = match error {
        Error::Invalid(_) => Exit::Usage,
        Error::NotFound(_) => Exit::NotFound,
        Error::Unreachable(_) => Exit::Unreachable,
        Error::Denied(_) => Exit::Unauthorised,
        _ => Exit::Failed,
    };
    exit.because(error.to_string())
}

fn show(output: cli::Output) -> io::Result<Exit> {
    print(output.stdout.as_bytes())?;
    if !output.aside.is_empty() {
        let _ = writeln!(io::stderr(), "{}", output.aside);
    }
    Ok(output.exit)
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &[u8]) -> io::Result<()> {
    io::stdout()
        .write_all(text)
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

fn data_directory(given: Option<PathBuf>, name: &str) -> Result<PathBuf, Failure> {
    let default = || etcetera::choose_base_strategy().map(|base| base.data_dir().join(name));
    given.map_or_else(default, Ok).map_err(|_| Exit::Usage.because("there is no home directory; give --data"))
}

fn prepare_to_serve() {
    let filter = EnvFilter::try_from_env("SURETY_LOG").unwrap_or_else(|_| EnvFilter::new("surety=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    // The SDK's logs have signed headers and session tokens in them.
    let no_secrets = filter_fn(|event| !event.target().starts_with("aws"));
    log.with_ansi(io::stderr().is_terminal()).finish().with(no_secrets).init();
    #[cfg(target_env = "gnu")]
    keep_returning_memory();
    // Each walk keeps a folder open for every level that it is in.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// By itself glibc keeps a walk's peak for good: what is free inside its heaps, and up to 64 MiB at the end of each.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn keep_returning_memory() {
    // No trim reaches the end of a thread's heap, so there are few of those, where glibc would make eight for each core.
    let heaps = std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 8) as i32;
    for (setting, value) in
        [(libc::M_TRIM_THRESHOLD, 4 << 20), (libc::M_MMAP_THRESHOLD, 8 << 20), (libc::M_ARENA_MAX, heaps)]
    {
        // SAFETY: it takes no pointer, and no other thread runs yet.
        unsafe { libc::mallopt(setting, value) };
    }
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(10));
            // SAFETY: it takes no pointer, and any thread may call it.
            unsafe { libc::malloc_trim(0) };
        }
    });
}
