//! Held and mirrored folders, with all that real folders contain.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, chown, symlink},
        net::UnixListener,
        process::CommandExt,
    },
    path::Path,
    time::SystemTime,
};

use rustix::fs::{CWD, FileType, Mode, OFlags, mkdirat, mknodat, openat};
use serde_json::json;

use super::rack::*;
use crate::{bytes_of, sha256};

#[test]
fn edits_additions_renames_and_deletions_reach_other_nodes_unasked() {
    let rack = Rack::new();
    let [nas, _backup, laptop] = rack.mirrored(3, 100, &[]);
    write(rack.path("files/f0"), "edited");
    write(rack.path("files/new/deep/file"), "new");
    fs::rename(rack.path("files/f1"), rack.path("files/renamed")).unwrap();
    fs::remove_file(rack.path("files/f2")).unwrap();
    // The counts pass through the same figures once f1 and f2 are withdrawn.
    until("the names follow", || laptop.find("root:files") == ["f0", "new/deep/file", "renamed"]);
    laptop.wait_for(json!({ "1": 2, "2": 1 }));
    assert_eq!(laptop.locate("f0")["sha256"], sha256(b"edited"));
    assert_eq!(laptop.locate("renamed")["verified"], 2);

    // A folder that moves takes its watch along, and its files are not read again.
    let read = nas.metric("surety_indexed_bytes_total");
    fs::rename(rack.path("files/new"), rack.path("files/moved")).unwrap();
    until("the old name goes", || {
        laptop.run(&["where", "home/files/new/deep/file"]).status.code() == Some(10)
    });
    assert_eq!(nas.metric("surety_indexed_bytes_total"), read);
    write(rack.path("files/moved/deep/second"), "second");
    write(rack.path("nightly/f0"), "edited");
    laptop.wait_for(json!({ "1": 2, "2": 2 }));
}

