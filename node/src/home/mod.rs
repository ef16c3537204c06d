//! The data directory: its lock, keys and settings.

mod certificate;
mod database;
mod durable;
mod placed;
mod rates;
mod settings;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::ErrorKind,
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use surety_proto::{
    batch::Identity,
    charter::RecoveryKey,
    door::{API_ADDRESS_FILE, API_KEY_FILE},
    name::Slug,
};

pub use self::{
    certificate::Certificate,
    placed::Placed,
    rates::Rate,
    settings::{Options, Settings, StoreSettings},
};
use crate::{
    env::Random,
    error::{Doing, Error, Result, shown},
};

/// A folder with both of these is some node's data directory, and is never indexed.
pub const SECRET_FILES: [&str; 2] = [IDENTITY, API_KEY_FILE];

const IDENTITY: &str = "identity.key";
const PEER_PORT: &str = "peer_port";
const BUCKET: &str = "bucket.json";
const TOKENS: &str = "tokens.json";
const CONFIG: &str = "config.toml";
const DATABASE: &str = "db.redb";
const SHORTEST_API_KEY: usize = 32;

/// Keeps a new org's recovery key where its user can find it.
pub trait RecoveryKeys: Send + Sync {
    fn save(&self, slug: &Slug, key: &RecoveryKey) -> Result<PathBuf>;
}

#[derive(Debug, Clone, Copy)]
pub enum Use {
    Node,
    Bucket,
    Serve,
}

/// A data directory that this process alone has open.
pub struct Home {
    dir: PathBuf,
    _lock: File,
}

impl Home {
    pub fn open(dir: &Path) -> Result<Self> {
        let opening = format!("open the data directory {}", shown(dir));
        DirBuilder::new().recursive(true).mode(0o700).create(dir).doing(&opening)?;
        let dir = dir.canonicalize().doing(&opening)?;
        let lock = File::open(&dir).doing(&opening)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Err(cause).doing(&opening),
            Err(TryLockError::WouldBlock) => {
                let dir = shown(&dir);
                return Err(Error::Conflict(format!(
                    "a node is already running on {dir}; stop it first, or name another with --data"
                )));
            }
        }
        let home = Self { dir, _lock: lock };
        home.withdraw_api_address();
        Ok(home)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A node's folders mean nothing in a bucket, and a bucket's copies nothing on a disk.
    pub fn require_use(&self, wanted: Use) -> Result<()> {
        let (dir, has) = (shown(&self.dir), |file| self.dir.join(file).exists());
        match wanted {
            Use::Node if has(BUCKET) => Err(Error::Invalid(format!(
                "{dir} is a bucket manager's; run `surety s3 run` on it, or give this node its own --data"
            ))),
            Use::Bucket if has(DATABASE) && !has(BUCKET) => {
                Err(Error::Invalid(format!("{dir} is a node's; give the bucket manager its own --data")))
            }
            Use::Node | Use::Bucket if has(TOKENS) => {
                Err(Error::Invalid(format!("{dir} belongs to `surety serve`; give this its own --data")))
            }
            Use::Serve if has(DATABASE) || has(BUCKET) => Err(Error::Invalid(format!(
                "{dir} is a node's; name it with --from, and give `surety serve` its own --data"
            ))),
            _ => Ok(()),
        }
    }

    /// What `surety serve` has saved of its tokens; nothing at first.
    pub fn tokens(&self) -> Result<Vec<u8>> {
        self.read_or_create(TOKENS, || Ok(Vec::new()))
    }

    pub fn save_tokens(&self, tokens: &[u8]) -> Result<()> {
        self.write(TOKENS, tokens).map(drop)
    }

    fn parse_config<T>(&self, template: &str, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<T> {
        parse(&self.read_or_create(CONFIG, || Ok(template.into()))?)
            .map_err(|fault| Error::Invalid(format!("{}: {fault}", self.name_of(CONFIG))))
    }

    /// The settings of something that is no node. Its keys are its flags, and `unflagged`.
    pub fn config<T: clap::Args + DeserializeOwned>(&self, template: &str, unflagged: &[&str]) -> Result<T> {
        self.parse_config(template, |file| {
            let text = settings::with_known_keys(file, &T::augment_args(clap::Command::new("")), unflagged)?;
            toml::from_str(text).map_err(|fault| fault.to_string())
        })
    }

    /// What a bucket manager has noted of its bucket.
    pub fn bucket_notes(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(self.dir.join(BUCKET)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).doing(format_args!("read {}", self.name_of(BUCKET))),
        }
    }

    pub fn save_bucket_notes(&self, notes: &[u8]) -> Result<()> {
        self.write(BUCKET, notes).map(drop)
    }

