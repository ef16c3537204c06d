//! Servers that lose objects, lie, throttle and fail.

use std::{fs, sync::Arc};

use hyper::Method;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::json;

use super::{
    on_each_server,
    proxy::{Asked, Deed},
    servers::{KEY, Kind, RUNTIME, SECRET},
    site::{MIB, Site, bucket_copy, trouble},
};
use crate::{
    bytes_of,
    real::rack::{Node, until, write},
};

on_each_server!([Plain, Sealed]:
    a_lifecycle_rule_deletes_or_archives,
    a_server_that_says_200_to_everything_or_ignores_ranges_proves_nothing,
    refusals_and_bad_listings_withdraw_nothing,
    uploads_suit_a_strict_server_and_a_changed_body_is_refused,
    a_dead_managers_parts_are_aborted,
    a_deletion_that_lands_late_takes_no_copy_that_counts,
);
on_each_server!([Plain]: expired_credentials_are_read_again, parts_have_a_crc_only_if_the_server_checks_and_joins_them);

fn is_blob_read(asked: &Asked) -> bool {
    asked.method() == Method::GET && asked.uri().path().contains("/blobs/")
}

fn is_listing(asked: &Asked) -> bool {
    asked.uri().query().is_some_and(|query| query.contains("list-type") && query.contains("blobs"))
}

/// Passed, failed and unanswered.
fn challenge(nas: &Node) -> [u64; 3] {
    let result = nas.json(&["challenge", "--holder", "cloud"]);
    ["passed", "failed", "unanswered"].map(|outcome| result[outcome].as_u64().unwrap())
}

fn heal(site: &Site, nas: &Node, files: u64) {
    site.proxy.heal();
    until("the bucket answers again", || challenge(nas) == [files, 0, 0]);
}

fn a_lifecycle_rule_deletes_or_archives(site: Site) {
    let (nas, manager) = site.filled(&[100, 2 * MIB]);
    let everything = site.objects("");
    everything.iter().for_each(|(key, _)| site.delete(key));
    until("all is uploaded again", || manager.run(&["sync"]).status.success() && site.blobs().len() == 2);
    manager.json(&["scrub"]);
    super::site::ends(0, &mut site.restore("home", "rescued"));

    site.proxy.set(|asked| match asked {
        _ if is_blob_read(asked) => Deed::Refuse(403, "InvalidObjectState"),
        _ if is_listing(asked) => Deed::Rewrite(|page| {
            let page = page.replace("<StorageClass>STANDARD</StorageClass>", "");
            page.replace("</Key>", "</Key><StorageClass>GLACIER</StorageClass>")
        }),
        _ => Deed::Pass,
    });
    site.proxy.take_seen();
    assert_eq!(challenge(&nas), [0, 0, 2]);
    manager.json(&["sync"]);
    assert!(manager.says(0, &["status"]).contains("it is archived"));
    assert_eq!(bucket_copy(&nas, "f1")["confidence"], "verified");
    nas.json(&["policy", "set", "home", "--window", "2s"]);
    until("it ages out", || bucket_copy(&nas, "f1")["confidence"] == "stale");
    assert!(
        !site.proxy.take_seen().iter().any(|seen| seen.method == Method::PUT && seen.uri.contains("/blobs/"))
    );
}

