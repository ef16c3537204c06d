//! Two-way folders under races, partitions and crashes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use surety_node::{Caller::Operator, activity::Meter};
use surety_proto::api;
use tokio::time::sleep;

use super::{
    disk::TOP,
    world::{Host, MINUTE, World, simulate, until},
};
use crate::sha256;

const MONTH: Duration = Duration::from_hours(30 * 24);
const NAMES: [&str; 8] = ["a", "b.txt", "c", "d/a", "d/b.txt", "d/e/a", "a/inner", "d"];

impl Host {
    async fn pin(&self) {
        self.disk.contents().announces_folders = true;
        let pin = api::PinRequest { scope: "home/files".into(), dir: TOP.into(), ..Default::default() };
        self.ops().folders.pin(Operator, pin, &Meter::default()).await.unwrap();
    }

    fn folder(&self) -> BTreeMap<String, String> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
        self.disk.contents().files.iter().map(|(name, file)| (name.clone(), text(&file.bytes))).collect()
    }
}

async fn pinned(seed: u64) -> World {
    let world = World::new(seed, MONTH, World::quiet()).await;
    world.hosts[0].disk.write("notes.md", "first".into());
    for host in &world.hosts {
        host.pin().await;
    }
    world
}

async fn all_show(world: &World, files: &[(&str, &str)]) {
    let files: BTreeMap<_, _> =
        files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())).collect();
    let shows = async || world.hosts.iter().all(|host| host.folder() == files);
    until(&format!("every folder is {files:?}"), 3 * MINUTE, shows).await;
}

#[test]
fn a_save_in_the_instant_before_a_remote_version_lands_survives_with_it() {
    simulate(async {
        let world = pinned(1).await;
        let [nas, _, laptop] = &world.hosts;
        let disk = laptop.disk.clone();
        laptop.disk.contents().before_exchange =
            Some(Box::new(move || disk.write("notes.md", "saved".into())));
        nas.disk.write("notes.md", "remote".into());
        all_show(&world, &[("notes.md", "saved"), ("notes (conflict from nas).md", "remote")]).await;
    });
}

#[test]
fn files_that_were_deleted_while_a_device_was_away_for_months_stay_deleted() {
    simulate(async {
        let world = pinned(2).await;
        let [nas, _, laptop] = &world.hosts;
        nas.disk.write("old/report", "report".into());
        all_show(&world, &[("notes.md", "first"), ("old/report", "report")]).await;
        laptop.crash().await;
        for edit in 0..12 {
            nas.disk.write("notes.md", format!("edit {edit}").into());
            nas.sync().await;
        }
        nas.disk.shift("old", None);
        nas.sync().await;
        world.hosts.iter().for_each(|host| host.clock.suspend(4 * MONTH));
        laptop.disk.write("old/report", "report".into());
        laptop.start().await;
        all_show(&world, &[("notes.md", "edit 11")]).await;
    });
}

