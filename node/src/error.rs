//! The one error type. Its kind decides the gRPC status, and so the exit code.

pub use surety_proto::text::shown;

use surety_proto::Invalid;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for people, which names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request or the configuration is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Denied(String),
    /// The request is sound, and clashes with how things stand.
    #[error("{0}")]
    Conflict(String),
    /// Bytes that this node claimed to have are damaged or missing.
    #[error("{0}")]
    Lost(String),
    #[error("{0}")]
    Failed(String),
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::Invalid(invalid.0)
    }
}

/// Says what was being done when a library call failed.
pub trait Doing<T> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> Doing<T> for Result<T, E> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::Failed(format!("cannot {what}: {cause:#}")))
    }
}
