//! Walks every call as each kind of caller, and holds the answers against P6.
//!
//! Each call is made about something that is kept from the caller, and again about something
//! that does not exist. The two answers must be the same, and neither may hold a secret.

use std::{collections::BTreeSet, fs};

use prost::Message;
use serde_json::{Value, json};
use surety_control::client::Client;
use surety_proto::{
    api::*,
    batch::Identity,
    grant::Grant,
    ids::{BlobHash, OrgId},
    peer::{self, request::Kind, response},
    record::{FeedId, Record, Topic},
    ticket::Ticket,
    time::WallTime,
};

use super::{api::methods, impostor::Impostor, rack::*};
use crate::sha256;

/// One file, and all that leads to it.
#[derive(Clone)]
struct Subject {
    org: String,
    org_id: OrgId,
    holder: String,
    hash: String,
    root: String,
    file: String,
    property: String,
    /// Where the server keeps it.
    local: String,
    bytes: String,
    /// The heads of the feeds that tell of it.
    heads: Vec<peer::Head>,
}

/// How much of a subject is kept from a caller.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Kept {
    Org,
    /// All but the org's name and holders, which it knew as a member.
    Contents,
    /// Names and bytes, while hashes are org-wide.
    Root,
}

impl Subject {
    fn plant(rack: &Rack, server: &Node, org: &str, root: &str) -> Self {
        let [file, property, bytes] = ["file", "property", "bytes"].map(|what| format!("{what}-of-{root}"));
        let local = rack.path(&format!("folder-of-{root}")).join(&file);
        write(&local, &bytes);
        write(local.with_extension("md"), format!("---\ntype: {property}\n---\n"));
        server.json(&["hold", &format!("{org}/{root}"), text(local.parent().unwrap())]);
        server.json(&["policy", "set", &format!("{org}/{root}"), "--min-verified", "1", "--window", "20d"]);
        let org_id = server.word(&["invite", org]).parse::<Ticket>().unwrap().org;
        let (hash, local, holder) =
            (sha256(bytes.as_bytes()), text(&local).to_owned(), format!("holder-in-{org}"));
        Self {
            org: org.into(),
            org_id,
            holder,
            hash,
            root: root.into(),
            file,
            property,
            local,
            bytes,
            heads: Vec::new(),
        }
    }

    /// The same, with all that is kept from the caller made up.
    fn decoy(&self, kept: Kept) -> Self {
        let mut decoy = self.clone();
        for name in [&mut decoy.root, &mut decoy.file, &mut decoy.property, &mut decoy.local] {
            *name = name.replace(&self.root, "unheard");
        }
        if kept != Kept::Root {
            decoy.hash = sha256(b"made up");
        }
        if kept == Kept::Org {
            (decoy.org, decoy.org_id, decoy.holder) =
                ("nowhere".into(), OrgId([7; 32]), "holder-in-nowhere".into());
        }
        decoy.heads = self
            .heads
            .iter()
            .map(|head| {
                let feed = FeedId::try_from(head.feed.as_ref()).unwrap();
                match feed.topic {
                    Topic::Manifest(_) | Topic::RootKey => {
                        peer::Head { hash: vec![7; 32].into(), ..head.clone() }
                    }
                    _ => {
                        peer::Head { feed: Some(FeedId { org: decoy.org_id, ..feed }.into()), ..head.clone() }
                    }
                }
            })
            .collect();
        decoy
    }

    /// All its names contain one of these.
    fn secrets(&self, kept: Kept) -> Vec<Vec<u8>> {
        let mut secrets = vec![self.root.clone().into_bytes()];
        if kept != Kept::Root {
            secrets.extend([self.hash.clone().into_bytes(), hex::decode(&self.hash).unwrap()]);
        }
        if kept == Kept::Org {
            secrets.extend([
                self.org.clone().into_bytes(),
                self.org_id.short().into_bytes(),
                self.org_id.0.to_vec(),
            ]);
        }
        secrets
    }

    /// A refusal may repeat the words that it was asked with.
    fn without_echo(&self, refusal: &str, request: &[u8]) -> String {
        let asked = [&self.root, &self.org, &self.hash, "commons"]
            .into_iter()
            .filter(|word| has(request, word.as_bytes()));
        asked.fold(refusal.to_owned(), |text, word| text.replace(word, "_"))
    }
}

#[derive(Debug)]
struct Answer {
    method: String,
    request: Vec<u8>,
    /// All that came back, as it was sent.
    raw: Vec<u8>,
    /// What it came to, without what differs from one call to the next.
    gist: Value,
}