#[test]
fn a_flipped_byte_is_damage_also_after_a_rename_until_the_file_is_touched() {
    let rack = Rack::new();
    let [nas, _backup, laptop] = rack.mirrored(3, 100, BLIND);
    rot(rack.path("files/f0"), 5);
    let (rotten, before) =
        (fs::read(rack.path("files/f0")).unwrap(), fs::metadata(rack.path("files/f0")).unwrap());
    let scrubbed = nas.json_with(3, &["scrub"]);
    assert_eq!([&scrubbed["damaged"][0]["root"], &scrubbed["damaged"][0]["path"]], ["files", "f0"]);

    rot(rack.path("files/f1"), 5);
    fs::rename(rack.path("files/f1"), rack.path("files/renamed")).unwrap();
    assert_eq!(nas.json(&["sync"])["folders"][0]["damaged_files"], 2);
    assert_eq!(laptop.spread(), json!({ "1": 2, "2": 1 }));
    assert_eq!(laptop.locate("f0")["sha256"], sha256(&bytes_of(0, 100)));
    assert_eq!(laptop.locate("renamed")["sha256"], sha256(&bytes_of(1, 100)));
    assert_eq!(fs::read(rack.path("files/f0")).unwrap(), rotten);
    assert_eq!(fs::metadata(rack.path("files/f0")).unwrap().modified().unwrap(), before.modified().unwrap());
    assert!(nas.says(0, &["status"]).contains("`touch` publishes it"));

    File::open(rack.path("files/f0")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    nas.json(&["sync"]);
    assert_eq!(laptop.locate("f0")["sha256"], sha256(&rotten));
}

#[test]
fn a_mirror_that_was_rotten_from_the_start_counts_once_it_is_put_right() {
    let rack = Rack::new();
    let [nas, backup] = rack.org(["nas", "backup"], BLIND);
    nas.hold(&rack.folder("files", 1, 100));
    rot(rack.folder("nightly", 1, 100).join("f0"), 0);
    assert_eq!(backup.json(&["mirror", "home", text(&rack.path("nightly"))])["unmatched"], 1);
    rot(rack.path("nightly/f0"), 0);
    assert_eq!(backup.json(&["sync"])["folders"][0]["damaged_files"], 0);
    assert_eq!(nas.spread(), json!({ "2": 1 }));
}

#[test]
fn a_mirror_counts_files_that_are_named_only_later_and_no_others() {
    let rack = Rack::new();
    let [nas, backup] = rack.org(["nas", "backup"], &[]);
    assert_eq!(backup.json(&["mirror", "home", text(&rack.folder("nightly", 3, 100))])["matched"], 0);
    nas.hold(&rack.folder("files", 2, 100));
    nas.wait_for(json!({ "2": 2 }));
    nas.says(10, &["where", &format!("sha:{}", sha256(&bytes_of(2, 100)))]);
}

/// Makes a file whose path inside `top` has exactly `length` bytes.
fn deep_file(top: &Path, length: usize) -> Vec<u8> {
    let folders = vec!["d".repeat(199); (length - 1) / 200];
    let mut at = openat(CWD, top, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for folder in &folders {
        let _ = mkdirat(&at, folder, Mode::RWXU);
        at = openat(&at, folder, OFlags::DIRECTORY, Mode::empty()).unwrap();
    }
    let name = "n".repeat(length - 200 * folders.len());
    let file = openat(&at, &name, OFlags::CREATE | OFlags::WRONLY, Mode::RUSR).unwrap();
    std::io::Write::write_all(&mut File::from(file), &bytes_of(length as u64, 10)).unwrap();
    [folders, vec![name]].concat().join("/").into_bytes()
}

#[test]
fn any_name_is_indexed_found_by_its_bytes_and_printed_safely() {
    let rack = Rack::new();
    let folder = rack.0.path().join(OsStr::from_bytes(b"-caf\xe9\n"));
    let mut names =
        [&b"\xff\xfe"[..], b"line\nbreak", b"\x1b[2Jescape", b"-rf", "\u{9b}\u{202e}txt".as_bytes()]
            .map(<[u8]>::to_vec)
            .to_vec();
    names.iter().for_each(|name| write(folder.join(OsStr::from_bytes(name)), name));
    names.extend([deep_file(&folder, 4000), deep_file(&folder, 4096)]);
    deep_file(&folder, 4097);
    let nas = rack.capped();
    let laptop = rack.member("laptop", &nas, &[]);
    let held = nas.json(&[OsStr::new("hold"), OsStr::new("home/files"), folder.as_os_str()]);
    assert_eq!([&held["files"], &held["problem_files"]], [7, 1]);
    assert!(held["problems"][0]["reason"].as_str().unwrap().contains("4096 bytes"));
    laptop.wait_for(json!({ "1": 7 }));

    let is_safe = |said: String| {
        !said.chars().any(|c| c != '\n' && (c.is_control() || c == '\u{202e}'))
            && !said.contains("line\nbreak")
    };
    for name in &names {
        let scope = [b"home/files/", &name[..]].concat();
        let arguments = [OsStr::new("where"), OsStr::from_bytes(&scope)];
        assert!(is_safe(laptop.says(0, &arguments)));
        let found = laptop.json(&arguments);
        match str::from_utf8(name) {
            Ok(name) => assert_eq!((found["path"].as_str(), found.get("path_base64")), (Some(name), None)),
            Err(_) => assert_eq!(found["path_base64"], "//4="),
        }
        assert_eq!(
            nas.json(&[OsStr::new("scrub"), folder.join(OsStr::from_bytes(name)).as_os_str()])["files"],
            1
        );
    }
    assert_eq!(laptop.json(&["challenge"])["passed"], 7);
    assert!(
        is_safe(laptop.says(3, &["policy", "check"]))
            && is_safe(laptop.says(3, &["policy", "check", "--json"]))
    );
    assert!(is_safe(nas.says(0, &["status"])));
}

#[test]
fn special_files_loops_and_data_directories_are_passed_over() {
    let rack = Rack::new();
    // Both nodes' data directories are inside the folder that is held.
    let [nas, _laptop] = rack.org(["nas", "laptop"], &[]);
    write(rack.path(".suretyignore"), "*.log\r\n");
    let files = rack.folder("files", 1, 10);
    mknodat(CWD, files.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _socket = UnixListener::bind(files.join("socket")).unwrap();
    symlink("loop", files.join("loop")).unwrap();
    symlink("..", files.join("up")).unwrap();
    symlink(nas.data.join("api_key"), files.join("key")).unwrap();
    write(files.join("lost+found/orphan"), "orphan");
    write(files.join(".zfs/snapshot/f0"), "snapshot");

    let held = nas.hold(rack.0.path());
    assert_eq!([&held["files"], &held["problem_files"]], [2, 4]);
    for secret in ["api_key", "identity.key"] {
        nas.says(10, &["where", &format!("sha:{}", sha256(&fs::read(nas.data.join(secret)).unwrap()))]);
    }
    assert!(nas.says(2, &["hold", "home/keys", text(&nas.data)]).contains("data directory"));

    // A pipe that takes a file's place must not hang the reader that expects the file.
    nas.json(&["sync"]);
    fs::rename(files.join("pipe"), files.join("f0")).unwrap();
    nas.json(&["scrub"]);
    assert_eq!(nas.json(&["sync"])["folders"][0]["files"], 1);
}

#[test]
fn what_may_not_be_read_is_reported_and_is_no_deletion() {
    let rack = Rack::new();
    let files = rack.folder("files", 2, 10);
    write(files.join("private/diary"), "diary");
    let (mut nas, mut command) = (rack.stopped("nas"), surety(BINARY));
    // Root may read anything, so the node runs as nobody, from a place that nobody can reach.
    if rustix::process::geteuid().is_root() {
        fs::set_permissions(rack.0.path(), Permissions::from_mode(0o755)).unwrap();
        assert!(
            std::process::Command::new("cp").arg(BINARY).arg(rack.path("surety")).status().unwrap().success()
        );
        fs::create_dir(&nas.data).unwrap();
        chown(&nas.data, Some(65534), Some(65534)).unwrap();
        command = surety(rack.path("surety"));
        command.uid(65534).gid(65534);
    }
    nas.start_as(command, BLIND);
    nas.json(&["org", "create", "home"]);
    assert_eq!(nas.hold(&files)["files"], 3);

    let set_mode = |mode| {
        ["private", "f0"]
            .map(|name| fs::set_permissions(files.join(name), Permissions::from_mode(mode)).unwrap())
    };
    set_mode(0);
    let synced = nas.json(&["sync", "--accept-deletes"]);
    assert_eq!([&synced["deleted"], &synced["folders"][0]["problem_files"]], [0, 2]);
    let scrubbed = nas.json_with(1, &["scrub"]);
    assert_eq!([&scrubbed["damaged_files"], &scrubbed["unavailable_files"]], [0, 2]);
    assert_eq!(nas.spread(), json!({ "1": 3 }));
    set_mode(0o755);
    assert_eq!(nas.json(&["sync"])["folders"][0]["problem_files"], 0);
}

#[test]
fn an_ignore_file_that_cannot_be_understood_publishes_nothing() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], BLIND);
    let files = rack.folder("files", 2, 10);
    write(files.join(".suretyignore"), b"\xff\xfef\x000\x00");
    assert!(nas.says(1, &["hold", "home/files", text(&files)]).contains("save it as UTF-8"));
    assert_eq!(nas.spread(), json!({}));
    write(files.join(".suretyignore"), "f0\n.suretyignore");
    assert_eq!(nas.hold(&files)["files"], 1);
}

