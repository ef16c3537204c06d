//! Reads byte ranges of a file on the web, and notices if it is no longer the same file.

#[cfg(test)]
mod fuzz;
mod redirects;

use std::{ops::Range, sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use bytes::{Bytes, BytesMut};
use futures::{Stream, stream};
use reqwest::{Client, Method, Response, StatusCode, header, redirect};
use surety_proto::{merkle::CHUNK_BYTES, text::printable};

use self::redirects::Redirects;
use super::Origin;
use crate::error::{Error, Result};

const REDIRECTS: usize = 10;
const TRIES: usize = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const SILENCE: Duration = Duration::from_secs(60);

/// What an origin says of its file.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub size: Option<u64>,
    pub revision: Option<String>,
    pub sha256: Option<[u8; 32]>,
    pub validator: Option<String>,
}

#[derive(Clone)]
pub struct Download {
    client: Client,
    redirects: Arc<Redirects>,
    pub origin: Origin,
    pub size: u64,
    token: Option<String>,
}

/// A failed request, and for one that is worth repeating, the least time to wait.
struct Setback(Error, Option<Duration>);

fn header_of(response: &Response, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

impl Facts {
    /// The hub names its commit and the file's SHA-256 in the redirect, and not in the answer that it leads to.
    fn note(&mut self, response: &Response) {
        let get = |name| header_of(response, name);
        if let Some(commit) =
            get("x-repo-commit").filter(|commit| commit.len() == 40 && hex::decode(commit).is_ok())
        {
            let etag = get("x-linked-etag").or_else(|| get("etag")).unwrap_or_default();
            self.sha256 =
                self.sha256.or_else(|| hex::FromHex::from_hex(etag.trim_prefix("W/").trim_matches('"')).ok());
            self.revision = Some(commit);
        }
        if response.status().is_success() {
            let total = get("content-range").and_then(|range| Some(range.rsplit_once('/')?.1.to_owned()));
            self.size = total.or_else(|| get("content-length")).and_then(|size| size.parse().ok());
            self.validator = get("etag").or_else(|| get("last-modified"));
        }
    }
}

impl Download {
    /// This blocks, since it loads the system's certificates.
    #[expect(deprecated, reason = "ring is the provider that the peer link and tonic use")]
    pub fn new(origin: Origin, size: u64, token: Option<String>) -> Result<Self> {
        let _ = rustls::crypto::ring::default_provider().install_default();
        let redirects = Arc::<Redirects>::default();
        let client = Client::builder()
            .dns_resolver(redirects.clone())
            .redirect(redirect::Policy::none())
            .connect_timeout(SILENCE / 4)
            .read_timeout(SILENCE);
        let client = client.user_agent(concat!("surety/", env!("CARGO_PKG_VERSION"))).build();
        Ok(Self {
            client: client.map_err(|why| Error::Failed(format!("cannot set up HTTP: {why}")))?,
            redirects,
            origin,
            size,
            token,
        })
    }

    fn fault(&self, what: impl std::fmt::Display) -> String {
        format!(
            "the origin {} {}",
            self.origin.url.host_str().unwrap_or_default(),
            printable(what.to_string())
        )
    }

    /// A URL can hold a secret, so no error has it.
    fn broke(&self, why: reqwest::Error) -> Error {
        Error::Unreachable(
            self.fault(format_args!("does not answer: {:#}", anyhow::Error::from(why.without_url()))),
        )
    }

    async fn ask_once(
        &self,
        method: &Method,
        range: Option<&Range<u64>>,
    ) -> Result<(Response, Facts), Setback> {
        let (mut url, mut facts) = (self.origin.url.clone(), Facts::default());
        for _ in 0..REDIRECTS {
            let mut request =
                self.client.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.origin.url.origin()) {
                request = request.bearer_auth(token);
            }
            let response =
                request.send().await.map_err(|why| Setback(self.broke(why), Some(Duration::ZERO)))?;
            facts.note(&response);
            let (status, answer) =
                (response.status(), self.fault(format_args!("answers {}", response.status())));
            let wait = header_of(&response, "retry-after")
                .and_then(|seconds| seconds.parse().ok())
                .map_or_default(Duration::from_secs);
            let next = header_of(&response, "location").and_then(|place| url.join(&place).ok());
            url = match (status.as_u16(), next) {
                (200..=299, _) => return Ok((response, facts)),
                (300..=399, Some(next)) if self.redirects.allow(&self.origin.url, &url, &next) => next,
                (300..=399, _) => {
                    return Err(Setback(
                        Error::Failed(format!("{answer}, to a place that is local or has no TLS")),
                        None,
                    ));
                }
                (408 | 429 | 500 | 502..=504, _) if wait <= LONGEST_WAIT => {
                    return Err(Setback(Error::Unreachable(answer), Some(wait)));
                }
                (429 | 503, _) => {
                    return Err(Setback(
                        Error::Unreachable(format!("{answer}; try again in {} s", wait.as_secs())),
                        None,
                    ));
                }
                (401 | 403, _) => {
                    return Err(Setback(
                        Error::Failed(format!("{answer}: the file needs a login, or is not there")),
                        None,
                    ));
                }
                (404, _) => return Err(Setback(Error::NotFound(answer), None)),
                _ => return Err(Setback(Error::Failed(answer), None)),
            };
        }
        Err(Setback(Error::Failed(self.fault("redirects without end")), None))
    }

    async fn ask(&self, method: Method, range: Option<&Range<u64>>) -> Result<(Response, Facts)> {
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(TRIES - 1);
        let asked = (|| self.ask_once(&method, range))
            .retry(pauses)
            .adjust(|Setback(_, wait), pause| Some(pause?.max((*wait)?)));
        asked.await.map_err(|Setback(error, _)| error)
    }

    /// It takes no byte of the file, unless the origin knows no HEAD.
    pub async fn facts(&self) -> Result<Facts> {
        match self.ask(Method::HEAD, None).await {
            Ok((_, facts)) if facts.size.is_some() => Ok(facts),
            Err(silence @ Error::Unreachable(_)) => Err(silence),
            _ => Ok(self.ask(Method::GET, Some(&(0..1))).await?.1),
        }
    }

    /// Learns the file's size, and pins a hub's branch to its commit. Gives the SHA-256 that the hub states.
    pub async fn pin(&mut self) -> Result<Option<[u8; 32]>> {
        let Facts { size, revision, sha256, validator } = self.facts().await?;
        self.size = size.ok_or_else(|| Error::Failed(self.fault("does not say how large the file is")))?;
        let path = self
            .origin
            .url
            .path()
            .split_once("/resolve/")
            .and_then(|(repo, rest)| Some((repo, rest.split_once('/')?.1)));
        match path
            .zip(revision)
            .map(|((repo, file), commit)| (format!("{repo}/resolve/{commit}/{file}"), commit))
        {
            Some((path, commit)) => {
                self.origin.url.set_path(&path);
                self.origin.revision = Some(commit);
            }
            None => self.origin.validator = validator,
        }
        Ok(sha256)
    }

    pub fn changed(&self) -> Error {
        Error::Failed(self.fault("has changed the file"))
    }

    /// Whether an answer is about the file as it was added.
    pub fn is_same(&self, facts: &Facts) -> bool {
        facts.size == Some(self.size)
            && self
                .origin
                .validator
                .as_ref()
                .zip(facts.validator.as_ref())
                .is_none_or(|(then, now)| then == now)
    }

    async fn open(&self, range: &Range<u64>) -> Result<Response> {
        let (response, facts) = self.ask(Method::GET, Some(range)).await?;
        let expected = format!("bytes {}-{}/{}", range.start, range.end - 1, self.size);
        if response.status() != StatusCode::PARTIAL_CONTENT && *range != (0..self.size) {
            Err(Error::Failed(self.fault("does not serve byte ranges; download the file, and add that")))
        } else if !self.is_same(&facts) {
            Err(self.changed())
        } else if header_of(&response, "content-range").is_some_and(|sent| sent != expected) {
            Err(Error::Failed(self.fault("sends another range than was asked for")))
        } else {
            Ok(response)
        }
    }

    /// A connection that breaks is taken up where it was, if a changed file would show.
    pub fn read(&self, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> + use<> {
        let can_resume = self.origin.revision.is_some() || self.origin.validator.is_some();
        stream::try_unfold(
            (self.clone(), range, None),
            move |(this, mut range, mut response): (Self, _, Option<Response>)| async move {
                let (mut block, mut breaks) = (BytesMut::with_capacity(CHUNK_BYTES), 0);
                while block.len() < CHUNK_BYTES && !range.is_empty() {
                    let mut open = match response.take() {
                        Some(open) => open,
                        None => this.open(&range).await?,
                    };
                    match open.chunk().await.transpose() {
                        Some(Ok(mut data)) => {
                            data.truncate(usize::try_from(range.end - range.start).unwrap_or(usize::MAX));
                            range.start += data.len() as u64;
                            block.extend_from_slice(&data);
                            response = Some(open);
                        }
                        _ if can_resume && breaks < TRIES => breaks += 1,
                        Some(Err(why)) => return Err(this.broke(why)),
                        None => return Err(Error::Unreachable(this.fault("ends the file early"))),
                    }
                }
                Ok((!block.is_empty()).then(|| (block.freeze(), (this, range, response))))
            },
        )
    }
}