fn has(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

fn without_chance(value: Value) -> Value {
    let by_chance =
        |key: &str| ["took_seconds", "id", "token", "created_at", "slug", "recovery_key_file"].contains(&key);
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(key, _)| !by_chance(key))
            .map(|(key, value)| (key, without_chance(value)))
            .collect(),
        other => other,
    }
}

async fn ask<Response: Message + Default + serde::Serialize + 'static>(
    client: &Client,
    method: &str,
    request: impl Message + 'static,
    about: &Subject,
) -> Answer {
    let (mut grpc, method) = (tonic::client::Grpc::new(client.authorised()), format!("/surety.v1.{method}"));
    let mut answer = Answer { method, request: request.encode_to_vec(), raw: Vec::new(), gist: Value::Null };
    grpc.ready().await.unwrap();
    let call = async {
        let (request, codec) =
            (tonic::Request::new(request), tonic_prost::ProstCodec::<_, Response>::default());
        let mut stream =
            grpc.server_streaming(request, answer.method.parse().unwrap(), codec).await?.into_inner();
        while let Some(message) = stream.message().await? {
            answer.raw.extend(message.encode_to_vec());
            answer.gist = without_chance(serde_json::to_value(message).unwrap());
            if answer.method.contains("Watch") {
                break;
            }
        }
        Ok::<_, tonic::Status>(())
    };
    if let Err(status) = call.await {
        let refusal = about.without_echo(status.message(), &answer.request);
        answer.raw.extend(refusal.bytes());
        answer.gist = json!([status.code().description(), refusal]);
    }
    answer
}