#[test]
fn a_mass_loss_or_a_lost_folder_keeps_its_names_until_that_is_accepted() {
    let rack = Rack::new();
    let [mut nas, _backup, laptop] = rack.mirrored(150, 10, BLIND);
    (0..100).for_each(|file| fs::remove_file(rack.path(&format!("files/f{file}"))).unwrap());
    assert_eq!(nas.json(&["sync"])["deleted"], 0);
    assert_eq!(laptop.spread(), json!({ "1": 100, "2": 50 }));
    nas.stop();
    nas.start(BLIND);
    assert!(nas.says(0, &["sync"]).contains("names are kept (100)"));
    assert_eq!(nas.json(&["sync", "--accept-deletes"])["deleted"], 100);

    fs::remove_dir_all(rack.path("files")).unwrap();
    assert_eq!(nas.json(&["sync"])["folders"][0]["state"], "gone");
    assert_eq!(laptop.spread(), json!({ "1": 50 }));
    nas.json(&["sync", "--accept-deletes"]);
    assert_eq!(laptop.spread(), json!({}));
}

#[test]
fn renaming_most_of_a_root_is_no_mass_loss() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], BLIND);
    rack.folder("files/old", 120, 10);
    nas.hold(&rack.path("files"));
    fs::rename(rack.path("files/old"), rack.path("files/new")).unwrap();
    nas.json(&["sync"]);
    assert_eq!(nas.spread(), json!({ "1": 120 }));
}

