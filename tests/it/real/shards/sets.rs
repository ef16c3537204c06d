//! Sets from end to end: cut, spread, served, locked and removed.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{TENSOR, model};
use crate::{bytes_of, real::rack::*, sha256};

/// Spreads a file over three nodes that each have room for only a part, and exports it on a fourth.
fn spread_and_export(source: &str, room: &str) -> (Value, String) {
    let rack = Rack::new();
    let [mut adder, fourth] = rack.org(["adder", "fourth"], &[]);
    let holders = ["one", "two", "three"].map(|name| rack.member(name, &adder, &["--replicate", room]));
    let set = adder.json(&["shards", "add", "home", source, "--name", "model"]);
    until("each shard has a second copy", || fourth.set()["verified"].as_u64() >= Some(2));
    adder.stop();
    assert!(holders.iter().all(|holder| holder.held().len() < set["shards"].as_array().unwrap().len()));
    (set, sha256(&fourth.export(&rack.path("out"))))
}

#[test]
fn a_model_and_a_plain_file_come_back_whole_from_holders_that_each_have_a_part() {
    let rack = Rack::new();
    for (name, file, format) in
        [("model", model(&Vec::from_iter(1..60)), "safetensors"), ("plain", bytes_of(1, 18_000_001), "plain")]
    {
        write(rack.path(name), &file);
        let (set, exported) = spread_and_export(text(&rack.path(name)), "13MB");
        assert_eq!(
            (&set["format"], &set["sha256"], exported),
            (&json!(format), &json!(sha256(&file)), sha256(&file))
        );
        let last = set["shards"].as_array().unwrap().last().unwrap();
        assert_eq!(
            last["blake3"],
            blake3::hash(&file[last["offset"].as_u64().unwrap() as usize..]).to_string()
        );
    }
}

#[test]
#[ignore = "needs huggingface.co"]
fn a_model_from_the_hub_comes_back_with_the_hubs_sha256() {
    let (set, exported) =
        spread_and_export("hf:sentence-transformers/all-MiniLM-L6-v2/model.safetensors", "75MB");
    let head = Command::new("curl").args(["-sI", set["origin"].as_str().unwrap()]).output().unwrap();
    assert!(String::from_utf8(head.stdout).unwrap().contains(&format!("etag: \"{exported}\"")));
}

