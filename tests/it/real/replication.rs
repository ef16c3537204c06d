//! The rack keeps files at policy by itself.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use serde_json::json;

use super::rack::*;
use crate::{bytes_of, sha256};

const MIB: usize = 1 << 20;
const FETCHED: &str = "surety_fetched_bytes_total";

#[test]
fn five_nodes_at_two_sites_reach_policy_with_little_surplus_and_return_to_it_after_a_wipe() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &["--site", "home"]);
    nas.json(&["policy", "set", "home", "--min-verified", "3", "--min-sites", "2"]);
    let sites = [("a", "home"), ("b", "home"), ("c", "garage"), ("d", "garage")];
    let mut others =
        sites.map(|(name, site)| rack.member(name, &nas, &["--site", site, "--replicate", "1GB"]));
    // A holder that has not heard every offer takes more than its share.
    others.iter().for_each(|node| _ = node.json(&["sync"]));
    nas.hold(&rack.folder("files", 400, 3000));
    nas.wait_for_policy();
    others.iter().for_each(|node| _ = node.json(&["sync"]));
    let surplus = others.iter().map(|node| node.blobs().len()).sum::<usize>() - 2 * 400;
    assert!(surplus < 40, "{surplus}");
    for blob in others.iter().flat_map(Node::blobs) {
        assert!(blob.ends_with(sha256(&fs::read(&blob).unwrap())));
    }

    others[2].kill();
    fs::remove_dir_all(&others[2].data).unwrap();
    assert!(nas.json(&["copies", "--without", "c"])["under_policy_files"].as_u64() > Some(50));
    nas.json(&["policy", "set", "home", "--replace-after", "2s"]);
    until("its copies are replaced", || nas.json(&["copies", "--without", "c"])["under_policy_files"] == 0);
}

#[test]
fn a_flipped_byte_in_a_large_stored_blob_is_repaired_by_moving_one_chunk() {
    let rack = Rack::new();
    let [nas, keeper] = rack.org(["nas", "keeper"], ROOMY);
    let (folder, bytes) = (rack.path("files"), bytes_of(1, 256 * MIB));
    write(folder.join("large"), &bytes);
    nas.hold(&folder);
    keeper.wait_for(json!({ "2": 1 }));
    let (before, blob) = (keeper.metric(FETCHED), &keeper.blobs()[0]);
    rot(blob, 100 * MIB as u64);
    keeper.says(3, &["scrub"]);
    keeper.wait_for(json!({ "2": 1 }));
    assert_eq!(keeper.metric(FETCHED) - before, MIB as f64);
    assert!(fs::read(blob).unwrap() == bytes);
    let saved = fs::read_dir(keeper.data.join("corrupt"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len());
    assert_eq!(saved.max(), Some(bytes.len() as u64));
}

#[test]
fn a_transfer_that_is_killed_half_way_resumes() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &[]);
    let bytes = bytes_of(1, 40 * MIB);
    nas.put("home/files/large", &bytes);
    let mut keeper = rack.member("keeper", &nas, &["--replicate", "1GB", "--transfer-rate", "4MiB"]);
    let drafts = keeper.data.join("blobs/.drafts");
    let written = || {
        walkdir::WalkDir::new(&drafts)
            .into_iter()
            .flatten()
            .filter_map(|file| file.path().metadata().ok())
            .map(|file| file.len())
            .max()
            .unwrap_or(0)
    };
    until("half of it is written", || written() >= 20 * MIB as u64);
    keeper.kill();
    let (kept, found) = (written(), nas.locate("large"));
    assert_eq!((&found["verified"], &found["copies"][0]["state"]), (&json!(1), &json!("partial")));

    keeper.start(ROOMY);
    keeper.wait_for(json!({ "2": 1 }));
    assert!(keeper.metric(FETCHED) <= (41 * MIB as u64 - kept) as f64);
    assert!(fs::read(&keeper.blobs()[0]).unwrap() == bytes);
}

