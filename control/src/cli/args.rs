//! The commands and their flags. These comments are the text of `--help`.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::client::duration_or_forever;

const SCOPE: &str = "ORG, ORG/ROOT, ORG/ROOT/PATH, sha:HEX, or a path in a held, mirrored or pinned folder";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show this node, its folders, its peers and its workers
    Status,
    /// Index folders now, exchange with every reachable peer, and finish fetching
    Sync {
        /// Publish the deletion of names whose files are missing from a held or pinned folder
        #[arg(long)]
        accept_deletes: bool,
        /// Accept deletes only in this org or root
        #[arg(value_name = "ORG[/ROOT]", requires = "accept_deletes")]
        scope: Option<String>,
    },
    /// Start, list or recover orgs, and list their members
    #[command(subcommand)]
    Org(OrgCommand),
    /// Print a ticket that lets one node join an org
    Invite {
        /// The org, which this node must own
        org: String,
        /// What the new member may do
        #[arg(long, value_enum, default_value_t = MemberRole::Writer)]
        role: MemberRole,
        /// Give it only this root, which is made if it is new [default: the whole org]
        #[arg(long = "root", value_name = "ROOT")]
        roots: Vec<String>,
        /// How long the ticket is good for
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
        expires_in: Duration,
    },
    /// Join an org with a ticket
    Join {
        /// What `surety invite` printed
        ticket: String,
    },
    /// End a holder's membership for good; the files that it published stay
    Revoke {
        /// The org, which this node must own
        org: String,
        /// The holder, by name or id
        holder: String,
    },
    /// Make, list or revoke tokens for this node's API
    #[command(subcommand)]
    Token(TokenCommand),
    /// Publish a folder as a root, and count its files as copies; it is only read
    Hold {
        /// The root, which is made if it is new
        #[arg(value_name = "ORG/ROOT")]
        root: String,
        #[command(flatten)]
        folder: FolderArgs,
        /// Hold the root although another node does
        #[arg(long)]
        take_over: bool,
    },
    /// Count the copies in a folder that another tool fills; it is only read
    #[command(mut_arg("dir", |dir| dir.help("The folder, on the node's machine; on a bucket manager, a key prefix")))]
    Mirror {
        /// The org whose files it has copies of
        org: String,
        #[command(flatten)]
        folder: FolderArgs,
    },
    /// Keep a two-way working copy of a root, or of a folder in one
    #[command(mut_arg("dir", |dir| dir.help("The folder, on the node's machine; it is made if it is new")))]
    Pin {
        /// What to pin; the root is made if it is new
        #[arg(value_name = "ORG/ROOT[/FOLDER]")]
        scope: OsString,
        #[command(flatten)]
        folder: FolderArgs,
    },
    /// Find files by words in their path or properties; no other node need be on
    Search {
        /// Words, "quoted phrases", and the filters sha:HEX, org:ORG, root:ROOT and kind:TYPE
        #[arg(required = true)]
        query: Vec<OsString>,
        /// The most files to list
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
    },
    /// Show one file's copies, each with its evidence
    Where {
        /// ORG/ROOT/PATH, sha:HEX, or a path in a held, mirrored or pinned folder
        file: OsString,
    },
    /// Count the verified copies of every file
    Copies {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
        /// Count as if this holder, or this site, were lost
        #[arg(long, value_name = "HOLDER|site:SITE")]
        without: Vec<String>,
    },
    /// List every holder, with what it has and whether it answers
    Holders,
    /// Set, show or check how many copies files need
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Read this node's copies in full, now
    Scrub {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
        /// Take only the copies whose turn has come
        #[arg(long)]
        due: bool,
    },
    /// Ask other holders to prove their copies
    Challenge {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
        /// Only this holder, by name or id
        #[arg(long)]
        holder: Option<String>,
        /// Ask for every chunk of each copy, not one
        #[arg(long)]
        all_chunks: bool,
    },
    /// Keep large files, such as models, as shards, and serve them one by one
    #[command(subcommand)]
    Shards(super::shards::ShardsCommand),
    #[command(flatten)]
    Files(FileCommand),
    #[command(flatten)]
    Removal(RemovalCommand),
}

