//! A peer that the test plays, over the real link.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use surety_node::env::{IrohLink, Tasks, link::Link};
use surety_proto::{
    batch::Identity,
    ids::{HolderId, OrgId},
    peer::{self, request, response},
    record::FeedId,
    ticket::Ticket,
};

use super::rack::Node;

pub struct Impostor {
    pub identity: Identity,
    link: Arc<IrohLink>,
    /// What it announces, and what it then hands over.
    offer: Arc<Mutex<(Vec<peer::Head>, Vec<peer::Relayed>)>>,
}

impl Impostor {
    pub async fn start(identity: Identity) -> Self {
        let link =
            IrohLink::bind(&identity, "127.0.0.1:0".parse().ok(), 0, Vec::new(), None, Tasks::on_threads())
                .await
                .unwrap();
        let offer = Arc::<Mutex<(Vec<_>, Vec<_>)>>::default();
        let (serving, offered) = (link.clone(), offer.clone());
        tokio::spawn(async move {
            while let Some(incoming) = serving.accept().await {
                let (heads, batches) = offered.lock().clone();
                let kind = match peer::Request::decode(incoming.request).unwrap().kind.unwrap() {
                    // Background polls get no news, so that only the test's calls start a fetch.
                    request::Kind::Poll(poll) => {
                        let (delay, heads) = if poll.wait { (1, Vec::new()) } else { (0, heads) };
                        let news = response::Kind::News(peer::News {
                            cursors: poll.cursors,
                            heads,
                            ..Default::default()
                        });
                        tokio::spawn(async move {
                            tokio::time::sleep(Duration::from_secs(delay)).await;
                            incoming.respond.send(peer::Response { kind: Some(news) }.encode_to_vec().into())
                        });
                        continue;
                    }
                    request::Kind::Fetch(_) => {
                        response::Kind::Batches(peer::Batches { batches, ..Default::default() })
                    }
                    _ => response::Kind::Done(peer::Done {}),
                };
                let _ = incoming.respond.send(peer::Response { kind: Some(kind) }.encode_to_vec().into());
            }
        });
        Self { identity, link, offer }
    }

    pub async fn call(&self, node: &Node, kind: request::Kind) -> response::Kind {
        let status = node.json(&["status"]);
        let id: HolderId = status["id"].as_str().unwrap().parse().unwrap();
        self.link.expect(id, vec![status["addresses"][0].as_str().unwrap().parse().unwrap()]);
        let request = peer::Request { kind: Some(kind) }.encode_to_vec();
        let mut response = self.link.call(id, request.clone().into()).await;
        // A node hangs up on a stranger after ten seconds, also in the middle of a call.
        if response.is_err() {
            response = self.link.call(id, request.into()).await;
        }
        peer::Response::decode(response.unwrap()).unwrap().kind.unwrap()
    }

    pub async fn join(&self, owner: &Node, ticket: &Ticket) {
        let join = peer::Join { org: ticket.org.to_bytes(), secret: ticket.secret.to_vec().into() };
        assert!(matches!(self.call(owner, request::Kind::Join(join)).await, response::Kind::Done(_)));
    }

    pub async fn heads(&self, node: &Node, org: OrgId) -> Vec<peer::Head> {
        let poll = peer::Poll {
            cursors: vec![peer::Cursor { org: org.to_bytes(), ..Default::default() }],
            ..Default::default()
        };
        let response::Kind::News(news) = self.call(node, request::Kind::Poll(poll)).await else {
            panic!("no news")
        };
        news.heads
    }

    pub async fn fetch(&self, node: &Node, heads: &[peer::Head]) -> Vec<peer::Relayed> {
        let wants =
            heads.iter().map(|head| peer::Want { head: Some(head.clone()), have: Vec::new() }).collect();
        let response::Kind::Batches(batches) =
            self.call(node, request::Kind::Fetch(peer::Fetch { wants })).await
        else {
            panic!("no batches")
        };
        batches.batches
    }

    /// Announces a new head of `feed` to the node, and answers its fetch with `batches`.
    pub async fn push(&self, node: &Node, feed: FeedId, batches: Vec<peer::Relayed>) -> response::Kind {
        self.push_head(node, peer::Head { feed: Some(feed.into()), hash: vec![1; 32].into() }, batches).await
    }

    /// A node that gets the head which was announced does not ask again.
    pub async fn push_head(
        &self,
        node: &Node,
        head: peer::Head,
        batches: Vec<peer::Relayed>,
    ) -> response::Kind {
        *self.offer.lock() = (vec![head], batches);
        let answer = self.call(node, request::Kind::CatchUp(peer::Done {})).await;
        *self.offer.lock() = Default::default();
        answer
    }
}
