//! The main job: counts that every node agrees on, and that drop when they should.

use std::{
    fs,
    os::unix::fs::symlink,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::json;

use super::rack::*;
use crate::{bytes_of, sha256};

#[test]
fn a_node_that_holds_nothing_knows_each_files_hash_and_copies() {
    let rack = Rack::new();
    let sizes = [0, 1, 4096, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 5 << 20];
    for (size, folder) in sizes.iter().flat_map(|size| [(size, "files"), (size, "nightly/deeper")]) {
        write(rack.path(folder).join(format!("a/{size}")), bytes_of(1, *size));
    }
    write(rack.path("nightly/stray"), "not in any root");
    let [nas, backup, laptop] = rack.org(["nas", "backup", "laptop"], &[]);
    nas.hold(&rack.path("files"));
    laptop.wait_for(json!({ "1": 7 }));
    let mirrored = backup.json(&["mirror", "home", text(&rack.path("nightly"))]);
    assert_eq!((&mirrored["matched"], &mirrored["unmatched"]), (&json!(7), &json!(1)));
    laptop.wait_for(json!({ "2": 7 }));
    for size in sizes {
        let found = laptop.locate(&format!("a/{size}"));
        assert_eq!((&found["sha256"], &found["size"]), (&json!(sha256(&bytes_of(1, size))), &json!(size)));
    }
    assert_eq!(laptop.json(&["challenge", "--all-chunks"])["passed"], 14);
    assert_eq!(laptop.locate("a/1")["copies"][0]["challenged_by"], "laptop");
    assert_eq!(nas.json(&["scrub"])["bytes"], sizes.iter().sum::<usize>());
}

#[test]
fn a_flipped_byte_fails_a_challenge_and_the_count_drops_on_every_node() {
    let rack = Rack::new();
    let nodes = rack.mirrored(3, 2_500_000, BLIND);
    let [_, backup, laptop] = &nodes;
    rot(rack.path("nightly/f1"), 2_400_000);

    let result = laptop.json_with(3, &["challenge", "--holder", "backup", "--all-chunks"]);
    assert_eq!([&result["passed"], &result["failed"], &result["unanswered"]], [2, 1, 0]);
    assert_eq!(result["failures"][0]["chunk"], 2);
    for node in &nodes {
        node.wait_for(json!({ "1": 1, "2": 2 }));
        assert_eq!(node.locate("f1")["copies"][0]["confidence"], "failed");
    }
    until("the holder owns up", || laptop.metric(r#"surety_damaged_files{org="home",root="files"}"#) == 1.0);
    assert_eq!(laptop.metric(r#"surety_challenges_total{result="failed"}"#), 1.0);
    assert_eq!(laptop.json_with(3, &["policy", "check"])["violations"][0]["path"], "f1");

    // What `rsync --checksum` does: right bytes, under the same size and mtime.
    rot(rack.path("nightly/f1"), 2_400_000);
    backup.json(&["sync"]);
    nodes.iter().for_each(|node| node.wait_for(json!({ "2": 3 })));
}

#[test]
fn a_copy_deleted_behind_its_holders_back_fails_and_an_edited_one_does_not() {
    let rack = Rack::new();
    let [_nas, _backup, laptop] = rack.mirrored(2, 100, BLIND);
    write(rack.path("nightly/f0"), "edited");
    assert_eq!(laptop.json(&["challenge", "home/files/f0", "--holder", "backup"])["unanswered"], 1);
    fs::remove_file(rack.path("nightly/f1")).unwrap();
    assert_eq!(laptop.json_with(3, &["challenge", "home/files/f1", "--holder", "backup"])["failed"], 1);
    laptop.wait_for(json!({ "1": 2 }));
}

#[test]
fn a_node_that_is_stopped_killed_or_frozen_shows_as_unreachable_and_goes_stale() {
    for signal in [Signal::TERM, Signal::KILL, Signal::STOP] {
        let rack = Rack::new();
        let [nas, backup, laptop] = rack.mirrored(2, 100, &[]);
        until("the peers are in touch", || laptop.reaches(&backup));
        backup.signal(signal);
        let stopped_at = Instant::now();
        // Only a question that was put after the limit can show that it was missed.
        until("it shows as unreachable", || {
            let is_late = stopped_at.elapsed() > Duration::from_secs(10);
            let is_reached = laptop.reaches(&backup);
            assert!(!(is_late && is_reached));
            !is_reached
        });
        let copy = &laptop.locate("f0")["copies"][0];
        assert_eq!((&copy["reachable"], &copy["confidence"]), (&json!(false), &json!("verified")));

        nas.json(&["policy", "set", "home", "--window", "3s"]);
        // The count alone cannot tell, since the older evidence of nas may run out first.
        until("its copy goes stale", || laptop.locate("f0")["copies"][0]["confidence"] == "stale");
        laptop.wait_for(json!({ "1": 2 }));
        assert!(laptop.says(0, &["where", "home/files/f0"]).contains("unverified since"));
    }
}

#[test]
fn holders_that_reach_the_same_bytes_count_once() {
    let rack = Rack::new();
    let files = rack.folder("files", 3, 100);
    write(files.join("duplicate"), bytes_of(0, 100));
    symlink(&files, rack.path("link")).unwrap();
    fs::create_dir(rack.path("hard")).unwrap();
    for name in ["f0", "f1", "f2", "duplicate"] {
        fs::hard_link(files.join(name), rack.path("hard").join(name)).unwrap();
    }
    let [nas, same, linked, hard] = rack.org(["nas", "same", "linked", "hard"], &[]);
    nas.hold(&files);
    same.json(&["hold", "home/again", text(&files)]);
    linked.json(&["mirror", "home", text(&rack.path("link"))]);
    hard.json(&["mirror", "home", text(&rack.path("hard"))]);
    nas.json(&["sync"]);

    assert_eq!(nas.spread(), json!({ "1": 8 }));
    assert_eq!(nas.locate("f0")["copies"].as_array().unwrap().len(), 4);
    assert_eq!(nas.json(&["copies", "--without", "hard"])["files_by_copies"], json!({ "0": 8 }));
    assert!(nas.says(0, &["holders"]).contains("shares a file system"));
}

#[test]
fn sites_the_strictest_policy_and_what_if_are_all_counted() {
    let rack = Rack::new();
    let [nas, mut backup, _laptop] = rack.mirrored(2, 100, &[]);
    nas.json(&["hold", "home/precious", text(&rack.folder("precious", 1, 100))]);
    assert_eq!(nas.json(&["policy", "check"])["total"], 0);

    // Both holders are at the site "default". f0 is in both roots, so it needs two sites in each.
    nas.json(&["policy", "set", "home/precious", "--min-sites", "2"]);
    let check = nas.json_with(3, &["policy", "check"]);
    assert_eq!(check["total"], 2);
    assert_eq!([&check["violations"][0]["root"], &check["violations"][0]["path"]], ["files", "f0"]);
    assert_eq!([&check["violations"][0]["sites"], &check["violations"][0]["min_sites"]], [1, 2]);
    assert_eq!(nas.json(&["policy", "check", "home/files/f1"])["total"], 0);

    backup.stop();
    backup.start(&["--site", "garage"]);
    until("the new site is known", || nas.run(&["policy", "check"]).status.success());
    let without = nas.json(&["copies", "home/files", "--without", "site:garage"]);
    assert_eq!([&without["under_policy_files"], &without["single_holder_bytes"]], [2, 200]);
    assert_eq!(nas.json(&["copies", "--without", "backup", "--without", "nas"])["unverified_bytes"], 300);
    nas.says(10, &["copies", "--without", "site:garag"]);
    assert!(nas.says(10, &["copies", "--without", "garage"]).contains("write site:garage"));
}

#[test]
fn a_scrub_that_cannot_keep_up_shows_in_status_and_in_a_metric() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &["--scrub-rate", "1kB"]);
    nas.hold(&rack.folder("files", 2, 2_000_000));
    assert_eq!(nas.metric("surety_scrub_behind"), 0.0);
    nas.json(&["policy", "set", "home", "--window", "1h"]);
    until("the metric rises", || nas.metric("surety_scrub_behind") == 1.0);
    assert!(nas.says(0, &["status"]).contains("the scrub is falling behind"));
    assert_eq!(nas.spread(), json!({ "1": 2 }));
}