#[derive(Debug, Subcommand)]
pub enum FileCommand {
    /// Read a file, from whichever holders have it
    Get {
        /// ORG/ROOT/PATH, or sha:HEX for an earlier version
        file: OsString,
        /// Write it to this file, or into this folder [default: stdout]
        #[arg(short, long, value_name = "OUT")]
        output: Option<PathBuf>,
    },
    /// Store a file on this node, and publish it
    Put {
        /// The file, or - for stdin
        local: PathBuf,
        /// Its name; one that ends in / takes the file's own. The root is made if it is new
        #[arg(value_name = "ORG/ROOT/PATH")]
        file: OsString,
        /// Return only once it has the copies that its policy asks for
        #[arg(long)]
        wait: bool,
    },
    /// List the versions of a path
    History {
        /// ORG/ROOT/PATH, or a path in a held or pinned folder
        file: OsString,
    },
    /// Write a scope's files to a folder, by their paths in the root
    Restore(RestoreArgs),
    /// Restore this node's damaged or missing files in place; the damaged bytes go to corrupt/
    Repair {
        #[arg(help = SCOPE)]
        scope: OsString,
    },
}

#[derive(Debug, Args)]
pub struct RestoreArgs {
    /// ORG, ORG/ROOT or ORG/ROOT/PATH
    pub(super) scope: OsString,
    /// The folder, on the node's machine; it is made if it is new
    pub(super) dir: PathBuf,
    /// Take the files as they were then: 2027-01-31, "2027-01-31 18:00", RFC 3339, or "3h ago"
    #[arg(long, value_name = "TIME", value_parser = point_in_time)]
    pub(super) at: Option<Timestamp>,
    /// Replace files that are there and differ
    #[arg(long)]
    pub(super) overwrite: bool,
}

