//! A `db.redb` that is damaged or gone, and the way back.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Instant,
};

use serde_json::{Value, json};
use surety_proto::removal::LEASE;

use super::{pins::follows, rack::*};
use crate::bytes_of;

const PAGE: usize = 4096;
const BLOB: usize = 1_200_000;

impl Node {
    pub fn database(&self) -> PathBuf {
        self.data.join("db.redb")
    }

    pub fn rebuilding(&self) -> Value {
        let workers = self.json(&["status"])["workers"].take();
        workers
            .as_array()
            .unwrap()
            .iter()
            .find(|worker| worker["name"] == "rebuild")
            .cloned()
            .unwrap_or_default()
    }

    pub fn wait_until_rebuilt(&self) {
        until("it is rebuilt", || self.rebuilding()["activity"] == "done");
    }

    /// The spare is saved a moment after the change.
    pub fn wait_for_spare_of(&self, what: &str) {
        until("the spare has it", || {
            fs::read(self.data.join("db.spare")).unwrap_or_default().escape_ascii().to_string().contains(what)
        });
    }

    fn refuses_to_start(&mut self, flags: &[&str]) {
        let said = self.try_start(flags).unwrap_err();
        self.assert_names_the_way_back(&said);
    }

    pub fn assert_names_the_way_back(&self, said: &str) {
        let way_back = format!("`surety rebuild --data {}`", text(&self.data));
        assert!(said.contains(text(&self.database())) && said.contains(&way_back), "{said}");
        assert!(!said.contains("panicked"), "{said}");
    }
}

#[test]
fn a_database_that_is_lost_or_damaged_anywhere_stops_the_node_with_the_way_back() {
    let rack = Rack::new();
    let [mut nas] = rack.org(["nas"], BLIND);
    nas.hold(&rack.folder("files", 3, 100));
    nas.put("home/notes/a", b"stored");
    assert!(nas.says(1, &["rebuild"]).contains("already running"));
    nas.stop();
    assert!(nas.says(1, &["rebuild"]).contains("passes its checks"));
    let stranger = rack.stopped("stranger");
    assert!(stranger.says(10, &["rebuild"]).contains("no identity.key") && !stranger.data.exists());

    let good = fs::read(nas.database()).unwrap();
    fs::remove_file(nas.database()).unwrap();
    nas.refuses_to_start(BLIND);
    assert!(!nas.database().exists());
    let overwritten = [&bytes_of(0, PAGE), &good[PAGE..]].concat();
    for damaged in [&[][..], &good[..100], &good[..good.len() / 2], &overwritten] {
        write(nas.database(), damaged);
        nas.refuses_to_start(BLIND);
    }

    // A page that is not in use may have anything in it.
    let mut refusals = 0;
    for page in (PAGE..good.len()).step_by(PAGE).filter(|&page| good[page] != 0) {
        let mut damaged = good.clone();
        [2, 9, 70].iter().for_each(|offset| damaged[page + offset] ^= 0x55);
        write(nas.database(), damaged);
        match nas.try_start(BLIND) {
            Ok(()) => assert_eq!(nas.spread(), json!({ "1": 4 })),
            Err(said) => {
                nas.assert_names_the_way_back(&said);
                refusals += 1;
            }
        }
        nas.kill();
    }
    assert!(refusals > 0);

    // Each damaged file is kept, and a node that has no peer loses no blob.
    for (number, damaged) in [(1, &overwritten[..]), (2, &good[..100])] {
        write(nas.database(), damaged);
        let aside = nas.data.join(format!("db.redb.damaged-{number}"));
        assert_eq!(nas.json(&["rebuild"])["moved_to"], text(&aside));
        nas.start(BLIND);
        nas.stop();
        assert_eq!(fs::read(aside).unwrap(), damaged);
    }
    assert_eq!(fs::read(&nas.blobs()[0]).unwrap(), b"stored");
}

#[test]
fn a_registry_that_is_lost_or_damaged_is_made_anew() {
    let rack = Rack::new();
    let [mut nas] = rack.org(["nas"], BLIND);
    nas.hold(&rack.folder("files", 3, 100));
    let is_saved = |nas: &Node| nas.json(&["status"])["registry_bytes"].as_u64() > Some(0);
    until("the views are saved", || is_saved(&nas));
    nas.stop();
    let path = nas.data.join("registry.redb");
    let good = fs::read(&path).unwrap();
    let mut rotten = good.clone();
    rotten.iter_mut().skip(PAGE + 70).step_by(PAGE).for_each(|byte| *byte ^= 0x55);
    for damaged in [None, Some(&[][..]), Some(&good[..100]), Some(&rotten), Some(&bytes_of(0, good.len()))] {
        damaged.map_or_else(|| fs::remove_file(&path).unwrap(), |bytes| write(&path, bytes));
        nas.start(BLIND);
        assert_eq!(nas.spread(), json!({ "1": 3 }));
        nas.kill();
    }
    nas.start(BLIND);
    until("the views are saved again", || is_saved(&nas));
}

/// A blob that was fetched again would be another file.
fn inodes(blobs: &[PathBuf]) -> Vec<u64> {
    blobs.iter().map(|blob| fs::metadata(blob).unwrap().ino()).collect()
}

fn set_aside(blob: &Path) {
    let store = blob.ancestors().nth(2).unwrap();
    let drafts = store.with_file_name(".drafts").join(store.file_name().unwrap());
    fs::rename(blob, drafts.join("blob.aside")).unwrap();
}

