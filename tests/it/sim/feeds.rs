//! Feeds that fork, shrink and lose their authors.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use itertools::Itertools;
use parking_lot::Mutex;
use prost::Message;
use surety_node::Caller::Operator;
use surety_proto::{
    api::{self, Confidence},
    ids::HolderId,
    peer::{Response, response},
};
use tokio::time::sleep;

use super::{
    disk::Fault,
    network::{Call, Port, Tap},
    world::{Host, MINUTE, World, simulate, until},
};
use crate::{bytes_of, sha256};

/// Long enough that no scrub falls within a test.
const WINDOW: Duration = Duration::from_hours(30 * 24);

async fn all_list(hosts: &[&Host], expected: &[(&str, u32)]) {
    let expected: Vec<_> = expected.iter().map(|&(name, copies)| (name.to_owned(), copies)).collect();
    sleep(2 * MINUTE).await;
    for host in hosts {
        assert_eq!(host.files().await, expected, "on {}", host.settings.name);
        host.restart().await;
        assert_eq!(host.files().await, expected, "on {}, after a restart", host.settings.name);
    }
}

async fn scrub_rounds(host: &Host, rounds: usize) {
    for _ in 0..rounds {
        sleep(MINUTE / 60).await;
        host.scrub().await;
    }
}

/// Lets only these hosts talk.
fn connect(all: &[&Host], some: &[&Host]) {
    all.iter().for_each(|host| host.set_cut_off(true));
    some.iter().for_each(|host| host.set_cut_off(false));
}

async fn revoke(owner: &Host, holder: &str) {
    let request = api::RevokeRequest { org: "home".into(), holder: holder.into() };
    owner.ops().members.revoke(Operator, request).await.unwrap();
}

async fn recover(heir: &Host, founder: &Host) {
    let request =
        api::RecoverOrgRequest { org: "home".into(), recovery_key: founder.recovery_key.0.lock().clone() };
    heir.ops().members.recover(Operator, request).await.unwrap();
}

async fn members(host: &Host) -> Vec<api::Member> {
    host.ops().members.list(Operator, api::ListMembersRequest { org: "home".into() }).await.unwrap().members
}

#[test]
fn a_node_that_is_restored_and_edited_offline_is_one_holder_and_loses_no_name_or_edit() {
    // With enough rounds, either branch has retired the batches at which the two part.
    for (lost_rounds, offline_rounds) in [(0, 0), (100, 0), (0, 100), (100, 100)] {
        simulate(async {
            let world = World::new(1, WINDOW, World::quiet()).await;
            let [nas, backup, laptop] = &world.hosts;
            world.fill(2, 100).await;
            let last_month = nas.back_up();
            nas.disk.write("before", bytes_of(7, 100));
            nas.disk.write("f1", bytes_of(8, 100));
            nas.sync().await;
            scrub_rounds(nas, lost_rounds).await;

            nas.restore(last_month).await;
            nas.disk.remove("before");
            nas.disk.write("after", bytes_of(9, 100));
            nas.disk.write("f1", bytes_of(10, 100));
            nas.set_cut_off(true);
            nas.start().await;
            nas.sync().await;
            scrub_rounds(nas, offline_rounds).await;
            nas.set_cut_off(false);
            sleep(MINUTE).await;

            let mut kept = Vec::new();
            for name in ["f1", "f1 (conflict from nas)"] {
                let found = laptop.locate(name).await.unwrap();
                kept.push((found.sha256, found.verified));
            }
            let (lost, own) = ((sha256(&bytes_of(8, 100)), 0), (sha256(&bytes_of(10, 100)), 1));
            assert!(kept.contains(&lost) && kept.contains(&own), "{kept:?}");
            let expected = [
                ("files/after", 1),
                ("files/before", 0),
                ("files/f0", 2),
                ("files/f1", kept[0].1),
                ("files/f1 (conflict from nas)", kept[1].1),
            ];
            all_list(&[nas, backup, laptop], &expected).await;
            let holders = laptop.report().await.holders;
            assert!(holders.len() == 3 && holders.iter().all(|holder| !holder.forked && !holder.cloned));
        });
    }
}

