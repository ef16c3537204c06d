//! Holds the index against a scan that looks at every file's text.

use std::collections::BTreeMap;

use itertools::Itertools;
use proptest::{collection::vec, option, prelude::*, sample::select};
use surety_proto::{
    ids::{RootKey, Stamp, VersionId},
    manifest::{Body, Version},
    note::Note,
    path::RelPath,
    query::Query,
    record::{Record, Topic},
    text::fold,
};

use super::{HITS_AT_HAND, Tier};
use crate::views::fixture::{Fixture, charter, content, identity};

const ROOTS: [&str; 3] = ["Live 2006", "caf\u{e9}", "Zed"];
/// Few, so that names meet: in both Unicode forms, and with letters that fold to several.
const BITS: [&str; 14] =
    ["a", "A", "lead", "LEAD", "20", "06", " ", "-", "_.", "\u{e9}", "E\u{301}", "ß", "ss", "／"];

#[derive(Debug, Clone)]
enum Step {
    /// One that does not replace what is there makes a conflict. No blob is a deletion.
    Save {
        root: usize,
        path: String,
        blob: Option<u8>,
        replaces: bool,
    },
    Restart,
}

fn text(most: usize) -> impl Strategy<Value = String> {
    vec(select(&BITS[..]), 1..=most).prop_map(|bits| bits.concat())
}

fn path() -> impl Strategy<Value = String> {
    let folders = vec(select(&["a", "A", "lead 20", "\u{e9}"][..]), 0..3);
    let stem = prop_oneof![text(5), select(&["a", "A", "lead"][..]).prop_map(str::to_owned)];
    (folders, stem, select(&["", ".wav", ".md", ".MD"][..]))
        .prop_map(|(folders, stem, end)| folders.into_iter().chain([&*format!("{stem}{end}")]).join("/"))
}

fn step() -> impl Strategy<Value = Step> {
    let save = (0..ROOTS.len(), path(), option::weighted(0.9, 0..8u8), prop::bool::weighted(0.7));
    prop_oneof![
        30 => save.prop_map(|(root, path, blob, replaces)| Step::Save { root, path, blob, replaces }),
        1 => Just(Step::Restart),
    ]
}

fn note() -> impl Strategy<Value = Note> {
    let link =
        (select(&["", "/", "../"][..]), select(&["a", "a.wav", "LEAD.wav", "a/a.wav", "e\u{301}/lead"][..]));
    let value = prop_oneof![text(3), link.prop_map(|(from, path)| format!("{from}{path}"))];
    (option::of(select(&["Song", "take"][..])), vec(value, 0..3)).prop_map(|(kind, values)| {
        let kinds = kind.into_iter().map(str::to_owned).collect_vec();
        Note { values: [values, kinds.clone()].concat(), kinds }
    })
}

fn query() -> impl Strategy<Value = String> {
    let known = ["ome", "live", "conflict", ".wav", "song", "a/a", "20/", "/l", "org:HOME", "org:work"];
    let filters =
        ["root:zed", "root:CAFE\u{301}", "kind:song", "kind:TAKE", "sha:00000000", "sha:0000000003"];
    let term = prop_oneof![
        4 => text(3).prop_map(|phrase| format!("\"{phrase}\"")),
        2 => select(known.to_vec()).prop_map(str::to_owned),
        1 => select(filters.to_vec()).prop_map(str::to_owned),
    ];
    vec(term, 1..4).prop_map(|terms| terms.join(" "))
}

struct File {
    root: String,
    /// Where it was saved, and the name that it shows under.
    path: String,
    shown: String,
    blob: u8,
    /// Those that describe it.
    notes: Vec<Note>,
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn stem(name: &str) -> &str {
    name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).map_or(name, |(stem, _)| stem)
}

/// The files that a link leads to from a folder. Only the link's parts are compared loosely.
fn linked<'a>(files: &'a [File], root: &str, folder: &str, link: &str) -> Vec<&'a File> {
    let (folder, link) = match link.strip_prefix("../") {
        Some(_) if folder.is_empty() => return Vec::new(),
        Some(link) => (split(folder).0, link),
        None => (folder, link),
    };
    let start = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    let wanted = link.split('/').filter(|part| !part.is_empty());
    let is_it = |rest: &str| rest.split('/').map(fold).eq(wanted.clone());
    files
        .iter()
        .filter(|file| file.root == root && file.path.strip_prefix(&start).is_some_and(is_it))
        .collect()
}

fn describes(files: &[File], source: &File, note: &Note, file: &File) -> bool {
    let ((folder, name), (other_folder, other)) = (split(&source.path), split(&file.path));
    let (own, other) = (fold(stem(name)), fold(other));
    let names_it = |link: String| {
        let near = if link.starts_with('/') { Vec::new() } else { linked(files, &file.root, folder, &link) };
        let found = if near.is_empty() { linked(files, &file.root, "", &link) } else { near };
        found.iter().any(|found| found.path == file.path)
    };
    source.root == file.root
        && name.to_lowercase().ends_with(".md")
        && ((folder == other_folder && (other == own || stem(&other) == own))
            || note.values.iter().map(fold).any(names_it))
}

