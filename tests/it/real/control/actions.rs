//! The actions and metrics of several nodes as one rack.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::plane::{Plane, kept};
use crate::{bytes_of, real::rack::*, sha256};

fn pick(answer: &Value, fields: &[&str]) -> Vec<Value> {
    fields.iter().map(|&field| answer[field].clone()).collect()
}

#[test]
fn each_action_answers_as_its_command_does() {
    let rack = Rack::new();
    let [nas, keeper] = kept(&rack);
    nas.json(&["org", "create", "work"]);
    nas.put("work/notes/f1", b"alone");
    nas.put("home/drop/f1/deep", b"ranked last");
    nas.wait_for(json!({ "1": 1, "2": 4 }));
    // With no news on its way, the plane picks the same view for each answer.
    keeper.json(&["sync"]);
    let plane = Plane::over(&rack, &[&nas, &keeper], &[]);
    let sha = format!("sha:{}", sha256(&bytes_of(1, 1000)));
    for (action, fields, command, compared) in [
        (
            "SEARCH",
            json!({ "query": "f1", "limit": 2 }),
            vec!["search", "f1", "--limit", "2"],
            &["total", "hits"][..],
        ),
        ("LOCATIONS", json!({ "file": sha }), vec!["where", &sha], &["path", "verified", "merkle_root"]),
        ("COPIES", json!({}), vec!["copies"], &["files", "files_by_copies", "single_holder_bytes", "roots"]),
        ("COPIES", json!({ "without": ["keeper"] }), vec!["copies", "--without", "keeper"], &["roots"]),
        ("COPIES", json!({ "scope": "home/files/f0" }), vec!["copies", "home/files/f0"], &["roots"]),
        ("POLICY_CHECK", json!({}), vec!["policy", "check"], &["total", "violations"]),
    ] {
        let expected =
            serde_json::from_slice(&nas.command(&command).arg("--json").output().unwrap().stdout).unwrap();
        assert_eq!(pick(&plane.call(action, fields), compared), pick(&expected, compared), "{command:?}");
    }
    assert_eq!(plane.call("HOLDERS", json!({ "scope": "work" }))["holders"][0]["verified_bytes"], 5);

    assert!(plane.refusal(400, "SCRUB", json!({})).contains("keeper, nas"));
    let scrubbed = plane.call("SCRUB", json!({ "holder": "nas" }));
    assert_eq!(pick(&scrubbed, &["files", "passed"]), [5, 4]);
    let evict = json!({ "scope": "home/files", "holder": "keeper" });
    assert_eq!(plane.call("EVICT", evict.clone())["refused_files"], 3);
    let set = plane.call("POLICY_SET", json!({ "scope": "home/files", "min_verified": 1, "window": "10d" }));
    assert_eq!(set["policy"]["window_seconds"], 864_000);
    keeper.json(&["sync"]);
    assert_eq!(plane.call("EVICT", evict)["files"], 3);

    for (status, action, fields, named) in [
        (400, "COPIES", json!({ "scoop": "home" }), "unknown field `scoop`"),
        (400, "POLICY_SET", json!({ "scope": "home", "min_verifed": 3 }), "min_verifed"),
        (400, "POLICY_SET", json!({ "scope": "home", "window": "30" }), "window is a duration"),
        (400, "SEARCH", json!({ "query": "a", "limit": "many" }), "limit"),
        (400, "SEARCH", json!({ "query": "a".repeat(70_000) }), "at most 65536 bytes"),
        (400, "SEARCH", json!(["a"]), "JSON object"),
        (400, "EVICT", json!({ "scope": "", "holder": "keeper" }), "say what to evict"),
        (404, "COPIES", json!({ "without": ["nsa"] }), "no holder"),
        (404, "COPIES", json!({ "scope": "hoem" }), "there is home, work"),
        (404, "LOCATIONS", json!({ "file": "sha:00000000" }), "no file"),
        (404, "DELETE", json!({}), "FILES_EVICT"),
    ] {
        let said = plane.refusal(status, action, fields);
        assert!(said.contains(named), "{said}");
    }
}

