//! The gRPC services. Each call is handed to its use case.

use futures::{StreamExt, TryStreamExt};
use surety_proto::api::{
    admin_server::Admin, blobs_server::Blobs, copies_server::Copies, ledger_server::Ledger,
    monitor_server::Monitor, possession_server::Possession, registry_server::Registry, shards_server::Shards,
    *,
};
use tonic::{Request, Status, Streaming};

use super::grpc::{Api, Reply, Streamed, open};
use crate::error::Error;

#[tonic::async_trait]
impl Admin for Api {
    type SyncStream = Streamed<SyncResponse>;
    type HoldStream = Streamed<HoldResponse>;
    type MirrorStream = Streamed<MirrorResponse>;
    type PinStream = Streamed<PinResponse>;
    type UnpinStream = Streamed<UnpinResponse>;
    type ReleaseStream = Streamed<ReleaseResponse>;
    type RestoreStream = Streamed<RestoreResponse>;

    async fn status(&self, request: Request<StatusRequest>) -> Reply<StatusResponse> {
        Ok(self.ops.status.status(open(request)?.0).await?.into())
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Reply<Self::SyncStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.folders.sync(caller, request, &meter).await
        })
    }

    async fn create_org(&self, request: Request<CreateOrgRequest>) -> Reply<CreateOrgResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.orgs.create(caller, request).await?.into())
    }

    async fn list_orgs(&self, request: Request<ListOrgsRequest>) -> Reply<ListOrgsResponse> {
        Ok(self.ops.orgs.list(open(request)?.0).await.into())
    }

    async fn invite(&self, request: Request<InviteRequest>) -> Reply<InviteResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.orgs.invite(caller, request).await?.into())
    }

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let (caller, request) = open(request)?;
        caller.require_operator()?;
        Ok(self.ops.orgs.join(caller, request.ticket.parse().map_err(Error::from)?).await?.into())
    }

    async fn list_members(&self, request: Request<ListMembersRequest>) -> Reply<ListMembersResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.members.list(caller, request).await?.into())
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Reply<RevokeResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.members.revoke(caller, request).await?.into())
    }

    async fn recover_org(&self, request: Request<RecoverOrgRequest>) -> Reply<RecoverOrgResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.members.recover(caller, request).await?.into())
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.tokens.create(caller, request).await?.into())
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        Ok(self.ops.tokens.list(open(request)?.0).await?.into())
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.tokens.revoke(caller, request).await?.into())
    }

    async fn pin(&self, request: Request<PinRequest>) -> Reply<Self::PinStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.folders.pin(caller, request, &meter).await
        })
    }

    async fn unpin(&self, request: Request<UnpinRequest>) -> Reply<Self::UnpinStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.folders.unpin(caller, request, meter).await
        })
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<Self::ReleaseStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.removals.release(caller, request, meter).await
        })
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Reply<Self::RestoreStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.trees.restore(caller, request, meter).await
        })
    }

    async fn forget(&self, request: Request<ForgetRequest>) -> Reply<ForgetResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.removals.forget(caller, request).await?.into())
    }

    async fn hold(&self, request: Request<HoldRequest>) -> Reply<Self::HoldStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.folders.hold(caller, request, &meter).await
        })
    }

    async fn mirror(&self, request: Request<MirrorRequest>) -> Reply<Self::MirrorStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.folders.mirror(caller, request, &meter).await
        })
    }
}

#[tonic::async_trait]
impl Copies for Api {
    type CheckPolicyStream = Streamed<CheckPolicyResponse>;
    type ScrubStream = Streamed<ScrubResponse>;
    type ChallengeStream = Streamed<ChallengeResponse>;
    type RepairStream = Streamed<RepairResponse>;
    type EvictStream = Streamed<EvictResponse>;
    type DrainStream = Streamed<DrainResponse>;
    type PruneStream = Streamed<PruneResponse>;
    type ArchiveStream = Streamed<ArchiveResponse>;

    async fn report(&self, request: Request<ReportRequest>) -> Reply<ReportResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.reports.report(caller, request).await?.into())
    }

    async fn get_policy(&self, request: Request<GetPolicyRequest>) -> Reply<GetPolicyResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.policies.get(caller, request).await?.into())
    }

    async fn set_policy(&self, request: Request<SetPolicyRequest>) -> Reply<SetPolicyResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.policies.set(caller, request).await?.into())
    }

    async fn check_policy(&self, request: Request<CheckPolicyRequest>) -> Reply<Self::CheckPolicyStream> {
        let (caller, request) = open(request)?;
        Ok(futures::stream::iter(self.ops.policies.check(caller, request).await?).map(Ok).boxed().into())
    }

    async fn repair(&self, request: Request<RepairRequest>) -> Reply<Self::RepairStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.trees.repair(caller, request, meter).await
        })
    }

    async fn evict(&self, request: Request<EvictRequest>) -> Reply<Self::EvictStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.removals.evict(caller, request, meter).await
        })
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<Self::DrainStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.drains.drain(caller, request, meter).await
        })
    }

    async fn prune(&self, request: Request<PruneRequest>) -> Reply<Self::PruneStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.history.prune(caller, request, meter).await
        })
    }

    async fn archive(&self, request: Request<ArchiveRequest>) -> Reply<Self::ArchiveStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.removals.archive(caller, request, meter).await
        })
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Reply<Self::ScrubStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.checks.scrub(caller, request, meter).await
        })
    }

    async fn challenge(&self, request: Request<ChallengeRequest>) -> Reply<Self::ChallengeStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.checks.challenge(caller, request, meter).await
        })
    }
}