/// `spare` is an empty folder. What is made here is named by the caller, so it tells nothing.
async fn walk_api(client: &Client, about: &Subject, server: &Ticket, spare: &str) -> Vec<Answer> {
    let Subject { org, holder, hash, root, file, property, local, .. } = about;
    let mut answers = Vec::new();
    macro_rules! ask {
        ($method:literal, $request:ident { $($field:ident: $value:expr),* } -> $response:ty) => {
            #[allow(clippy::needless_update)]
            let request = $request { $($field: $value.to_owned().into(),)* ..Default::default() };
            answers.push(ask::<$response>(client, $method, request, about).await);
        };
    }
    ask!("Admin/Status", StatusRequest {} -> StatusResponse);
    ask!("Admin/Sync", SyncRequest {} -> SyncResponse);
    ask!("Admin/ListOrgs", ListOrgsRequest {} -> ListOrgsResponse);
    ask!("Admin/ListTokens", ListTokensRequest {} -> ListTokensResponse);
    ask!("Admin/RevokeToken", RevokeTokenRequest { name: root } -> RevokeTokenResponse);
    ask!("Admin/CreateOrg", CreateOrgRequest { slug: format!("{org}!") } -> CreateOrgResponse);
    ask!("Admin/Join", JoinRequest { ticket: Ticket { org: about.org_id, secret: [0; 16], ..server.clone() }.to_string() } -> JoinResponse);
    ask!("Monitor/Figures", FiguresRequest {} -> FiguresResponse);
    ask!("Ledger/ListHolders", ListHoldersRequest {} -> ListHoldersResponse);
    ask!("Admin/Invite", InviteRequest { org: org, roots: [root.clone()] } -> InviteResponse);
    ask!("Admin/ListMembers", ListMembersRequest { org: org } -> ListMembersResponse);
    ask!("Admin/Revoke", RevokeRequest { org: org, holder: holder } -> RevokeResponse);
    let key = format!("surety-recovery-v1 {} {}", about.org_id, "0".repeat(64));
    ask!("Admin/RecoverOrg", RecoverOrgRequest { org: org, recovery_key: key } -> RecoverOrgResponse);
    ask!("Admin/CreateToken", CreateTokenRequest { name: "made", orgs: [org.clone()] } -> CreateTokenResponse);
    ask!("Admin/Hold", HoldRequest { org: org, root: root, dir: spare } -> HoldResponse);
    ask!("Admin/Pin", PinRequest { scope: format!("{org}/{root}"), dir: spare } -> PinResponse);
    ask!("Admin/Unpin", UnpinRequest { scope: format!("{org}/{root}") } -> UnpinResponse);
    ask!("Shards/ListSets", ListSetsRequest { org: org } -> ListSetsResponse);
    ask!("Shards/GetSet", GetSetRequest { org: org, name: root } -> GetSetResponse);
    ask!("Shards/ReadShard", ReadShardRequest { org: org, name: root } -> ReadShardResponse);
    ask!("Shards/FetchShards", FetchShardsRequest { org: org, name: root } -> FetchShardsResponse);
    ask!("Shards/UnlockShards", UnlockShardsRequest { org: org, name: root } -> UnlockShardsResponse);
    ask!("Shards/RemoveShards", RemoveShardsRequest { org: org, name: root } -> RemoveShardsResponse);
    ask!("Shards/AddSet", AddSetRequest { org: org, source: local } -> AddSetResponse);
    ask!("Shards/RepairSet", RepairSetRequest { org: org, name: root } -> RepairSetResponse);
    ask!("Shards/Rank", RankRequest { org: org } -> RankResponse);
    ask!("Admin/Release", ReleaseRequest { dir: local } -> ReleaseResponse);
    ask!("Admin/Mirror", MirrorRequest { org: org, dir: spare } -> MirrorResponse);
    ask!("Ledger/ListHolders", ListHoldersRequest { org: org } -> ListHoldersResponse);
    ask!("Ledger/ListAttestations", ListAttestationsRequest { org: org } -> ListAttestationsResponse);
    ask!("Ledger/ListAttestations", ListAttestationsRequest { org: org, holder: holder, sha256: hash } -> ListAttestationsResponse);
    ask!("Ledger/WatchAttestations", WatchAttestationsRequest { org: org } -> WatchAttestationsResponse);
    ask!("Ledger/GetBatch", GetBatchRequest { org: org, holder: "server", sha256: hash } -> GetBatchResponse);
    // A caller may also bring a hash or a holder to an org of its own.
    for org in [org, "commons"] {
        ask!("Possession/Prove", ProveRequest { org: org, sha256: hash } -> ProveResponse);
        ask!("Blobs/Read", ReadRequest { org: org, sha256: hash, offset: 1u64 } -> ReadResponse);
        ask!("Blobs/WaitForPolicy", WaitForPolicyRequest { org: org, sha256: hash } -> WaitForPolicyResponse);
    }
    ask!("Copies/Report", ReportRequest { without: [holder.clone()] } -> ReportResponse);
    ask!("Copies/Challenge", ChallengeRequest { holder: holder } -> ChallengeResponse);
    let scopes = [
        String::new(),
        org.clone(),
        format!("{org}/{root}"),
        format!("{org}/{root}/{file}"),
        format!("sha:{hash}"),
        local.clone(),
    ];
    for scope in scopes {
        ask!("Copies/Report", ReportRequest { scope: scope } -> ReportResponse);
        ask!("Copies/GetPolicy", GetPolicyRequest { scope: scope } -> GetPolicyResponse);
        ask!("Copies/SetPolicy", SetPolicyRequest { scope: scope, min_sites: 1u32 } -> SetPolicyResponse);
        ask!("Copies/CheckPolicy", CheckPolicyRequest { scope: scope } -> CheckPolicyResponse);
        ask!("Copies/Scrub", ScrubRequest { scope: scope } -> ScrubResponse);
        ask!("Copies/Challenge", ChallengeRequest { scope: scope } -> ChallengeResponse);
        ask!("Registry/Locate", LocateRequest { file: scope } -> LocateResponse);
        ask!("Registry/History", HistoryRequest { file: scope } -> HistoryResponse);
        ask!("Blobs/Write", WriteRequest { file: scope } -> WriteResponse);
        ask!("Copies/Repair", RepairRequest { scope: scope } -> RepairResponse);
        ask!("Copies/Evict", EvictRequest { scope: scope } -> EvictResponse);
        ask!("Copies/Drain", DrainRequest { scope: scope } -> DrainResponse);
        ask!("Copies/Prune", PruneRequest { scope: scope } -> PruneResponse);
        ask!("Copies/Archive", ArchiveRequest { scope: scope, dry_run: true } -> ArchiveResponse);
        ask!("Admin/Forget", ForgetRequest { scope: scope, dry_run: true } -> ForgetResponse);
        ask!("Admin/Restore", RestoreRequest { scope: scope, dir: "relative" } -> RestoreResponse);
    }
    for query in [
        "-of-",
        file,
        property,
        hash,
        &format!("org:{org}"),
        &format!("root:{root}"),
        &format!("kind:{property}"),
    ] {
        ask!("Registry/Search", SearchRequest { query: query } -> SearchResponse);
    }
    answers
}

