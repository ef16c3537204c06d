//! Finds a node, and calls it with its token.

mod calls;
mod trust;

use std::{
    error::Error,
    fs::File,
    io::{self, Read},
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use surety_proto::text::shown;
use surety_proto::{
    api::{
        admin_client::AdminClient, blobs_client::BlobsClient, copies_client::CopiesClient,
        ledger_client::LedgerClient, monitor_client::MonitorClient, registry_client::RegistryClient,
        shards_client::ShardsClient,
    },
    door::{API_ADDRESS_FILE, API_CERTIFICATE_FILE, API_KEY_FILE, FRAME_BYTES, ORG_HEADER, WINDOW_BYTES},
    text::printable,
};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

pub use self::calls::{duration, duration_or_forever, outcome, policy_request};
use self::trust::Trust;
use crate::failure::{Exit, Failure};

/// A node that is frozen, and not gone, fails a call after twice this.
const PATIENCE: Duration = Duration::from_secs(10);
/// Enough for a node with many orgs of as many roots as one can have.
const FIGURES_BYTES: usize = 64 << 20;
/// More than any token, key or bundle of certificates takes.
const TEXT_FILE_BYTES: u64 = 1 << 20;

/// Which node a command talks to.
#[derive(Debug, Clone, clap::Args)]
pub struct Target {
    /// Talk to the node at this address, not the one in the data directory
    #[arg(long, global = true, env = "SURETY_NODE", value_name = "ADDR")]
    pub node: Option<String>,
    /// Read the API token from this file [env: SURETY_TOKEN, which holds the token itself]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Trust the node's api_cert.pem, or the authority, in this file [default: the system's authorities]
    #[arg(long, global = true, env = "SURETY_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
}

/// A small text file, whichever way an editor saved it.
pub fn read_text(file: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?.take(TEXT_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn read_token(file: &Path) -> Result<String, Failure> {
    read_text(file).map_err(|cause| {
        Exit::Unauthorised.because(format!("cannot read the token in {}: {cause}", shown(file)))
    })
}

fn read_trust(file: &Path) -> Result<Trust, Failure> {
    let unusable = |why: String| Exit::Usage.because(format!("cannot use {}: {why}", shown(file)));
    let pem = read_text(file).map_err(|cause| unusable(cause.to_string()))?;
    Trust::from_pem(pem.as_bytes()).ok_or_else(|| unusable("there is no PEM certificate in it".to_owned()))
}

/// The address of the node that runs on a data directory. It keeps the file locked.
pub(crate) fn local_address(data: &Path) -> Result<String, Failure> {
    let stopped = || {
        Exit::Unreachable
            .because(format!("no node is running on {}; start one with `surety node`", shown(data)))
    };
    let path = data.join(API_ADDRESS_FILE);
    let unreadable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => stopped(),
        io::ErrorKind::PermissionDenied => {
            Exit::Unauthorised.because(format!("cannot read {}: run this as the node's user", shown(&path)))
        }
        _ => Exit::Failed.because(format!("cannot read {}: {cause}", shown(&path))),
    };
    let file = File::open(&path).map_err(unreadable)?;
    if file.try_lock_shared().is_ok() { Err(stopped()) } else { io::read_to_string(file).map_err(unreadable) }
}

impl Target {
    /// The data directory's own key only ever goes to the address that is written beside it.
    pub fn resolve(&self, data: &Path) -> Result<Door, Failure> {
        let address = self.node.clone().map_or_else(|| local_address(data), Ok)?;
        let token = match (&self.token_file, std::env::var("SURETY_TOKEN"), &self.node) {
            (Some(file), ..) => read_token(file)?,
            (None, Ok(token), _) => token,
            (None, Err(_), None) => read_token(&data.join(API_KEY_FILE))?,
            (None, Err(_), Some(_)) => {
                return Err(
                    Exit::Unauthorised.because("--node needs a token: give --token-file or SURETY_TOKEN")
                );
            }
        };
        let own_certificate =
            Some(data.join(API_CERTIFICATE_FILE)).filter(|file| self.node.is_none() && file.exists());
        let trust = self.ca_file.clone().or(own_certificate).as_deref().map(read_trust).transpose()?;
        Door::new(address.trim(), &token, trust)
    }
}

/// Where a node is, and the token for it.
pub struct Door {
    address: String,
    /// Set if the call goes without TLS, which it does only to loopback.
    plain: Option<SocketAddr>,
    trust: Option<Trust>,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer {
    token: AsciiMetadataValue,
    org: Option<AsciiMetadataValue>,
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.token.clone());
        self.org.clone().map(|org| request.metadata_mut().insert(ORG_HEADER, org));
        Ok(request)
    }
}

/// The name that a certificate is held against. An IPv6 address has no brackets there.
fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

impl Door {
    pub fn new(address: &str, token: &str, trust: Option<Trust>) -> Result<Self, Failure> {
        let wants_tls = trust.is_some() || address.starts_with("https://");
        let address =
            address.trim_start_matches("http://").trim_start_matches("https://").trim_end_matches('/');
        let found = address.to_socket_addrs().map_err(|cause| {
            Exit::Usage.because(format!(
                "cannot use the address \"{}\": {cause}; write HOST:PORT",
                printable(address)
            ))
        })?;
        let plain = found.filter(|found| found.ip().is_loopback() && !wants_tls).min();
        let bearer = format!("Bearer {}", token.trim()).parse();
        let mut bearer: AsciiMetadataValue =
            bearer.map_err(|_| Exit::Unauthorised.because("a token is one word of plain text"))?;
        bearer.set_sensitive(true);
        Ok(Self { address: address.to_owned(), plain, trust, bearer: Bearer { token: bearer, org: None } })
    }

    pub async fn connect(self) -> Result<Client, Failure> {
        let unreachable = |fault: tonic::transport::Error| {
            let cause = std::iter::successors(Some(&fault as &dyn Error), |&fault| fault.source()).last();
            let (address, cause) =
                (printable(&self.address), cause.map(ToString::to_string).unwrap_or_default());
            if cause.contains("certificate") {
                let remedy = "give its api_cert.pem, or the authority that signed it, with --ca-file";
                return Exit::Unauthorised
                    .because(format!("cannot trust the node at {address}: {}; {remedy}", printable(cause)));
            }
            Exit::Unreachable
                .because(format!("no node answers at {address} ({}); is it running?", printable(cause)))
        };
        let secure = || Endpoint::from_shared(format!("https://{}", self.address));
        let tls = ClientTlsConfig::new().timeout(PATIENCE);
        let endpoint = match (self.plain, self.trust) {
            (Some(address), _) => Endpoint::from_shared(format!("http://{address}")),

            (None, Some(trust)) => secure().and_then(|endpoint| {
                endpoint.tls_config_with_verifier(tls.domain_name(host_of(&self.address)), Arc::new(trust))
            }),
            (None, None) => secure().and_then(|endpoint| {
                endpoint.tls_config(tls.domain_name(host_of(&self.address)).with_native_roots())
            }),
        };
        let endpoint = endpoint
            .map_err(unreachable)?
            .connect_timeout(PATIENCE)
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .http2_keep_alive_interval(PATIENCE)
            .keep_alive_timeout(PATIENCE);
        Ok(Client { channel: endpoint.connect().await.map_err(unreachable)?, bearer: self.bearer })
    }
}

pub type Authorised = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    bearer: Bearer,
}

