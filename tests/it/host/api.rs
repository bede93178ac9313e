//! The route that runs a pipeline.

use super::*;
use crate::support::*;

const BOTH: &str = "generate: {max_tokens: 6, logprobs: 1}
capture: {x: {layers: [0, 2], tokens: all}, mean: {layers: 1, pool: mean, tokens: all, index: false}}";

#[test]
fn an_answer_holds_what_a_run_folder_does_whole_or_streamed() {
    let work = Work::with_tiny_model();
    work.write("served/p.yaml", format!("{TINY}{BOTH}"));
    let (host, prompts) = (work.serve(), json!(["first", {"text": "the second", "id": 7}]));
    let run = work.run(&format!("model: {{source: tiny.gguf}}\n{BOTH}"), &[&format!("prompts.items={prompts}")]);

    let whole = host.run("p", json!({"prompts": prompts})).json(200);
    assert_eq!(whole["revision"], host.listed("p")["revision"]);
    for field in ["id", "text", "token_ids", "frames", "usage"] {
        assert_eq!(Json::from_iter([0, 1].map(|prompt| whole["results"][prompt][field].clone())), run.results(field));
    }
    let (x, mean) = (&whole["captures"]["x"], &whole["captures"]["mean"]);
    assert_equal(array(x).view(), run.array("x").view());
    assert_equal(array(mean).view(), run.array("mean").view());
    assert_eq!((&x["index"], &mean["index"]), (&json!(run.lines("x.index.jsonl")), &Json::Null));
    assert_eq!(x["rows"], run.manifest()["captures"]["x"]["rows"]);

    let events = Vec::from_iter(host.stream("p", json!({"prompts": prompts})));
    let named = |name: &'static str| events.iter().filter(move |event| event.0 == name).map(|event| &event.1);
    assert_eq!(
        [&events[0].0, &events[1].0, &events[2].0, &events[events.len() - 1].0],
        ["start", "token", "frame", "done"]
    );
    for prompt in [0, 1] {
        let text: String =
            named("token").filter(|it| it["prompt"] == prompt).map(|it| it["text"].as_str().unwrap()).collect();
        assert_eq!([&json!(text), &named("result").nth(prompt).unwrap()["text"]], [&run.results("text")[prompt]; 2]);
    }
    let mut frames = Vec::from_iter(named("frame").filter(|frame| frame["capture"] == "x"));
    frames.sort_by_key(|frame| (frame["prompt"].as_u64(), frame["position"].as_u64()));
    let values = frames.iter().flat_map(|frame| floats(&frame["data"])).collect();
    assert_equal(Array3::from_shape_vec((frames.len(), 2, 32), values).unwrap().view(), run.array("x").view());
    assert_eq!(named("frame").count(), frames.len() + 2);
}

#[test]
fn the_example_client_gets_the_arrays_of_a_run_into_numpy() {
    let work = Work::new();
    let run = work.run_example("quickstart", &[]);
    work.write("served/quickstart.yaml", std::fs::read(repo("pipelines/quickstart.yaml")).unwrap());
    let (host, client, rows) = (work.serve(), repo("examples/client.py"), repo("pipelines/data/statements.csv"));
    let printed = work.python(&[client.to_str().unwrap(), &host.url, "quickstart", rows.to_str().unwrap()]);
    assert_mentions(&printed, &["resid (24, 3, 576)"]);
    assert_equal(
        ndarray_npy::read_npy::<_, Array3<f32>>(work.path("resid.npy")).unwrap().view(),
        run.array("resid").view(),
    );
}

#[test]
fn a_request_adds_stops_and_sets_the_seed_and_without_one_each_draws_its_own() {
    let work = Work::with_flat_model();
    work.write("served/say.yaml", saying("one two three").replace("]}\n", "], stop: ee}"));
    work.write("served/random.yaml", format!("{TINY}generate: {{max_tokens: 12, sampler: [{{temperature: 1}}]}}"));
    let host = work.serve();
    let text = |body| host.run("say", body).json(200)["results"][0]["text"].clone();
    assert_eq!(text(json!({"prompts": ["q"], "stop": []})), "one two thr");
    assert_eq!(text(json!({"prompts": ["q"], "stop": " two"})), "one");
    assert_eq!(text(json!({"prompts": ["q"], "max_tokens": 2})), "on");

    let sample = |seed: &Json| host.run("random", json!({"prompts": ["q"], "seed": seed})).json(200);
    let (first, second) = (sample(&Json::Null), sample(&Json::Null));
    assert_ne!(first["results"], second["results"]);
    assert_eq!(sample(&first["seed"])["results"], first["results"]);
}

#[test]
fn each_jobs_sinks_write_into_a_folder_of_its_own() {
    let work = Work::with_tiny_model();
    let sinks = "plugins: {stats: {source: builtin:stats}}\noutput: {sinks: [{plugin: stats}]}";
    work.write("served/p.yaml", format!("{TINY}capture: {{x: {{layers: 0, save: false}}}}\n{sinks}"));
    let host = work.serve();
    let written = [json!(["a"]), json!(["a", "b"])].map(|prompts| {
        let answer = host.run("p", json!({"prompts": prompts})).json(200);
        assert_eq!(answer["captures"], json!({}));
        let folder = work.path(&format!("runs/p/{}/plugins/stats", answer["job"].as_str().unwrap()));
        let mut files = Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
        files.sort();
        Vec::from_iter(files.iter().map(|file| std::fs::read(file).unwrap()))
    });
    assert!(!written[0].is_empty() && written[0] != written[1]);
    host.run("p", json!({"prompts": [""]})).error(400);
    assert_eq!(std::fs::read_dir(work.path("runs/p")).unwrap().count(), 2);
}

