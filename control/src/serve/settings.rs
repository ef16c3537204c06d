//! The control plane's settings: flag, then environment, then `config.toml`, then default.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use itertools::Itertools;
use serde::Deserialize;
use surety_proto::name::Name;

use crate::{
    client::shown,
    failure::{Exit, Failure},
    rack::Source,
};

pub const TEMPLATE: &str = include_str!("config.toml");

/// The settings that one source gives. Each flag is also a key of `config.toml`.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Where pages, metrics and actions are served; off loopback they have TLS [default: 127.0.0.1:7463]
    #[arg(long, env = "SURETY_LISTEN", value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The data directory of a node on this machine; others go in config.toml [default: the usual ones]
    #[arg(long, env = "SURETY_FROM", value_name = "DIR", num_args = 1.., value_delimiter = ',')]
    pub from: Vec<PathBuf>,
    /// Keep policy as this TOML file says
    #[arg(long, env = "SURETY_POLICY_FILE", value_name = "FILE")]
    pub policy_file: Option<PathBuf>,
    /// The certificate chain, as PEM [default: one that it makes]
    #[arg(long, env = "SURETY_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's private key, as PEM
    #[arg(long, env = "SURETY_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Only `config.toml` has this.
    #[arg(skip)]
    pub nodes: Vec<RemoteNode>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteNode {
    name: Option<Name>,
    address: String,
    token_file: PathBuf,
    ca_file: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// The user's certificate and key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Each has a label that is known before it has ever answered, and so can name its series.
    pub sources: Vec<(String, Source)>,
    pub policy_file: Option<PathBuf>,
}

impl Options {
    /// Takes each setting from here, or else from `file`, whose paths start in `data`. With no `from`
    /// in either, it takes the `usual` data directories.
    pub fn over(self, file: Self, data: &Path, usual: Vec<PathBuf>) -> Result<Settings, Failure> {
        let beside_config = |path: Option<PathBuf>| path.map(|path| data.join(path));
        let local = match (self.from, file.from) {
            (own, filed) if own.is_empty() && filed.is_empty() => usual,
            (own, filed) if own.is_empty() => filed.iter().map(|dir| data.join(dir)).collect(),
            (own, _) => own,
        };
        let label_of = |dir: &PathBuf| match dir.file_name() {
            Some(name) if local.iter().all(|other| other == dir || other.file_name() != Some(name)) => {
                shown(name.as_ref())
            }
            _ => shown(dir),
        };
        let remote = file.nodes.into_iter().map(|RemoteNode { name, address, token_file, ca_file }| {
            let label = name.map_or_else(|| surety_proto::text::printable(&address), |name| name.to_string());
            (
                label,
                Source::Remote {
                    address,
                    token_file: data.join(token_file),
                    ca_file: beside_config(ca_file),
                },
            )
        });
        let sources = local
            .iter()
            .unique()
            .map(|dir| (label_of(dir), Source::Local(dir.clone())))
            .chain(remote)
            .collect_vec();
        if let Some(twice) = sources.iter().map(|(label, _)| label).duplicates().next() {
            return Err(Exit::Usage
                .because(format!("two nodes are called {twice}; give each of [[nodes]] its own name")));
        }
        let tls = match (
            self.tls_cert.or(beside_config(file.tls_cert)),
            self.tls_key.or(beside_config(file.tls_key)),
        ) {
            (Some(_), None) | (None, Some(_)) => {
                return Err(Exit::Usage.because("tls_cert and tls_key go together; give both"));
            }
            (chain, key) => chain.zip(key),
        };
        let listen = self.listen.or(file.listen).unwrap_or((Ipv4Addr::LOCALHOST, 7463).into());
        Ok(Settings {
            listen,
            tls,
            sources,
            policy_file: self.policy_file.or(beside_config(file.policy_file)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_in_the_template_is_a_setting() {
        let examples = TEMPLATE.lines().filter(|line| line.contains(" = ") || line.contains("[["));
        let file = toml::from_str(&examples.map(|line| &line[2..]).join("\n")).unwrap();
        let settings = Options::default().over(file, Path::new("/data"), vec!["unused".into()]).unwrap();
        assert_eq!(settings.sources.iter().map(|(label, _)| label).collect_vec(), ["node", "cellar"]);
        assert_eq!(settings.policy_file.unwrap(), Path::new("/data/policy.toml"));
    }

    #[test]
    fn a_remote_node_is_added_to_the_usual_ones() {
        let file = toml::from_str("[[nodes]]\naddress = 'cellar:7460'\ntoken_file = 'token'").unwrap();
        let sources =
            Options::default().over(file, Path::new("/data"), vec!["/usual/surety".into()]).unwrap().sources;
        assert_eq!(sources.iter().map(|(label, _)| label).collect_vec(), ["surety", "cellar:7460"]);
    }

    #[test]
    fn folders_with_one_name_are_told_apart() {
        let flags = Options {
            from: ["/a/data", "/b/data", "/c/nas", "/c/nas/"].map(Into::into).into(),
            ..Default::default()
        };
        let sources = flags.over(Options::default(), Path::new("/data"), Vec::new()).unwrap().sources;
        assert_eq!(sources.iter().map(|(label, _)| label).collect_vec(), ["/a/data", "/b/data", "nas"]);
    }
}