impl Client {
    pub fn authorised(&self) -> Authorised {
        InterceptedService::new(self.channel.clone(), self.bearer.clone())
    }

    /// Its calls see only the org with this id, and never have an operator's rights.
    pub fn within(&self, org: &str) -> Option<Self> {
        Some(Self {
            channel: self.channel.clone(),
            bearer: Bearer { org: Some(org.parse().ok()?), ..self.bearer.clone() },
        })
    }

    pub fn monitor(&self) -> MonitorClient<Authorised> {
        MonitorClient::new(self.authorised()).max_decoding_message_size(FIGURES_BYTES)
    }

    pub fn admin(&self) -> AdminClient<Authorised> {
        AdminClient::new(self.authorised())
    }

    pub fn blobs(&self) -> BlobsClient<Authorised> {
        BlobsClient::new(self.authorised())
    }

    pub fn shards(&self) -> ShardsClient<Authorised> {
        ShardsClient::new(self.authorised())
    }

    pub fn copies(&self) -> CopiesClient<Authorised> {
        CopiesClient::new(self.authorised())
    }

    pub fn ledger(&self) -> LedgerClient<Authorised> {
        LedgerClient::new(self.authorised())
    }

    pub fn registry(&self) -> RegistryClient<Authorised> {
        RegistryClient::new(self.authorised())
    }
}
