//! Opens a bucket: checks the server and the passphrase, and settles who manages it.

use std::sync::Arc;

use aws_credential_types::Credentials;
use surety_node::{
    env::{Buffers, Random, Tasks},
    error::{Error, Result},
    home::Home,
};
use surety_proto::{budget::Cost, ids::HolderId};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    bucket::Bucket,
    janitor::Janitor,
    layout::{Layout, base_under},
    marker::Marker,
    notes::Notebook,
    objects::Objects,
    options::{BucketOptions, ManagerOptions},
    seal::{Keys, Lock, Passphrase},
    store::{Store, UPLOAD_BYTES},
    tenure::{Found, SETTLING, Tenure},
};

/// What the user has said about encryption.
enum Secrecy {
    Unsaid,
    Plain,
    Sealed(Passphrase),
}

impl Secrecy {
    async fn of(options: &BucketOptions, tasks: &Tasks) -> Result<Arc<Self>> {
        Ok(Arc::new(match (options.passphrase_file.clone(), options.plain == Some(true)) {
            (Some(_), true) => {
                return Err(Error::Invalid("give --passphrase-file or --plain, not both".to_owned()));
            }
            (Some(file), false) => Self::Sealed(tasks.blocking(move || Passphrase::read(&file)).await?),
            (None, true) => Self::Plain,
            (None, false) => Self::Unsaid,
        }))
    }

    fn new_lock(&self) -> Result<Option<Lock>> {
        match self {
            Self::Sealed(passphrase) => Lock::new(passphrase, &Random::from_system()).map(Some),
            Self::Plain => Ok(None),
            Self::Unsaid => Err(Error::Invalid(
                "choose how this bucket is written: --passphrase-file FILE encrypts it, and --plain does not"
                    .to_owned(),
            )),
        }
    }

    async fn unlock(self: Arc<Self>, marker: &Marker, tasks: &Tasks) -> Result<Option<Keys>> {
        let lock = marker.encryption.clone();
        let unlock = move || {
            match (&*self, lock) {
            (Self::Sealed(passphrase), Some(lock)) => lock.open(passphrase)?.map(Some).ok_or_else(|| {
                Error::Denied("that is not this bucket's passphrase; nothing was changed".to_owned())
            }),
            (Self::Sealed(_), None) => Err(Error::Invalid(
                "this bucket is not encrypted, and cannot become so; give --plain, or a new --prefix and --data".to_owned(),
            )),
            (_, Some(_)) => Err(Error::Denied("this bucket is encrypted; give its --passphrase-file".to_owned())),
            (_, None) => Ok(None),
        }
        };
        tasks.blocking(unlock).await
    }
}

fn store_of(tenure: Arc<Tenure>, objects: &Arc<Objects>, keys: Option<Keys>, tasks: &Tasks) -> Store {
    Store {
        objects: objects.clone(),
        layout: Layout { base: base_under(&objects.at.prefix), keys },

        tenure,
        janitor: None,
        checksums: Default::default(),
        tasks: tasks.clone(),
        random: Random::from_system(),
        memory: Arc::new(Semaphore::new(UPLOAD_BYTES)),
        buffers: Buffers::start(tasks),
        landings: Default::default(),
        unanswered: Default::default(),
        started_at: Instant::now(),
    }
}

/// Gives whether a bucket with no marker is one that Surety has never written to.
async fn is_untouched(objects: &Objects) -> Result<bool> {
    Ok(!objects.has_any(&base_under(&objects.at.prefix)).await?)
}

fn nothing_in(objects: &Objects) -> Error {
    Error::NotFound(format!("Surety has stored nothing in {}; check --bucket and --prefix", objects.at))
}

fn no_marker_in(objects: &Objects) -> Error {
    Error::Conflict(format!(
        "{} has Surety's objects but no marker; start its manager, which writes the marker again. If that is lost \
             and the bucket is not encrypted, `surety s3 restore --plain` still reads it, and a new manager needs a new --prefix",
        objects.at
    ))
}

