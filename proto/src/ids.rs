//! Ids and hashes, as distinct types so that one cannot pass for another.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Invalid, name::Name};

macro_rules! byte_id {
    ($(#[$doc:meta])* $name:ident, $len:literal, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(#[serde(with = "serde_bytes")] pub [u8; $len]);

        impl $name {
            pub fn to_bytes(self) -> Bytes {
                Bytes::copy_from_slice(&self.0)
            }

            /// Enough hex digits for a person to tell it from its neighbours.
            pub fn short(&self) -> String {
                hex::encode(&self.0[..4])
            }
        }

        impl TryFrom<&[u8]> for $name {
            type Error = Invalid;

            fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
                bytes.try_into().map(Self).map_err(|_| {
                    Invalid(format!("{} has {} bytes, not {}", $what, $len, bytes.len()))
                })
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                let mut bytes = [0; $len];
                hex::decode_to_slice(text, &mut bytes)
                    .map_err(|_| Invalid(format!("{} is {} hex digits", $what, $len * 2)))?;
                Ok(Self(bytes))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut digits = [0; $len * 2];
                hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
                f.write_str(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.short())
            }
        }
    };
}

byte_id!(
    /// The SHA-256 of a file's bytes.
    BlobHash,
    32,
    "a SHA-256"
);
byte_id!(
    /// A leaf, inner node or root of a blob's Merkle tree.
    MerkleHash,
    32,
    "a Merkle hash"
);
byte_id!(
    /// A holder's ed25519 public key.
    HolderId,
    32,
    "a holder's id"
);
byte_id!(
    /// Derived from an org's founder and recovery key.
    OrgId,
    32,
    "an org's id"
);
byte_id!(
    /// Derived from a root's org, name and salt.
    RootId,
    16,
    "a root's id"
);
byte_id!(
    /// The BLAKE3 of an encoded batch.
    BatchHash,
    32,
    "a batch's hash"
);

impl BlobHash {
    /// Its first eight hex digits, as a number.
    #[inline]
    pub fn lead(&self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

impl OrgId {
    pub fn derive(founder: HolderId, recovery_key: &[u8; 32]) -> Self {
        Self(blake3::derive_key("surety/org/v1", &[founder.0, *recovery_key].concat()))
    }
}

/// The secret that an org's root ids are salted with. A member with only some roots
/// lacks it, and so cannot tell from an id whether a name exists (P6).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RootKey(pub [u8; 32]);

/// A root's name, with what it takes to check that against its id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RootName {
    pub name: Name,
    pub salt: [u8; 32],
}

impl RootKey {
    /// Nodes that make a root of one name while apart make the same root.
    pub fn name(&self, name: Name) -> RootName {
        RootName { salt: blake3::keyed_hash(&self.0, name.as_bytes()).into(), name }
    }
}

impl RootName {
    pub fn id(&self, org: OrgId) -> RootId {
        let key = blake3::derive_key("surety/root/v1", &[&org.0, &self.salt, self.name.as_bytes()].concat());
        RootId(std::array::from_fn(|index| key[index]))
    }
}

/// Equal for holders that reach the same stored bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

/// Names a file system, across reboots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeId(pub u64);

/// Names a version among those of its path. It is random, since a counter would
/// repeat after a restore from backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VersionId(pub u64);

/// Names a failed challenge among those of its copy. It is random too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FailureId(pub u64);

/// A Lamport stamp: orders writes without trusting any wall clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub clock: u64,
    pub author: HolderId,
}

/// What a file's bytes are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Content {
    pub hash: BlobHash,
    pub size: u64,
    pub merkle_root: MerkleHash,
}