fn a_server_that_says_200_to_everything_or_ignores_ranges_proves_nothing(site: Site) {
    let (nas, manager) = site.filled(&[0, 100, 40 * MIB]);
    manager.json(&["scrub"]);
    write(site.file(3), "new");
    for body in ["", "<html>Welcome to nginx!</html>"] {
        site.proxy.set(move |_| Deed::Answer(200, body.to_owned()));
        nas.json(&["sync"]);
        assert_eq!(challenge(&nas), [0, 0, 3]);
        let _ = (manager.run(&["sync"]), manager.run(&["scrub"]));
        assert_eq!(manager.spread(), json!({ "1": 1, "2": 3 }));
    }
    site.proxy.heal();
    until("the new file is uploaded", || {
        manager.run(&["sync"]).status.success() && nas.spread() == json!({ "2": 4 })
    });

    site.proxy.set(|asked| asked.headers_mut().remove("range").map_or(Deed::Pass, |_| Deed::PassChanged));
    let read_before = manager.metric("surety_s3_read_bytes_total");
    site.proxy.take_answered_bytes();
    let result = nas.json(&["challenge", "home/files/f2", "--holder", "cloud"]);
    assert!(result["silences"][0]["reason"].as_str().unwrap().contains("ignores the Range"), "{result}");
    assert!(manager.metric("surety_s3_read_bytes_total") - read_before < MIB as f64);
    assert!(site.proxy.take_answered_bytes() < 20 * MIB as u64);
    write(site.file(4), bytes_of(4, 2 * MIB));
    nas.json(&["sync"]);
    let _ = manager.run(&["sync"]);
    // A full read needs no range, so only that can make it count.
    let copy = bucket_copy(&manager, "f4");
    assert!(copy["confidence"] != "verified" || !copy["scrubbed_at"].is_null(), "{copy}");
}

fn refusals_and_bad_listings_withdraw_nothing(site: Site) {
    let (nas, manager) = site.filled(&[100, 2 * MIB]);
    let stays_counted = || {
        let _ = (manager.run(&["sync"]), manager.run(&["scrub"]));
        assert_eq!([manager.spread(), nas.spread()], [json!({ "2": 2 }), json!({ "2": 2 })]);
    };
    site.proxy.take_seen();
    for (status, code, said) in [
        (403, "AccessDenied", "permissions"),
        (404, "", "like an S3 server"),
        (404, "NoSuchBucket", "has no bucket"),
        (503, "SlowDown", "fewer requests"),
    ] {
        site.proxy.set(move |_| Deed::Refuse(status, code));
        assert_eq!(challenge(&nas), [0, 0, 2]);
        stays_counted();
        assert!(trouble(&manager).contains(said), "{}", trouble(&manager));
        assert_eq!(manager.metric("surety_s3_up"), 0.0);
        if code == "SlowDown" {
            let asked = || manager.json(&["status"])["bucket"]["requests"].clone();
            until("a challenge is answered with no request", || asked() == (challenge(&nas), asked()).1);
        }
        heal(&site, &nas, 2);
    }
    site.proxy.set(|asked| if is_blob_read(asked) { Deed::BreakOff } else { Deed::Pass });
    assert_eq!(challenge(&nas), [0, 0, 2]);
    stays_counted();
    heal(&site, &nas, 2);

    let page = |rest: &str| format!("<ListBucketResult><Name>vault</Name>{rest}</ListBucketResult>");
    let endless = "<IsTruncated>true</IsTruncated><NextContinuationToken>zz</NextContinuationToken>";
    for rest in ["<IsTruncated>false</IsTruncated>", "<IsTruncated>true</IsTruncated>", endless] {
        site.proxy
            .set(move |asked| if is_listing(asked) { Deed::Answer(200, page(rest)) } else { Deed::Pass });
        stays_counted();
        assert_eq!(manager.says(0, &["status"]).contains("cut a listing short"), rest.contains("true"));
    }
    assert!(
        !site.proxy.take_seen().iter().any(|seen| seen.method == Method::PUT && seen.uri.contains("/blobs/"))
    );

    // Only what follows the empty page tells of the overwritten object.
    site.put(&site.blobs()[0], b"other".to_vec());
    site.proxy.set(move |asked| match asked.uri().to_string() {
        uri if uri.contains("continuation-token=zz") => {
            *asked.uri_mut() = uri.replace("&continuation-token=zz", "").parse().unwrap();
            Deed::PassChanged
        }
        _ if is_listing(asked) => Deed::Answer(200, page(endless)),
        _ => Deed::Pass,
    });
    manager.json(&["sync"]);
    assert_ne!(site.get(&site.blobs()[0]), b"other");
}

