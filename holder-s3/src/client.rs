//! Sets the SDK up for any S3 server.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aws_config::{
    environment::EnvironmentVariableRegionProvider, meta::region::RegionProviderChain,
    profile::ProfileFileRegionProvider,
};
use aws_credential_types::Credentials;
use aws_sdk_s3::{
    Client,
    config::{
        BehaviorVersion, ConfigBag, IdentityCache, Intercept, Region, RequestChecksumCalculation,
        ResponseChecksumValidation, RuntimeComponents, StalledStreamProtectionConfig,
        interceptors::BeforeTransmitInterceptorContextRef, retry::RetryConfig, timeout::TimeoutConfig,
    },
    error::BoxError,
};
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::{
    dns::{DnsFuture, ResolveDns, ResolveDnsError},
    http::SharedHttpClient,
    orchestrator::Metadata,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use surety_node::{
    env::{Clock, SystemClock, Tasks},
    error::{Doing, Error, Result, shown},
};

use crate::{
    credentials::Keyring,
    health::Health,
    location::Location,
    options::{Addressing, BucketOptions},
};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
pub const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// Enough for all the parts that are under way to pass through 1 Mbit/s.
const UPLOAD_WITHIN: Duration = Duration::from_mins(15);
const TRIES: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(200);

/// They share their connections.
pub struct Clients {
    pub quick: Client,
    pub patient: Client,
    /// It never sends a request twice.
    pub once: Client,
    pub keyring: Keyring,
    pub health: Arc<Health>,
}

#[derive(Debug)]
struct Tally(Arc<Health>);

impl Intercept for Tally {
    fn name(&self) -> &'static str {
        "Tally"
    }

    fn read_before_transmit(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        bag: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let operation = bag.load::<Metadata>().map_or("", Metadata::name);
        *self.0.requests.lock().entry(operation.to_owned()).or_default() += 1;
        Ok(())
    }
}

/// Holds back a request that has been signed too late, by the system's uptime.
#[derive(Debug)]
pub struct Deadline(pub Duration);

impl Intercept for Deadline {
    fn name(&self) -> &'static str {
        "Deadline"
    }

    fn read_after_signing(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if SystemClock.uptime() <= self.0 { Ok(()) } else { Err("this process was asleep".into()) }
    }
}

/// Names under `localhost` are loopback (RFC 6761). Garage's virtual hosts are there at first,
/// and glibc would ask the network for them.
#[derive(Debug, Clone)]
struct Resolver;

impl ResolveDns for Resolver {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        if name.ends_with(".localhost") {
            return DnsFuture::ready(Ok(vec![Ipv4Addr::LOCALHOST.into()]));
        }
        DnsFuture::new(async move {
            let found = tokio::net::lookup_host((name, 0)).await.map_err(ResolveDnsError::new)?;
            Ok(found.map(|address| address.ip()).collect())
        })
    }
}

/// The SDK panics on a file that it cannot parse.
fn trust_in(file: &Path) -> Result<TrustStore> {
    let unusable = |why: String| Error::Invalid(format!("cannot use the CA in {}: {why}", shown(file)));
    let text = std::fs::read(file).map_err(|cause| unusable(cause.to_string()))?;
    let text = encoding_rs::UTF_8.decode(&text).0.into_owned().into_bytes();
    let mut roots = rustls::RootCertStore::empty();
    let are_sound =
        CertificateDer::pem_slice_iter(&text).all(|der| der.is_ok_and(|der| roots.add(der).is_ok()));
    if !are_sound || roots.is_empty() {
        return Err(unusable("it must be one or more certificates, as PEM".to_owned()));
    }
    Ok(TrustStore::empty().with_pem_certificate(text))
}

fn http_client(ca: Option<PathBuf>, has_tls: bool) -> Result<SharedHttpClient> {
    let trust = ca.as_deref().map_or(Ok(TrustStore::empty().with_native_roots(has_tls)), trust_in)?;
    let context = TlsContext::builder().with_trust_store(trust).build().doing("set up TLS")?;
    let builder =
        aws_smithy_http_client::Builder::new().tls_provider(tls::Provider::Rustls(CryptoMode::Ring));
    Ok(builder.tls_context(context).build_with_resolver(Resolver))
}

impl Clients {
    pub async fn new(
        options: &BucketOptions,
        at: &Location,
        keys: Option<Credentials>,
        tasks: &Tasks,
    ) -> Result<Self> {
        let bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let (ca, has_tls) = (options.bucket_ca.clone().or(bundle), at.endpoint.scheme() == "https");
        let http = tasks.blocking(move || http_client(ca, has_tls)).await?;

        let region = RegionProviderChain::first_try(options.region.clone().map(Region::new))
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new())
            .or_else("us-east-1")
            .region()
            .await;
        let is_plain_word = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if !region.as_ref().is_some_and(|region| is_plain_word(region.as_ref())) {
            return Err(Error::Invalid(
                "a region has only letters, digits and hyphens, as in eu-west-1".to_owned(),
            ));
        }

        let (keyring, health) = (Keyring::new(http.clone(), region.clone(), keys), Arc::<Health>::default());
        let is_aws = at.endpoint.domain().is_some_and(|host| host.ends_with(".amazonaws.com"));

        let client = |tries, patience| {
            let timeouts =
                TimeoutConfig::builder().connect_timeout(CONNECT_WITHIN).operation_attempt_timeout(patience);
            let config = aws_sdk_s3::Config::builder()
                .behavior_version(BehaviorVersion::latest())
                .http_client(http.clone())
                .endpoint_url(at.endpoint.as_str().trim_end_matches('/'))
                .force_path_style(options.addressing.map_or(!is_aws, |style| style == Addressing::Path))
                .region(region.clone())
                .credentials_provider(keyring.clone())
                .identity_cache(IdentityCache::no_cache())
                // Many servers refuse the SDK's own checksums. Every write has one that the server takes.
                .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
                .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
                // It takes a slow reader for a stalled server.
                .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
                .retry_config(
                    RetryConfig::standard().with_max_attempts(tries).with_initial_backoff(FIRST_RETRY),
                )
                .timeout_config(timeouts.build())
                .interceptor(Tally(health.clone()));
            Client::from_conf(config.build())
        };
        let (quick, patient, once) =
            (client(TRIES, ANSWER_WITHIN), client(TRIES, UPLOAD_WITHIN), client(1, ANSWER_WITHIN));
        Ok(Self { quick, patient, once, keyring, health })
    }
}
