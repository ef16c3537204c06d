//! Answers the calls of other nodes, each as the peer that the link has proved.

use std::sync::Arc;

use prost::Message;
use surety_proto::{
    ids::{BlobHash, HolderId},
    limits, merkle,
    peer::{self, Request, Response, request, response},
};

use super::Orgs;
use crate::{
    env::{
        Buffers, Tasks,
        link::{Incoming, Link},
    },
    error::{Error, Result},
    evidence::{Errand, Piece, Proof, Prover, attest},
    ledger::Caller,
    ledger::Ledger,
    peers::Peers,
    removal::{Leases, Terms},
    upkeep::Replicator,
};

/// They take 2 MiB, like a round of chunks.
const LEAVES_PER_CALL: usize = 1 << 16;

pub struct PeerCalls {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) orgs: Arc<Orgs>,
    pub(crate) prover: Arc<Prover>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) replicator: Arc<Replicator>,
}

fn checked<T, U>(items: &[T], check: impl Fn(&T) -> Result<U>) -> Result<Vec<U>> {
    if items.len() > limits::PIECES {
        return Err(Error::Invalid(format!("one call is about at most {} chunks", limits::PIECES)));
    }
    items.iter().map(check).collect()
}

fn encode_proof(proof: Proof) -> peer::Proof {
    peer::Proof { data: proof.data.into(), path: merkle::pack(&proof.path).into() }
}

impl PeerCalls {
    /// The link bounds how many calls are open at once.
    pub async fn serve(self: Arc<Self>, link: Arc<dyn Link>, tasks: Tasks) {
        let buffers = Buffers::start(&tasks);
        while let Some(Incoming { from, request, mut respond }) = link.accept().await {
            let (this, buffers) = (self.clone(), buffers.clone());
            tasks.spawn(async move {
                let request = Request::decode(request).ok().and_then(|request| request.kind);
                let answer = tokio::select! {
                    biased;
                    () = respond.closed() => return,
                    answer = this.answer(from, request) => answer,
                };
                let kind = Some(answer.unwrap_or_else(|error| response::Kind::Refused(error.to_string())));
                let response = Response { kind };
                let mut encoded = buffers.empty(response.encoded_len());
                let _ = response.encode(&mut *encoded).map(|()| respond.send(encoded.into()));
            });
        }
    }

    async fn answer(&self, from: HolderId, request: Option<request::Kind>) -> Result<response::Kind> {
        match request.ok_or_else(|| Error::Invalid("this node does not know that call".to_owned()))? {
            request::Kind::Poll(poll) => {
                return self.peers.answer_poll(from, poll).await.map(response::Kind::News);
            }
            request::Kind::Fetch(fetch) => {
                return self.peers.answer_fetch(from, fetch).await.map(response::Kind::Batches);
            }
            request::Kind::Prove(prove) => return self.prove(from, prove).await,
            request::Kind::Read(read) => return self.read(from, read).await.map(response::Kind::Chunks),
            request::Kind::ReadLeaves(read) => {
                return self.read_leaves(from, read).await.map(response::Kind::Leaves);
            }
            request::Kind::Lease(lease) => return self.lease(from, lease).await.map(response::Kind::Leases),
            request::Kind::EndLeases(end) => self.leases.end((from, end.removal)).await?,
            request::Kind::Keep(keep) => {
                let hashes = checked(&keep.sha256, |hash| Ok(hash[..].try_into()?))?;
                self.replicator.keep(Caller::Peer(from), keep.org[..].try_into()?, hashes).await?;
            }
            request::Kind::Introduce(batches) => self.peers.answer_introduce(batches).await,
            request::Kind::Join(join) => self.orgs.redeem(from, join).await?,
            request::Kind::CatchUp(_) => {
                self.peers.pull_from(from).await?;
                attest::settle(&self.ledger).await?;
            }
        }
        Ok(response::Kind::Done(peer::Done {}))
    }

    async fn read(&self, from: HolderId, read: peer::Read) -> Result<peer::Chunks> {
        let pieces = checked(&read.pieces, |piece| {
            Ok(Piece {
                hash: piece.sha256[..].try_into()?,
                chunk: piece.chunk,
                leaf: piece.leaf[..].try_into()?,
            })
        })?;
        let chunks =
            self.prover.supply(Caller::Peer(from), read.org[..].try_into()?, pieces).await.into_iter().map(
                |chunk| match chunk {
                    Ok(data) => peer::Chunk { data, ..Default::default() },
                    Err(error) => peer::Chunk { refusal: error.to_string(), ..Default::default() },
                },
            );
        Ok(peer::Chunks { chunks: chunks.collect() })
    }

    async fn read_leaves(&self, from: HolderId, read: peer::ReadLeaves) -> Result<peer::Leaves> {
        let leaves = self
            .prover
            .supply_leaves(Caller::Peer(from), read.org[..].try_into()?, read.sha256[..].try_into()?)
            .await?;
        let rest = leaves.get(read.first as usize..).unwrap_or_default();
        Ok(peer::Leaves { leaves: merkle::pack(&rest[..rest.len().min(LEAVES_PER_CALL)]).into() })
    }

    async fn lease(&self, from: HolderId, lease: peer::Lease) -> Result<peer::Leases> {
        let asked =
            checked(&lease.pieces, |piece| Ok((BlobHash::try_from(&piece.sha256[..])?, piece.chunk)))?;
        let grants = self
            .leases
            .grant(Caller::Peer(from), (from, lease.removal), lease.org[..].try_into()?, asked)
            .await?;
        let leases = grants.into_iter().map(|grant| match grant {
            Ok((proof, Terms { need, objects })) => peer::Granted {
                objects: objects.into_iter().map(|object| object.0).collect(),
                object: proof.object.0,
                proof: Some(encode_proof(proof)),
                refusal: String::new(),
                min_verified: need.verified,
                min_sites: need.sites,
            },
            Err(error) => peer::Granted { refusal: error.to_string(), ..Default::default() },
        });
        Ok(peer::Leases { leases: leases.collect() })
    }

    async fn prove(&self, from: HolderId, prove: peer::Prove) -> Result<response::Kind> {
        let (org, hash) = (prove.org[..].try_into()?, prove.sha256[..].try_into()?);
        Ok(match self.prover.prove(Caller::Peer(from), org, hash, prove.chunk, Errand::Verify).await {
            Ok(proof) => response::Kind::Proof(encode_proof(proof)),
            Err(error) => response::Kind::NoProof(peer::NoProof {
                lost: matches!(error, Error::Lost(_)),
                reason: error.to_string(),
            }),
        })
    }
}