#[derive(Debug, Subcommand)]
pub enum RemovalCommand {
    /// Remove this node's stored copies of live files, if policy holds without them
    Evict {
        #[arg(help = SCOPE)]
        scope: OsString,
        #[command(flatten)]
        terms: RemovalArgs,
    },
    /// Have other holders take this node's stored copies, and remove them
    Drain {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
        /// Change nothing, and say what would happen
        #[arg(long)]
        dry_run: bool,
    },
    /// Clear history that is past keep_history, and this node's stored copies of it
    Prune {
        /// ORG or ORG/ROOT
        scope: Option<OsString>,
        /// Change nothing, and say what would happen
        #[arg(long)]
        dry_run: bool,
    },
    /// Let held files be deleted while their names stay live, if policy holds without them
    Archive {
        /// A root that this node holds, or a path in one
        scope: OsString,
        #[command(flatten)]
        terms: RemovalArgs,
    },
    /// Stop using a folder or a store, if policy holds without it; the files stay
    Release {
        /// A held, mirrored or pinned folder, or a store directory; on a bucket manager, a key prefix
        dir: PathBuf,
        /// Its disk is gone: withdraw its copies, whatever the policy
        #[arg(long)]
        lost: bool,
        #[command(flatten)]
        terms: RemovalArgs,
    },
    /// Remove a working copy, if it has no unpublished edit and policy holds without it
    Unpin {
        /// ORG/ROOT, ORG/ROOT/FOLDER, or the pinned folder's path
        scope: OsString,
        /// Move the bytes to the cache, where they still count
        #[arg(long)]
        keep_cached: bool,
        #[command(flatten)]
        terms: RemovalArgs,
    },
    /// Take files or a whole root out of the org; no held file is touched
    Forget {
        /// ORG/ROOT, ORG/ROOT/PATH, or a path in a held folder
        scope: OsString,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct RemovalArgs {
    /// Change nothing, and say what would happen
    #[arg(long)]
    pub dry_run: bool,
    /// Let verified holders that do not answer make up the number; only one copy is then certain
    #[arg(long)]
    pub trust_offline: bool,
}

#[derive(Debug, Args)]
pub struct FolderArgs {
    /// The folder, on the node's machine
    pub dir: PathBuf,
    /// Confirm that no other holder reads the disk behind a network or FUSE mount
    #[arg(long)]
    pub exclusive_share: bool,
    /// Accept the disks now at this path in place of those that are away
    #[arg(long)]
    pub new_disk: bool,
}

#[derive(Debug, Subcommand)]
pub enum OrgCommand {
    /// Start an org, with this node as its owner
    Create {
        /// Its name: lower-case letters, digits, "-", "_" and "."
        slug: String,
    },
    /// List the orgs that this node is in
    List,
    /// List an org's members, and what each may do
    Members {
        /// The org
        org: String,
    },
    /// Make this node the owner of an org, as when the owner is lost
    Recover {
        /// The org, which this node must be in
        org: String,
        /// The recovery key that `surety org create` wrote
        keyfile: PathBuf,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum MemberRole {
    /// Sees names and counts, and keeps copies
    Reader,
    /// Holds roots and sets policy too
    Writer,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum TokenRole {
    /// Scrapes /metrics, and nothing else
    Metrics,
    /// Searches, and reads reports and files
    Reader,
    /// Writes files, sets policy, scrubs, repairs and evicts too
    Writer,
}

#[derive(Debug, Subcommand)]
pub enum TokenCommand {
    /// Print a new token; it is shown only this once
    Create {
        /// What to call it, such as the service that it is for
        name: String,
        /// Let it see only this org [default: every org]
        #[arg(long = "org", value_name = "ORG")]
        orgs: Vec<String>,
        /// What it may do
        #[arg(long, value_enum, default_value_t = TokenRole::Reader)]
        role: TokenRole,
    },
    /// List the tokens
    List,
    /// Make a token stop working
    Revoke {
        /// Its name
        name: String,
    },
}

#[derive(Debug, Subcommand)]
pub enum PolicyCommand {
    /// Change the policy of an org or a root
    Set {
        /// ORG or ORG/ROOT
        scope: OsString,
        #[command(flatten)]
        change: PolicyArgs,
        /// Change nothing, and say how many bytes would move, and where
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the policies in force
    Show {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
    },
    /// List the files under policy, and what each lacks; exits with 3 if there are any
    Check {
        #[arg(help = SCOPE)]
        scope: Option<OsString>,
        /// The most files to list
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
    },
}

#[derive(Debug, Args)]
#[group(required = true, multiple = true)]
pub struct PolicyArgs {
    /// Verified copies that each file needs
    #[arg(long, value_name = "N")]
    pub min_verified: Option<u32>,
    /// Sites that those copies must span
    #[arg(long, value_name = "N")]
    pub min_sites: Option<u32>,
    /// How long evidence counts, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub window: Option<Duration>,
    /// How long earlier versions are kept, or "forever"
    #[arg(long, value_name = "DURATION", value_parser = duration_or_forever)]
    pub keep_history: Option<Duration>,
    /// How long a holder may be unreachable before its copies are to be replaced
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub replace_after: Option<Duration>,
}

/// A time with no offset is local, and a date is its first moment.
fn point_in_time(text: &str) -> Result<Timestamp, String> {
    let local = || {
        text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok().map(|time| time.timestamp())
    };
    let ago = || {
        Timestamp::now().checked_sub(humantime::parse_duration(text.strip_suffix("ago")?.trim()).ok()?).ok()
    };
    text.parse()
        .ok()
        .or_else(local)
        .or_else(ago)
        .ok_or_else(|| r#"write 2027-01-31, "2027-01-31 18:00", RFC 3339, or "3h ago""#.to_owned())
}
