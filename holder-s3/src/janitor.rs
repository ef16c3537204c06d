//! Sees to it that no multipart upload is left to pay for.
//!
//! Each is noted before its first part is sent, since not every server can list them.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use surety_node::{backoff::Backoff, env::Tasks, error::Result};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::{
    layout::base_under,
    notes::Notebook,
    objects::{Checksum, Objects},
    tenure::Tenure,
};

const LIST_EVERY: Duration = Duration::from_hours(24);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_hours(1));

pub struct Janitor {
    objects: Arc<Objects>,
    notebook: Arc<Notebook>,
    tasks: Tasks,
    /// The keys of the uploads that are under way.
    busy: Mutex<Vec<String>>,
    has_work: Notify,
}

/// A multipart upload, which is aborted once this is dropped unless it was closed.
pub struct Parts {
    janitor: Arc<Janitor>,
    pub key: String,
    pub id: String,
    pub checksum: Checksum,
}

impl Drop for Parts {
    fn drop(&mut self) {
        let busy = &mut *self.janitor.busy.lock();
        busy.iter().position(|key| *key == self.key).map(|place| busy.swap_remove(place));
        self.janitor.has_work.notify_one();
    }
}

impl Parts {
    pub async fn close(&self) -> Result<()> {
        self.janitor.note((self.key.clone(), self.id.clone()), false).await
    }
}

impl Janitor {
    pub fn start(
        objects: Arc<Objects>,
        notebook: Arc<Notebook>,
        tenure: Arc<Tenure>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let janitor = Arc::new(Self {
            objects,
            notebook,
            tasks: tasks.clone(),
            busy: Mutex::default(),
            has_work: Notify::new(),
        });
        tasks.spawn(janitor.clone().run(tenure));
        janitor
    }

    pub async fn begin(self: &Arc<Self>, key: &str, checksum: Checksum) -> Result<Parts> {
        self.busy.lock().push(key.to_owned());
        let mut parts = Parts { janitor: self.clone(), key: key.to_owned(), id: String::new(), checksum };
        parts.id = self.objects.begin_parts(key, checksum).await?;
        self.note((parts.key.clone(), parts.id.clone()), true).await.map(|()| parts)
    }

    async fn note(&self, upload: (String, String), is_open: bool) -> Result<()> {
        let notebook = self.notebook.clone();
        let edit = move || {
            notebook.edit(|notes| {
                _ = if is_open { notes.uploads.insert(upload) } else { notes.uploads.remove(&upload) }
            })
        };
        self.tasks.blocking(edit).await
    }

    async fn run(self: Arc<Self>, tenure: Arc<Tenure>) {
        let (mut next_listing, mut retries) = (Instant::now(), RETRIES);
        loop {
            // An earlier manager's uploads are found only by a listing. A later one's must be left alone.
            let (mut listed, mut swept) = (Vec::new(), Ok(()));
            if Instant::now() >= next_listing {
                listed =
                    self.objects.unfinished(&base_under(&self.objects.at.prefix)).await.unwrap_or_default();
                if !listed.is_empty() && tenure.confirm(Duration::ZERO).await.is_err() {
                    listed.clear();
                }
                next_listing += LIST_EVERY;
            }
            let notebook = self.notebook.clone();
            let mut uploads = self.tasks.blocking(move || notebook.read().uploads).await;
            uploads.extend(listed);
            uploads.retain(|(key, _)| !self.busy.lock().contains(key));
            for upload in uploads {
                swept = swept.and(self.sweep(upload).await);
            }
            let wait = match swept {
                Ok(()) => {
                    retries = RETRIES;
                    next_listing - Instant::now()
                }
                Err(error) => {
                    tracing::warn!("an unfinished upload is still in the bucket: {error}");
                    retries.step()
                }
            };
            let _ = timeout(wait, self.has_work.notified()).await;
        }
    }

    async fn sweep(&self, (key, id): (String, String)) -> Result<()> {
        self.objects.drop_parts(&key, &id).await?;
        self.note((key, id), false).await
    }
}