async fn walk_link(peer: &Impostor, server: &Node, about: &Subject, commons: OrgId) -> Vec<Answer> {
    let (org, me) = (about.org_id, peer.identity.id());
    let admission = vec![Record::Admission { holder: me, grant: Grant::everything() }];
    let own = peer
        .identity
        .sign(FeedId { org, topic: Topic::Members, author: me }, None, WallTime(0), admission)
        .remove(0)
        .signed;
    let batches = vec![peer::Relayed { batch: own.bytes, signature: own.signature, age_ms: 0 }];
    let fetch = |heads: &[peer::Head]| {
        let wants = heads.iter().map(|head| peer::Want { head: Some(head.clone()), have: Vec::new() });
        Kind::Fetch(peer::Fetch { wants: wants.collect() })
    };
    let sha256 = about.hash.parse::<BlobHash>().unwrap().to_bytes();
    let prove =
        |org: OrgId| Kind::Prove(peer::Prove { org: org.to_bytes(), sha256: sha256.clone(), chunk: 0 });
    let cursors = vec![peer::Cursor { org: org.to_bytes(), ..Default::default() }];
    let leaf = surety_proto::merkle::leaf(about.bytes.as_bytes()).to_bytes();
    let pieces = vec![peer::Piece { sha256: sha256.clone(), chunk: 0, leaf }];
    let calls = [
        ("introduce", Kind::Introduce(peer::Batches { batches, ..Default::default() })),
        ("join", Kind::Join(peer::Join { org: org.to_bytes(), secret: vec![0; 16].into() })),
        ("catch_up", Kind::CatchUp(peer::Done {})),
        ("poll", Kind::Poll(peer::Poll { cursors, ..Default::default() })),
        ("fetch", fetch(&peer.heads(server, org).await)),
        ("fetch", fetch(&about.heads)),
        ("prove", prove(org)),
        ("prove", prove(commons)),
        ("read", Kind::Read(peer::Read { org: org.to_bytes(), pieces: pieces.clone() })),
        ("read", Kind::Read(peer::Read { org: commons.to_bytes(), pieces: pieces.clone() })),
        (
            "read_leaves",
            Kind::ReadLeaves(peer::ReadLeaves { org: org.to_bytes(), sha256: sha256.clone(), first: 0 }),
        ),
        ("lease", Kind::Lease(peer::Lease { org: org.to_bytes(), removal: 1, pieces })),
        ("end_leases", Kind::EndLeases(peer::EndLeases { removal: 1 })),
        ("keep", Kind::Keep(peer::Keep { org: org.to_bytes(), sha256: vec![sha256.clone()] })),
    ];
    let mut answers = Vec::new();
    for (method, kind) in calls {
        let request = peer::Request { kind: Some(kind.clone()) }.encode_to_vec();
        let mut answer = peer.call(server, kind).await;
        match &mut answer {
            response::Kind::News(news) => news.clock = 0,
            response::Kind::Batches(sent) => sent.batches.iter_mut().for_each(|batch| batch.age_ms = 0),
            _ => {}
        }
        let raw = peer::Response { kind: Some(answer) }.encode_to_vec();
        answers.push(Answer {
            method: method.into(),
            request,
            gist: raw.escape_ascii().to_string().into(),
            raw,
        });
    }

    answers
}

fn every_call() -> BTreeSet<String> {
    let files = prost_types::FileDescriptorSet::decode(surety_proto::DESCRIPTORS).unwrap().file;
    let messages =
        files.iter().filter(|file| file.package() == "surety.peer.v1").flat_map(|file| &file.message_type);
    let on_link = messages.filter(|message| message.name() == "Request").flat_map(|request| &request.field);
    let on_api = methods().into_iter().filter(|method| method.starts_with("/surety."));
    on_link.map(|call| call.name().to_owned()).chain(on_api).collect()
}

fn check(
    who: &str,
    subject: &Subject,
    kept: Kept,
    real: Vec<Answer>,
    made_up: Vec<Answer>,
    walked: &mut BTreeSet<String>,
) {
    for (real, made_up) in real.into_iter().zip(made_up) {
        let what = format!("{who}, of {}, by {}", subject.root, real.method);
        for secret in subject.secrets(kept) {
            assert!(!has(&real.raw, &secret), "{what}: {} is in {}", secret.escape_ascii(), real.gist);
        }
        if real.request != made_up.request {
            assert_eq!(real.gist, made_up.gist, "{what}");
        }
        walked.insert(real.method);
    }
}