#[test]
#[ignore = "needs the Python packages of tests/clients"]
fn a_gguf_file_of_either_byte_order_is_cut_where_llama_cpp_says_that_tensors_begin() {
    for order in ["LITTLE", "BIG"] {
        let (rack, script) =
            (Rack::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/write_gguf.py"));
        let written =
            Command::new("python3").args([script, text(&rack.path("m.gguf")), order]).output().unwrap();
        assert!(written.status.success(), "{}", String::from_utf8_lossy(&written.stderr));
        let starts: Vec<Value> =
            serde_json::from_slice(written.stdout.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap())
                .unwrap();
        let (set, exported) = spread_and_export(text(&rack.path("m.gguf")), "18MB");
        assert_eq!(exported, sha256(&fs::read(rack.path("m.gguf")).unwrap()));
        assert!(set["shards"].as_array().unwrap()[1..].iter().all(|shard| starts.contains(&shard["offset"])));
        assert_eq!((&set["shards"][1]["offset"], &set["shards"][2]["layers"]), (&starts[0], &json!([0, 1])));
    }
}

#[test]
fn a_locked_shard_stays_and_a_removed_one_stays_away_until_it_is_asked_for() {
    let (rack, file) = (Rack::new(), model(&[1, 2, 3]));
    let [nas] = rack.org(["nas"], &[]);
    let server = rack.member("server", &nas, &["--backup"]);
    write(rack.path("file"), &file);
    nas.add_set(text(&rack.path("file")));
    until("it has all", || server.held().len() == 5);
    let paths = server.says(0, &["shards", "paths", "home/model", "--layers", "1"]);
    let stored: Vec<_> = paths.lines().map(|path| fs::read(path).unwrap()).collect();
    assert!(stored == [&file[..file.len() - 4 * TENSOR], &bytes_of(2, TENSOR)]);

    let remove = ["shards", "remove", "home/model", "--shards", "3-4"];
    assert!(server.says(4, &remove).contains("1 verified copy would be left"));
    nas.json(&["policy", "set", "home", "--min-verified", "1"]);
    server.json(&["shards", "lock", "home/model", "--shards", "3"]);
    let refusal = server.says(4, &remove);
    assert!(
        refusal.contains("it is locked") && !refusal.contains("would be left") && !refusal.contains("policy"),
        "{refusal}"
    );
    assert!(server.says(4, &["evict", "home"]).contains("it is locked"));
    assert!(!server.says(0, &["shards", "unlock", "home/model"]).contains("Unlocked 0 shards"));
    assert!(server.says(0, &["shards", "unlock", "home/model"]).contains("Unlocked 0 shards"));
    server.json(&remove);

    // Another holder must step in, although this one is a backup.
    nas.json(&["policy", "set", "home", "--min-verified", "2"]);
    let spare = rack.member("spare", &nas, ROOMY);
    until("the spare has them", || spare.held() == [3, 4]);
    server.json(&["sync"]);
    assert_eq!(server.held(), [0, 1, 2]);
    server.json(&["shards", "fetch", "home/model", "--shards", "4"]);
    assert_eq!(server.held(), [0, 1, 2, 4]);

    nas.json(&["forget", "home/.shards/model", "--yes"]);
    until("the set is gone", || server.says(0, &["shards", "list"]).contains("no sets"));
}

#[test]
fn a_malformed_file_or_a_wrong_name_is_refused_with_its_cause() {
    let (rack, good) = (Rack::new(), model(&[1]));
    let nas = rack.capped();
    let gguf = |tensors: u64, rest: &[u8]| {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &[1, 0, 0, 0, 0, 0, 0, 0], rest].concat()
    };
    for (name, file, said) in [
        ("cut.safetensors", good[..good.len() - 1].to_vec(), "is for a file of"),
        ("pointer.safetensors", b"version https://git-lfs".to_vec(), "more than 16 MiB"),
        ("page.gguf", b"<html>".to_vec(), "does not begin as a GGUF"),
        ("many", gguf(u64::MAX, b""), "at most 1000000"),
        ("long", gguf(1, &[0xff; 8]), "more than 128 MiB"),
        ("short", gguf(1, &[9, 0]), "in the middle of its header"),
        ("empty", Vec::new(), "it is empty"),
    ] {
        write(rack.path(name), file);
        assert!(nas.says(2, &["shards", "add", "home", text(&rack.path(name))]).contains(said), "{name}");
    }
    assert!(nas.says(2, &["shards", "add", "home", "hf:model.gguf"]).contains("hf:OWNER/REPO/FILE"));
    assert!(nas.says(10, &["shards", "fetch", "home/none"]).contains("no set"));
    assert!(nas.says(2, &["put", text(&rack.path("short")), "home/.shards/x"]).contains("kept for"));
    assert!(nas.blobs().is_empty());
}

#[test]
fn adding_again_keeps_pins_locks_and_other_sets_and_stages_only_what_was_fetched() {
    let rack = Rack::new();
    let [nas, server] = rack.org(["nas", "server"], &[]);
    nas.json(&["policy", "set", "home", "--min-verified", "1"]);
    let [old, new] = ["old", "new"].map(|name| rack.path(name));
    write(&old, model(&[1, 2, 3]));
    write(&new, model(&[4, 5, 6]));
    nas.add_set(text(&old));
    nas.json(&["shards", "add", "home", text(&old), "--name", "twin", "--shard-size", "400kB"]);
    server.json(&["shards", "lock", "home/model", "--layers", "0,2"]);
    server.json(&["shards", "unlock", "home/model", "--layers", "2"]);
    server.export(&rack.path("out"));

    nas.json(&["shards", "pin", "home/model", "nas"]);
    assert!(nas.says(1, &["shards", "add", "home", text(&new), "--name", "model"]).contains("pinned upload"));
    nas.json(&["shards", "unpin", "home/model"]);
    let added = nas.add_set(text(&new));
    until("it has swapped", || server.set()["sha256"] == added["sha256"]);
    let locked = server.set()["shards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|shard| shard["locked"] == true)
        .collect::<Vec<_>>();
    assert_eq!((server.held(), locked), (vec![0, 1, 2, 4], vec![true, true, true, false, false]));
    assert_eq!(nas.json(&["shards", "show", "home/twin"])["held_count"], 5);
    assert!(
        server
            .says(0, &["shards", "add", "home", text(&old), "--name", "model"])
            .contains("nas outranks this one")
    );
}