#[test]
fn it_takes_the_most_current_view_of_each_root_and_says_what_nobody_answers_for() {
    let rack = Rack::new();
    let [mut nas, mut laptop] = rack.org(["nas", "laptop"], BLIND);
    nas.hold(&rack.folder("files", 3, 100));
    nas.put("home/private/secret", b"only for the whole org");
    let mut guest = rack.node("guest", &[]);
    guest.json(&["join", &nas.word(&["invite", "home", "--root", "files"])]);
    laptop.wait_for(json!({ "1": 4 }));
    until("the laptop knows the guest", || laptop.reaches(&guest));

    // The laptop and the guest are never on together, so the laptop lacks the guest's mirror.
    laptop.stop();
    guest.json(&["mirror", "home", text(&rack.folder("nightly", 3, 100))]);
    nas.wait_for(json!({ "1": 1, "2": 3 }));
    nas.stop();
    guest.stop();
    for node in [&mut laptop, &mut guest] {
        // From new ports, they do not find each other.
        fs::remove_file(node.data.join("peer_port")).unwrap();
        node.start(BLIND);
    }
    let plane = Plane::over(&rack, &[&laptop, &guest, &nas], &[]);
    let copies = plane.call("COPIES", json!({}));
    assert_eq!(
        pick(&copies, &["files_by_copies", "unheard"]),
        [json!({ "1": 1, "2": 3 }), json!(["node:nas.data"])]
    );
    assert_eq!(plane.call("POLICY_CHECK", json!({ "scope": "home" }))["total"], 1);
    let found = plane.call("SEARCH", json!({ "query": "org:home" }));
    assert_eq!(json!([found["total"], found["hits"][0]["verified"]]), json!([4, 2]));
    assert_eq!(plane.call("SEARCH", json!({ "query": "root:private" }))["total"], 1);
    let lag =
        |node: &str| series(&plane.metrics(), &format!("surety_node_lag_seconds{{node=\"{node}.data\"}}"));
    assert!(lag("laptop").unwrap() > 0.0 && lag("nas").is_none());

    laptop.kill();
    assert_eq!(plane.call("COPIES", json!({ "scope": "home" }))["unheard"], json!(["home/private"]));
    assert!(
        plane
            .refusal(503, "COPIES", json!({ "scope": "home/private" }))
            .contains("no node answers for home/private")
    );
    // A node that is frozen still has its port.
    guest.signal(Signal::STOP);
    assert!(plane.refusal(503, "COPIES", json!({})).contains("no node answers"));
    let metrics = plane.metrics();
    assert!(
        !metrics.contains("surety_files{") && series(&metrics, "surety_org_up{org=\"home\"}") == Some(0.0),
        "{metrics}"
    );

    nas.start(BLIND);
    until("it finds the node by itself", || {
        series(&plane.metrics(), "surety_org_up{org=\"home\"}") == Some(1.0)
    });
}

