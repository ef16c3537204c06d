//! Lists and revokes an org's members, and gives it a new owner.

use std::sync::Arc;

use futures::future::join_all;
use itertools::Itertools;
use surety_proto::{
    api,
    charter::RecoveryKey,
    grant::Role,
    ids::{HolderId, OrgId},
    policy::{PolicyChange, PolicyWrite},
    record::{Record, Topic},
    roster::Membership,
    scope::Scope,
};

use super::{
    describe,
    orgs::{describe_org, require_owner},
    report::report,
    select::{find_holder, find_org, org_id, org_in, select},
};
use crate::{
    error::{Error, Result},
    ledger::{Caller, Draft, Ledger},
    peers::Peers,
    views::{OrgView, Root},
};

pub struct Members {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
}

fn role(role: Option<Role>) -> i32 {
    i32::from(match role {
        None => api::Role::Unspecified,
        Some(Role::Reader) => api::Role::Reader,
        Some(Role::Writer) => api::Role::Writer,
    })
}

fn describe_member(org: &OrgView, id: HolderId, Membership { grant, kept }: &Membership) -> api::Member {
    let in_org = grant.role_in(None);
    let roots = grant.rights().filter(|&(_, own)| Some(own) > in_org).filter_map(|(root, own)| {
        Some(api::RootRole {
            root: org.find_root(root?).map(Root::name).unwrap_or_default(),
            role: role(Some(own)),
        })
    });
    api::Member {
        holder: id.to_string(),
        name: org.members.name_of(id),
        site: org
            .members
            .find(id)
            .and_then(|member| org.members[member].site())
            .unwrap_or_default()
            .to_owned(),
        owner: id == org.roster.owner,
        revoked: kept.is_some(),
        role: role(in_org),
        roots: roots.sorted_by(|left, right| left.root.cmp(&right.root)).collect(),
    }
}

fn describe_members(org: &OrgView) -> Vec<api::Member> {
    let members = org.roster.members.iter().map(|(&id, membership)| describe_member(org, id, membership));
    members.sorted_by(|left, right| left.name.cmp(&right.name)).collect()
}

/// Only the owner's word shortens `keep_history`, so a new one repeats what is in force.
fn uphold_history(draft: &mut Draft<'_>, org: &OrgView) {
    let inherited =
        |root: Option<_>| root.map_or_else(Default::default, |_| org.policies.of(None)).keep_history;
    for root in [None].into_iter().chain(org.roots.iter().map(|root| Some(root.id))) {
        let keep_history = Some(org.policies.of(root).keep_history).filter(|&keep| keep != inherited(root));
        if keep_history.is_some() {
            let change = PolicyChange { keep_history, ..Default::default() };
            draft.write(
                org.id,
                Topic::Policy,
                Record::Policy(PolicyWrite { stamp: draft.stamp(org.id), root, change }),
            );
        }
    }
}

impl Members {
    pub async fn list(
        &self,
        caller: Caller,
        request: api::ListMembersRequest,
    ) -> Result<api::ListMembersResponse> {
        let read =
            self.ledger.read(move |state, _| find_org(state, caller, &request.org).map(describe_members));
        Ok(api::ListMembersResponse { members: read.await? })
    }

    pub async fn revoke(&self, caller: Caller, request: api::RevokeRequest) -> Result<api::RevokeResponse> {
        caller.require_operator()?;
        // What any peer has accepted from the member should stay.
        self.peers.refresh().await;
        let find = self.ledger.read(move |state, _| {
            let org = find_org(state, caller, &request.org)?;
            require_owner(org, state.me, "revokes")?;
            Ok::<_, Error>((org.id, find_holder([org].into_iter(), &request.holder)?))
        });
        let (org, holder) = find.await?;
        let revoke = self.ledger.commit(move |draft| {
            require_owner(org_in(draft, org)?, draft.me, "revokes")?;
            if holder == draft.me {
                return Err(Error::Invalid(
                    "the owner cannot revoke itself; first run `surety org recover` on another member"
                        .to_owned(),
                ));
            }
            let feeds = draft
                .feeds
                .of_org(org)
                .filter(|(feed, _)| feed.author == holder && feed.topic != Topic::Ledger);
            let kept = feeds
                .flat_map(|(feed, chain)| chain.heads().iter().map(|&head| (feed.topic, head)))
                .collect();
            draft.write(org, Topic::Members, Record::Revocation { holder, kept });
            Ok(())
        });
        revoke.await?;
        let peers = self.tell_members(org).await;
        let read = self.ledger.read(move |state, now| {
            let selections = select(state, caller, &Scope::Org(org.to_string()))?;
            let member = state
                .views
                .org(org)
                .and_then(|org| Some(describe_member(org, holder, org.roster.members.get(&holder)?)));
            let under_policy_files =
                report(state, &selections, &[], &Default::default(), now).under_policy_files;
            Ok(api::RevokeResponse { member, under_policy_files, peers })
        });
        read.await
    }

    pub async fn recover(
        &self,
        caller: Caller,
        request: api::RecoverOrgRequest,
    ) -> Result<api::RecoverOrgResponse> {
        caller.require_operator()?;
        let key: RecoveryKey = request.recovery_key.parse()?;
        // Only the members that this node has heard of are carried over.
        self.peers.refresh().await;
        let id = org_id(&self.ledger, caller, request.org).await?;
        let succeed = self.ledger.commit(move |draft| {
            let org = org_in(draft, id)?;
            let charter =
                org.roster.charter.succeed(&key, draft.me).map_err(|fault| Error::Denied(fault.0))?;
            if org.roster.owner != draft.me {
                for record in [Record::Charter(charter)].into_iter().chain(org.roster.restated()) {
                    draft.write(id, Topic::Members, record);
                }
                uphold_history(draft, org);
            }
            Ok(())
        });
        succeed.await?;
        let peers = self.tell_members(id).await;
        let read = self.ledger.read(move |state, _| {
            let org = find_org(state, caller, &id.to_string())?;
            Ok(api::RecoverOrgResponse {
                org: Some(describe_org(state, caller, org)),
                members: describe_members(org),
                peers,
            })
        });
        read.await
    }

    async fn tell_members(&self, org: OrgId) -> Vec<api::PeerSync> {
        let others = self.ledger.read(move |state, _| {
            let members = state.views.org(org).into_iter().flat_map(|org| org.members.iter());
            members.map(|(_, member)| member.id).filter(|&id| id != state.me).collect_vec()
        });
        let told =
            join_all(others.await.into_iter().map(async |peer| (peer, self.peers.push_to(peer).await))).await;
        self.ledger.read(move |state, _| describe::exchanges(state, told)).await
    }
}