#[test]
fn moving_or_taking_over_a_root_publishes_no_deletion_and_no_rot() {
    let rack = Rack::new();
    let [nas, backup, laptop] = rack.mirrored(3, 100, BLIND);
    let moved = rack.folder("moved", 2, 100);
    let mtime = fs::metadata(rack.path("files/f1")).unwrap().modified().unwrap();
    File::open(moved.join("f1")).unwrap().set_modified(mtime).unwrap();
    rot(moved.join("f1"), 0);
    let held = nas.json_with(3, &["hold", "home/files", text(&moved)]);
    assert_eq!([&held["missing_names"], &held["damaged_files"]], [1, 1]);
    laptop.wait_for(json!({ "1": 2, "2": 1 }));
    assert_eq!(laptop.locate("f1")["sha256"], sha256(&bytes_of(1, 100)));

    let nightly = rack.path("nightly");
    assert!(backup.says(1, &["hold", "home/files", text(&nightly)]).contains("--take-over"));
    backup.json(&["hold", "home/files", text(&nightly), "--take-over"]);
    write(moved.join("late"), "the old holder no longer publishes");
    assert_eq!(nas.json(&["sync"])["folders"][0]["role"], "mirror");
    assert_eq!(laptop.spread(), json!({ "1": 2, "2": 1 }));
    assert_eq!(laptop.metric(r#"surety_changed_files_total{org="home",root="files"}"#), 0.0);
}

#[test]
fn two_nodes_that_made_one_root_while_apart_lose_neither_file() {
    let rack = Rack::new();
    let [mut nas, mut backup] = rack.org(["nas", "backup"], BLIND);
    write(rack.path("one/notes.md"), "from nas");
    write(rack.path("two/notes.md"), "from backup");
    backup.stop();
    nas.hold(&rack.path("one"));
    nas.stop();
    backup.start(BLIND);
    backup.hold(&rack.path("two"));
    nas.start(BLIND);
    let names = |node: &Node| {
        node.wait_for(json!({ "1": 2 }));
        let check = node.json_with(3, &["policy", "check"]);
        [0, 1].map(|place| check["violations"][place]["path"].as_str().unwrap().to_owned())
    };
    let [conflict, kept] = names(&nas);
    assert_eq!(names(&backup), [conflict.clone(), kept.clone()]);
    assert!(conflict.starts_with("notes (conflict from ") && kept == "notes.md");
    assert_ne!(nas.locate(&conflict)["sha256"], nas.locate(&kept)["sha256"]);
}

#[test]
fn deletes_are_accepted_only_where_they_are_asked_for_and_a_rename_is_no_change() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], BLIND);
    for root in ["files", "docs"] {
        nas.json(&["hold", &format!("home/{root}"), text(&rack.folder(root, 2, root.len()))]);
    }
    fs::rename(rack.path("files/f0"), rack.path("files/moved")).unwrap();
    nas.json(&["sync"]);
    assert_eq!(nas.metric(r#"surety_changed_files_total{org="home",root="files"}"#), 0.0);
    ["files", "docs"].iter().for_each(|root| fs::remove_dir_all(rack.path(root)).unwrap());
    nas.json(&["sync", "--accept-deletes", "home/files"]);
    assert_eq!((nas.find("root:files").len(), nas.find("root:docs").len()), (0, 2));
}
