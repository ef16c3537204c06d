//! Who may use the control plane: its own `api_key`, and the tokens that were made with that.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use surety_proto::{api, limits, name::Name, text::printable};

use crate::{
    failure::{Exit, Failure, off_runtime},
    rack::{Rights, Sight},
};

const FORMAT: u32 = 1;

/// Writes the tokens durably. It blocks.
pub type SaveTokens = Arc<dyn Fn(&[u8]) -> Result<(), Failure> + Send + Sync>;

/// All that is kept of a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint(#[serde(with = "hex")] [u8; 32]);

impl Fingerprint {
    pub fn of(secret: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(secret.as_ref().trim_ascii()).into())
    }

    pub fn of_bearer(authorization: Option<&[u8]>) -> Option<Self> {
        surety_proto::door::bearer(authorization).map(Self::of)
    }
}

pub fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

#[derive(Clone, Serialize, Deserialize)]
struct Token {
    name: String,
    sha256: Fingerprint,
    role: i32,
    /// Each org's id, and its name when the token was made. None for all.
    orgs: Option<BTreeMap<String, String>>,
    created_at: jiff::Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    tokens: Vec<Token>,
}

impl Token {
    fn describe(&self) -> api::Token {
        api::Token {
            name: self.name.clone(),
            role: self.role,
            orgs: self.orgs.iter().flat_map(BTreeMap::values).cloned().sorted().collect(),
            all_orgs: self.orgs.is_none(),
            created_at: Some(prost_types::Timestamp { seconds: self.created_at.as_second(), nanos: 0 }),
        }
    }
}

pub struct Gate {
    api_key: Fingerprint,
    tokens: RwLock<Vec<Token>>,
    /// Held from reading the tokens until the changed ones are saved.
    save: parking_lot::Mutex<SaveTokens>,
}

impl Gate {
    /// `stored` is what `save` last wrote, if anything.
    pub fn new(api_key: &str, stored: &[u8], save: SaveTokens) -> Result<Arc<Self>, Failure> {
        let tokens = match serde_json::from_slice(stored) {
            Ok(Stored { format: FORMAT, tokens }) => tokens,
            Err(_) if stored.is_empty() => Vec::new(),
            _ => {
                return Err(Exit::Failed.because(
                    "tokens.json is damaged, or from a later Surety; delete it to start with no tokens",
                ));
            }
        };
        Ok(Arc::new(Self { api_key: Fingerprint::of(api_key), tokens: tokens.into(), save: save.into() }))
    }

    pub fn is_operator(&self, secret: Fingerprint) -> bool {
        secret == self.api_key
    }

    pub fn rights(&self, secret: Fingerprint) -> Option<Rights> {
        let of_token = |token: &Token| Rights {
            role: token.role.try_into().unwrap_or_default(),
            orgs: token.orgs.as_ref().map(|orgs| orgs.keys().cloned().collect()),
        };
        self.is_operator(secret)
            .then_some(Rights::ALL)
            .or_else(|| self.tokens.read().iter().find(|token| token.sha256 == secret).map(of_token))
    }

    async fn edit(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Vec<Token>) -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        let this = self.clone();
        let edit = move || {
            let save = this.save.lock();
            let mut stored = Stored { format: FORMAT, tokens: this.tokens.read().clone() };
            change(&mut stored.tokens)?;
            save(
                &serde_json::to_vec_pretty(&stored)
                    .map_err(|fault| Exit::Failed.because(fault.to_string()))?,
            )?;
            *this.tokens.write() = stored.tokens;
            Ok(())
        };
        off_runtime(edit).await
    }

    pub async fn create(
        self: &Arc<Self>,
        request: api::CreateTokenRequest,
        sight: &Sight,
    ) -> Result<api::CreateTokenResponse, Failure> {
        let role = match request.role.try_into() {
            Ok(api::Role::Unspecified) => api::Role::Reader,
            role => role.map_err(|_| Exit::Usage.because("a token's role is metrics, reader or writer"))?,
        };
        let orgs: BTreeMap<_, _> = request
            .orgs
            .iter()
            .map(|org| sight.org(org).map(|org| (org.id.clone(), org.label.clone())))
            .try_collect()?;
        let (name, secret) = (Name::try_from(request.name)?.to_string(), format!("surety_{}", new_secret()));
        let (sha256, created_at) = (Fingerprint::of(&secret), jiff::Timestamp::now());
        let token =
            Token { name, sha256, role: role.into(), orgs: (!orgs.is_empty()).then_some(orgs), created_at };
        let details = Some(token.describe());
        let add = self.edit(move |tokens| {
            if tokens.iter().any(|other| other.name == token.name) {
                return Err(Exit::Failed
                    .because(format!("there is already a token \"{}\"; revoke it first", token.name)));
            } else if tokens.len() >= limits::TOKENS {
                return Err(Exit::Usage.because(format!("there are at most {} tokens", limits::TOKENS)));
            }
            tokens.push(token);
            Ok(())
        });
        add.await.map(|()| api::CreateTokenResponse { token: secret, details })
    }

    pub fn list(&self) -> api::ListTokensResponse {
        api::ListTokensResponse {
            tokens: self
                .tokens
                .read()
                .iter()
                .sorted_by_key(|token| &token.name)
                .map(Token::describe)
                .collect(),
        }
    }

    pub async fn revoke(self: &Arc<Self>, name: String) -> Result<api::RevokeTokenResponse, Failure> {
        let revoked = api::RevokeTokenResponse { name: name.clone() };
        let remove = self.edit(move |tokens| {
            let unknown = || {
                Exit::NotFound.because(format!(
                    "there is no token \"{}\"; `surety token list` shows them",
                    printable(&name)
                ))
            };
            tokens
                .iter()
                .position(|token| token.name == name)
                .map(|place| _ = tokens.remove(place))
                .ok_or_else(unknown)
        });
        remove.await.map(|()| revoked)
    }
}
