//! Founds orgs, and lets holders into them.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use surety_proto::{
    api,
    charter::Charter,
    grant::{Grant, Role},
    ids::{HolderId, OrgId, RootId, RootKey},
    limits,
    name::{Name, Slug},
    peer::{self, request},
    ranking::SHARDS_ROOT,
    record::{Record, Topic},
    ticket::Ticket,
};

use super::{
    policy::duration,
    select::{org_id, org_in},
};
use crate::{
    env::{Random, Tasks, link::Link},
    error::{Error, Result, shown},
    home::RecoveryKeys,
    inventory::{Invitation, Inviter, SecretHash},
    ledger::Caller,
    ledger::{Draft, Ledger, State},
    peers::{Announcer, CALL_TIMEOUT, Peers},
    views::{OrgView, Root, Views},
};

const DEFAULT_VALIDITY: Duration = Duration::from_hours(24);
const LONGEST_VALIDITY: Duration = Duration::from_hours(366 * 24);
const PENDING_INVITATIONS: usize = 1000;
/// An admission must fit in the request with which a member introduces itself.
const ROOTS_PER_TICKET: usize = 1000;

pub struct Orgs {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) announcer: Arc<Announcer>,
    pub(crate) link: Arc<dyn Link>,
    pub(crate) keys: Arc<dyn RecoveryKeys>,
    pub(crate) random: Random,
    pub(crate) tasks: Tasks,
}

pub(super) fn describe_org(state: &State, caller: Caller, org: &OrgView) -> api::Org {
    api::Org {
        id: org.id.to_string(),
        slug: caller.label(state, org),
        owner: org.members.name_of(org.roster.owner),
        members: org.members.iter().count() as u32,
        roots: org.roots.iter().filter(|root| !org.is_forgotten(root)).map(Root::name).sorted().collect(),
    }
}

fn check_slug_is_free(views: &Views, slug: &Slug) -> Result<()> {
    if views.orgs().any(|org| org.slug() == slug) {
        return Err(Error::Conflict(format!("this node is already in an org called {slug}")));
    }
    Ok(())
}

/// `act` is what only the owner does, such as "invites".
pub(super) fn require_owner(org: &OrgView, me: HolderId, act: &str) -> Result<()> {
    let (slug, owner) = (org.slug(), org.members.name_of(org.roster.owner));
    if org.roster.owner != me {
        return Err(Error::Denied(format!(
            "only the owner of {slug} {act}; run this on {owner}, or `surety org recover` if that is lost"
        )));
    }
    Ok(())
}

/// The root, if it exists. The refusal is the same for one that does and one that does not.
pub(super) fn require_root_writer(org: &OrgView, me: HolderId, name: &Name) -> Result<Option<RootId>> {
    let (known, slug) = (org.root_named(name).map(|root| root.id), org.slug());
    if !org.roster.grant(me).is_some_and(|grant| grant.writes(known)) {
        return Err(Error::Denied(format!(
            "this node may not write {slug}/{name}; a ticket from `surety invite {slug}` would let it"
        )));
    } else if known.is_none() {
        require_room_for_roots(org, 1)?;
    }
    Ok(known)
}

fn require_room_for_roots(org: &OrgView, new: usize) -> Result<()> {
    (new == 0 || org.roots.len() + new <= limits::ROOTS)
        .ok_or_else(|| Error::Invalid(format!("an org has at most {} roots", limits::ROOTS)))
}

/// A root that this node may write, which is made if it is new.
pub(super) fn writable_root(draft: &mut Draft<'_>, org: &OrgView, name: Name) -> Result<RootId> {
    require_unreserved(&name).and_then(|()| any_writable_root(draft, org, name))
}

pub(super) fn require_unreserved(root: &Name) -> Result<()> {
    (&**root != SHARDS_ROOT)
        .ok_or_else(|| Error::Invalid(format!("the root {SHARDS_ROOT} is kept for `surety shards`")))
}

pub(super) fn any_writable_root(draft: &mut Draft<'_>, org: &OrgView, name: Name) -> Result<RootId> {
    if let Some(id) = require_root_writer(org, draft.me, &name)? {
        return Ok(id);
    }
    let unheard =
        || Error::Unreachable("this node has not heard all of the org yet; run `surety sync`".to_owned());
    let named = org.root_key.ok_or_else(unheard)?.name(name);
    let id = named.id(org.id);
    draft.write(org.id, Topic::Manifest(id), Record::RootName(named));
    Ok(id)
}