#[test]
fn a_forked_ledger_counts_for_nothing_until_its_holder_has_restated_it() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let all @ [nas, backup, laptop] = world.hosts.each_ref();
        world.fill(2, 100).await;
        let last_month = backup.back_up();
        connect(&all, &[backup, nas]);
        scrub_rounds(backup, 1).await;
        backup.sync().await;

        backup.restore(last_month).await;
        connect(&all, &[backup, laptop]);
        backup.start().await;
        scrub_rounds(backup, 1).await;
        backup.sync().await;

        connect(&all, &[nas, laptop]);
        all_list(&[nas, laptop], &[("files/f0", 1), ("files/f1", 1)]).await;
        assert!(laptop.status().await.peers[0].forked);
        connect(&all, &all);
        all_list(&all, &[("files/f0", 2), ("files/f1", 2)]).await;
    });
}

#[test]
fn a_branch_that_arrived_without_its_checkpoint_is_mended_too() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let all @ [_, backup, laptop] = world.hosts.each_ref();
        world.fill(300, 10).await;
        let last_month = backup.back_up();
        connect(&all, &[]);
        scrub_rounds(backup, 2).await;
        sleep(MINUTE).await;

        // The last batch of each answer is spoilt, and that is the checkpoint.
        world.network.state().weather.altered = 100;
        connect(&all, &[backup, laptop]);
        until("the laptop has two heads", MINUTE, async || laptop.spread().await == [(1, 300)]).await;
        backup.restore(last_month).await;
        world.network.state().weather.altered = 0;
        backup.start().await;
        until("the fork is mended", 5 * MINUTE, async || laptop.spread().await == [(2, 300)]).await;
    });
}

#[test]
fn a_restored_holder_takes_no_rot_in_a_file_of_its_lost_history_for_an_edit() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        world.fill(1, 100).await;
        let last_month = nas.back_up();
        nas.disk.write("f0", b"edited".to_vec());
        sleep(MINUTE).await;
        nas.restore(last_month).await;
        nas.disk.rot("f0", 0);
        nas.disk.contents().is_unplugged = true;
        nas.start().await;
        sleep(MINUTE).await;
        nas.disk.contents().is_unplugged = false;
        nas.sync().await;
        assert_eq!(nas.files().await, [("files/f0".to_owned(), 0)]);
        assert_eq!(nas.locate("f0").await.unwrap().sha256, crate::sha256(b"edited"));
    });
}

#[test]
fn a_restored_node_does_not_vouch_for_a_copy_that_it_had_since_found_damaged() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let all @ [_, backup, _] = world.hosts.each_ref();
        world.fill(2, 100).await;
        let last_month = backup.back_up();
        backup.disk.rot("f0", 0);
        assert_eq!(backup.scrub().await.damaged_files, 1);
        backup.sync().await;

        backup.restore(last_month).await;
        backup.start().await;
        all_list(&all, &[("files/f0", 1), ("files/f1", 2)]).await;
    });
}

#[test]
fn a_checkpoint_renews_no_evidence_and_drops_no_failure_or_withdrawal() {
    simulate(async {
        let world = World::new(1, 60 * MINUTE, World::quiet()).await;
        let all @ [nas, backup, laptop] = world.hosts.each_ref();
        world.fill(3, 100).await;
        laptop.crash().await;
        backup.disk.remove("f2");
        backup.sync().await;
        backup.disk.plan("f0", [Fault::Garbled, Fault::Garbled]);
        assert_eq!(nas.challenge("backup").await, (1, 1, 0));
        backup.crash().await;
        let before = nas.locate("f1").await.unwrap().copies.remove(0);

        scrub_rounds(nas, 200).await;
        laptop.start().await;
        let newcomer = world.add("newcomer", nas).await;
        all_list(&[nas, laptop, &newcomer], &[("files/f0", 1), ("files/f1", 2), ("files/f2", 1)]).await;
        for host in [nas, laptop, &newcomer] {
            assert_eq!(host.locate("f0").await.unwrap().copies[0].confidence(), Confidence::Failed);
            let after = host.locate("f1").await.unwrap().copies.remove(0);
            let seconds = |copy: &api::Copy| copy.challenged_at.unwrap().seconds;
            assert!(seconds(&after).abs_diff(seconds(&before)) <= 1);
        }
        backup.start().await;
        all_list(&all, &[("files/f0", 2), ("files/f1", 2), ("files/f2", 1)]).await;
    });
}

