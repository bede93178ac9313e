//! Downloads, from a stand-in for the hub on loopback.

use std::fs;
use std::process::Stdio;

use serde_json::json;

use crate::support::mock_hub::{COMMIT, Fault, Hub, etag};
use crate::support::tiny::Tiny;
use crate::support::*;

const PIPELINE: &str = "model: {source: none}\nprompts: {items: [hello]}\ncapture: {x: {layers: all}}";
const GGUF: &str = "model.source=hf:org/repo/tiny.gguf";
const CACHED: &str = "hf/hub/models--org--repo";

fn hub_with_ggufs() -> (Work, Hub) {
    let mut work = Work::with_tiny_model().with_own_caches();
    fs::create_dir(work.path("q4")).unwrap();
    Tiny::new("llama").write_split(&work.path("q4"), "part");
    let folder = work.path("");
    let hub = Hub::start(&mut work, folder);
    (work, hub)
}

#[test]
fn a_gguf_goes_into_the_standard_cache_and_then_needs_no_network() {
    let (work, hub) = hub_with_ggufs();
    let local = work.run(PIPELINE, &["model.source=tiny.gguf"]).array("x");
    for (name, first_url) in
        [("tiny.gguf", "main/tiny.gguf"), ("q4/part-00001-of-00002.gguf@v2", "v2/q4/part-00001-of-00002.gguf")]
    {
        let source = format!("model.source=hf:org/repo/{name}");
        let run = work.run(PIPELINE, &[&source]);
        assert_eq!((run.array("x"), run.manifest()["model"]["commit"].as_str()), (local.clone(), Some(COMMIT)));
        assert_eq!(hub.take_requests()[0], format!("HEAD /org/repo/resolve/{first_url}"));
        assert_eq!((work.run(PIPELINE, &[&source]).array("x"), hub.take_requests()), (local.clone(), vec![]));
    }
    assert!(work.path(&format!("hf/hub/models--org--repo/snapshots/{COMMIT}/q4/part-00002-of-00002.gguf")).exists());
}

fn local(work: &Work) -> ndarray::Array3<f32> {
    work.run(PIPELINE, &["model.source=tiny.gguf"]).array("x")
}

/// Makes the first so many requests of a method go wrong.
fn first(mut count: usize, method: &'static str, fault: Fault) -> impl FnMut(&str) -> Option<Fault> {
    move |request| (request.starts_with(method) && count > 0).then(|| count -= 1).map(|()| fault)
}

#[test]
fn an_error_page_is_never_cached_and_a_passing_error_is_waited_out() {
    for (method, page, cause) in [
        ("GET", Fault::Page(503, "Retry-After: 0\r\n"), "503 Service Unavailable, after 6 tries"),
        ("HEAD", Fault::Page(429, "Retry-After: 0\r\n"), "429 Too Many Requests, after 6 tries"),
        ("HEAD", Fault::Page(429, "RateLimit: \"api\";r=0;t=86400\r\n"), "429 Too Many Requests"),
        ("HEAD", Fault::Page(200, ""), "it is not the hub's"),
    ] {
        let (work, hub) = hub_with_ggufs();
        hub.misbehave(first(6, method, page));
        assert_mentions(&work.refused(1, PIPELINE, &[GGUF]), &["cannot get tiny.gguf from org/repo", cause]);
        hub.misbehave(|_| None);
        assert_eq!(work.run(PIPELINE, &[GGUF]).array("x"), local(&work));
    }
    // A proxy's page in place of the file, and a limit that ends.
    for (method, page) in [("GET", Fault::Page(200, "")), ("HEAD", Fault::Page(429, "RateLimit: \"api\";r=0;t=1\r\n"))]
    {
        let (work, hub) = hub_with_ggufs();
        hub.misbehave(first(1, method, page));
        let exit = work.try_run(PIPELINE, &[GGUF]);
        assert_mentions(&exit.stderr, &[if method == "GET" { "trying again in 1 s" } else { "trying again in 2 s" }]);
        assert_eq!(work.finished(exit).array("x"), local(&work));
    }
}

