//! A node's settings: flag, then environment, then `config.toml`, then default.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use serde::{Deserialize, de::DeserializeOwned};
use surety_proto::{
    limits,
    name::{Address, Name, Slug},
    record::HolderKind,
    scope::Scope,
    ticket::Ticket,
};

use super::{
    Placed,
    rates::{Period, Rate},
};
use crate::error::{Error, Result};

pub const TEMPLATE: &str = include_str!("config.toml");

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A machine that is meant to stay on
    Node,
    /// A machine that is often away, such as a laptop
    Device,
}

/// The settings that one source gives. Each flag is also a key of `config.toml`.
#[derive(Debug, Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The name that people see [default: the host name]
    #[arg(long, env = "SURETY_NAME")]
    pub name: Option<Name>,
    /// Where this node stands; nodes with no site share the site "default"
    #[arg(long, env = "SURETY_SITE")]
    pub site: Option<Name>,
    /// What sort of holder this is [default: node]
    #[arg(long, env = "SURETY_KIND")]
    pub kind: Option<Kind>,
    /// Join an org with this ticket; harmless once joined
    #[arg(long, env = "SURETY_JOIN", hide_env_values = true, value_name = "TICKET")]
    pub join: Option<Ticket>,
    /// Start this org, as its owner; harmless once done
    #[arg(long, env = "SURETY_CREATE_ORG", value_name = "SLUG")]
    pub create_org: Option<Slug>,
    /// Hold this folder as a root, as `surety hold` does
    #[arg(long, env = "SURETY_HOLD", value_name = "ORG/ROOT=DIR", num_args = 1.., value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub hold: Vec<Placed>,
    /// Count the copies in this folder, as `surety mirror` does
    #[arg(long, env = "SURETY_MIRROR", value_name = "ORG=DIR", num_args = 1.., value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub mirror: Vec<Placed>,
    /// Where the gRPC API listens; off loopback it has TLS [default: 127.0.0.1:7460]
    #[arg(long, env = "SURETY_API", value_name = "ADDR")]
    pub api: Option<SocketAddr>,
    /// The API's certificate chain, as PEM [default: one that the node makes, for clients to pin]
    #[arg(long, env = "SURETY_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's private key, as PEM
    #[arg(long, env = "SURETY_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Where peers connect, over UDP and, to move files quicker, TCP [default: port 7461 on all interfaces]
    #[arg(long, env = "SURETY_PEER", value_name = "ADDR")]
    pub peer: Option<SocketAddr>,
    /// Where /metrics listens; off loopback it needs a token [default: 127.0.0.1:7462]
    #[arg(long, env = "SURETY_METRICS", value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
    /// Another address at which peers reach this node, such as a forwarded port
    #[arg(long, env = "SURETY_ADVERTISE", value_delimiter = ',', value_name = "HOST:PORT")]
    #[serde(deserialize_with = "one_or_many")]
    pub advertise: Vec<Address>,
    /// Your own iroh relay, for peers that cannot reach each other; they must all name the same one
    #[arg(long, env = "SURETY_RELAY", value_name = "URL")]
    pub relay: Option<String>,
    /// Learn of changes from file-system events, besides walks [default: true]
    #[arg(long, env = "SURETY_WATCH", value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub watch: Option<bool>,
    /// How often each folder is walked in full [default: 1h]
    #[arg(long, env = "SURETY_WALK_INTERVAL", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub walk_interval: Option<Duration>,
    /// The most that background scrubs read in a second [default: 64 MiB]
    #[arg(long, env = "SURETY_SCRUB_RATE", value_name = "SIZE")]
    pub scrub_rate: Option<ByteSize>,
    /// How often a peer is challenged in the background [default: 1m]
    #[arg(long, env = "SURETY_CHALLENGE_INTERVAL", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub challenge_interval: Option<Duration>,
    /// Keep blobs here, on one or several disks, and offer what they have free [default: the data directory]
    #[arg(long, env = "SURETY_STORE", value_name = "DIR", num_args = 1.., value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub store: Vec<PathBuf>,
    /// The room offered for copies of files that are under policy [default: none]
    #[arg(long, env = "SURETY_REPLICATE", value_name = "SIZE")]
    pub replicate: Option<ByteSize>,
    /// Copy every live file, as far as there is room
    #[arg(long, env = "SURETY_BACKUP", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    pub backup: Option<bool>,
    /// Take copies only of this ORG, ORG/ROOT or ORG/ROOT/PATH
    #[arg(long, env = "SURETY_ONLY", value_name = "SCOPE", num_args = 1..)]
    #[serde(deserialize_with = "one_or_many")]
    pub only: Vec<String>,
    /// Take no copies of this ORG, ORG/ROOT or ORG/ROOT/PATH
    #[arg(long, env = "SURETY_EXCEPT", value_name = "SCOPE", num_args = 1..)]
    #[serde(deserialize_with = "one_or_many")]
    pub except: Vec<String>,
    /// The room that the store leaves free on each disk [default: 5% of it, and at most 20 GiB]
    #[arg(long, env = "SURETY_RESERVE", value_name = "SIZE")]
    pub reserve: Option<ByteSize>,
    /// The most that blobs fetched for reads may take [default: 2 GiB]
    #[arg(long, env = "SURETY_CACHE_SIZE", value_name = "SIZE")]
    pub cache_size: Option<ByteSize>,
    /// The most that background fetches move in a second [default: no limit]
    #[arg(long, env = "SURETY_TRANSFER_RATE", value_name = "SIZE")]
    pub transfer_rate: Option<ByteSize>,
    /// Let shards that no holder has be fetched from their origin, if it is on this host [default: none]
    #[arg(long, env = "SURETY_ALLOW_ORIGINS", value_name = "HOST", num_args = 1.., value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_origins: Vec<String>,
    /// Move each shard set to the upload that the org ranks first [default: true]
    #[arg(long, env = "SURETY_CANONICAL_UPLOADS", value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new())]
    pub canonical_uploads: Option<bool>,
    /// Only `config.toml` has this.
    #[arg(skip)]
    pub schedule: Vec<Period>,
}