#[test]
fn after_a_revocation_and_the_loss_of_the_owner_all_peers_end_with_the_same_state() {
    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Reached {
        Owner,
        OwnerAndPeer,
        Peer,
    }
    for (reached, heir_has_heard) in
        itertools::iproduct!([Reached::Owner, Reached::OwnerAndPeer, Reached::Peer], [true, false])
    {
        println!(
            "the last batch reached {reached:?}; the heir has heard of the revocation: {heir_has_heard}"
        );
        simulate(async {
            let world = World::new(1, WINDOW, World::quiet()).await;
            let [nas, backup, laptop] = &world.hosts;
            world.fill(1, 100).await;
            let guest = &world.add("guest", nas).await;
            let all = [nas, backup, laptop, guest];
            guest.disk.write("early", bytes_of(7, 100));
            guest.hold("gig").await;
            guest.sync().await;

            let hearers = match reached {
                Reached::Owner => vec![guest, nas],
                Reached::OwnerAndPeer => vec![guest, nas, backup],
                Reached::Peer => vec![guest, backup],
            };
            connect(&all, &hearers);
            guest.disk.write("last", bytes_of(8, 100));
            guest.sync().await;
            guest.crash().await;
            connect(&all, &[]);
            revoke(nas, "guest").await;
            let is_passed_on = heir_has_heard || reached != Reached::Owner;
            connect(&all, &[nas, if heir_has_heard { laptop } else { backup }]);
            if is_passed_on {
                sleep(MINUTE).await;
            }
            nas.crash().await;

            connect(&all, &[]);
            recover(laptop, nas).await;
            revoke(laptop, "nas").await;
            if !heir_has_heard {
                revoke(laptop, "guest").await;
            }
            connect(&all, &all);
            guest.disk.write("too late", bytes_of(9, 100));
            guest.start().await;
            let newcomer = &world.add("newcomer", laptop).await;

            // The revocation that stands names the last batch only if its signer had it.
            let has_last = heir_has_heard && reached != Reached::Peer;
            let expected = [("files/f0", 1), ("gig/early", 0), ("gig/last", 0)];
            all_list(&[backup, laptop, newcomer], &expected[..2 + usize::from(has_last)]).await;
            let roster = members(laptop).await;
            assert_eq!([members(backup).await, members(newcomer).await], [roster.clone(), roster.clone()]);
            let with = |has: fn(&api::Member) -> bool| {
                roster.iter().filter(move |member| has(member)).map(|member| &*member.name)
            };
            assert!(
                with(|member| member.owner).eq(["laptop"])
                    && with(|member| member.revoked).eq(["guest", "nas"])
            );
            assert_eq!(
                (guest.status().await.revoked_from, guest.files().await),
                (vec!["home".to_owned()], vec![])
            );
            assert_eq!(guest.disk.contents().files.len(), 3);
        });
    }
}

#[test]
fn an_owner_that_was_only_away_comes_back_as_a_member() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let all @ [nas, backup, laptop] = world.hosts.each_ref();
        world.fill(1, 100).await;
        nas.crash().await;
        recover(laptop, nas).await;
        nas.start().await;
        until("the old owner hears", MINUTE, async || members(nas).await == members(laptop).await).await;

        let invite = api::InviteRequest { org: "home".into(), ..Default::default() };
        assert!(
            nas.ops()
                .orgs
                .invite(Operator, invite)
                .await
                .unwrap_err()
                .to_string()
                .contains("run this on laptop")
        );
        recover(backup, nas).await;
        world.add("newcomer", backup).await;
        all_list(&all, &[("files/f0", 2)]).await;
    });
}

#[test]
fn saved_pages_that_have_rotted_are_made_anew() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let all @ [nas, ..] = world.hosts.each_ref();
        world.fill(2, 100).await;
        sleep(MINUTE).await;
        nas.crash().await;
        for file in [&nas.database, &nas.registry] {
            let database = file.open().unwrap();
            let tables = database.begin_write().unwrap();
            let pieces = redb::TableDefinition::<(&[u8], u8, u32, u32), &[u8]>::new("pieces");
            let mut pieces = tables.open_table(pieces).unwrap();
            let rows = redb::ReadableTable::iter(&pieces).unwrap().flatten();
            let keys: Vec<_> = rows
                .map(|(key, _)| (key.value().0.to_vec(), key.value().1))
                .filter(|key| key.1 == 1)
                .collect();
            assert_eq!(keys.len(), 1, "the paths of the folder, or those of the org");
            keys.iter()
                .for_each(|(book, part)| _ = pieces.insert((&book[..], *part, 0, 0), &b"rot"[..]).unwrap());
            drop(pieces);
            tables.commit().unwrap();
        }

        nas.start().await;
        assert_eq!(nas.sync().await.published, 0);
        all_list(&all, &[("files/f0", 2), ("files/f1", 2)]).await;
    });
}

