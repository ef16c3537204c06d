//! The fuzz target for what strangers say of a shard set: an origin's headers, a model's, and a manifest.

use std::net::IpAddr;

use surety_fuzz::{Target, flipped, numbered, take_numbers};
use surety_proto::limits;
use url::Url;

use super::*;
use crate::shards::{
    Manifest, Shard,
    cut::{Fault, cut, recut},
    manifest::{Format, Holds},
};

fn assert_tiles(mut spans: impl ExactSizeIterator<Item = Range<u64>>, size: u64) {
    assert!(spans.len() <= limits::SHARDS);
    let end = spans.try_fold(0, |end, span| (span.start == end && !span.is_empty()).then_some(span.end));
    assert_eq!(end, Some(size));
}

fn check_cut(name: &str, start: &[u8], size: u64, shard_bytes: u64) -> Option<()> {
    let cut_from = |start| cut(name, start, size, Some(shard_bytes).filter(|&bytes| bytes > 0));
    let (whole, half) = (cut_from(start), &start[..start.len() / 2]);
    if let Err(Fault::Needs(bytes)) = whole {
        assert!(start.len() < bytes as usize && bytes <= size, "asking for more would never end");
    }
    // The format is told from the first ten bytes.
    if let Some(early) = cut_from(half).ok().filter(|_| half.len() >= 10) {
        assert_eq!(whole.as_ref(), Ok(&early));
    }
    let (_, shards) = whole.ok()?;
    assert_tiles(shards.iter().map(|(span, _)| span.clone()), size);
    if shards.len() < 100 {
        assert_eq!(recut(&shards, shards.iter().map(|(span, _)| span.end - span.start)), shards);
    }
    Some(())
}

/// An origin can claim any size for the file.
fn model(mut input: &[u8]) -> Option<()> {
    let [unread, shard_bytes, kind] = take_numbers(&mut input)?;
    let name = ["m", "m.gguf", "m.safetensors"][kind as usize % 3];
    check_cut(name, input, unread.saturating_add(input.len() as u64), shard_bytes)
}

fn gguf() -> Vec<u8> {
    let text = |text: &str| numbered(&[text.len() as u64], text);
    let mut file = [b"GGUF\x03\0\0\0".into(), numbered(&[3, 2], text("general.alignment"))].concat();
    file.extend([vec![4, 0, 0, 0, 8, 0, 0, 0], text("tokens"), vec![9, 0, 0, 0, 8, 0, 0, 0]].concat());
    file.extend(numbered(&[1], text("a")));
    for (offset, name) in [(0, "embd"), (64, "blk.0.q"), (128, "blk.0.k")] {
        file.extend(
            [text(name), vec![1, 0, 0, 0], numbered(&[16], [0; 4]), numbered(&[offset], [])].concat(),
        );
    }
    file
}

/// The length and the file's size are made to fit the JSON.
fn safetensors(mut input: &[u8]) -> Option<()> {
    let [shard_bytes] = take_numbers(&mut input)?;
    let header: serde_json::Map<_, _> = serde_json::from_slice(input).ok()?;
    let data_bytes = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max();
    let start = numbered(&[input.len() as u64], input);
    check_cut("m.safetensors", &start, data_bytes?.saturating_add(start.len() as u64), shard_bytes)
}