/// `lost` has a store, a held folder and a pin, and loses its database while all go on working.
fn lose_and_rebuild(rack: &Rack, (lost, flags): (&mut Node, &[&str]), other: &mut Node) {
    let (held, own_pin, other_pin) = (rack.folder("files", 3, 100), rack.path("own"), rack.path("other"));
    lost.hold(&held);
    lost.put("home/blobs/own", &bytes_of(10, BLOB));
    other.put("home/blobs/other", &bytes_of(11, BLOB));
    until("it stores both", || lost.blobs().len() == 2);
    let (blobs, id) = (lost.blobs(), lost.json(&["status"])["id"].take());
    let token = lost.word(&["token", "create", "script"]);
    ["same", "outdated", "edited", "old/deleted"].iter().for_each(|name| write(own_pin.join(name), name));
    lost.json(&["pin", "home/docs", text(&own_pin)]);
    other.json(&["pin", "home/docs", text(&other_pin)]);
    other.json(&["policy", "set", "home", "--min-verified", "1"]);
    lost.wait_for_spare_of(text(&own_pin));
    lost.json(&["sync"]);
    lost.kill();

    let stored = inodes(&blobs);
    set_aside(&blobs[0]);
    write(lost.database(), b"");
    write(other_pin.join("outdated"), "newer");
    fs::remove_dir_all(other_pin.join("old")).unwrap();
    other.json(&["sync"]);
    write(own_pin.join("edited"), "while it was down");
    fs::remove_file(held.join("f0")).unwrap();
    rot(held.join("f1"), 0);
    other.stop();

    lost.refuses_to_start(flags);
    assert_eq!(lost.json(&["rebuild"])["orgs"], json!(["home"]));
    lost.start(flags);
    assert_eq!(lost.json(&["status"])["id"], id);
    until("it has read its store", || lost.rebuilding()["activity"] == "asks the other members");
    lost.kill();
    let started_at = Instant::now();
    lost.start(flags);
    other.start(&[]);
    lost.wait_until_rebuilt();

    [&*lost, other, lost].iter().for_each(|node| _ = node.json(&["sync"]));
    let refusal = lost.run(&["evict", "home/blobs/other"]);
    if started_at.elapsed() < LEASE {
        assert_eq!(refusal.status.code(), Some(4), "it may have promised to keep that");
        assert_eq!(inodes(&blobs), stored);
    }
    assert!(lost.metric("surety_fetched_bytes_total") < BLOB as f64);
    until("the stored copies count", || {
        let copies = other.json(&["where", "home/blobs/own"])["copies"].take();
        copies.as_array().unwrap().iter().any(|copy| copy["holder"] == id && copy["confidence"] == "verified")
    });

    until("the edit arrives", || fs::read(other_pin.join("edited")).unwrap() == b"while it was down");
    follows(&own_pin, &other_pin);
    let mut names = other.find("root:docs");
    names.sort();
    assert_eq!(names, ["edited", "outdated", "same"]);
    assert_eq!(fs::read(own_pin.join("outdated")).unwrap(), b"newer");
    assert!(!own_pin.join("old").exists());
    for file in ["docs/same", "files/f0", "files/f1", "files/f2"] {
        let versions = other.json(&["history", &format!("home/{file}")])["versions"].take();
        assert_eq!(versions.as_array().unwrap().len(), 1, "{file}: {versions}");
    }
    until("the held files count as they are", || {
        ["f0", "f1", "f2"].map(|file| other.locate(file)["verified"].take()) == [0, 0, 1]
    });
    let status = lost.command(&["status"]).env("SURETY_TOKEN", token).output().unwrap();
    assert_eq!(status.status.code(), Some(12));
}

#[test]
fn a_member_that_lost_its_database_comes_back_as_itself_with_its_store_and_folders() {
    let rack = Rack::new();
    let [mut nas] = rack.org(["nas"], &[]);
    let flags = ["--backup", "--only", "home/blobs", "--join", &nas.invite()];
    let mut keeper = rack.node("keeper", &flags);
    lose_and_rebuild(&rack, (&mut keeper, &flags), &mut nas);
    assert_eq!(nas.json(&["org", "list"])["orgs"][0]["members"], 2);
}

#[test]
fn an_owner_that_lost_its_database_comes_back_as_the_owner_and_founds_no_second_org() {
    let (rack, flags) = (Rack::new(), ["--backup", "--only", "home/blobs", "--create-org", "home"]);
    let mut nas = rack.node("nas", &flags);
    let mut laptop = rack.member("laptop", &nas, &[]);
    lose_and_rebuild(&rack, (&mut nas, &flags), &mut laptop);
    assert_eq!(nas.json(&["status"])["orgs"], json!(["home"]));
    assert_eq!(rack.member("new", &nas, &[]).find("root:docs").len(), 3);
}

#[test]
fn without_its_spare_too_a_node_founds_no_second_org_and_comes_back_by_a_ticket() {
    let (rack, founding) = (Rack::new(), ["--create-org", "home"]);
    let mut nas = rack.node("nas", &founding);
    let laptop = rack.member("laptop", &nas, &[]);
    nas.put("home/files/a", b"stored");
    nas.json(&["sync"]);
    nas.wait_for_spare_of("home");
    nas.stop();
    let key = nas.recovery_key();
    fs::remove_file(nas.database()).unwrap();
    rot(nas.data.join("db.spare"), 50);
    assert!(nas.says(0, &["rebuild"]).contains("`surety join`"));
    nas.start(&founding);
    assert_eq!(nas.json(&["status"])["orgs"], json!([]));
    assert!(nas.log().contains("`surety join` it"));

    laptop.json(&["org", "recover", "home", text(&key)]);
    nas.json(&["join", &laptop.invite()]);
    nas.wait_for(json!({ "1": 1 }));
    until("it reads its blob", || nas.run(&["get", "home/files/a"]).stdout == b"stored");
}