#[derive(Args, Deserialize)]
pub(super) struct NoMore {}

fn one_or_many<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    match toml::Value::deserialize(input)? {
        list @ toml::Value::Array(_) => list.try_into(),
        one => one.try_into().map(|one| vec![one]),
    }
    .map_err(serde::de::Error::custom)
}

#[derive(Debug, Clone)]
pub struct Settings {
    pub name: Name,
    pub site: Name,
    pub kind: HolderKind,
    pub join: Option<Ticket>,
    pub create_org: Option<Slug>,
    /// To hold and to mirror.
    pub folders: Vec<Placed>,
    pub allow_origins: Vec<url::Host>,
    pub canonical_uploads: bool,
    pub relay: Option<iroh::RelayUrl>,
    pub api: SocketAddr,
    /// The user's certificate and key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub peer: Option<SocketAddr>,
    pub metrics: SocketAddr,
    /// On all interfaces, if no address is given for peers.
    pub default_peer_port: u16,
    pub advertise: Vec<Address>,
    pub watch: bool,
    pub walk_interval: Duration,
    pub scrub_rate: Rate,
    pub transfer_rate: Rate,
    pub challenge_interval: Duration,
    pub store: StoreSettings,
}

#[derive(Debug, Clone)]
pub struct StoreSettings {
    pub data: PathBuf,
    /// The data directory alone, unless the user names others.
    pub dirs: Vec<PathBuf>,
    /// Zero if it takes no copies; the largest value for all that the disks have free.
    pub offered_bytes: u64,
    pub is_backup: bool,
    pub only: Vec<Scope>,
    pub except: Vec<Scope>,
    pub reserve_bytes: Option<u64>,
    pub cache_bytes: u64,
}

fn first_given<T>(own: Vec<T>, file: Vec<T>) -> Vec<T> {
    if own.is_empty() { file } else { own }
}

fn folders(held: Vec<Placed>, mirrored: Vec<Placed>) -> Result<Vec<Placed>> {
    if held.iter().any(|folder| folder.root.is_none()) || mirrored.iter().any(|folder| folder.root.is_some())
    {
        return Err(Error::Invalid("hold takes ORG/ROOT=DIR, and mirror takes ORG=DIR".to_owned()));
    }
    Ok([held, mirrored].concat())
}

fn origin_host(text: &str) -> Result<url::Host> {
    let refusal = || {
        Error::Invalid(format!("allow_origins takes host names, such as huggingface.co, and not {text:?}"))
    };
    let is_host = !text.contains('*') && !["true", "false", "0", "1"].contains(&text);
    url::Host::parse(text).ok().filter(|_| is_host).ok_or_else(refusal)
}