fn revoked(org: &Slug) -> Error {
    Error::Denied(format!(
        "{org} has revoked this node's key for good; to join again, use a new data directory"
    ))
}

impl Orgs {
    pub async fn create(
        &self,
        caller: Caller,
        request: api::CreateOrgRequest,
    ) -> Result<api::CreateOrgResponse> {
        caller.require_operator()?;
        let slug = Slug::try_from(request.slug)?;
        let me = self.ledger.me();
        let (charter, recovery_key) = Charter::found(slug.clone(), me, &self.random.bytes());
        let org = charter.org();

        // The key is on disk before the org exists, so there is never an org without one.
        let (keys, ledger, named) = (self.keys.clone(), self.ledger.clone(), slug.clone());
        let save = self.tasks.blocking(move || {
            ledger.read_blocking(|state, _| check_slug_is_free(&state.views, &named))?;
            keys.save(&named, &recovery_key)
        });
        let response = api::CreateOrgResponse {
            id: org.to_string(),
            slug: slug.to_string(),
            recovery_key_file: shown(&save.await?),
        };
        let found = self.ledger.commit(move |draft| {
            check_slug_is_free(draft.views, &slug)?;
            draft.inventory.edit_setup().orgs.insert(org, Inviter { id: me, addresses: Vec::new() });
            draft.write(org, Topic::Members, Record::Charter(charter));
            draft.write(org, Topic::RootKey, Record::RootKey(RootKey(draft.random.bytes())));
            Ok(())
        });
        found.await?;
        self.announcer.announce().await?;
        Ok(response)
    }

    pub async fn list(&self, caller: Caller) -> api::ListOrgsResponse {
        let read = self.ledger.read(move |state, _| {
            let orgs = caller.orgs(state).map(|org| describe_org(state, caller, org));
            api::ListOrgsResponse { orgs: orgs.sorted_by(|left, right| left.slug.cmp(&right.slug)).collect() }
        });
        read.await
    }

    pub async fn invite(&self, caller: Caller, request: api::InviteRequest) -> Result<api::InviteResponse> {
        caller.require_operator()?;
        let validity = duration("expires_in", request.expires_in)?.unwrap_or(DEFAULT_VALIDITY);
        if validity > LONGEST_VALIDITY {
            return Err(Error::Invalid("a ticket is good for at most a year".to_owned()));
        }
        let role = match request.role.try_into() {
            Ok(api::Role::Reader) => Role::Reader,
            Ok(api::Role::Writer | api::Role::Unspecified) => Role::Writer,
            _ => return Err(Error::Invalid("a member's role is reader or writer".to_owned())),
        };
        let roots: Vec<Name> =
            request.roots.into_iter().sorted().dedup().map(Name::try_from).try_collect()?;
        if roots.len() > ROOTS_PER_TICKET {
            return Err(Error::Invalid(format!("a ticket names at most {ROOTS_PER_TICKET} roots")));
        }
        let find = org_id(&self.ledger, caller, request.org);
        let ticket = Ticket {
            org: find.await?,
            owner: self.ledger.me(),
            secret: self.random.bytes(),
            addresses: self.link.addresses(),
        };
        let keep = self.ledger.commit(move |draft| {
            let org = org_in(draft, ticket.org)?;
            require_owner(org, draft.me, "invites")?;
            let new_roots: Vec<_> =
                roots.iter().filter(|name| org.root_named(name).is_none()).map(Name::to_string).collect();
            // The view shows none of this draft's roots, so they are counted together.
            require_room_for_roots(org, new_roots.len())?;
            let roots: Vec<_> =
                roots.into_iter().map(|name| writable_root(draft, org, name).map(Some)).try_collect()?;
            let grant: Grant = roots.into_iter().pad_using(1, |_| None).map(|root| (root, role)).collect();
            let (now, invitations) = (draft.now, &draft.inventory.setup().invitations);
            if invitations.values().filter(|pending| pending.expires_at > now.moment).count()
                >= PENDING_INVITATIONS
            {
                return Err(Error::Conflict(format!(
                    "{PENDING_INVITATIONS} tickets are pending; wait for some to expire"
                )));
            }
            let invitations = &mut draft.inventory.edit_setup().invitations;
            invitations.retain(|_, pending| pending.expires_at > now.moment);
            invitations.insert(
                SecretHash::of(&ticket.secret),
                Invitation { org: ticket.org, grant, expires_at: now.moment + validity },
            );
            Ok(api::InviteResponse {
                ticket: ticket.to_string(),
                new_roots,
                expires_at: Some((now.wall + validity).into()),
            })
        });
        keep.await
    }

