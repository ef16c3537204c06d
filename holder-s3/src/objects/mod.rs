//! The S3 requests that Surety makes. No answer is believed further than it can be checked.

mod list;
mod read;
mod write;

use aws_credential_types::Credentials;
use aws_sdk_s3::{
    config::http::HttpResponse,
    error::{ProvideErrorMetadata, SdkError},
};
use surety_node::{env::Tasks, error::Result};

pub use self::{
    list::Object,
    read::Reading,
    write::{Checksum, Payload, SentPart},
};
#[cfg(test)]
pub use self::{list::decoded, read::extent};
use crate::{
    client::Clients,
    fault::{Fault, Kind},
    health::Health,
    location::Location,
    options::BucketOptions,
};

/// Small requests wait on the server, so this many are made at once.
pub const REQUESTS_AT_ONCE: usize = 32;

pub struct Objects {
    pub at: Location,
    clients: Clients,
}

/// What tells one object from another under the same key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    pub size: u64,
    pub etag: String,
}

/// Servers differ in whether they quote it, and a proxy may call it weak.
fn bare(etag: Option<&str>) -> Option<String> {
    Some(etag?.trim_start_matches("W/").trim_matches('"').to_owned()).filter(|etag| !etag.is_empty())
}

impl Objects {
    /// Fails with the cause unless the bucket can be listed.
    pub async fn connect(options: &BucketOptions, keys: Option<Credentials>, tasks: &Tasks) -> Result<Self> {
        let at = options.location()?;
        let objects = Self { clients: Clients::new(options, &at, keys, tasks).await?, at };
        objects.has_any(&objects.at.prefix).await?;
        Ok(objects)
    }

    pub fn health(&self) -> &Health {
        &self.clients.health
    }

    /// Sends a request unless the server is given a rest, and has `check` look at its answer.
    async fn ask<A, T, E>(
        &self,
        doing: &str,
        request: impl Future<Output = Result<A, SdkError<E, HttpResponse>>>,
        check: impl FnOnce(A) -> Result<T, &'static str>,
    ) -> Result<T, Fault>
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.health().admit()?;
        // The SDK's futures are too large to be held in every caller's.
        let answer = Box::pin(request).await.map_err(|error| Fault::of(&error, doing, &self.at));
        let answer = answer.and_then(|answer| check(answer).map_err(|what| Fault::odd(&self.at, what)));
        let doubts_keys = matches!(answer, Err(Fault { kind: Kind::Credentials | Kind::Denied, .. }));
        if doubts_keys {
            self.clients.keyring.doubt().await;
        }
        self.health().note(answer)
    }
}