#[test]
fn a_backup_takes_all_in_its_scopes_and_rebuilds_what_vanishes() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &[]);
    nas.json(&["policy", "set", "home", "--min-verified", "1"]);
    for name in ["photos/raw/a", "photos/raw/tmp/b", "photos/c", "music/d"] {
        nas.put(&format!("home/{name}"), name.as_bytes());
    }
    let disk = rack.path("disk");
    let flags = [
        "--backup",
        "--store",
        text(&disk),
        "--only",
        "home/photos/raw",
        "home/music",
        "home/muisc",
        "--except",
        "home/photos/raw/tmp",
    ];
    let backup = rack.member("backup", &nas, &flags);
    backup.json(&["sync"]);
    let stored = || {
        let mut all: Vec<_> = blobs_in(&disk).iter().flat_map(fs::read_to_string).collect();
        all.sort();
        all
    };
    assert_eq!(stored(), ["music/d", "photos/raw/a"]);
    assert!(backup.says(0, &["status"]).contains("the scope home/muisc in its settings names nothing"));

    fs::remove_file(&blobs_in(&disk)[0]).unwrap();
    write(&blobs_in(&disk)[0], "scribbled on");
    backup.json(&["sync"]);
    let blob = &blobs_in(&disk)[0];
    fs::remove_file(blob).and_then(|()| fs::create_dir(blob)).unwrap();
    backup.json(&["sync"]);
    assert_eq!(stored(), ["music/d", "photos/raw/a"]);

    let forecast = nas.json(&["policy", "set", "home", "--min-verified", "2", "--dry-run"]);
    assert_eq!((&forecast["under_policy_files"], &forecast["unplaced_files"]), (&json!(2), &json!(2)));
    assert_eq!(nas.json(&["copies"])["under_policy_files"], 0);
    let _roomy = rack.member("roomy", &nas, ROOMY);
    until("the offer arrives", || {
        nas.json(&["policy", "set", "home", "--min-verified", "2", "--dry-run"])["moves"][0]["bytes"] == 24
    });
}

#[test]
fn a_store_is_one_nodes_is_never_indexed_and_survives_a_move_of_the_data_directory() {
    let rack = Rack::new();
    let tank = rack.folder("tank", 1, 100);
    let [nas] = rack.org(["nas"], &["--store", text(&tank.join("surety"))]);
    nas.put("home/drop/a", b"stored");
    assert_eq!(nas.hold(&tank)["files"], 1);
    assert!(
        rack.stopped("other")
            .says(2, &["node", "--store", text(&tank.join("surety"))])
            .contains("is another node's")
    );

    let mut keeper = rack.member("keeper", &nas, ROOMY);
    keeper.wait_for(json!({ "2": 2 }));
    keeper.stop();
    let (old, new) = (keeper.data.clone(), rack.path("moved"));
    fs::rename(&old, &new).unwrap();
    keeper.data = new;
    keeper.start(&[]);
    until("it has read its store anew", || keeper.json(&["scrub"])["files"] == 2);
    assert!(!Path::exists(&old));
}

#[test]
fn a_store_leaves_its_reserve_free() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &[]);
    nas.put("home/files/a", b"bytes");
    let full = rack.member("full", &nas, &["--backup", "--reserve", "1000 PB"]);
    full.json(&["sync"]);
    assert!(nas.says(3, &["policy", "check"]).contains("full has no room for it"));
    assert!(full.says(1, &["put", "/dev/null", "home/files/b"]).contains("no room"));
    assert_eq!((full.get("home/files/a"), full.blobs().len()), (b"bytes".to_vec(), 0));
}

#[test]
fn a_lack_of_sites_alone_makes_a_holder_at_another_fetch() {
    let rack = Rack::new();
    let [nas, _backup, _laptop] = rack.mirrored(3, 1000, &[]);
    nas.json(&["policy", "set", "home", "--min-sites", "2"]);
    assert!(nas.says(3, &["policy", "check"]).contains("1 more site"));
    let far = rack.member("far", &nas, &["--site", "garage", "--replicate", "1GB"]);
    nas.wait_for_policy();
    assert_eq!(far.blobs().len(), 3);
}

#[test]
fn two_copies_that_rot_in_different_chunks_are_rebuilt_from_each_other() {
    let rack = Rack::new();
    let (nodes, bytes) = (rack.org(["a", "b"], ROOMY), bytes_of(1, 3 * MIB));
    nodes[0].put("home/files/large", &bytes);
    nodes[1].wait_for(json!({ "2": 1 }));
    // The first walk of a new store must be over, or it could find the rot before the scrub does.
    nodes.iter().for_each(|node| _ = node.json(&["sync"]));
    let blobs = nodes.each_ref().map(|node| node.blobs().remove(0));
    rot(&blobs[0], 5);
    rot(&blobs[1], 2 * MIB as u64);
    nodes[0].says(3, &["scrub"]);
    nodes[1].run(&["scrub"]);
    until("both are whole", || blobs.iter().all(|blob| fs::read(blob).is_ok_and(|found| found == bytes)));
    nodes[0].wait_for(json!({ "2": 1 }));
}

#[test]
fn a_put_that_waits_says_at_once_that_the_file_is_stored() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &[]);
    write(rack.path("report"), "words");
    let mut put = nas.command(&["put", text(&rack.path("report")), "home/papers/", "--wait"]);
    let mut put = put.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let said = BufReader::new(put.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.starts_with("Stored.") && nas.get("home/papers/report") == b"words", "{said}");
    nas.json(&["policy", "set", "home", "--min-verified", "1"]);
    assert!(put.wait().unwrap().success());
}