fn expired_credentials_are_read_again(site: Site) {
    let (nas, file) = (site.nas(&[100]), site.rack.path("credentials"));
    let save = |secret: &str| {
        fs::write(&file, format!("[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {secret}\n"))
            .unwrap()
    };
    save(SECRET);
    let (mut manager, mut command) = (site.rack.stopped("cloud").of_bucket(), site.command());
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
        .env("AWS_SHARED_CREDENTIALS_FILE", &file);
    manager.start_as(command, &["--backup", "--join", &nas.invite()]);
    nas.wait_for(json!({ "2": 1 }));

    save("stale");
    site.proxy.set(|_| Deed::Refuse(400, "ExpiredToken"));
    assert_eq!(challenge(&nas), [0, 0, 1]);
    assert!(trouble(&manager).contains("have expired"));
    site.proxy.heal();
    until("the server refuses the stale key", || {
        challenge(&nas) == [0, 0, 1] && !trouble(&manager).contains("have expired")
    });
    save(SECRET);
    heal(&site, &nas, 1);
    assert_eq!((trouble(&manager), nas.spread()), (String::new(), json!({ "2": 1 })));
}

fn uploads_suit_a_strict_server_and_a_changed_body_is_refused(site: Site) {
    let nas = site.nas(&[100, 25 * MIB]);
    let mut spoilt = [false; 2];
    site.proxy.set(move |asked| {
        let is_new = |(name, value): (&hyper::header::HeaderName, &hyper::header::HeaderValue)| {
            name.as_str().contains("checksum")
                || name == "x-amz-trailer"
                || value.as_bytes().starts_with(b"STREAMING")
        };
        if asked.headers().iter().any(is_new) || asked.headers().contains_key("if-none-match") {
            return Deed::Refuse(501, "NotImplemented");
        }
        let is_blob_write = asked.method() == Method::PUT && asked.uri().path().contains("/blobs/");
        if is_blob_write && !std::mem::replace(&mut spoilt[usize::from(asked.body().len() > MIB)], true) {
            *asked.body_mut() =
                asked.body().iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 50)).collect();
        }
        Deed::Pass
    });
    let manager = site.manager("cloud", &nas, &["--backup", "--read-budget", "1MiB"]);
    until("both are uploaded", || {
        manager.run(&["sync"]).status.success() && nas.spread() == json!({ "2": 2 })
    });
    super::site::ends(0, &mut site.restore("home", "rescued"));
    let parts = site
        .proxy
        .take_seen()
        .into_iter()
        .filter(|seen| seen.uri.contains("partNumber=") && !seen.uri.contains("partNumber=4"));
    assert!(parts.map(|part| part.body_bytes).all_equal_value().is_ok_and(|size| size >= 5 * MIB));
}

fn parts_have_a_crc_only_if_the_server_checks_and_joins_them(site: Site) {
    const CRC: &str = "x-amz-checksum-crc32c";
    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Server {
        AsItIs,
        IgnoresCrcs,
        CannotJoin,
    }
    let nas = site.nas(&[100]);
    let mut manager = site.manager("cloud", &nas, &["--backup"]);
    for (server, files) in [Server::AsItIs, Server::IgnoresCrcs, Server::CannotJoin].into_iter().zip(2..) {
        let (crcs, mut is_spoilt) = (Arc::new(Mutex::new(Vec::new())), false);
        let noted = crcs.clone();
        manager.stop();
        site.proxy.set(move |asked| {
            let has_crc = asked.headers().contains_key(CRC);
            if asked.body().len() > MIB {
                noted.lock().push(has_crc);
                if !std::mem::replace(&mut is_spoilt, true) {
                    *asked.body_mut() = asked.body().iter().map(|byte| !byte).collect();
                }
            }
            match server {
                Server::IgnoresCrcs => {
                    [CRC, "x-amz-checksum-algorithm"]
                        .iter()
                        .for_each(|name| _ = asked.headers_mut().remove(*name));
                    Deed::PassChanged
                }
                Server::CannotJoin if memchr::memmem::find(asked.body(), b"<ChecksumCRC32C>").is_some() => {
                    Deed::Refuse(400, "InvalidPart")
                }
                _ => Deed::Pass,
            }
        });
        write(site.file(files), bytes_of(files, 10 * MIB));
        nas.json(&["sync"]);
        manager.start_as(site.command(), &["--backup"]);
        until("it is uploaded", || {
            manager.run(&["sync"]).status.success() && nas.spread() == json!({ "2": files })
        });
        assert_eq!(manager.json(&["scrub"])["damaged_files"], 0, "{server:?}");
        let (crcs, checks_crcs) = (crcs.lock(), site.server.kind != Kind::Seaweed);
        match server {
            Server::AsItIs => assert_eq!(crcs.iter().all_equal_value(), Ok(&checks_crcs)),
            Server::IgnoresCrcs => assert!(!crcs.contains(&true)),
            Server::CannotJoin => assert_eq!((crcs.first(), crcs.last()), (Some(&checks_crcs), Some(&false))),
        }
    }
}