fn relay_url(text: &str) -> Result<iroh::RelayUrl> {
    let is_bare = |url: &iroh::RelayUrl| {
        matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none()
    };
    let invalid =
        || Error::Invalid("relay is a URL with no password, such as https://relay.example.org".to_owned());
    text.trim().parse().ok().filter(is_bare).ok_or_else(invalid)
}

fn scopes(key: &str, given: Vec<String>) -> Result<Vec<Scope>> {
    let parse = |text: &String| match Scope::parse(text.as_bytes()) {
        Ok(scope @ (Scope::Org(_) | Scope::Root(..) | Scope::Path(..))) => Ok(scope),
        _ => Err(Error::Invalid(format!("{key} takes ORG, ORG/ROOT or ORG/ROOT/PATH, not {text:?}"))),
    };
    given.iter().map(parse).collect()
}

/// The text of a file whose keys are all flags, or else among `unflagged`.
pub(super) fn with_known_keys<'a>(
    file: &'a [u8],
    flags: &clap::Command,
    unflagged: &[&str],
) -> Result<&'a str, String> {
    let text = str::from_utf8(file).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?;
    let table: toml::Table = text.parse().map_err(|fault| format!("{fault}"))?;
    let known = || flags.get_arguments().map(|flag| flag.get_id().as_str()).chain(unflagged.iter().copied());
    let Some(key) = table.keys().find(|key| !known().any(|known| known == *key)) else { return Ok(text) };
    let nearest = known().min_by_key(|known| strsim::damerau_levenshtein(&key.to_lowercase(), known));
    Err(format!("unknown key {key:?}; the nearest is {:?}", nearest.unwrap_or_default()))
}

impl Options {
    /// Reads a file that may also have the keys of `More`.
    pub fn parse_with<More: Args + DeserializeOwned>(file: &[u8]) -> Result<(Self, More), String> {
        let text = with_known_keys(
            file,
            &More::augment_args(Self::augment_args(clap::Command::new(""))),
            &["schedule"],
        )?;
        toml::from_str(text)
            .and_then(|own| Ok((own, toml::from_str(text)?)))
            .map_err(|fault| fault.to_string())
    }

    /// Takes each setting from here, or else from `file`, or else the default.
    pub fn over(self, file: Self, data: &Path) -> Result<Settings> {
        let (schedule, is_backup) =
            (first_given(self.schedule, file.schedule), self.backup.or(file.backup).unwrap_or(false));
        let dirs = first_given(self.store, file.store);
        let store = StoreSettings {
            offered_bytes: self
                .replicate
                .or(file.replicate)
                .map_or(if is_backup || !dirs.is_empty() { u64::MAX } else { 0 }, |size| size.0),
            data: data.to_owned(),
            dirs: first_given(dirs, vec![data.to_owned()]),
            is_backup,
            only: scopes("only", first_given(self.only, file.only))?,
            except: scopes("except", first_given(self.except, file.except))?,
            reserve_bytes: self.reserve.or(file.reserve).map(|size| size.0),
            cache_bytes: self.cache_size.or(file.cache_size).unwrap_or(ByteSize::gib(2)).0,
        };
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let settings = Settings {
            name: self.name.or(file.name).map_or_else(host_name, Ok)?,
            site: self.site.or(file.site).unwrap_or_else(Name::default_site),
            kind: match self.kind.or(file.kind) {
                Some(Kind::Device) => HolderKind::Device,
                Some(Kind::Node) | None => HolderKind::Node,
            },
            join: self.join.or(file.join),
            create_org: self.create_org.or(file.create_org),
            folders: folders(first_given(self.hold, file.hold), first_given(self.mirror, file.mirror))?,
            relay: self.relay.or(file.relay).as_deref().map(relay_url).transpose()?,
            allow_origins: first_given(self.allow_origins, file.allow_origins)
                .iter()
                .map(|host| origin_host(host))
                .collect::<Result<_>>()?,
            canonical_uploads: self.canonical_uploads.or(file.canonical_uploads).unwrap_or(true),
            api: self.api.or(file.api).unwrap_or(loopback(7460)),
            tls: match (self.tls_cert.or(file.tls_cert), self.tls_key.or(file.tls_key)) {
                (Some(_), None) | (None, Some(_)) => {
                    return Err(Error::Invalid("tls_cert and tls_key go together; give both".to_owned()));
                }
                (chain, key) => chain.zip(key),
            },
            peer: self.peer.or(file.peer),
            default_peer_port: 7461,
            metrics: self.metrics.or(file.metrics).unwrap_or(loopback(7462)),
            advertise: first_given(self.advertise, file.advertise),
            watch: self.watch.or(file.watch).unwrap_or(true),
            walk_interval: self.walk_interval.or(file.walk_interval).unwrap_or(Duration::from_hours(1)),
            scrub_rate: Rate::new(
                self.scrub_rate.or(file.scrub_rate).unwrap_or(ByteSize::mib(64)),
                &schedule,
                |period| period.scrub_rate,
            ),
            transfer_rate: Rate::new(
                self.transfer_rate.or(file.transfer_rate).unwrap_or(ByteSize(u64::MAX)),
                &schedule,
                |period| period.transfer_rate,
            ),
            store,
            challenge_interval: self
                .challenge_interval
                .or(file.challenge_interval)
                .unwrap_or(Duration::from_secs(60)),
        };
        settings.check().map(|()| settings).map_err(Error::Invalid)
    }
}

