//! Files reach policy unattended, whatever their sources and disks do.

use std::time::Duration;

use futures::TryStreamExt;
use surety_node::{Caller::Operator, home::Options};
use surety_proto::api;
use tokio::time::{Instant, sleep};

use super::{
    disk::Fault,
    network::Source,
    world::{Host, MINUTE, World, simulate, until},
};
use crate::{bytes_of, sha256};

const WINDOW: Duration = Duration::from_hours(30 * 24);
const MIB: usize = 1 << 20;

async fn reaches(host: &Host, spread: &[(u32, u64)], within: Duration) {
    until(&format!("the spread {spread:?}"), within, async || host.spread().await == spread).await;
}

async fn outlook(host: &Host) -> String {
    host.ops().policies.check(Operator, Default::default()).await.unwrap()[0].violations[0].outlook.clone()
}

#[test]
fn enough_copies_at_one_site_make_a_holder_at_another_fetch_and_no_other() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        world.fill(5, 1000).await;
        nas.set_policy(2, 2).await;
        assert_eq!(nas.report().await.under_policy_files, 5);
        assert!(outlook(nas).await.contains("no holder offers room"));

        let near = world.add_with("near", nas, World::roomy("default")).await;
        sleep(MINUTE).await;
        assert_eq!(outlook(nas).await, "near would add no site");
        let far = world.add_with("far", nas, World::roomy("garage")).await;
        until("policy", MINUTE, async || nas.report().await.under_policy_files == 0).await;
        assert_eq!((near.store.blobs().len(), far.store.blobs().len()), (0, 5));
    });
}

#[test]
fn a_fetch_finishes_past_a_lying_source_and_a_stalling_one() {
    simulate(async {
        let world = World::new(2, WINDOW, World::roomy("default")).await;
        let [nas, backup, laptop] = &world.hosts;
        nas.set_policy(3, 1).await;
        nas.put("large", bytes_of(1, 7 * MIB)).await;
        reaches(nas, &[(3, 1)], MINUTE).await;
        world.network.set_source(nas.identity.id(), Source::Garbling);
        world.network.set_source(backup.identity.id(), Source::Stalling);

        let fourth = world.add_with("fourth", nas, World::roomy("default")).await;
        nas.set_policy(4, 1).await;
        reaches(laptop, &[(4, 1)], MINUTE / 2).await;
        assert_eq!(fourth.store.blobs(), [sha256(&bytes_of(1, 7 * MIB))]);
        let peers = fourth.status().await.peers;
        let trust = |name| peers.iter().find(|peer| peer.name == name).unwrap().trust.unwrap();
        assert!(trust("nas") < trust("backup") && trust("backup") < trust("laptop"), "{peers:?}");
        assert!(
            fourth
                .store
                .contents()
                .files
                .keys()
                .any(|path| path.starts_with("corrupt/") && path.contains(".chunk-"))
        );
    });
}

#[test]
fn a_read_of_a_range_passes_a_lying_source_and_fails_if_all_lie() {
    simulate(async {
        let world = World::new(2, WINDOW, World::roomy("default")).await;
        let ([nas, backup, laptop], bytes) = (&world.hosts, bytes_of(1, 9 * MIB));
        laptop.crash().await;
        let sha256 = nas.put("large", bytes.clone()).await;
        reaches(nas, &[(2, 1)], MINUTE).await;
        let reader = world.add("reader", nas).await;
        reaches(&reader, &[(2, 1)], MINUTE).await;
        let read = async || {
            let request =
                api::ReadRequest { org: "home".into(), sha256: sha256.clone(), offset: 5, length: 0 };
            reader.ops().blobs.read(Operator, request).await.unwrap().try_collect::<Vec<_>>().await
        };
        world.network.set_source(nas.identity.id(), Source::Garbling);
        assert!(read().await.unwrap().concat() == bytes[5..]);
        world.network.set_source(backup.identity.id(), Source::Garbling);
        assert!(read().await.unwrap_err().to_string().contains("it sent other bytes for chunk 0"));
    });
}

#[test]
fn files_that_cannot_be_fetched_hold_up_no_other() {
    simulate(async {
        let world = World::new(3, WINDOW, World::quiet()).await;
        let [nas, backup, _] = &world.hosts;
        world.network.set_source(backup.identity.id(), Source::Stalling);
        for file in 0..20 {
            backup.put(&format!("stuck{file}"), bytes_of(file, MIB + 1)).await;
        }
        let _taker = world.add_with("taker", nas, World::roomy("default")).await;
        sleep(MINUTE / 6).await;
        nas.put("fine", bytes_of(99, 1000)).await;
        reaches(nas, &[(1, 20), (2, 1)], MINUTE).await;
    });
}

#[test]
fn two_copies_damaged_in_different_chunks_are_rebuilt_from_each_other() {
    simulate(async {
        let world = World::new(4, WINDOW, World::roomy("default")).await;
        let [nas, backup, laptop] = &world.hosts;
        laptop.crash().await;
        let hash = nas.put("large", bytes_of(1, 3 * MIB)).await;
        reaches(nas, &[(2, 1)], MINUTE).await;
        backup.set_cut_off(true);
        for (host, offset) in [(nas, 5), (backup, 2 * MIB + 5)] {
            host.store.rot(&host.store.path_of_blob(&hash).unwrap(), offset);
            assert_eq!(host.scrub().await.damaged_files, 1);
        }
        backup.set_cut_off(false);
        until("both are whole", MINUTE, async || {
            [nas, backup].iter().all(|host| host.store.blobs() == [&*hash])
        })
        .await;
        reaches(nas, &[(2, 1)], MINUTE).await;
    });
}