#[test]
fn a_guest_that_traps_fails_its_own_job_only() {
    let work = Work::with_flat_model();
    work.write("served/p.yaml", rogue("panic"));
    let host = work.serve();
    for _ in 0..2 {
        assert_mentions(&host.run("p", json!({"prompts": ["a", "b"]})).error(500), &["plugin `rogue`", "panicked"]);
        let (name, event) = host.stream("p", json!({"prompts": ["a", "b"]})).last().unwrap();
        assert_eq!((name.as_str(), &event["error"]["type"]), ("error", &json!("server_error")));
        assert_eq!(host.run("p", json!({"prompts": ["a"]})).json(200)["results"][0]["usage"]["generated"], 500);
    }
}

#[test]
fn mistakes_are_json_with_the_right_status() {
    let work = Work::with_tiny_model();
    work.write("served/p.yaml", format!("{TINY}capture: {{x: {{layers: 0}}}}"));
    work.write("served/skip.yaml", format!("{TINY}capture: {{x: {{layers: 0}}}}\non_error: skip"));
    work.write("served/broken.yaml", format!("{TINY}capture: {{x: {{layers: 9}}}}"));
    let host = work.serve();
    let json = [("content-type", "application/json; charset=utf-8")];
    let cases = [
        (host.get("/v2"), 404, "no such route"),
        (host.get("/v1/pipelines/p/run"), 405, "another method"),
        (host.run("q", json!({"prompts": ["a"]})), 404, "no pipeline `q`"),
        (host.run("..%2Fserved%2Fp", json!({"prompts": ["a"]})), 404, "no pipeline"),
        (host.run("%FF", json!({"prompts": ["a"]})), 400, "UTF-8"),
        (host.run("broken", json!({"prompts": ["a"]})), 503, "broken.yaml:2: there is no layer 9"),
        (host.send("POST", "/v1/pipelines/p/run", &json, "{\"prompts\": ["), 400, "JSON object"),
        (host.send("POST", "/v1/pipelines/p/run", &json, &"{\"a\":".repeat(100_000)), 400, "nested over 128 deep"),
        (host.run("p", json!({})), 400, "`prompts` is missing"),
        (host.run("p", json!({"prompts": []})), 400, "no prompts"),
        (host.run("p", json!({"prompts": [1]})), 400, "list of texts"),
        (host.run("p", json!({"prompts": ["a", {"txt": "b"}], "stream": true})), 400, "prompt 1: there is no column"),
        (host.run("p", json!({"prompts": ["a".repeat(3000)]})), 400, "the context holds 2048"),
        (host.run("p", json!({"prompts": ["a"], "max_tokens": 1})), 400, "`max_tokens` is not supported"),
        (host.run("p", json!({"prompts": ["a"], "file": "x.csv"})), 400, "`file` is not supported"),
        (host.run("p", json!({"prompts": ["a"], "template": "{{ 1 }}"})), 400, "`template` is not supported"),
    ];
    cases.iter().for_each(|(answer, status, part)| assert_mentions(&answer.error(*status), &[part]));

    let skipped = host.run("skip", json!({"prompts": ["", "{{ 7 * 7 }}"]})).json(200);
    assert_eq!(skipped["results"][0]["error"], "the prompt is empty");
    assert_eq!(
        (&skipped["results"][1]["usage"]["prompt"], &skipped["captures"]["x"]["shape"][0]),
        (&json!(12), &json!(1))
    );
    assert_eq!(host.run("skip", json!({"prompts": [""]})).json(200)["captures"]["x"]["shape"], json!([0, 1, 32]));
}

#[test]
fn accept_is_read_by_its_weights_in_any_case_and_a_body_as_python_writes_it() {
    let work = Work::with_tiny_model();
    work.write("served/p.yaml", format!("{TINY}capture: {{x: {{layers: 0}}}}"));
    let (host, body) = (work.serve(), r#"{"prompts": [{"text": "a", "id": 123456789012345678901234, "loss": NaN}]}"#);
    for (accept, is_npz) in [
        ("application/json, application/x-npz;q=0", false),
        ("application/x-npz; Q=0.5, */*", false),
        ("text/html; note=npz", false),
        ("APPLICATION/X-NPZ", true),
        ("application/json;q=0.2, */*, application/zip;q=0.5", true),
    ] {
        let answer =
            host.send("POST", "/v1/pipelines/p/run", &[("content-type", "application/json"), ("accept", accept)], body);
        assert_eq!(answer.body.starts_with(b"PK"), is_npz, "{accept}");
        assert!(is_npz || answer.json(200)["results"][0]["id"] == "123456789012345678901234");
    }
}