fn sealed(upload: &str) -> String {
    format!(r#"{{"version":1,"blake3":"{}","upload":{upload}}}"#, blake3::hash(upload.as_bytes()))
}

fn manifest(file: &[u8]) -> Option<()> {
    let manifest = Manifest::open(file).ok()?;
    assert_tiles(manifest.shards.iter().map(Shard::range), manifest.size);
    let written = manifest.seal().unwrap();
    assert_eq!(Manifest { id: manifest.id.clone(), ..Manifest::open(&written).unwrap() }, manifest);
    assert!(Manifest::open(&flipped(&written)).is_err());
    let all = manifest.choose("", "").unwrap();
    assert_eq!((all.len(), &manifest.counterparts(&manifest, &all)), (manifest.shards.len(), &all));
    Some(())
}

fn two_layers() -> Manifest {
    let shard = |offset: u64| Shard {
        offset,
        size: 1,
        blake3: [1; 32],
        sha256: [2; 32],
        merkle_root: [3; 32],
        holds: Holds { header: offset == 0, layers: [offset as u32].into(), other_tensors: false },
    };
    let url = "https://hub.example/m".parse().unwrap();
    Manifest {
        id: String::new(),
        name: "m".parse().unwrap(),
        format: Format::Gguf,
        size: 2,
        sha256: [4; 32],
        origin: Some(Origin { url, revision: None, validator: Some("v".into()) }),
        shards: vec![shard(0), shard(1)],
    }
}

fn choice(input: &[u8]) -> Option<()> {
    let ((indices, layers), manifest) = (str::from_utf8(input).ok()?.split_once(';')?, two_layers());
    let chosen = manifest.choose(indices, layers).ok()?;
    assert!(matches!(chosen[..], [0] | [1] | [0, 1]));
    assert!(manifest.only_of(layers).ok()?.iter().all(|index| chosen.contains(index)));
    Some(())
}

fn headers(input: &[u8]) -> Option<()> {
    let lines = str::from_utf8(input).ok()?.lines().filter_map(|line| line.split_once(": "));
    let answer =
        lines.fold(axum::http::Response::builder(), |answer, (name, value)| answer.header(name, value));
    let mut facts = Facts::default();
    facts.note(&answer.body("").ok()?.into());
    // It becomes part of a URL.
    assert!(facts.revision.is_none_or(|commit| commit.chars().all(|c| c.is_ascii_hexdigit())));
    facts.size.map(drop)
}

fn redirect(input: &[u8]) -> Option<()> {
    let from: Url = "https://hub.example/a/b".parse().unwrap();
    let to = from
        .join(str::from_utf8(input).ok()?)
        .ok()
        .filter(|to| Redirects::default().allow(&from, &from, to))?;
    let host = to.host_str().unwrap().trim_matches(['[', ']', '.']);
    let octets = match host.parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(IpAddr::V4(address)) => Some(address.octets()),
        _ => None,
    };
    assert!(!matches!(octets, Some([10 | 127, ..] | [172, 16..32, ..] | [192, 168, ..] | [169, 254, ..])));
    assert!(to.scheme() == "https" && !matches!(host.rsplit('.').next(), Some("localhost" | "::1")), "{to}");
    Some(())
}

#[test]
fn shard_sets() {
    let tensors = r#"{"a.0":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},"b":{"dtype":"F16","shape":[1,1],"data_offsets":[4,6]},"__metadata__":{"k":"v"}}"#;
    let (upload, digits) = (serde_json::to_string(&two_layers()).unwrap(), "ab".repeat(32));
    let answers = [
        format!("x-repo-commit: {digits:.40}\nx-linked-etag: W/\"{digits}\"\ncontent-range: bytes 0-0/9"),
        "content-length: 9\netag: \"a\"\nlast-modified: now".to_owned(),
    ];
    let models = [
        numbered(&[200, 100, 1], gguf()),
        numbered(&[u64::MAX, 0, 0], gguf()),
        numbered(&[6, 0, 0, tensors.len() as u64], tensors),
        numbered(&[200, 100, 0], "no model at all"),
    ];
    Target::default()
        .with(model, models)
        .with(safetensors, [numbered(&[4], tensors)])
        .with(manifest, [sealed(&upload)])
        .with(|upload| manifest(sealed(str::from_utf8(upload).ok()?).as_bytes()), [upload])
        .with(choice, ["0, 1;0-1"])
        .with(headers, answers)
        .with(redirect, ["../c?d", "//localhost.example/", "https://192.0.2.1:8/", "//[::ffff:192.0.2.1]"])
        .run();
}