fn a_dead_managers_parts_are_aborted(site: Site) {
    let nas = site.nas(&[20 * MIB]);
    site.proxy
        .set(|asked| if asked.uri().to_string().contains("partNumber=3") { Deed::Hang } else { Deed::Pass });
    let mut manager = site.manager("cloud", &nas, &["--backup"]);
    let mut part = None;
    until("a part is sent", || {
        part = site.proxy.take_seen().into_iter().find(|seen| seen.uri.contains("partNumber=2"));
        part.is_some()
    });
    let url = url::Url::parse(&format!("http://s3{}", part.unwrap().uri)).unwrap();
    let id = url.query_pairs().find(|(name, _)| name == "uploadId").unwrap().1;
    let key = url.path().splitn(3, '/').last().unwrap();
    let stored_parts = || {
        let list = site.server.client.list_parts().bucket(&site.bucket).key(key).upload_id(&*id).send();
        RUNTIME.block_on(list).map_or(0, |list| list.parts().len())
    };
    until("two parts are stored", || stored_parts() == 2);
    manager.kill();
    assert_eq!(nas.spread(), json!({ "1": 1 }));
    site.proxy.heal();
    manager.start_as(site.command(), &["--backup"]);
    until("no part is left", || stored_parts() == 0);
    nas.wait_for(json!({ "2": 1 }));
}

fn a_deletion_that_lands_late_takes_no_copy_that_counts(site: Site) {
    let [nas] = site.rack.org(["nas"], &["--site", "home"]);
    nas.put("home/files/f0", b"the only words");
    let mut manager = site.manager("cloud", &nas, &["--replicate", "1GB"]);
    nas.wait_for(json!({ "2": 1 }));
    nas.json(&["policy", "set", "home", "--min-verified", "1"]);
    site.proxy.set(|asked| {
        if asked.method() == Method::DELETE && asked.uri().path().contains("/blobs/") {
            Deed::Delay
        } else {
            Deed::Pass
        }
    });
    assert!(manager.says(1, &["evict", "home"]).contains("cannot tell whether"));

    manager.kill();
    manager.start_as(site.command(), &["--replicate", "1GB"]);
    manager.json(&["sync"]);
    assert_eq!(
        (site.blobs().len(), manager.spread(), nas.spread()),
        (1, json!({ "1": 1 }), json!({ "1": 1 }))
    );
    assert_eq!(nas.json_with(4, &["evict", "home"])["refused_files"], 1);
    nas.json(&["policy", "set", "home", "--min-verified", "2"]);
    manager.json(&["sync"]);
    assert_eq!(manager.spread(), json!({ "1": 1 }));

    assert_eq!(site.proxy.release(), 1);
    until("it is uploaded again", || {
        manager.run(&["sync"]).status.success() && nas.spread() == json!({ "2": 1 })
    });
    assert_eq!(challenge(&nas), [1, 0, 0]);
}