#[test]
fn an_edit_beats_a_delete_and_each_way_to_end_a_conflict_ends_it_everywhere() {
    const OTHER: &str = "notes (conflict from nas).md";
    type Ending = (fn(&Host), &'static [(&'static str, &'static str)]);
    let endings: [Ending; 4] = [
        (|host| host.disk.shift(OTHER, None), &[("notes.md", "laptop's second")]),
        (|host| host.disk.shift(OTHER, Some("notes.md")), &[("notes.md", "nas's")]),
        (|host| host.disk.shift("notes.md", None), &[("notes.md", "nas's")]),
        (|host| host.disk.write(OTHER, "kept".into()), &[("notes.md", "laptop's second"), (OTHER, "kept")]),
    ];
    for (end, files) in endings {
        simulate(async {
            let world = pinned(3).await;
            let [nas, backup, laptop] = &world.hosts;
            world.hosts.iter().for_each(|host| host.set_cut_off(true));
            backup.disk.shift("notes.md", None);
            nas.disk.write("notes.md", "nas's".into());
            for text in ["laptop's first", "laptop's second"] {
                laptop.disk.write("notes.md", text.into());
                sleep(MINUTE).await;
            }
            world.hosts.iter().for_each(|host| host.set_cut_off(false));
            all_show(&world, &[("notes.md", "laptop's second"), (OTHER, "nas's")]).await;
            end(backup);
            all_show(&world, files).await;
        });
    }
}

#[test]
fn an_edit_that_a_full_database_could_not_record_is_not_taken_for_an_old_version() {
    simulate(async {
        let world = pinned(1).await;
        let [nas, _, laptop] = &world.hosts;
        // A change that has to wait keeps the pin's writer looking.
        laptop.disk.contents().fills_at = Some(100);
        nas.disk.write("other", vec![b'x'; 200]);
        sleep(MINUTE).await;
        laptop.database.0.lock().is_disk_full = true;
        laptop.disk.write("notes.md", "saved".into());
        sleep(MINUTE).await;
        assert_eq!(laptop.folder()["notes.md"], "saved");
        (laptop.database.0.lock().is_disk_full, laptop.disk.contents().fills_at) = (false, None);
        all_show(&world, &[("notes.md", "saved"), ("other", &"x".repeat(200))]).await;
    });
}

#[test]
fn rot_is_restored_unasked_and_its_bytes_are_kept() {
    simulate(async {
        let world = pinned(4).await;
        let laptop = &world.hosts[2];
        laptop.disk.rot("notes.md", 0);
        laptop.scrub().await;
        all_show(&world, &[("notes.md", "first")]).await;
        let saved: Vec<_> = laptop
            .store
            .contents()
            .files
            .iter()
            .filter(|(name, _)| name.starts_with("corrupt/"))
            .map(|(_, file)| file.bytes.to_vec())
            .collect();
        assert_eq!(saved, [b"girst"]);
        assert_eq!(laptop.locate("notes.md").await.unwrap().sha256, sha256(b"first"));
    });
}

#[test]
fn a_power_cut_at_any_write_of_an_unpin_deletes_nothing_elsewhere_and_spreads_no_rot() {
    let is_cut_short = async |writes| {
        let world = pinned(5).await;
        let [nas, _, laptop] = &world.hosts;
        nas.disk.contents().folders.insert("empty".into());
        nas.sync().await;
        until("the folder is there", MINUTE, async || laptop.disk.contents().folders.contains("empty")).await;
        laptop.disk.rot("notes.md", 0);
        laptop.power.fail_after(writes);
        let unpin = api::UnpinRequest { scope: "home/files".into(), ..Default::default() };
        laptop.spawn(async |ops| _ = ops.folders.unpin(Operator, unpin, Default::default()).await);
        sleep(Duration::from_secs(1)).await;
        let is_cut_short = laptop.power.is_out();
        laptop.restart().await;
        laptop.sync().await;
        nas.sync().await;
        let files = nas.folder();
        assert!(
            files.contains_key("notes.md") && files.values().all(|text| text == "first"),
            "{writes}: {files:?}"
        );
        assert!(nas.disk.contents().folders.contains("empty"), "{writes}");
        is_cut_short
    };
    assert!((0..).take_while(|&writes| simulate(is_cut_short(writes))).count() > 3);
}

#[test]
fn a_save_after_a_power_cut_in_the_making_of_a_conflict_replaces_no_version_that_it_did_not_see() {
    let is_cut_short = async |writes| {
        let world = pinned(6).await;
        let [nas, _, laptop] = &world.hosts;
        nas.set_cut_off(true);
        // The nas edits more often, so its version takes the name.
        let drafts = (0..5).map(|draft| (nas, draft.to_string()));
        for (host, text) in drafts.chain([(nas, "nas's".to_owned()), (laptop, "laptop's".to_owned())]) {
            host.disk.write("notes.md", text.into());
            host.sync().await;
        }
        laptop.power.fail_after(writes);
        nas.set_cut_off(false);
        nas.sync().await;
        let has_both = async || laptop.folder().into_values().eq(["laptop's", "nas's"]);
        until("the conflict shows", MINUTE, async || laptop.power.is_out() || has_both().await).await;
        let is_cut_short = laptop.power.is_out();
        laptop.crash().await;
        let unseen = if laptop.folder()["notes.md"] == "laptop's" { "nas's" } else { "laptop's" };
        laptop.disk.write("notes.md", "saved".into());
        laptop.start().await;
        laptop.sync().await;
        let request = api::SearchRequest { query: "notes".into(), ..Default::default() };
        let listed = laptop.ops().search.search(Operator, request).await.unwrap().hits;
        assert!(listed.iter().any(|hit| hit.sha256 == sha256(unseen.as_bytes())), "{writes}");
        is_cut_short
    };
    assert!((0..).step_by(2).take_while(|&writes| simulate(is_cut_short(writes))).count() > 3);
}

/// The contents that some folder or store has.
fn anywhere(world: &World) -> BTreeSet<String> {
    let disks = world.hosts.iter().flat_map(|host| [&host.disk, &host.store]);
    let whole = disks.flat_map(|disk| {
        let contents = disk.contents();
        let named = contents.files.iter().filter(|(name, _)| !name.contains(".surety-"));
        named.map(|(_, file)| String::from_utf8_lossy(&file.bytes).into_owned()).collect::<Vec<_>>()
    });
    whole.collect()
}

/// A user's act, or a fault. `wanted` is what was saved, and was not since deleted or saved over by a user.
async fn act(world: &World, step: u64, wanted: &mut BTreeSet<String>) {
    let World { hosts, random, .. } = world;
    let host = &hosts[random.below(3) as usize];
    let before = host.folder();
    let any = || {
        let names: Vec<_> = before
            .keys()
            .map(String::as_str)
            .filter(|name| !name.contains(".surety-"))
            .chain(NAMES)
            .collect();
        names[random.below(names.len() as u64) as usize]
    };
    let (name, other) = (any(), any());
    let make_way = |name: &str| {
        let above = name.match_indices('/').map(|(end, _)| &name[..end]);
        above.filter(|folder| before.contains_key(*folder)).for_each(|file| host.disk.shift(file, None));
        if !before.contains_key(name) {
            host.disk.shift(name, None);
        }
    };
    let act = random.below(12);
    println!("{step}: act {act} on {} with {name} and {other}, in {before:?}", host.settings.name);
    match act {
        0..=3 => {
            make_way(name);
            host.disk.write(name, format!("text {step}").into());
            wanted.insert(format!("text {step}"));
        }
        4 => host.disk.shift(name, None),
        5 | 6 if !name.starts_with(other) && !other.starts_with(name) => {
            make_way(other);
            host.disk.shift(other, None);
            host.disk.shift(name, Some(other));
        }
        7 => host.set_cut_off(true),
        8 => host.set_cut_off(false),
        9 => _ = host.crash().await,
        _ if !host.is_running() => host.start().await,
        _ => {}
    }
    let (after, count) = (host.folder(), |folder: &BTreeMap<_, String>, text| {
        folder.values().filter(|&other| other == text).count()
    });
    for text in before.values().filter(|&text| act < 7 && count(&after, text) < count(&before, text)) {
        wanted.remove(text);
    }
}

fn run_at_random(seed: u64) {
    println!("seed {seed}");
    simulate(async {
        let (world, mut wanted, mut published) = (pinned(seed).await, BTreeSet::new(), BTreeSet::new());
        for step in 0..60 {
            act(&world, step, &mut wanted).await;
            let there = anywhere(&world);
            let pause = [0, 3, 110, 140, 700, 6000, 40_000][world.random.below(7) as usize];
            sleep(Duration::from_millis(pause + world.random.below(40))).await;
            for host in world.hosts.iter().filter(|host| host.is_running()) {
                for (file, _) in host.files().await {
                    published.extend(host.locate(&file["files/".len()..]).await.map(|file| file.sha256));
                }
            }
            let lost: Vec<_> = there.difference(&anywhere(&world)).cloned().collect();
            assert!(lost.is_empty(), "seed {seed}: no user took the last copy of {lost:?}");
        }
        let there = anywhere(&world);
        for host in &world.hosts {
            host.set_cut_off(false);
            if !host.is_running() {
                host.start().await;
            }
        }
        sleep(5 * MINUTE).await;

        let folder = world.hosts[0].folder();
        assert!(there.is_subset(&anywhere(&world)), "seed {seed}: a last copy was lost");
        assert!(
            wanted.is_subset(&folder.values().cloned().collect()),
            "seed {seed}: {folder:?} lacks some of {wanted:?}"
        );
        for host in &world.hosts {
            assert_eq!(host.folder(), folder, "seed {seed}");
            let pin = host.status().await.folders.into_iter().find_map(|folder| folder.pin).unwrap();
            assert_eq!((pin.waiting, pin.unpublished), (vec![], vec![]), "seed {seed}");
            for sha256 in &published {
                let request = api::LocateRequest { file: format!("sha:{sha256}"), ..Default::default() };
                host.ops().reports.locate(Operator, request).await.expect("it is live or in history");
            }
        }
    });
}

#[test]
fn through_edits_renames_partitions_and_crashes_folders_end_equal_and_nothing_is_lost() {
    super::seeds(0..12).for_each(run_at_random);
}