#[test]
fn a_download_that_is_cut_asks_for_the_rest_in_the_same_run_or_the_next() {
    let gets = |hub: &Hub| Vec::from_iter(hub.take_requests().into_iter().filter(|it| it.starts_with("GET")));
    let (work, hub) = hub_with_ggufs();
    let (url, size) =
        (format!("GET /org/repo/resolve/{COMMIT}/tiny.gguf"), fs::read(work.path("tiny.gguf")).unwrap().len());
    let rest = format!("{url} bytes={}-{}", size / 2, size - 1);
    hub.misbehave(first(1, "GET", Fault::Cut));
    assert_eq!((work.run(PIPELINE, &[GGUF]).array("x"), gets(&hub)), (local(&work), vec![url.clone(), rest.clone()]));

    for is_damaged in [false, true] {
        let (work, hub) = hub_with_ggufs();
        let gives_up = |request: &str| if request.contains("bytes=") { Fault::Page(400, "") } else { Fault::Cut };
        hub.misbehave(move |request| request.starts_with("GET").then(|| gives_up(request)));
        assert_mentions(&work.refused(1, PIPELINE, &[GGUF]), &["400 Bad Request"]);
        if is_damaged {
            work.write(&format!("{CACHED}/blobs/{}.incomplete", etag(&work.path("tiny.gguf"))), vec![0; size / 2]);
        }
        hub.take_requests();
        hub.misbehave(|_| None);
        assert_eq!(work.run(PIPELINE, &[GGUF]).array("x"), local(&work));
        assert_eq!(gets(&hub), [rest.clone(), url.clone()][..1 + usize::from(is_damaged)]);
    }
}

#[test]
fn a_stalled_download_is_tried_again_and_in_the_end_fails() {
    let (mut work, hub) = hub_with_ggufs();
    work.set_env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    hub.misbehave(first(7, "GET", Fault::Stall));
    assert_mentions(&work.refused(1, PIPELINE, &[GGUF]), &["timed out", "after 6 tries"]);
    assert_eq!(work.run(PIPELINE, &[GGUF]).array("x"), local(&work));
}

#[test]
fn a_cache_that_holds_error_pages_is_healed_and_python_reads_it() {
    let (mut work, folder) = (Work::new().with_own_caches(), repo("tests/reference/tiny-llama3"));
    let hub = Hub::start(&mut work, folder.clone());
    let expected = work.run(PIPELINE, &["model.source=hf:org/repo"]).array("x");
    let cached = |file: &str| format!("{CACHED}/snapshots/{COMMIT}/{file}");
    work.write(&cached("config.json"), "{\"error\": \"We had to rate limit you.\"}");
    work.write(&cached("tokenizer.json"), "");
    work.write(&cached("model-00002-of-00002.safetensors"), "<!DOCTYPE html><html>503</html>");
    hub.take_requests();
    assert_eq!(work.run(PIPELINE, &["model.source=hf:org/repo"]).array("x"), expected);
    assert_eq!(hub.take_requests().iter().filter(|it| it.starts_with("GET")).count(), 3);

    let found = work.numpy(
        "import huggingface_hub as hub
(repo,) = hub.scan_cache_dir('hf/hub').repos
path, absent = (hub.try_to_load_from_cache('org/repo', it, 'hf/hub') for it in ('config.json', 'model.safetensors'))
print(json.dumps([sorted(repo.refs), json.load(open(path)), absent is hub._CACHED_NO_EXIST]))",
    );
    assert_eq!(found, json!([["main"], read_json(folder.join("config.json")), true]));

    work.write(&cached("config.json"), "<html>");
    work.set_env("HF_HUB_OFFLINE", "1");
    assert_mentions(
        &work.refused(1, PIPELINE, &["model.source=hf:org/repo"]),
        &["config.json", "may be an error page"],
    );
}

#[test]
fn a_branch_stays_at_the_commit_that_was_first_used() {
    let ((work, hub), later) = (hub_with_ggufs(), "f".repeat(40));
    let commit = |source: &str| work.run(PIPELINE, &[source]).manifest()["model"]["commit"].take();
    assert_eq!(commit(GGUF), COMMIT);
    hub.move_branches_to(&later);
    assert_eq!(commit("model.source=hf:org/repo/q4/part-00001-of-00002.gguf"), later);
    assert_eq!(commit(&format!("{GGUF}@{later}")), later);
    assert_eq!(fs::read_to_string(work.path(&format!("{CACHED}/refs/main"))).unwrap(), COMMIT);
    // As Python does when it fetches.
    work.write(&format!("{CACHED}/refs/main"), &later);
    hub.take_requests();
    assert_eq!((commit(GGUF), hub.take_requests()), (json!(COMMIT), vec![]));
}