impl Bucket {
    /// Opens it for the manager `me`, which writes to it only if it `takes_copies` or has before.
    /// Without `keys`, they come from the AWS variables or profile files.
    pub async fn manage(
        options: &ManagerOptions,
        keys: Option<Credentials>,
        (home, me): (Arc<Home>, HolderId),
        takes_copies: bool,
        tasks: &Tasks,
    ) -> Result<Self> {
        let (budget, takes_over) = (options.budget()?, options.take_over == Some(true));
        let secrecy = Secrecy::of(&options.bucket, tasks).await?;
        let objects = Arc::new(Objects::connect(&options.bucket, keys, tasks).await?);
        let open = move || {
            let is_rebuilding = home.is_rebuilding();
            Notebook::open(home).map(|notebook| (notebook.read().kept, Arc::new(notebook), is_rebuilding))
        };
        let (kept, notebook, is_rebuilding) = tasks.blocking(open).await?;
        let mut bucket =
            Self { objects: objects.clone(), store: None, budget, settled_at: None, tasks: tasks.clone() };
        if kept.is_none() && !takes_copies && !takes_over {
            return tasks.blocking(move || notebook.edit(|_| ())).await.map(|()| bucket);
        }

        let (found, here) = (Found::read(&objects).await?, objects.at.to_string());
        let seen = found.marker(&objects)?;
        let marker = match (&kept, seen) {
            (Some((before, _)), None) if *before != here => {
                return Err(Error::Conflict(format!(
                    "this manager keeps {before}, and {here} is not that bucket; a new one needs a --data of its own"
                )));
            }
            (Some((_, marker)), seen) => marker.upheld(seen)?,
            (None, Some(seen)) => seen.claimed(me, takes_over)?,
            (None, None) if !is_untouched(&objects).await? => return Err(no_marker_in(&objects)),
            (None, None) if takes_over => return Err(nothing_in(&objects)),
            (None, None) => {
                let secrecy = secrecy.clone();
                Marker::new(Random::from_system().id(), me, tasks.blocking(move || secrecy.new_lock()).await?)
            }
        };
        let keys = secrecy.unlock(&marker, tasks).await?;
        found.settle(&objects, &marker).await?;
        let (noting, noted) = (notebook.clone(), (here, marker.clone()));
        // A manager that has lost its database knows as little of the deletions that were sent.
        let is_heir = is_rebuilding || (kept.is_none() && marker.epoch > 1);
        let note = move || {
            noting.edit(|notes| {
                (notes.kept, notes.is_settling) = (Some(noted), notes.is_settling || is_heir)
            })?;
            Ok::<_, Error>(noting.read().is_settling)
        };
        if tasks.blocking(note).await? {
            bucket.settled_at = Some(Instant::now() + SETTLING);
            let (notebook, on) = (notebook.clone(), tasks.clone());
            tasks.spawn(async move {
                tokio::time::sleep(SETTLING).await;
                // If this is not saved, the next start only waits again.
                let _ = on.blocking(move || notebook.edit(|notes| notes.is_settling = false)).await;
            });
        }

        let tenure = Arc::new(Tenure::new(objects.clone(), marker, true));
        let janitor = Some(Janitor::start(objects.clone(), notebook, tenure.clone(), tasks));
        bucket.store = Some(Arc::new(Store { janitor, ..store_of(tenure, &objects, keys, tasks) }));
        Ok(bucket)
    }

    /// Opens it for a restore, which writes nothing and has no budget.
    pub(crate) async fn visit(options: &BucketOptions, tasks: &Tasks) -> Result<Self> {
        let secrecy = Secrecy::of(options, tasks).await?;
        let objects = Arc::new(Objects::connect(options, None, tasks).await?);
        let marker = match Found::read(&objects).await?.marker(&objects)? {
            Some(marker) => marker.clone(),
            None if is_untouched(&objects).await? => return Err(nothing_in(&objects)),
            None if matches!(*secrecy, Secrecy::Plain) => Marker::new(0, HolderId([0; 32]), None),
            None => return Err(no_marker_in(&objects)),
        };
        let keys = secrecy.unlock(&marker, tasks).await?;
        let store = store_of(Arc::new(Tenure::new(objects.clone(), marker, false)), &objects, keys, tasks);
        let budget = Cost { bytes: u64::MAX, requests: u64::MAX, full_bytes: 0 };
        Ok(Self { objects, store: Some(Arc::new(store)), budget, settled_at: None, tasks: tasks.clone() })
    }
}