/// Each hit's root and path, in order.
fn scan(files: &[File], query: &Query) -> Vec<(String, String)> {
    let allows = |filter: &[String], value: &str| filter.is_empty() || filter.contains(&fold(value));
    let is_hit = |file: &&File| {
        let notes = &file.notes;
        let values = notes.iter().flat_map(|note| &note.values);
        let texts =
            values.chain([&file.shown, &file.root]).map(fold).chain(["home".to_owned()]).collect_vec();
        let hash = content(file.blob).hash.to_string();
        query.words.iter().all(|word| texts.iter().any(|text| text.contains(word)))
            && allows(&query.orgs, "home")
            && allows(&query.roots, &file.root)
            && (query.kinds.is_empty()
                || notes.iter().flat_map(|note| &note.kinds).any(|kind| allows(&query.kinds, kind)))
            && (query.hashes.is_empty() || query.hashes.iter().any(|digits| hash.starts_with(digits)))
    };
    let place = |file: &&File| {
        let in_name = |word: &String| fold(split(&file.shown).1).contains(word);
        let tier = (!query.words.iter().all(in_name), !query.words.iter().any(in_name));
        (tier, file.root.clone(), file.shown.split('/').map(str::to_owned).collect_vec())
    };
    files
        .iter()
        .filter(is_hit)
        .sorted_by_key(place)
        .map(|file| (file.root.clone(), file.shown.clone()))
        .collect()
}

/// Blob N has the properties `notes[N]`. Gives the views, and the files that should be live.
fn corpus(steps: Vec<Step>, notes: &[Note]) -> (Fixture, Vec<File>) {
    let (mut fixture, mut live) = (Fixture::new(), BTreeMap::<_, Vec<(VersionId, Option<u8>)>>::new());
    let names = ROOTS.map(|name| RootKey([1; 32]).name(name.parse().unwrap()));
    let topics = names.each_ref().map(|name| Topic::Manifest(name.id(charter().org())));
    for (name, topic) in names.into_iter().zip(topics) {
        fixture.write(1, topic, Record::RootName(name));
        for (blob, note) in (0..).zip(notes) {
            fixture.write(1, topic, Record::Note { content: content(blob), note: note.clone() });
        }
    }
    for (clock, step) in (1..).zip(steps) {
        let Step::Save { root, path, blob, replaces } = step else {
            fixture.restart();
            continue;
        };
        let heads = live.entry((root, path.clone())).or_default();
        let replaces = heads.extract_if(.., |_| replaces).map(|(id, _)| id).collect();
        heads.push((VersionId(clock), blob));
        let body =
            blob.map_or(Body::Deleted, |blob| Body::File { content: content(blob), executable: false });
        let stamp = Stamp { clock, author: identity(1).id() };
        let version = Version { id: VersionId(clock), stamp, mtime: Default::default(), body };
        fixture.write(
            1,
            topics[root],
            Record::Version { path: RelPath::new(path.as_bytes()).unwrap(), version, replaces },
        );
        // What a search keeps of a root must not outlive the next change.
        fixture.org().search("home", &Query::parse("song").unwrap());
    }
    let (org, mut files) = (fixture.org(), Vec::new());
    for ((root, path), heads) in live {
        let view = org.root_named(&ROOTS[root].parse().unwrap()).unwrap();
        for blob in heads.into_iter().filter_map(|(_, blob)| blob).unique() {
            let mut there =
                org.files_at(view.index, org.names.paths.find(view.top, path.as_bytes()).unwrap());
            let file = there.find(|file| org.blobs[file.blob].content == content(blob)).unwrap();
            let (root, path, shown) =
                (ROOTS[root].to_owned(), path.clone(), org.shown_path(file).to_string());
            files.push(File { root, path, shown, blob, notes: Vec::new() });
        }
    }
    for place in 0..files.len() {
        let sources = files.iter().filter_map(|source| Some((source, notes.get(usize::from(source.blob))?)));
        let describing = sources.filter(|(source, note)| describes(&files, source, note, &files[place]));
        files[place].notes = describing.map(|(_, note)| note.clone()).collect();
    }
    (fixture, files)
}

#[test]
fn only_a_hash_of_a_few_plain_files_in_roots_that_were_searched_is_at_hand() {
    let save = |blob, path: String, replaces| Step::Save { root: 0, path, blob: Some(blob), replaces };
    let many = (0..=HITS_AT_HAND).map(|number| save(1, format!("many{number}"), true));
    let few = (0..HITS_AT_HAND).map(|number| save(2, format!("few{number}"), true));
    let conflict = [3, 4].map(|blob| save(blob, "contested".to_owned(), false));
    let (mut fixture, _) = corpus(many.chain(few).chain(conflict).collect(), &[]);
    let is_at_hand = |fixture: &Fixture, blob, more| {
        fixture.org().has_at_hand(&Query::parse(&format!("sha:{} {more}", content(blob).hash)).unwrap())
    };
    fixture.org().search("home", &Query::parse("few").unwrap());
    assert_eq!([1, 2, 3, 5].map(|blob| is_at_hand(&fixture, blob, "")), [false, true, false, true]);
    assert!(
        ["few", "root:zed", "kind:song", "sha:00000000"].iter().all(|more| !is_at_hand(&fixture, 2, more))
    );
    fixture.restart();
    assert!(!is_at_hand(&fixture, 2, ""));
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn a_search_finds_what_a_plain_scan_finds_in_the_same_order(
        steps in vec(step(), 0..120),
        notes in vec(note(), 0..6),
        queries in vec((query(), 1..6usize), 25),
    ) {
        let (fixture, files) = corpus(steps, &notes);
        for (text, few) in queries {
            let (org, query) = (fixture.org(), Query::parse(&text).unwrap());
            let (matches, expected) = (org.search("home", &query), scan(&files, &query));
            let first = |count| {
                let hits = Tier::IN_ORDER.into_iter().flat_map(|tier| matches.first(tier, count)).take(count);
                hits.map(|hit| (org.root(hit.file.root).name(), hit.path.to_string())).collect_vec()
            };
            prop_assert_eq!(&first(1000), &expected, "{}", text);
            prop_assert_eq!(&first(few), &expected[..few.min(expected.len())], "{}", text);
            prop_assert_eq!(Tier::IN_ORDER.map(|tier| matches.count(tier)).iter().sum::<usize>(), expected.len());
        }
    }
}