    pub fn options(&self) -> Result<Options> {
        let (mut options, _) = self.options_with::<settings::NoMore>(settings::TEMPLATE)?;
        // On a bucket manager these are key prefixes.
        options
            .hold
            .iter_mut()
            .chain(&mut options.mirror)
            .for_each(|placed| placed.dir = self.dir.join(&placed.dir));
        Ok(options)
    }

    /// `template` is written if there is no file yet.
    pub fn options_with<More: clap::Args + DeserializeOwned>(
        &self,
        template: &str,
    ) -> Result<(Options, More)> {
        let (options, more) = self.parse_config(template, Options::parse_with)?;
        let beside_config = |file: Option<PathBuf>| file.map(|file| self.dir.join(file));
        let store = options.store.iter().map(|dir| self.dir.join(dir)).collect();
        let (tls_cert, tls_key) =
            (beside_config(options.tls_cert.clone()), beside_config(options.tls_key.clone()));
        Ok((Options { tls_cert, tls_key, store, ..options }, more))
    }

    pub fn has_identity(dir: &Path) -> bool {
        dir.join(IDENTITY).exists()
    }

    /// A lost or damaged key is an error: a new one would be another holder.
    pub fn identity(&self, random: &Random) -> Result<Identity> {
        let fault = |what: &str| {
            let file = self.name_of(IDENTITY);
            Error::Failed(format!(
                "{file} {what}; restore it from a backup, or start anew in an empty directory"
            ))
        };
        if !Self::has_identity(&self.dir) {
            if [DATABASE, database::SPARE].iter().any(|file| self.dir.join(file).exists()) {
                return Err(fault("is missing"));
            }
            self.want_database()?;
        }
        let secret = self.read_or_create(IDENTITY, || Ok(random.bytes::<32>().into()))?;
        let secret =
            secret[..].try_into().map_err(|_| fault(&format!("has {} bytes, not 32", secret.len())))?;
        Ok(Identity::from_secret(secret))
    }

    /// The mark outlasts the database, and the recovery key's move to a safer place.
    pub fn has_founded(&self, slug: &Slug) -> bool {
        self.dir.join(format!("{slug}.founded")).exists()
    }

    pub fn api_key(&self, random: &Random) -> Result<String> {
        let text = self
            .read_or_create(API_KEY_FILE, || Ok(format!("{}\n", hex::encode(random.bytes::<32>())).into()))?;
        let key = text.trim_ascii();
        if key.len() < SHORTEST_API_KEY || !key.iter().all(u8::is_ascii_graphic) {
            return Err(Error::Failed(format!(
                "{} must be one word of at least {SHORTEST_API_KEY} characters; delete it to have a new one made",
                self.name_of(API_KEY_FILE)
            )));
        }
        Ok(String::from_utf8_lossy(key).into_owned())
    }

    /// The port that peers last knew this node by.
    pub fn last_peer_port(&self) -> Option<u16> {
        fs::read_to_string(self.dir.join(PEER_PORT)).ok()?.trim().parse().ok()
    }

    pub fn save_peer_port(&self, port: u16) -> Result<()> {
        self.write(PEER_PORT, format!("{port}\n").as_bytes()).map(drop)
    }

    /// Tells clients that the node is ready, and where, for as long as the file stays
    /// locked. After a crash they must not send the key to whatever has taken the port.
    pub fn publish_api_address(&self, address: SocketAddr) -> Result<File> {
        self.write(API_ADDRESS_FILE, format!("{address}\n").as_bytes())
    }

    pub fn withdraw_api_address(&self) {
        self.remove(API_ADDRESS_FILE);
    }

    #[allow(clippy::disallowed_methods)]
    fn remove(&self, file: &str) {
        let _ = fs::remove_file(self.dir.join(file));
    }

    fn name_of(&self, file: &str) -> String {
        shown(&self.dir.join(file))
    }

    fn write(&self, file: &str, bytes: &[u8]) -> Result<File> {
        durable::write(&self.dir.join(file), bytes).doing(format_args!("write {}", self.name_of(file)))
    }

    fn read_or_create(&self, file: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        match fs::read(self.dir.join(file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let bytes = make()?;
                self.write(file, &bytes).map(|_| bytes)
            }
            read => read.doing(format_args!("read {}", self.name_of(file))),
        }
    }
}

impl RecoveryKeys for Home {
    fn save(&self, slug: &Slug, key: &RecoveryKey) -> Result<PathBuf> {
        let file = format!("{slug}-{}.recovery-key", key.org.short());
        self.write(&file, format!("{key}\n").as_bytes())?;
        self.write(&format!("{slug}.founded"), b"")?;
        Ok(self.dir.join(file))
    }
}
