//! No removal takes a file under its policy (P2).

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use surety_node::{
    Caller::Operator,
    env::Random,
    error::{Error, Result},
    home::Options,
};
use surety_proto::api;
use tokio::time::{sleep, timeout};

use super::{
    bucket::SimBucket,
    world::{Host, MINUTE, World, YEAR_MS, simulate, until},
};
use crate::bytes_of;

const WINDOW: Duration = Duration::from_hours(30 * 24);

/// Three hosts that each store every file, under a policy of two copies.
async fn three_copies(seed: u64, files: u64) -> (World, Vec<String>) {
    let world = World::new(seed, WINDOW, Options { backup: Some(true), ..World::quiet() }).await;
    let mut hashes = Vec::new();
    for file in 0..files {
        hashes.push(world.hosts[0].put(&format!("f{file}"), bytes_of(file, 1000)).await);
    }
    for host in &world.hosts {
        until("three copies", MINUTE, async || host.spread().await == [(3, files)]).await;
    }
    (world, hashes)
}

fn copies(hosts: &[Host], hash: &String) -> usize {
    hosts.iter().filter(|host| host.store.blobs().contains(hash)).count()
}

async fn prune(host: &Host) -> Result<api::RemovalResult> {
    host.ops().history.prune(Operator, Default::default(), Arc::default()).await
}

async fn keep_history(owner: &Host, keep: Duration) {
    let request = api::SetPolicyRequest {
        scope: "home".into(),
        keep_history: keep.try_into().ok(),
        ..Default::default()
    };
    owner.ops().policies.set(Operator, request).await.unwrap();
}

#[test]
fn when_all_three_holders_evict_at_once_two_copies_remain() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..12 {
        simulate(async {
            let (world, hashes) = three_copies(seed, 1).await;
            let evict = async |host: &Host| {
                sleep(Duration::from_millis(world.random.below(10 * seed + 1))).await;
                host.evict("home").await.files
            };
            let removed: u64 = join_all(world.hosts.iter().map(evict)).await.into_iter().sum();
            assert_eq!(copies(&world.hosts, &hashes[0]) as u64, 3 - removed);
            outcomes.insert(removed);
        });
    }
    assert_eq!(outcomes, [0, 1].into());
}

#[test]
fn a_copy_that_only_the_ledger_has_backs_no_eviction() {
    simulate(async {
        let (World { hosts: [nas, backup, _], .. }, hashes) = &three_copies(1, 2).await;
        backup.store.remove(&backup.store.path_of_blob(&hashes[1]).unwrap());
        assert_eq!(nas.spread().await, [(3, 2)]);
        let refusal = nas.evict("home").await;
        assert_eq!((refusal.files, refusal.refused_files, &*refusal.refused[0].path), (0, 1, "f1"));
        assert!(refusal.refused[0].reason.contains("backup: the copy is missing"), "{refusal:?}");
        assert_eq!(nas.store.blobs().len(), 2);
        until("the vanished blob is rebuilt", MINUTE, async || backup.store.blobs().len() == 2).await;
    });
}

#[test]
fn a_damaged_blob_whose_deletion_may_still_land_is_fetched_again_only_later() {
    let is_put_off = |seed| {
        simulate(async {
            let (world, hashes) = three_copies(seed, 1).await;
            let mut cloud = Host::new(
                "cloud",
                &Options { backup: Some(true), ..World::roomy("cloud") },
                &world.network,
                &world.random,
            );
            let bucket = SimBucket::new(cloud.store.clone(), Random::from_seed(seed));
            cloud.make_manager_of(bucket.clone());
            cloud.start().await;
            cloud.join(&world.hosts[0]).await;
            until("four copies", MINUTE, async || cloud.spread().await == [(4, 1)]).await;

            bucket.server.lock().loses_answers = true;
            let request = api::EvictRequest { scope: "home".into(), ..Default::default() };
            let _ = cloud.ops().removals.evict(Operator, request, Arc::default()).await;
            bucket.server.lock().loses_answers = false;
            let Some(object) = cloud.store.path_of_blob(&hashes[0]) else { return false };
            cloud.store.rot(&object, 0);
            cloud.scrub().await;
            let _ = cloud.ops().folders.sync(Operator, Default::default(), &Default::default()).await;
            cloud
                .status()
                .await
                .workers
                .iter()
                .any(|worker| worker.error.contains("its copy here is still being removed"))
        })
    };
    // The bucket answers half of all deletions.
    assert!((0..8).any(is_put_off));
}

#[test]
fn a_remover_that_was_suspended_past_its_leases_does_not_delete() {
    simulate(async {
        let (World { hosts: [nas, ..], .. }, hashes) = &three_copies(2, 1).await;
        let clock = nas.clock.clone();
        nas.store.contents().before_setting_aside = Some(Box::new(move || clock.suspend(MINUTE)));
        assert!(nas.evict("home").await.refused[0].reason.contains("its leases ran out"));
        assert_eq!(&nas.store.blobs(), hashes);
        assert_eq!(nas.evict("home").await.files, 1);
    });
}