#[test]
fn saved_views_count_only_with_the_database_that_they_were_saved_from() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let [nas, backup, laptop] = &world.hosts;
        world.fill(1, 100).await;
        backup.crash().await;
        laptop.crash().await;
        let publish = async |name| {
            nas.disk.write(name, vec![1; 100]);
            nas.sync().await;
            sleep(MINUTE).await;
            (nas.back_up(), nas.registry.bytes())
        };
        let names_with = async |database: &Vec<u8>, registry: &Vec<u8>| {
            nas.restore(database.clone()).await;
            nas.registry.replace(registry.clone());
            nas.start().await;
            nas.files().await.into_iter().map(|(name, _)| name).collect::<Vec<_>>()
        };
        let (early, later) = (publish("f1").await, publish("f2").await);
        assert_ne!(early.1, later.1);
        for registry in [&early.1, &later.1, &Vec::new()] {
            assert_eq!(names_with(&later.0, registry).await, ["files/f0", "files/f1", "files/f2"]);
        }
        nas.disk.contents().files.remove("f2");
        for registry in [&later.1, &early.1] {
            assert_eq!(names_with(&early.0, registry).await, ["files/f0", "files/f1"]);
        }
    });
}

#[test]
fn views_that_cannot_be_saved_stop_no_start_and_no_commit_and_are_saved_later() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let nas = &world.hosts[0];
        let has_failed =
            async || nas.status().await.workers.iter().any(|worker| worker.error.contains("registry.redb"));
        nas.registry.0.lock().is_disk_full = true;
        world.fill(2, 100).await;
        until("the save fails", MINUTE, has_failed).await;
        nas.restart().await;
        nas.disk.write("f2", vec![1; 100]);
        assert_eq!(nas.sync().await.published, 1);
        until("the save fails again", MINUTE, has_failed).await;
        nas.registry.0.lock().is_disk_full = false;
        until("the save succeeds", 2 * MINUTE, async || !has_failed().await).await;
        nas.restart().await;
        all_list(&[nas], &[("files/f0", 2), ("files/f1", 2), ("files/f2", 1)]).await;
    });
}

/// The polls that were answered with news, as the hosts that asked and answered.
#[derive(Default)]
struct Tidings(Mutex<Vec<(HolderId, HolderId)>>);

impl Tap for Tidings {
    fn asked(&self, _: Port, _: HolderId, _: &Bytes) {}

    fn answered(&self, call: Call<'_>) {
        let is_early = call.asked_at.elapsed() < Duration::from_millis(2900);
        if is_early
            && matches!(Response::decode(call.response.clone()).unwrap().kind, Some(response::Kind::News(_)))
        {
            self.0.lock().push((call.from.id, call.to.id));
        }
    }
}

#[test]
fn news_is_passed_on_at_once_only_to_those_who_cannot_hear_its_author() {
    simulate(async {
        let world = World::new(1, WINDOW, World::quiet()).await;
        let [nas, backup, laptop] = &world.hosts;
        sleep(MINUTE).await;
        let tidings = Arc::new(Tidings::default());
        world.network.state().tap = Some(Arc::downgrade(&tidings) as _);
        for copies in 3..8 {
            nas.set_policy(copies, 1).await;
            sleep(Duration::from_millis(700)).await;
        }
        assert_eq!(tidings.0.lock().iter().map(|&(_, teller)| teller).unique().collect_vec(), [nas.port.id]);

        // The laptop cannot hear a newcomer either, and has yet to learn that.
        let newcomer = Host::new("guest", &World::quiet(), &world.network, &world.random);
        let apart = [(newcomer.port.id, laptop.port.id), (laptop.port.id, newcomer.port.id)];
        world.network.state().deaf_to.extend(apart);
        newcomer.start().await;
        newcomer.join(nas).await;
        sleep(Duration::from_millis(500)).await;
        assert!(laptop.report().await.holders.iter().any(|holder| holder.name == "guest"));

        world.network.state().deaf_to.insert((laptop.port.id, nas.port.id));
        sleep(MINUTE).await;
        for copies in 1..6 {
            nas.set_policy(copies, 1).await;
            sleep(Duration::from_millis(700)).await;
            let policy = laptop.ops().policies.get(Operator, Default::default()).await.unwrap();
            assert_eq!(policy.policies[0].min_verified, copies);
        }
        assert!(tidings.0.lock().contains(&(laptop.port.id, backup.port.id)));
    });
}