#[test]
fn a_full_disk_gives_an_error_and_no_copy_and_the_fetch_goes_on_once_there_is_room() {
    simulate(async {
        let world = World::new(5, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        let taker = world.add_with("taker", nas, World::roomy("default")).await;
        let error = async || {
            taker.status().await.workers.into_iter().find(|worker| worker.name == "replicate").unwrap().error
        };
        taker.store.contents().fills_at = Some(MIB);
        nas.put("first", bytes_of(1, 3 * MIB)).await;
        until("the error shows", MINUTE, async || error().await.contains("no storage space")).await;
        assert_eq!(nas.locate("first").await.unwrap().copies.len(), 1);
        taker.store.contents().fills_at = None;
        reaches(nas, &[(2, 1)], MINUTE).await;

        taker.database.0.lock().is_disk_full = true;
        nas.put("second", bytes_of(2, 1000)).await;
        sleep(MINUTE).await;
        assert_eq!((nas.spread().await, taker.spread().await), (vec![(1, 1), (2, 1)], vec![(2, 1)]));
        taker.database.0.lock().is_disk_full = false;
        reaches(nas, &[(2, 2)], 2 * MINUTE).await;
    });
}

#[test]
fn the_next_holder_takes_over_from_one_that_does_not_act() {
    simulate(async {
        let world = World::new(6, WINDOW, World::roomy("default")).await;
        let [nas, backup, laptop] = &world.hosts;
        backup.store.contents().fills_at = Some(500);
        for file in 0..20 {
            nas.put(&format!("f{file}"), bytes_of(file, 1000)).await;
        }
        sleep(MINUTE).await;
        assert!((1..20).contains(&laptop.store.blobs().len()));
        reaches(nas, &[(2, 20)], 3 * MINUTE).await;
    });
}

#[test]
fn a_silent_node_is_replaced_only_after_replace_after_and_a_device_never() {
    simulate(async {
        let world = World::new(7, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        let request = api::SetPolicyRequest {
            scope: "home".into(),
            replace_after: (10 * MINUTE).try_into().ok(),
            ..Default::default()
        };
        nas.ops().policies.set(Operator, request).await.unwrap();
        let device =
            Options { kind: clap::ValueEnum::from_str("device", false).ok(), ..World::roomy("default") };
        let mut takers = Vec::new();
        for (file, (name, options)) in (0..).zip([("phone", device), ("box", World::roomy("default"))]) {
            takers.push(world.add_with(name, nas, options).await);
            nas.put(name, bytes_of(file, 1000)).await;
            reaches(nas, &[(2, file + 1)], MINUTE).await;
            takers[file as usize].crash().await;
        }
        let spare = world.add_with("spare", nas, World::roomy("default")).await;
        sleep(8 * MINUTE).await;
        assert_eq!(spare.store.blobs().len(), 0);
        sleep(8 * MINUTE).await;
        assert_eq!(spare.store.blobs(), [sha256(&bytes_of(1, 1000))]);
    });
}

#[test]
fn background_fetches_keep_to_the_rate_and_to_the_room() {
    simulate(async {
        let world = World::new(8, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        for file in 0..5 {
            nas.put(&format!("f{file}"), bytes_of(file, 2_000_000)).await;
        }
        let options = Options {
            transfer_rate: "100 kB".parse().ok(),
            replicate: "7 MB".parse().ok(),
            ..World::quiet()
        };
        let (began, _taker) = (Instant::now(), world.add_with("taker", nas, options).await);
        reaches(nas, &[(1, 2), (2, 3)], 2 * MINUTE).await;
        assert!(began.elapsed() >= Duration::from_secs(40));
        sleep(5 * MINUTE).await;
        assert_eq!(nas.spread().await, [(1, 2), (2, 3)]);
        assert_eq!(outlook(nas).await, "taker has no room for it");
    });
}

#[test]
fn a_store_marker_that_a_power_cut_tore_is_written_again_and_a_later_one_is_left() {
    let zeroed = [&b"surety st"[..], &[0; 60]].concat();
    for (marker, is_used) in [(&b"surety store 1\n"[..], true), (&zeroed, true), (b"surety store 2\n", false)]
    {
        simulate(async {
            let world = World::new(1, 60 * MINUTE, World::quiet()).await;
            let taker = world.add_with("taker", &world.hosts[0], World::roomy("rack")).await;
            taker.store.write("blobs/.surety-store", marker.to_vec());
            world.hosts[0].put("f0", bytes_of(0, 100)).await;
            sleep(MINUTE).await;
            assert_eq!(taker.store.blobs().len(), usize::from(is_used));
            assert_eq!(format!("{:?}", taker.status().await).contains("upgrade this one"), !is_used);
        });
    }
}

#[test]
fn one_bad_read_of_a_blob_that_the_database_has_forgotten_costs_no_copy() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        nas.put("f0", bytes_of(0, 100)).await;
        let before = nas.back_up();
        let hash = nas.put("f1", bytes_of(1, 100)).await;
        sleep(MINUTE).await;
        nas.restore(before).await;
        nas.store.plan(&nas.store.path_of_blob(&hash).unwrap(), [Fault::Garbled]);
        nas.start().await;
        sleep(10 * MINUTE).await;
        assert_eq!(nas.spread().await, [(1, 2)]);
    });
}