#[test]
fn a_404_means_a_missing_file_only_where_that_is_its_cause() {
    let mut work = Work::new().with_own_caches();
    let hub = Hub::start(&mut work, repo("tests/reference/tiny-llama3"));
    assert_mentions(&work.refused(1, PIPELINE, &["model.source=hf:org/repo@none"]), &["no such branch, tag or commit"]);
    // A proxy that breaks after the first file, and then a mirror that gives no reason for what it lacks.
    hub.misbehave(|request| {
        request.contains(COMMIT).then_some(Fault::Page(404, "")).filter(|_| request.starts_with("HEAD"))
    });
    assert_mentions(&work.refused(1, PIPELINE, &["model.source=hf:org/repo"]), &["404 even for files that exist"]);
    let is_absent =
        |request: &str| !repo("tests/reference/tiny-llama3").join(request.rsplit('/').next().unwrap()).exists();
    hub.misbehave(move |request| is_absent(request).then_some(Fault::Page(404, "")));
    work.run(PIPELINE, &["model.source=hf:org/repo"]);
    hub.take_requests();
    work.run(PIPELINE, &["model.source=hf:org/repo"]);
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
#[cfg(target_os = "linux")]
fn on_a_file_system_without_locks_shards_still_download_and_import_a_sound_model() {
    let mut work = Work::new().with_own_caches();
    let _hub = Hub::start(&mut work, repo("tests/reference/tiny-llama3"));
    let source =
        work.write("none.c", "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }");
    let built =
        std::process::Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([work.path("none.so"), source]).status();
    assert!(built.unwrap().success());
    work.set_env("LD_PRELOAD", work.path("none.so").to_str().unwrap());
    assert_mentions(&run_shards_together(&work), &["cannot lock"]);
    work.ok("merge shards --out merged");
    let local = work.run(PIPELINE, &[&format!("model.source={}", repo("tests/reference/tiny-llama3").display())]);
    assert_eq!(work.open("merged").array("x"), local.array("x"));
}

/// Returns their logs.
fn run_shards_together(work: &Work) -> String {
    work.write("p.yaml", PIPELINE.replace("none", "hf:org/repo"));
    let start = |index| {
        let mut command = work.command(&["run", "p.yaml", "--out", "shards", "--shard", &format!("{index}/6")]);
        command.env("TAPLINE_LOG", "tapline=debug").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let outputs = [0, 1, 2, 3, 4, 5].map(start).map(|child| child.wait_with_output().unwrap());
    let log = String::from_iter(outputs.iter().map(|output| String::from_utf8_lossy(&output.stderr)));
    assert!(outputs.iter().all(|output| output.status.success()), "{log}");
    log
}

#[test]
fn a_sharded_checkpoint_is_downloaded_once() {
    let (mut work, folder) = (Work::new().with_own_caches(), repo("tests/reference/tiny-llama3"));
    let hub = Hub::start(&mut work, folder.clone());
    let local = work.run(PIPELINE, &[&format!("model.source={}", folder.display())]).array("x");
    assert_eq!(work.run(PIPELINE, &["model.source=hf:org/repo"]).array("x"), local);
    assert!(hub.take_requests().contains(&format!("GET /org/repo/resolve/{COMMIT}/model-00002-of-00002.safetensors")));
    assert_eq!((work.run(PIPELINE, &["model.source=hf:org/repo"]).array("x"), hub.take_requests()), (local, vec![]));
}

#[test]
fn shards_that_start_together_download_and_import_the_model_once() {
    let mut work = Work::new().with_own_caches();
    let hub = Hub::start(&mut work, repo("tests/reference/tiny-llama3"));
    let log = run_shards_together(&work);
    assert!(log.matches("importing").count() == 1, "{log}");

    let requests = hub.take_requests();
    for file in ["model-00001-of-00002.safetensors", "tokenizer.json", "/config.json"] {
        assert_eq!(requests.iter().filter(|it| it.starts_with("GET") && it.ends_with(file)).count(), 1, "{requests:?}");
    }
    work.ok("merge shards --out merged");
}

#[test]
fn the_hubs_variables_are_honoured_and_its_refusals_explained() {
    let (mut work, hub) = hub_with_ggufs();
    let refused = |work: &Work, name| work.refused(1, PIPELINE, &[&format!("model.source=hf:org/{name}")]);
    assert_mentions(&refused(&work, "repo/other.gguf"), &["other.gguf", "no such file"]);
    assert_mentions(&work.refused(2, PIPELINE, &["model.source=hf:org/repo"]), &["hf:org/repo:tiny"]);
    assert_mentions(&refused(&work, "gated/tiny.gguf"), &["HF_TOKEN"]);
    work.write("hf/token", "secret\n");
    work.run(PIPELINE, &["model.source=hf:org/private/tiny.gguf"]);
    work.write("hf/token", "expired");
    work.set_env("HF_TOKEN", "secret");
    work.run(PIPELINE, &["model.source=hf:org/gated/tiny.gguf"]);

    hub.take_requests();
    work.set_env("HF_HUB_OFFLINE", "1");
    assert_mentions(&refused(&work, "repo/tiny.gguf"), &["HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), [""; 0]);
}
