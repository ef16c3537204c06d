//! Shard sets, with peers that lie and readers that stall.

use std::sync::Arc;

use futures::StreamExt;
use surety_node::{Caller::Operator, activity::Meter};
use surety_proto::api;
use tokio::time::sleep;

use super::{
    network::Source,
    world::{Host, MINUTE, World, simulate},
};
use crate::{bytes_of, sha256};

impl Host {
    async fn add_set(&self, file: &[u8]) {
        self.disk.write("model", file.to_vec());
        let request = api::AddSetRequest {
            org: "home".into(),
            source: "/disk/model".into(),
            shard_size: 1000,
            ..Default::default()
        };
        self.ops().shards.add(Operator, request, &Meter::default()).await.unwrap();
    }

    async fn fetch_shards(&self, shards: &str) -> api::ShardSet {
        let choice = Some(api::Choice { shards: shards.into(), ..Default::default() });
        let request =
            api::FetchShardsRequest { org: "home".into(), name: "model".into(), choice, lock: false };
        self.ops().shards.fetch(Operator, request, Arc::default()).await.unwrap()
    }

    async fn set(&self) -> api::ShardSet {
        let request = api::GetSetRequest { org: "home".into(), name: "model".into(), choice: None };
        self.ops().shards.get(Operator, request).await.unwrap().set.unwrap()
    }
}

#[test]
fn a_fetch_during_an_eviction_of_its_shards_waits_and_brings_them_back() {
    let fetch_after = |millis| {
        simulate(async {
            let world = World::new(1, 60 * MINUTE, World::quiet()).await;
            let [nas, _, laptop] = &world.hosts;
            nas.set_policy(1, 1).await;
            nas.add_set(&bytes_of(1, 3000)).await;
            laptop.fetch_shards("").await;
            let fetch = async {
                sleep(std::time::Duration::from_millis(millis)).await;
                laptop.fetch_shards("").await
            };
            let (evicted, fetched) = tokio::join!(biased; laptop.evict("home"), fetch);
            assert!(evicted.files >= 3);
            fetched.held_count
        })
    };
    assert_eq!((0..60).step_by(5).map(fetch_after).collect::<Vec<_>>(), [3; 12]);
}

#[test]
fn a_peer_that_serves_a_bad_shard_is_penalised_and_the_set_completes() {
    simulate(async {
        let world = World::new(1, 60 * MINUTE, World::quiet()).await;
        let ([nas, backup, laptop], file) = (&world.hosts, bytes_of(1, 12_000));
        nas.add_set(&file).await;
        backup.fetch_shards("").await;
        sleep(MINUTE).await;
        world.network.set_source(nas.identity.id(), Source::Garbling);

        assert_eq!(laptop.fetch_shards("").await.held_count, 12);
        assert!(file.chunks(1000).all(|shard| laptop.store.blobs().contains(&sha256(shard))));
        let peers = laptop.status().await.peers;
        let trust = |name| peers.iter().find(|peer| peer.name == name).unwrap().trust.unwrap();
        assert!(trust("nas") < trust("backup"), "{peers:?}");
        assert!(laptop.store.contents().files.keys().any(|path| path.starts_with("corrupt/")));
    });
}

#[test]
fn the_rarest_shards_come_first() {
    simulate(async {
        let world = World::new(2, 60 * MINUTE, World::quiet()).await;
        let ([nas, backup, laptop], file) = (&world.hosts, bytes_of(1, 12_000));
        nas.add_set(&file).await;
        backup.fetch_shards("0-8").await;
        sleep(MINUTE).await;
        laptop.fetch_shards("").await;
        let written_at = |shard| {
            laptop
                .store
                .contents()
                .files
                .values()
                .find(|file| file.bytes == shard)
                .map(|file| file.signs.mtime)
        };
        let first = file.chunks(1000).enumerate().min_by_key(|&(_, shard)| written_at(shard)).unwrap().0;
        assert!(first >= 9, "shard {first} came first");
    });
}

#[test]
fn a_swap_waits_for_an_open_read_and_then_lets_the_old_shards_go() {
    simulate(async {
        let world = World::new(3, 60 * MINUTE, World::quiet()).await;
        let ([nas, backup, laptop], old, new) = (&world.hosts, bytes_of(1, 3000), bytes_of(2, 3000));
        nas.set_policy(1, 1).await;
        nas.add_set(&old).await;
        laptop.fetch_shards("1").await;
        let request = api::ReadShardRequest {
            org: "home".into(),
            name: "model".into(),
            index: 1,
            ..Default::default()
        };
        let mut read = Box::pin(laptop.ops().shards.read(Operator, request).await.unwrap());

        backup.add_set(&new).await;
        sleep(5 * MINUTE).await;
        let set = laptop.set().await;
        assert_eq!((set.shared_copy(), set.sha256), (api::SharedCopy::Staging, sha256(&old)));
        assert_eq!(read.next().await.unwrap().unwrap().data, old[1000..2000]);
        drop(read);
        sleep(MINUTE).await;
        let (set, has_old) =
            (laptop.set().await, |host: &&Host| host.store.blobs().contains(&sha256(&old[1000..2000])));
        assert_eq!(
            (set.sha256, set.held_count, world.hosts.iter().filter(has_old).count()),
            (sha256(&new), 1, 1)
        );
    });
}
