//! Sharing a batch, the queue, slow neighbours and the end.

use std::io::Read;

use super::*;
use crate::support::*;

const ENDLESS: &str = "generate: {}\ncapture: {x: {layers: all, tokens: generated}}\n";

#[test]
fn a_capture_job_keeps_its_early_exit_beside_a_generating_one_and_neither_changes_the_other() {
    let mut work = Work::new();
    work.set_env("TAPLINE_LOG", "tapline::engine=trace");
    let model = format!("model: {{source: '{SMOL}', weights: f32}}\n");
    let chat = format!(
        "{model}prompts: {{chat: true}}\ngenerate: {{max_tokens: 60}}\ncapture: {{x: {{layers: -1, tokens: generated}}}}"
    );
    let read = format!("{model}capture: {{x: {{layers: [3, 9], tokens: prompt}}}}");
    work.write("served/chat.yaml", &chat);
    work.write("served/read.yaml", &read);
    let (story, texts) = (
        json!(["Write a long story about a lighthouse."]),
        json!(["<|im_start|>system\nYou are", "Lodz is in Poland."]),
    );

    let host = work.serve();
    let mut events = host.stream("chat", json!({"prompts": story}));
    events.find(|(name, _)| name == "token");
    let beside = host.run("read", json!({"prompts": texts})).json(200);
    assert!(host.metric("sequences") > 0);
    host.wait_for("a step that leaves early", || host.log().contains("left early"));
    // A job that needs every layer shares the stream's steps.
    host.run("chat", json!({"prompts": ["Hi"], "max_tokens": 2})).json(200);
    assert!(host.metric("shared_steps_total") > 0);
    let events = Vec::from_iter(events);
    assert_eq!(host.metric("model_loads_total"), 1);
    drop(host);

    assert_equal(
        array(&beside["captures"]["x"]).view(),
        work.run(&read, &[&format!("prompts.items={texts}")]).array("x").view(),
    );
    let alone = work.run(&chat, &[&format!("prompts.items={story}")]);
    assert_eq!(events[events.len() - 2].1["text"], alone.results("text")[0]);
    let values = events.iter().filter(|(name, _)| name == "frame").flat_map(|(_, frame)| floats(&frame["data"]));
    assert_equal(Array3::from_shape_vec((60, 1, 576), values.collect()).unwrap().view(), alone.array("x").view());
}

#[test]
fn workers_and_sessions_share_the_weights_and_agree() {
    let work = Work::with_tiny_model();
    let pipeline = format!("{TINY}generate: {{max_tokens: 40}}\ncapture: {{x: {{layers: 1, tokens: all}}}}\n");
    work.write("served/wide.yaml", &pipeline);
    work.write(
        "served/narrow.yaml",
        format!("{pipeline}session: {{sequences: 2, cache: 256}}").replace("../", "../served/../"),
    );
    work.write("served/tapline.toml", "workers = 2");
    let (host, body) = (work.serve(), json!({"prompts": ["one", "two", "three"]}));
    let expected = array(&host.run("wide", body.clone()).json(200)["captures"]["x"]);
    std::thread::scope(|scope| {
        for name in ["wide", "narrow"].repeat(4) {
            let check = || {
                assert_equal(array(&host.run(name, body.clone()).json(200)["captures"]["x"]).view(), expected.view())
            };
            scope.spawn(check);
        }
    });
    assert_eq!((host.metric("model_loads_total"), host.metric("models")), (1, 1));
}

#[test]
fn a_slow_plugin_holds_up_only_its_own_job_and_a_full_queue_says_so() {
    let work = Work::with_flat_model();
    let one_slot = "\nsession: {sequences: 1}";
    work.write("served/slow.yaml", rogue("sleep").replace("500", "2") + one_slot);
    work.write("served/endless.yaml", rogue("sleep").replace("\"from\":1", "\"from\":0") + one_slot);
    work.write("served/quick.yaml", saying("hi") + one_slot);
    work.write("served/tapline.toml", "queue = 2");
    let host = work.serve();

    let _first = host.connect("endless", json!({"prompts": ["a"]}));
    host.wait_for("the first job", || host.metric("steps_total") > 0);
    assert_eq!(said(&host, "quick"), "hi");
    assert!(host.metric("steps_total") < 20, "the slow job's generation ran ahead without bound");

    let _second = host.connect("slow", json!({"prompts": ["a", "b"]}));
    host.wait_for("a full queue", || host.metric("jobs") == 2);
    let refused = host.run("quick", json!({"prompts": ["q"]}));
    assert_mentions(&refused.error(429), &["queue"]);
    assert_eq!(refused.headers["retry-after"], "1");
}

#[test]
fn a_client_that_leaves_or_stops_reading_frees_its_sequences() {
    let work = Work::with_flat_model();
    work.write("served/endless.yaml", format!("{TINY}{ENDLESS}session: {{sequences: 8}}"));
    work.write("served/quick.yaml", saying("hi") + "session: {sequences: 8}");
    work.write("served/tapline.toml", "[limits]\nresponse = '4GiB'");
    let (host, prompts) = (work.serve(), vec!["q"; 1000]);
    let is_empty = || (host.metric("jobs"), host.metric("sequences")) == (0, 0);

    for stream in [false, true] {
        let client = host.connect("endless", json!({"prompts": prompts, "stream": stream}));
        host.wait_for("the job", || host.metric("sequences") == 1000);
        assert_eq!(said(&host, "quick"), "hi");
        drop(client);
        host.wait_for("the job's end", is_empty);
    }

    work.write("served/tapline.toml", "[limits]\nresponse = '4GiB'\nstall = '1s'");
    host.post("/v1/reload", json!({})).json(200);
    let (mut client, mut sent) = (host.connect("endless", json!({"prompts": prompts, "stream": true})), Vec::new());
    host.wait_for("the job", || host.metric("sequences") > 0);
    host.wait_for("the job's end", is_empty);
    let _ = client.read_to_end(&mut sent);
    assert!(!String::from_utf8_lossy(&sent).contains("event: done"));
}

#[test]
fn sigterm_lets_jobs_finish_until_the_time_to_drain_is_up() {
    let work = Work::with_flat_model();
    work.write("served/p.yaml", format!("{TINY}{ENDLESS}"));
    let mut host = work.serve();
    let events = host.stream("p", json!({"prompts": ["a", "b", "c", "d"]}));
    host.terminate();
    host.wait_for("the port to close", || std::net::TcpStream::connect(&host.url["http://".len()..]).is_err());
    let names = Vec::from_iter(events.map(|(name, _)| name).filter(|name| name != "token" && name != "frame"));
    assert_eq!(names, ["start", "result", "result", "result", "result", "done"]);
    assert_eq!(host.wait().code(), Some(0));

    work.write("served/tapline.toml", "drain = '100ms'");
    let mut host = work.serve();
    let _unread = host.stream("p", json!({"prompts": vec!["q"; 200]}));
    host.terminate();
    assert_eq!(host.wait().code(), Some(0));
}
