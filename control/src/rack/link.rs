//! The connection to one node. A node that is down holds up no look at the others.

use std::{path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use surety_proto::api;
use tokio::time::{sleep, timeout};

use crate::{
    client::{Client, Target, local_address},
    failure::{Exit, Failure, off_runtime},
};

/// Half of what Prometheus gives a scrape by default.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// A data directory on this machine.
    Local(PathBuf),
    Remote {
        address: String,
        token_file: PathBuf,
        ca_file: Option<PathBuf>,
    },
}

impl Source {
    /// A local node's address, while it runs. Its key must not go to whatever takes the port next.
    fn running_at(&self) -> Result<Option<String>, Failure> {
        if let Self::Local(data) = self { local_address(data).map(Some) } else { Ok(None) }
    }
}

#[derive(Clone)]
pub(super) struct Answer {
    pub label: String,
    /// Or why the node does not answer.
    pub client: Result<Client, String>,
    /// What it said now, or else when it last answered.
    pub figures: Option<Arc<api::FiguresResponse>>,
    running_at: Option<String>,
}

pub(super) struct Link {
    source: Source,
    latest: Mutex<Answer>,
}

impl Link {
    pub fn new((label, source): (String, Source)) -> Arc<Self> {
        let never = Answer { label, client: Err(String::new()), figures: None, running_at: None };
        Arc::new(Self { source, latest: never.into() })
    }

    async fn note(&self, call: impl Future<Output = Result<(Client, Option<String>), Failure>>) -> Answer {
        let call = async {
            let (client, running_at) = call.await?;
            let figures = client.monitor().figures(api::FiguresRequest {}).await?.into_inner();
            Ok::<_, Failure>((client, running_at, figures))
        };
        let silence = |_| Err(Exit::Unreachable.because("it does not answer"));
        let outcome = timeout(ANSWER_WITHIN, call).await.unwrap_or_else(silence);
        let latest = &mut *self.latest.lock();
        match outcome {
            Ok((client, running_at, figures)) => {
                if latest.client.is_err() {
                    tracing::info!("{} answers", latest.label);
                }
                (latest.client, latest.running_at, latest.figures) =
                    (Ok(client), running_at, Some(figures.into()));
            }
            Err(Failure { message, .. }) => {
                if latest.client.as_ref().err() != Some(&message) {
                    tracing::warn!("{}: {message}", latest.label);
                }
                latest.client = Err(message);
            }
        }
        latest.clone()
    }

    pub async fn connect(&self) {
        let source = self.source.clone();
        let find = off_runtime(move || {
            let running_at = source.running_at()?;
            let door = match source {
                Source::Local(data) => Target {
                    node: None,
                    token_file: Some(data.join(surety_proto::door::API_KEY_FILE)),
                    ca_file: None,
                }
                .resolve(&data),
                Source::Remote { address, token_file, ca_file } => {
                    Target { node: Some(address), token_file: Some(token_file), ca_file }.resolve("".as_ref())
                }
            };
            Ok((door?, running_at))
        });
        let connect = async {
            let (door, running_at) = find.await?;
            Ok((door.connect().await?, running_at))
        };
        self.note(connect).await;
    }

    pub async fn keep_connected(self: Arc<Self>) {
        loop {
            sleep(RETRY_EVERY).await;
            if self.latest.lock().client.is_err() {
                self.connect().await;
            }
        }
    }

    pub async fn ask(&self) -> Answer {
        let (latest, source) = (self.latest.lock().clone(), self.source.clone());
        let Ok(client) = latest.client.clone() else { return latest };
        let still_there = async {
            let running_at = off_runtime(move || source.running_at()).await?;
            let has_moved = || Exit::Unreachable.because("it has just restarted");
            (running_at == latest.running_at).then_some((client, running_at)).ok_or_else(has_moved)
        };
        self.note(still_there).await
    }
}