#[test]
fn a_lease_outlives_its_grantors_restart_and_a_mark_does_not_outlive_its_removers() {
    simulate(async {
        let (world, hashes) = three_copies(3, 1).await;
        let [nas, backup, _] = &world.hosts;
        let fourth = world.add_with("fourth", nas, Options { backup: Some(true), ..World::quiet() }).await;
        until("four copies", MINUTE, async || nas.spread().await == [(4, 1)]).await;
        nas.set_policy(3, 1).await;
        let (network, id) = (world.network.clone(), nas.identity.id());
        let (aside, is_aside) = tokio::sync::oneshot::channel();
        nas.store.contents().before_setting_aside = Some(Box::new(move || {
            network.set_cut_off(id, true);
            aside.send(()).unwrap()
        }));
        tokio::select! { biased; _ = is_aside => { nas.crash().await; } _ = nas.evict("home") => panic!("it was to crash") }
        assert_eq!(nas.store.blobs().len(), 0);

        backup.restart().await;
        fourth.set_policy(1, 1).await;
        assert!(backup.evict("home").await.refused[0].reason.contains("relies on this copy"));
        sleep(MINUTE).await;
        assert_eq!(backup.evict("home").await.files, 1);

        nas.start().await;
        until("the blob is back", MINUTE, async || {
            nas.store.blobs() == hashes
                && nas
                    .locate("f0")
                    .await
                    .unwrap()
                    .copies
                    .iter()
                    .any(|copy| copy.name == "nas" && copy.state() == api::CopyState::Full)
        })
        .await;
    });
}

#[test]
fn prune_waits_for_every_writer_and_heeds_what_they_published() {
    simulate(async {
        let (World { hosts: [nas, backup, laptop], .. }, hashes) = &three_copies(4, 2).await;
        keep_history(nas, 5 * MINUTE).await;
        for file in 0..2 {
            nas.put(&format!("f{file}"), bytes_of(10 + file, 1000)).await;
        }
        sleep(MINUTE).await;
        backup.clock.step(YEAR_MS);
        assert_eq!(prune(backup).await.unwrap().files, 0, "a clock that is ahead clears nothing early");
        sleep(5 * MINUTE).await;

        laptop.set_cut_off(true);
        laptop.put("revived", bytes_of(0, 1000)).await;
        assert!(matches!(prune(nas).await, Err(Error::Unreachable(why)) if why.contains("laptop")));
        laptop.set_cut_off(false);
        let pruned = prune(nas).await.unwrap();
        assert_eq!((pruned.versions, pruned.files), (2, 1));
        assert_eq!(
            hashes.iter().map(|hash| nas.store.blobs().contains(hash)).collect::<Vec<_>>(),
            [true, false]
        );
    });
}

#[test]
fn a_put_of_the_same_bytes_during_a_prune_keeps_them() {
    for seed in 0..10 {
        simulate(async {
            let (world, hashes) = three_copies(seed, 1).await;
            let nas = &world.hosts[0];
            keep_history(nas, MINUTE).await;
            nas.put("f0", bytes_of(7, 1000)).await;
            sleep(2 * MINUTE).await;
            let put = async {
                sleep(Duration::from_millis(seed * 8)).await;
                nas.put("again", bytes_of(0, 1000)).await
            };
            let (pruned, _) = futures::future::join(prune(nas), put).await;
            pruned.unwrap();
            assert!(nas.store.blobs().contains(&hashes[0]), "seed {seed}");
        });
    }
}

#[test]
fn no_run_of_evictions_crashes_and_partitions_leaves_too_few_copies() {
    let mut removed = 0;
    for seed in super::seeds(0..6) {
        removed += simulate(async {
            let (World { hosts, random, .. }, hashes) = &three_copies(seed, 6).await;
            let act = async |host: &Host| {
                for _ in 0..25 {
                    sleep(Duration::from_millis(random.below(300))).await;
                    let evict = host.ops();
                    let request = api::EvictRequest {
                        scope: format!("home/files/f{}", random.below(6)),
                        ..Default::default()
                    };
                    let _ = timeout(
                        Duration::from_millis(random.below(300)),
                        evict.removals.evict(Operator, request, Arc::default()),
                    )
                    .await;
                    drop(evict);
                    match random.below(12) {
                        0 => host.restart().await,
                        1 => {
                            host.set_cut_off(true);
                            sleep(Duration::from_secs(random.below(20))).await;
                            host.set_cut_off(false);
                        }
                        2 => {
                            host.set_policy(3, 1).await;
                            sleep(MINUTE).await;
                            host.set_policy(2, 1).await;
                        }
                        _ => {}
                    }
                }
            };
            let watch = async {
                loop {
                    hashes.iter().for_each(|hash| assert!(copies(hosts, hash) >= 2, "P2, with seed {seed}"));
                    sleep(Duration::from_millis(20)).await;
                }
            };
            tokio::select! { biased; _ = join_all(hosts.iter().map(act)) => {} () = watch => {} }
            sleep(2 * MINUTE).await;
            for (file, hash) in hashes.iter().enumerate() {
                assert_eq!(
                    hosts[0].locate(&format!("f{file}")).await.unwrap().verified as usize,
                    copies(hosts, hash),
                    "seed {seed}"
                );
            }
            hashes.iter().filter(|hash| copies(hosts, hash) == 2).count()
        });
    }
    assert!(removed > 0);
}

#[test]
fn a_seed_gives_the_same_trace_of_fetches_and_removals_twice() {
    let trace = || {
        simulate(async {
            let (world, _) = three_copies(1, 5).await;
            join_all(world.hosts.iter().map(|host| host.evict("home"))).await;
            world.network.trace()
        })
    };
    assert_eq!(trace(), trace());
}