fn identity_of(node: &Node) -> Identity {
    Identity::from_secret(&fs::read(node.data.join("identity.key")).unwrap().try_into().unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_call_tells_any_caller_what_is_kept_from_it_or_whether_that_exists() {
    let rack = Rack::new();
    let server = rack.node("server", &[BLIND, ROOMY].concat());
    let member = |name: &str, invite: &[&str]| {
        let node = rack.node(name, BLIND);
        node.json(&["join", &server.word(&[&["invite"], invite].concat())]);
        node
    };
    for org in ["commons", "darkroom"] {
        server.json(&["org", "create", org]);
    }
    let _holder = member("holder-in-darkroom", &["darkroom"]);
    let mut open = Subject::plant(&rack, &server, "commons", "shared");
    let mut private = Subject::plant(&rack, &server, "commons", "confidential");
    let mut foreign = Subject::plant(&rack, &server, "darkroom", "negatives");
    let ticket: Ticket = server.word(&["invite", "commons"]).parse().unwrap();
    let token = |name: &str, flags: &[&str]| server.word(&[&["token", "create", name], flags].concat());

    let revoked = (member("leaver", &["commons"]), token("leaver", &["--role", "writer"]));
    assert_eq!(revoked.0.find(&private.property).len(), 2);
    server.json(&["revoke", "commons", "leaver"]);
    server.json(&["token", "revoke", "leaver"]);
    until("the revoked node forgets", || revoked.0.json(&["status"])["orgs"] == json!([]));
    let callers = [
        (
            "an outsider",
            (rack.node("outsider", BLIND), "guessed".to_owned()),
            Some(Kept::Org),
            Some(Kept::Org),
        ),
        (
            "a member of another org",
            (
                member("neighbour", &["darkroom"]),
                token("neighbour", &["--org", "darkroom", "--role", "writer"]),
            ),
            Some(Kept::Org),
            None,
        ),
        (
            "a reader",
            (member("reader", &["commons", "--role", "reader"]), token("reader", &["--org", "commons"])),
            None,
            Some(Kept::Org),
        ),
        (
            "a member with one root",
            (member("guest", &["commons", "--root", "shared"]), "none".to_owned()),
            Some(Kept::Root),
            Some(Kept::Org),
        ),
        ("a revoked member", revoked, Some(Kept::Contents), Some(Kept::Org)),
    ];

    // One who may see it all does, by these same calls.
    let (insider, spare) =
        (Impostor::start(Identity::from_secret(&[9; 32])).await, rack.folder("spare", 0, 0));
    let all_seeing = server.client(&token("insider", &["--role", "writer"])).await;
    for org in ["commons", "darkroom"] {
        insider.join(&server, &server.word(&["invite", org]).parse().unwrap()).await;
    }
    for subject in [&mut open, &mut private, &mut foreign] {
        for head in insider.heads(&server, subject.org_id).await {
            let is_manifest =
                matches!(FeedId::try_from(head.feed.as_ref()).unwrap().topic, Topic::Manifest(_));
            let batches = insider.fetch(&server, std::slice::from_ref(&head)).await;
            subject
                .heads
                .extend((!is_manifest || has(&batches[0].batch, subject.root.as_bytes())).then_some(head));
        }
        for answers in [
            walk_link(&insider, &server, subject, ticket.org).await,
            walk_api(&all_seeing, subject, &ticket, text(&spare)).await,
        ] {
            for seen in [&subject.root, &subject.file, &subject.property, &subject.bytes] {
                assert!(answers.iter().any(|answer| has(&answer.raw, seen.as_bytes())), "{seen}");
            }
        }
    }

    let mut walks = Vec::new();
    for (who, (node, token), of_private, of_foreign) in callers {
        let kept = [(&private, of_private), (&foreign, of_foreign)]
            .into_iter()
            .filter_map(|(subject, kept)| Some((subject, kept?)));
        let mut walked = BTreeSet::new();
        for client in [server.client(&token).await, node.client(&node.api_key()).await] {
            for (subject, kept) in kept.clone() {
                let real = walk_api(&client, subject, &ticket, text(&spare)).await;
                let made_up = walk_api(&client, &subject.decoy(kept), &ticket, text(&spare)).await;
                check(who, subject, kept, real, made_up, &mut walked);
            }
        }
        assert_eq!(
            node.find(&open.property).len(),
            if matches!(of_private, None | Some(Kept::Root)) { 2 } else { 0 },
            "{who}"
        );

        walks.push((who, node, kept, walked));
    }

    // The test now takes each caller's place on the link.
    for (who, mut node, kept, mut walked) in walks {
        node.stop();
        let stored =
            ["db.redb", "registry.redb"].map(|file| fs::read(node.data.join(file)).unwrap()).concat();
        let peer = Impostor::start(identity_of(&node)).await;
        for (subject, kept) in kept {
            assert!(!has(&stored, subject.root.as_bytes()), "{who} has {} on its disk", subject.root);
            let real = walk_link(&peer, &server, subject, ticket.org).await;
            let made_up = walk_link(&peer, &server, &subject.decoy(kept), ticket.org).await;
            check(who, subject, kept, real, made_up, &mut walked);
        }
        assert_eq!(walked, every_call(), "each new call must be added to this walk");
    }
}