#[tonic::async_trait]
impl Ledger for Api {
    type WatchAttestationsStream = Streamed<WatchAttestationsResponse>;

    async fn list_holders(&self, request: Request<ListHoldersRequest>) -> Reply<ListHoldersResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.reports.holders(caller, request).await?.into())
    }

    async fn list_attestations(
        &self,
        request: Request<ListAttestationsRequest>,
    ) -> Reply<ListAttestationsResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.attestations.list(caller, request).await?.into())
    }

    async fn watch_attestations(
        &self,
        request: Request<WatchAttestationsRequest>,
    ) -> Reply<Self::WatchAttestationsStream> {
        let (caller, request) = open(request)?;
        let changes = self.ops.attestations.clone().watch(caller, request).await?;
        Ok(changes.map(|change| change.map_err(Status::from)).boxed().into())
    }

    async fn get_batch(&self, request: Request<GetBatchRequest>) -> Reply<GetBatchResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.attestations.batch(caller, request).await?.into())
    }
}

#[tonic::async_trait]
impl Possession for Api {
    async fn prove(&self, request: Request<ProveRequest>) -> Reply<ProveResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.checks.prove(caller, request).await?.into())
    }
}

#[tonic::async_trait]
impl Registry for Api {
    async fn search(&self, request: Request<SearchRequest>) -> Reply<SearchResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.search.search(caller, request).await?.into())
    }

    async fn history(&self, request: Request<HistoryRequest>) -> Reply<HistoryResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.history.list(caller, request).await?.into())
    }

    async fn locate(&self, request: Request<LocateRequest>) -> Reply<LocateResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.reports.locate(caller, request).await?.into())
    }
}

#[tonic::async_trait]
impl Blobs for Api {
    type ReadStream = Streamed<ReadResponse>;

    async fn read(&self, request: Request<ReadRequest>) -> Reply<Self::ReadStream> {
        let (caller, request) = open(request)?;
        let chunks = self.ops.blobs.read(caller, request).await?;
        Ok(chunks.map(|data| Ok(ReadResponse { data: data? })).boxed().into())
    }

    async fn write(&self, request: Request<Streaming<WriteRequest>>) -> Reply<WriteResponse> {
        let (caller, parts) = open(request)?;
        let parts = parts.map(|part| part.map_err(|status| Error::Invalid(status.message().to_owned())));
        Ok(self.ops.puts.write(caller, parts).await?.into())
    }

    async fn wait_for_policy(&self, request: Request<WaitForPolicyRequest>) -> Reply<WaitForPolicyResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.blobs.wait_for_policy(caller, request).await?.into())
    }
}

#[tonic::async_trait]
impl Monitor for Api {
    async fn figures(&self, request: Request<FiguresRequest>) -> Reply<FiguresResponse> {
        Ok(self.ops.monitor.figures(open(request)?.0).await?.into())
    }
}

#[tonic::async_trait]
impl Shards for Api {
    type AddSetStream = Streamed<AddSetResponse>;
    type FetchShardsStream = Streamed<FetchShardsResponse>;
    type ReadShardStream = Streamed<ReadShardResponse>;
    type RemoveShardsStream = Streamed<RemoveShardsResponse>;
    type RepairSetStream = Streamed<RepairSetResponse>;

    async fn add_set(&self, request: Request<AddSetRequest>) -> Reply<Self::AddSetStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.shards.add(caller, request, &meter).await
        })
    }

    async fn repair_set(&self, request: Request<RepairSetRequest>) -> Reply<Self::RepairSetStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.shards.repair(caller, request, &meter).await
        })
    }

    async fn list_sets(&self, request: Request<ListSetsRequest>) -> Reply<ListSetsResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.shards.list(caller, request).await?.into())
    }

    async fn get_set(&self, request: Request<GetSetRequest>) -> Reply<GetSetResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.shards.get(caller, request).await?.into())
    }

    async fn read_shard(&self, request: Request<ReadShardRequest>) -> Reply<Self::ReadShardStream> {
        let (caller, request) = open(request)?;
        Ok(self.ops.shards.read(caller, request).await?.err_into().boxed().into())
    }

    async fn fetch_shards(&self, request: Request<FetchShardsRequest>) -> Reply<Self::FetchShardsStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.shards.fetch(caller, request, meter).await
        })
    }

    async fn unlock_shards(&self, request: Request<UnlockShardsRequest>) -> Reply<UnlockShardsResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.shards.unlock(caller, request).await?.into())
    }

    async fn remove_shards(&self, request: Request<RemoveShardsRequest>) -> Reply<Self::RemoveShardsStream> {
        self.with_progress(request, async |ops, caller, request, meter| {
            ops.shards.remove(caller, request, meter).await
        })
    }

    async fn rank(&self, request: Request<RankRequest>) -> Reply<RankResponse> {
        let (caller, request) = open(request)?;
        Ok(self.ops.shards.rank(caller, request).await?.into())
    }
}