    /// The owner's side of a join. Without a good ticket every refusal reads the same, so none
    /// tells of an org.
    pub async fn redeem(&self, joiner: HolderId, join: peer::Join) -> Result<()> {
        let commit = self.ledger.commit(move |draft| {
            let (id, key) = (OrgId::try_from(&join.org[..])?, SecretHash::of(&join.secret));
            let invitation = draft.inventory.setup().invitations.get(&key);
            let invitation =
                invitation.filter(|pending| pending.org == id && pending.expires_at > draft.now.moment);
            let org = draft.views.org(id);
            let held = org.and_then(|org| org.roster.grant(joiner));
            let Some((org, grant)) = org
                .filter(|org| org.roster.owner == draft.me)
                .zip(invitation.map(|valid| valid.grant.clone()))
            else {
                // A joiner whose first answer was lost asks again.
                let refusal = "the ticket was used, has expired, or is not this node's; ask for a new one";
                return held.map(drop).ok_or_else(|| Error::Denied(refusal.to_owned()));
            };
            if org.roster.is_revoked(joiner) {
                return Err(revoked(org.slug()));
            } else if held.is_none() && org.roster.members.len() >= limits::MEMBERS {
                return Err(Error::Denied(format!(
                    "an org has at most {} members, revoked ones included",
                    limits::MEMBERS
                )));
            }
            draft.inventory.edit_setup().invitations.remove(&key);
            if held.is_none_or(|held| !held.covers(&grant)) {
                draft.write(id, Topic::Members, Record::Admission { holder: joiner, grant });
            }
            Ok(())
        });
        commit.await
    }

    /// Whether this node is in the org, or was until it was revoked.
    pub async fn has_joined(&self, org: OrgId) -> bool {
        self.is_in(org).await
            || self.ledger.read(move |state, _| state.inventory.setup().revoked_from.contains_key(&org)).await
    }

    async fn is_in(&self, org: OrgId) -> bool {
        self.ledger.read(move |state, _| Caller::Peer(state.me).org(state, org).is_some()).await
    }

    pub async fn join(&self, caller: Caller, ticket: Ticket) -> Result<api::JoinResponse> {
        caller.require_operator()?;
        let (org, was_in) = (ticket.org, self.is_in(ticket.org).await);
        // A member's new ticket still tells it where the owner is now.
        if ticket.owner != self.ledger.me() {
            self.enter(ticket).await.or_else(|error| if was_in { Ok(()) } else { Err(error) })?;
        }
        let read = self
            .ledger
            .read(move |state, _| state.views.org(org).map(|org| describe_org(state, caller, org)));
        let org = read
            .await
            .ok_or_else(|| Error::Failed("the inviting node sent nothing of the org".to_owned()))?;
        Ok(api::JoinResponse { org: Some(org) })
    }

    async fn enter(&self, Ticket { org, owner, secret, addresses }: Ticket) -> Result<()> {
        self.peers.expect_also(owner, &addresses);
        let join = request::Kind::Join(peer::Join { org: org.to_bytes(), secret: secret.to_vec().into() });
        self.peers.call(owner, join, CALL_TIMEOUT).await.map_err(|error| match error {
            Error::Unreachable(why) => Error::Unreachable(format!(
                "cannot reach the node that made the ticket: {why}; it must be running, and its peer port open"
            )),
            other => other,
        })?;
        let note = self.ledger.commit(move |draft| {
            let setup = draft.inventory.edit_setup();
            // A new owner may never have heard of a revocation that this node did.
            setup.revoked_from.remove(&org);
            setup.orgs.insert(org, Inviter { id: owner, addresses });
            Ok(())
        });
        note.await?;
        self.peers.pull_from(owner).await?;
        self.announcer.announce().await?;
        self.peers.push_to(owner).await
    }
}