impl Settings {
    fn check(&self) -> Result<(), String> {
        for (key, rate) in [("scrub_rate", &self.scrub_rate), ("transfer_rate", &self.transfer_rate)] {
            if rate.lowest() < 1000 {
                return Err(format!(
                    "{key} is bytes a second, and at least 1 kB; write it with a unit, as in 64MiB"
                ));
            }
        }
        if self.join.is_some() && self.create_org.is_some() {
            return Err("give join or create_org, not both; a command adds a second org".to_owned());
        }
        if self.advertise.len() > limits::ADDRESSES {
            return Err(format!("advertise takes at most {} addresses", limits::ADDRESSES));
        }
        let StoreSettings { offered_bytes, only, except, .. } = &self.store;
        if (1..1000).contains(offered_bytes) {
            return Err("replicate is a size; write it with a unit, as in 500GB".to_owned());
        } else if *offered_bytes == 0 && only.len() + except.len() > 0 {
            return Err(
                "only and except narrow what a node takes copies of; also give replicate, store or backup"
                    .to_owned(),
            );
        }
        let intervals =
            [("walk_interval", self.walk_interval), ("challenge_interval", self.challenge_interval)];
        let sensible = Duration::from_millis(10)..=Duration::from_hours(366 * 24);
        match intervals.iter().find(|(_, interval)| !sensible.contains(interval)) {
            Some((key, _)) => Err(format!("{key} runs from 10ms to 1 year")),
            None => Ok(()),
        }
    }
}

fn host_name() -> Result<Name> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    host.parse()
        .map_err(|fault| Error::Invalid(format!("the host name will not do ({fault}); give a --name")))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Options {
        fn parse(file: &[u8]) -> Result<Self, String> {
            Self::parse_with::<NoMore>(file).map(|(options, _)| options)
        }
    }

    #[test]
    fn every_example_in_the_template_is_a_setting() {
        let examples = TEMPLATE
            .lines()
            .filter(|line| line.contains(" = ") || line.contains("[["))
            .map(|line| &line[2..]);
        let options = Options::parse(examples.collect::<Vec<_>>().join("\n").as_bytes()).unwrap();
        assert_eq!(options.scrub_rate, Some(ByteSize::mib(64)));
        assert_eq!(Options::parse(TEMPLATE.as_bytes()), Ok(Options::default()));
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let clean = Options::parse(b"site = \"attic\"\nadvertise = [\"nas:1\"]\n").unwrap();
        assert_eq!(Options::parse(b"\xef\xbb\xbfsite = \"attic\"\r\nadvertise = 'nas:1'"), Ok(clean));
        assert!(Options::parse(b"\xff\xfes\0i\0").unwrap_err().contains("UTF-8"));
    }

    #[test]
    fn an_unknown_key_names_the_nearest_known_one() {
        assert!(Options::parse(b"scrub-rate = 1").unwrap_err().contains("\"scrub_rate\""));
    }

    #[test]
    fn a_flag_overrides_the_file_key_by_key() {
        let flags = Options { site: "garage".parse().ok(), ..Default::default() };
        let settings =
            flags.over(Options::parse(b"site = 'attic'\nname = 'nas'").unwrap(), Path::new("/data")).unwrap();
        assert_eq!((&*settings.site, &*settings.name), ("garage", "nas"));
    }
}