#[test]
fn a_token_has_only_its_orgs_and_role_and_never_a_nodes_api_key() {
    let rack = Rack::new();
    let [nas] = rack.org(["nas"], &[]);
    let folder = rack.folder("files", 1, 100);
    nas.hold(&folder);
    nas.json(&["org", "create", "work"]);
    let hidden = format!("sha:{}", nas.put("work/plans/merger", b"secret")["sha256"].as_str().unwrap());
    let mut plane = Plane::over(&rack, &[&nas], &[]);
    let [writer, reader, scraper] =
        ["writer", "reader", "metrics"].map(|role| plane.token(role, &["--org", "home", "--role", role]));

    let mut answers = Vec::new();
    for action in ["COPIES", "HOLDERS", "POLICY_CHECK", "SCRUB", "EVICT", "POLICY_SET", "LOCATIONS"] {
        let field = if action == "LOCATIONS" { "file" } else { "scope" };
        for (kept, absent) in
            [("work", "idle"), ("work/plans/merger", "idle/plans/merger"), (&hidden, "sha:00000000")]
        {
            let [kept, absent] =
                [kept, absent].map(|scope| plane.call_as(&writer, action, json!({ field: scope })));
            assert_eq!(
                (kept.0, kept.1.to_string().replace("work", "idle")),
                (absent.0, absent.1.to_string())
            );
        }
        answers.push(plane.call_as(&writer, action, json!({})).1.to_string());
    }
    answers.extend(
        ["org:work", "merger", &hidden]
            .map(|query| plane.call_as(&writer, "SEARCH", json!({ "query": query })).1.to_string()),
    );
    answers.push(plane.ask("GET /metrics", &[("authorization", &format!("Bearer {scraper}"))], "").body);
    assert!(
        answers.iter().all(|answer| !answer.contains("work") && !answer.contains("merger")),
        "{answers:?}"
    );
    assert!(answers.last().unwrap().contains("org=\"home\""));

    let status = |token: &str, action, fields| plane.call_as(token, action, fields).0;
    assert_eq!([status(&reader, "COPIES", json!({})), status(&scraper, "COPIES", json!({}))], [200, 403]);
    assert_eq!(
        [status(&reader, "SCRUB", json!({})), status(nas.api_key().trim(), "COPIES", json!({}))],
        [403, 401]
    );
    assert_eq!(status(&plane.key, "COPIES", json!({ "scope": folder })), 400);
    assert_eq!(status(&plane.key, "POLICY_SET", json!({ "scope": "home", "keep_history": "1s" })), 403);
    assert_eq!(plane.ask("POST /mcp", &[], "{}").status, 401);
    for outside in [("host", "rebound.example.org"), ("x-forwarded-for", "192.0.2.7")] {
        assert_eq!(plane.ask("GET /metrics", &[outside], "").status, 401);
    }
    assert!(
        !plane
            .process
            .command(&["token", "list"])
            .env("SURETY_TOKEN", &writer)
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(plane.process.says(2, &["copies"]).contains("on a node"));

    plane.process.json(&["token", "revoke", "writer"]);
    plane.process.stop();
    assert!(plane.process.says(2, &["node"]).contains("surety serve"));
    let plane = Plane::over(&rack, &[&nas], &[]);
    assert_eq!([&writer, &reader].map(|token| plane.call_as(token, "COPIES", json!({})).0), [401, 200]);
}

#[test]
fn a_remote_node_is_reached_with_its_token_and_two_orgs_with_one_name_stay_apart() {
    let rack = Rack::new();
    let made = rcgen::generate_simple_self_signed(["surety".to_owned()]).unwrap();
    let both = rack.path("tls.pem");
    write(&both, made.cert.pem() + &made.signing_key.serialize_pem());
    let ([nas], [far]) =
        (rack.org(["nas"], &[]), rack.org(["far"], &["--tls-cert", text(&both), "--tls-key", text(&both)]));
    nas.put("home/files/a", b"here");
    far.put("home/files/a", b"elsewhere");
    write(
        rack.path("serve.data/far.token"),
        format!("\u{feff}{}\r\n", far.word(&["token", "create", "serve"])),
    );
    let config = format!(
        "[[nodes]]\nname = 'cellar'\naddress = '{}'\ntoken_file = 'far.token'\nca_file = '../far.data/api_cert.pem'\n",
        far.address("api")
    );
    write(rack.path("serve.data/config.toml"), config);
    let plane = Plane::over(&rack, &[&nas], &[]);
    assert_eq!(series(&plane.metrics(), "surety_node_up{node=\"cellar\"}"), Some(1.0));
    assert!(plane.refusal(400, "COPIES", json!({ "scope": "home" })).contains("write home~"));
    let hits = plane.call("SEARCH", json!({ "query": "a" }))["hits"].clone();
    let far_org =
        hits.as_array().unwrap().iter().find(|hit| hit["size"] == 9).unwrap()["org"].as_str().unwrap();
    assert_eq!(plane.call("COPIES", json!({ "scope": far_org }))["bytes"], 9);
    assert!(
        plane.refusal(403, "POLICY_SET", json!({ "scope": far_org, "min_sites": 2 })).contains("far refuses")
    );
}

#[test]
fn policy_follows_its_file_and_a_file_that_goes_bad_changes_nothing() {
    let rack = Rack::new();
    let ([nas], file) = (rack.org(["nas"], &[]), rack.path("policy.toml"));
    nas.hold(&rack.folder("files", 1, 100));
    let needs = || {
        nas.json(&["policy", "show"])["policies"]
            .as_array()
            .unwrap()
            .iter()
            .map(|policy| policy["min_verified"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    write(&file, "[home]\nmin_verfied = 3");
    assert!(
        rack.stopped("serve")
            .says(2, &["serve", "--listen", "127.0.0.1:0", "--policy-file", text(&file)])
            .contains("line 2")
    );

    write(
        &file,
        "\u{feff}[home]\r\nmin_verified = 1\r\n[\"home/files\"]\r\nmin_verified = 2\r\nkeep_history = 'forever'\r\n",
    );
    let plane = Plane::over(&rack, &[&nas], &["--policy-file", text(&file)]);
    let is_applied = || series(&plane.metrics(), "surety_policy_file_applied") == Some(1.0);
    assert_eq!((needs(), is_applied()), (vec![1, 2], true));
    assert!(
        plane
            .refusal(409, "POLICY_SET", json!({ "scope": "home", "min_verified": 4 }))
            .contains("policy file")
    );
    nas.json(&["policy", "set", "home/files", "--min-verified", "5"]);
    until("the file wins", || needs() == [1, 2]);

    write(&file, "[home]\nmin_verified = 0");
    until("it says so", || !is_applied());
    write(&file, "[home]\nmin_verified = 3\n['home/later']\nmin_verified = 4");
    until("it names the root", || plane.process.log().contains("home/later"));
    assert_eq!(needs(), [1, 2]);
    nas.put("home/later/a", b"new");
    until("the rest is applied", || needs() == [3, 2, 4] && is_applied());
}

#[test]
fn a_view_that_is_behind_or_partial_is_not_passed_off_as_the_whole() {
    let rack = Rack::new();
    let ([mut nas, mut keeper], guest) = (kept(&rack), rack.node("guest", &[]));
    guest.json(&["join", &nas.word(&["invite", "home", "--root", "files"])]);
    let plane = Plane::over(&rack, &[&nas, &keeper], &[]);
    keeper.stop();
    guest.signal(Signal::STOP);
    write(rack.path("files/only here"), "new");
    nas.json(&["sync"]);
    assert_eq!(plane.call("POLICY_CHECK", json!({}))["unheard"], json!([]));
    nas.stop();
    keeper.start(ROOMY);
    let unheard = |plane: &Plane| {
        plane.call_as(&plane.key, "POLICY_CHECK", json!({ "scope": "home" })).1["unheard"].take()
    };
    until("it says what it has lost sight of", || unheard(&plane) == json!(["home/files"]));

    drop(plane);
    guest.signal(Signal::CONT);
    let plane = Plane::over(&rack, &[&nas, &guest], &[]);
    assert_eq!(unheard(&plane), json!(["home/*"]));
    plane.refusal(503, "POLICY_CHECK", json!({ "scope": "home/docs" }));
}
