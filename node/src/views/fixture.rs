//! One org's views, fed with signed batches, for the tests of this folder.

use std::collections::BTreeMap;

use surety_proto::{
    batch::{Batch, Identity, Link},
    charter::Charter,
    grant::Grant,
    ids::{BlobHash, Content, MerkleHash},
    record::{FeedId, HolderKind, Profile, Record, Topic},
    time::{Moment, WallTime},
};

use super::{Arrival, Coverage, OrgView, SavedView, Views};
use crate::tables::{Part, Shelf};

#[derive(Default)]
struct Saved(BTreeMap<(u8, u32), Vec<u8>>);

impl Shelf for Saved {
    fn page(&self, part: Part, number: u32) -> anyhow::Result<Vec<u8>> {
        Ok(self.0[&(part as u8, number)].clone())
    }
}

/// The org `home`, which holder 0 owns and holders 1 to 3 are in.
#[derive(Default)]
pub struct Fixture {
    pub views: Views,
    pub now: i64,
    heads: BTreeMap<FeedId, Link>,
    /// What a start replays, whatever was saved.
    unpaged: Vec<Batch>,
    saved: Saved,
}

pub fn identity(holder: u8) -> Identity {
    Identity::from_secret(&[holder; 32])
}

pub fn charter() -> Charter {
    Charter::found("home".parse().unwrap(), identity(0).id(), &[9; 32]).0
}

/// All blobs begin with the same four bytes, to crowd the hash table.
pub fn content(blob: u8) -> Content {
    let hash = BlobHash(std::array::from_fn(|index| if index == 4 { blob } else { 0 }));
    Content { hash, size: 1 << blob, merkle_root: MerkleHash([blob; 32]) }
}

impl Fixture {
    pub fn new() -> Self {
        let mut fixture = Self { now: 1_000_000, ..Default::default() };
        fixture.write(0, Topic::Members, Record::Charter(charter()));
        for holder in 1..4 {
            fixture.write(
                0,
                Topic::Members,
                Record::Admission { holder: identity(holder).id(), grant: Grant::everything() },
            );
            let (name, site, kind) = ("name".parse().unwrap(), "site".parse().unwrap(), HolderKind::Node);
            let profile = Profile {
                name,
                site,
                kind,
                addresses: vec![],
                volumes: vec![],
                capacity_bytes: 0,
                free_bytes: 0,
                offer: None,
                bucket: None,
            };
            fixture.write(holder, Topic::Profile, Record::Profile { clock: 1, profile });
        }
        fixture
    }

    pub fn org(&self) -> &OrgView {
        self.views.orgs().next().unwrap()
    }

    fn arrival(&self) -> Arrival {
        Arrival { dated_at: Moment(self.now), now: Moment(self.now), is_forked: false }
    }

    pub fn head(&self, author: u8, topic: Topic) -> Option<Link> {
        self.heads.get(&FeedId { org: charter().org(), topic, author: identity(author).id() }).copied()
    }

    pub fn write(&mut self, author: u8, topic: Topic, record: Record) {
        self.write_batch(author, topic, vec![record]);
    }

    pub fn write_batch(&mut self, author: u8, topic: Topic, records: Vec<Record>) {
        let author = identity(author);
        let feed = FeedId { org: charter().org(), topic, author: author.id() };
        let batch = author.sign(feed, self.heads.get(&feed).copied(), WallTime(self.now), records).remove(0);
        self.heads.insert(feed, batch.link);
        if matches!(topic, Topic::Profile | Topic::Policy) {
            self.unpaged.push(batch.clone());
        }
        self.views.apply(batch, self.arrival());
    }

    /// Saves the pages that changed, and goes on from all that were ever saved.
    pub fn restart(&mut self) {
        let coverage = Coverage { before: Default::default(), void: Vec::new() };
        let pages = self.org().take_changed(&coverage).unwrap();
        self.saved.0.extend(pages.into_iter().map(|page| ((page.part as u8, page.number), page.bytes)));
        let mut org = OrgView::new(self.org().membership.clone()).unwrap();
        org.resume(SavedView::load(&self.saved, |_| true).unwrap());
        self.unpaged.iter().for_each(|batch| org.apply(batch.clone(), self.arrival()));
        self.views.orgs.insert(org.id, org);
    }
}
