//! The names that a model can have, and `tapline models`.

use std::fs;

use serde_json::{Value as Json, json};
use tapline::models::Source;

use crate::support::mock_hub::{COMMIT, Fault, Hub, etag};
use crate::support::tiny::Tiny;
use crate::support::*;

const PIPELINE: &str = "model: {source: tiny.gguf}\nprompts: {items: [hello]}\ncapture: {x: {layers: all}}";
const CACHED: &str = "hf/hub/models--org--repo";

#[test]
fn names_are_read_as_people_paste_them() {
    let work = Work::new();
    work.write("models/here/config.json", "{}");
    let parse = |text: &str| Source::parse(text, &work.path("")).map(|it| it.to_string()).map_err(|it| it.to_string());
    for (written, meant) in [
        ("gpt2", "hf:gpt2"),
        ("Qwen/Qwen2.5-0.5B", "hf:Qwen/Qwen2.5-0.5B"),
        ("EleutherAI/pythia-160m@step1000", "hf:EleutherAI/pythia-160m@step1000"),
        ("o/r-GGUF:Q4_K_M@refs/pr/1", "hf:o/r-GGUF:Q4_K_M@refs/pr/1"),
        ("hf:o/r@v2:Q4_K_M", "hf:o/r:Q4_K_M@v2"),
        ("hf:o/r/a:b.gguf", "hf:o/r/a:b.gguf"),
        ("hf:models/here", "hf:models/here"),
        ("hf://o/r/q/x.gguf", "hf:o/r/q/x.gguf"),
        ("hf://models/o/r@refs/pr/1/x.gguf", "hf:o/r/x.gguf@refs/pr/1"),
        ("hf.co/o/r:Q8_0", "hf:o/r:Q8_0"),
        ("huggingface.co/gpt2/blob/main/config.json", "hf:gpt2"),
        ("https://huggingface.co/o/r/?library=transformers#usage", "hf:o/r"),
        ("https://www.huggingface.co/o/r/tree/step1000", "hf:o/r@step1000"),
        ("https://huggingface.co/o/tree/tree/refs%2Fpr%2F1", "hf:o/tree@refs/pr/1"),
        ("https://huggingface.co/o/r/tree/main/Q4_K_M", "hf:o/r:Q4_K_M"),
        ("https://huggingface.co/o/r/commit/0123abc", "hf:o/r@0123abc"),
        ("https://huggingface.co/o/r/blob/v2/q/a%20b.gguf", "hf:o/r/q/a b.gguf@v2"),
        ("https://hf.co/o/r/resolve/main/x.gguf?download=true", "hf:o/r/x.gguf"),
        ("https://huggingface.co/o/r?show_file_info=q%2Fx.gguf", "hf:o/r/q/x.gguf"),
        ("ollama:qwen3", "ollama:qwen3:latest"),
        ("ollama:registry.ollama.ai/library/qwen3:8b", "ollama:qwen3:8b"),
    ] {
        assert_eq!(parse(written).as_deref(), Ok(meant), "{written}");
        assert_eq!(parse(meant).as_deref(), Ok(meant));
    }
    assert_eq!(parse("models/here"), Ok(work.path("models/here").display().to_string()));
    for (written, cause) in [
        ("models/x.gguf", "cannot open the model"),
        ("absent/x.GGUF", "cannot open the model"),
        ("./gpt2", "cannot open the model"),
        ("~/gpt2", "cannot open the model"),
        ("absent/", "cannot open the model"),
        ("runs/a/checkpoint-5", "cannot open the model"),
        ("models/hree", "write hf:models/hree"),
        ("o/r/x.gguf", "write hf:o/r/x.gguf"),
        ("hf:o/r:", "not of the form"),
        ("hf:o/r@../x", "not of the form"),
        ("ollama:", "not of the form"),
        ("https://huggingface.co", "not the address"),
        ("https://huggingface.co/datasets/wikitext", "not the address"),
        ("https://huggingface.co/o/r/blob/main/step5/config.json", "not the address"),
        ("https://huggingface.co/o/r/blob/main/..%2Fx.gguf", "not the address"),
        ("https://example.org/x.gguf", "not on huggingface.co"),
    ] {
        assert_mentions(&parse(written).expect_err(written), &[cause]);
    }
}

/// Serves the folder `remote`, in which each of these files is a tiny model.
fn hub_with(files: &[&str]) -> (Work, Hub) {
    let mut work = Work::with_tiny_model().with_own_caches();
    for file in files {
        work.write(&format!("remote/{file}"), fs::read(work.path("tiny.gguf")).unwrap());
    }
    let folder = work.path("remote");
    let hub = Hub::start(&mut work, folder);
    (work, hub)
}

/// Runs with this source, and returns the manifest.
fn run(work: &Work, source: &str, sets: &[&str]) -> Json {
    work.run(PIPELINE, &[&[&*format!("model.source={source}")], sets].concat()).manifest()
}

fn refused(work: &Work, source: &str) -> String {
    work.refused(2, PIPELINE, &[&format!("model.source={source}")])
}

/// The files fetched since the last call.
fn fetched(hub: &Hub) -> Vec<String> {
    let gets = hub.take_requests().into_iter().filter(|request| request.starts_with("GET /org"));
    gets.map(|request| request.splitn(6, '/').last().unwrap().to_owned()).collect()
}

#[test]
fn a_tag_chooses_a_gguf_once_and_for_all() {
    let files =
        ["m-Q4_K.gguf", "m-UD-Q4_K.gguf", "mtp-m-Q4_K.gguf", "m.BF16.gguf", "m.f16.gguf", "a-Q2.gguf", "b-Q2.gguf"];
    let (mut work, hub) = hub_with(&files);
    fs::create_dir(work.path("remote/Q4_K_M")).unwrap();
    Tiny::new("llama").write_split(&work.path("remote/Q4_K_M"), "m-Q4_K_M");
    let parts = ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"];

    let manifest = run(&work, "org/repo:q4_k_m", &[]);
    assert_eq!((fetched(&hub), &manifest["model"]["commit"]), (parts.map(String::from).to_vec(), &json!(COMMIT)));
    assert_eq!(manifest["pipeline"]["model"], json!({"source": "hf:org/repo:q4_k_m"}));
    hub.move_branches_to(&"f".repeat(40));
    let again = run(&work, "https://huggingface.co/org/repo/tree/main/Q4_K_M", &[]);
    assert_eq!((&again["model"]["commit"], hub.take_requests()), (&json!(COMMIT), vec![]));

    // These files have one content, so only the first is downloaded.
    for (tag, file) in [("Q4_K@v2", "m-Q4_K.gguf"), ("UD-Q4_K@v2", "m-UD-Q4_K.gguf"), ("F16@v2", "m.f16.gguf")] {
        run(&work, &format!("hf:org/repo:{tag}"), &[]);
        let requests = hub.take_requests();
        assert!(requests[0] == "GET /api/models/org/repo/revision/v2" && requests[1].ends_with(file), "{requests:?}");
    }
    assert_mentions(&refused(&work, "hf:org/repo:Q2"), &["2 GGUFs named `Q2`", "hf:org/repo/a-Q2.gguf\n"]);
    assert_mentions(&refused(&work, "hf:org/repo:Q9@v2"), &["no GGUF named `Q9`", "hf:org/repo:Q4_K_M@v2\n"]);
    assert_mentions(&refused(&work, "hf:org/repo"), &["7 GGUFs", "hf:org/repo:BF16\n"]);
    hub.misbehave(|request| request.contains("/api/").then_some(Fault::Page(200, "")));
    assert_mentions(&work.refused(1, PIPELINE, &["model.source=hf:org/repo:BF16"]), &["it is not the hub's"]);

    // As on a machine where another program filled the hub's cache.
    fs::remove_dir_all(work.path("cache")).unwrap();
    work.set_env("HF_HUB_OFFLINE", "1");
    hub.take_requests();
    assert_eq!(run(&work, "hf:org/repo:Q4_K_M", &[])["model"]["sha256"], manifest["model"]["sha256"]);
    assert_mentions(&refused(&work, "hf:org/repo:BF16"), &["HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_repository_with_one_gguf_and_no_checkpoint_means_that_gguf() {
    let (work, hub) = hub_with(&["m.gguf"]);
    // Many such repositories have their original's settings.
    work.write("remote/config.json", fs::read(repo("tests/reference/tiny-llama3/config.json")).unwrap());
    assert_mentions(&work.refused(2, PIPELINE, &["model.source=org/repo", "model.weights=f32"]), &["only GGUFs"]);
    assert_eq!(fetched(&hub), ["config.json"]);
    let manifest = run(&work, "org/repo", &["generate={max_tokens: 2, draft: {kind: model, source: repo}}"]);
    assert_eq!(manifest["pipeline"]["model"], json!({"source": "hf:org/repo"}));
    assert_eq!(manifest["pipeline"]["generate"]["draft"]["source"], "hf:repo");
    hub.take_requests();
    assert_eq!(run(&work, "hf:org/repo", &[])["model"]["sha256"], etag(&work.path("tiny.gguf")));
    assert_mentions(&work.refused(2, PIPELINE, &["model.source=org/repo", "model.weights=f16"]), &["with a GGUF"]);
    assert_eq!(hub.take_requests(), [""; 0]);

    // A quantised model never stands in for a checkpoint that cannot be imported.
    work.write("remote/model.safetensors", "");
    work.write("remote/config.json", r#"{"architectures": ["Unheard"]}"#);
    hub.move_branches_to(&"f".repeat(40));
    for is_cached in [false, true] {
        assert_mentions(&work.refused(2, PIPELINE, &["model.lora=org/repo@v2"]), &["cannot load the LoRA", "m.gguf"]);
        assert_eq!(hub.take_requests().is_empty(), is_cached);
    }
    assert_mentions(&refused(&work, "org/repo@v2"), &["Unheard"]);
}

#[test]
#[cfg(feature = "media")]
fn a_tag_brings_its_projector_unless_another_is_named() {
    let (work, hub) = hub_with(&["Q8_0/m-Q8_0.gguf"]);
    for (file, kind) in [("mmproj-BF16.gguf", "qwen2vl_merger"), ("mmproj-F16.gguf", "gemma3")] {
        Tiny::projector(kind).write(&work.path(&format!("remote/{file}")));
    }
    run(&work, "org/repo:Q8_0", &["model.projector=org/repo:bf16"]);
    assert_eq!(fetched(&hub), ["Q8_0/m-Q8_0.gguf", "mmproj-BF16.gguf"]);
    let projector = run(&work, "org/repo:Q8_0", &[])["model"]["projector"].take();
    assert_eq!(projector["sha256"], etag(&work.path("remote/mmproj-F16.gguf")));
}

/// Stores a model as `ollama pull` would. Each layer is a kind and a file.
fn pull(work: &Work, manifest: &str, layers: &[(&str, &str)]) {
    let layers = layers.iter().map(|(kind, file)| {
        let hash = etag(&work.path(file));
        work.write(&format!("store/blobs/sha256-{hash}"), fs::read(work.path(file)).unwrap());
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}")})
    });
    let content = json!({"schemaVersion": 2, "layers": Vec::from_iter(layers)});
    work.write(&format!("store/manifests/{manifest}"), content.to_string());
}

#[test]
fn ollamas_store_is_read_in_place() {
    let mut work = Work::with_tiny_model().with_own_caches();
    work.set_env("OLLAMA_MODELS", work.path("store").to_str().unwrap());
    assert_mentions(&refused(&work, "ollama:tiny"), &["ollama pull tiny:latest", "OLLAMA_MODELS"]);
    work.write("text", "{{ .Prompt }}");
    let (model, library) = (("model", "tiny.gguf"), "registry.ollama.ai/library");
    pull(&work, &format!("{library}/tiny/latest"), &[("template", "text"), model]);
    pull(&work, "registry.ollama.ai/me/tiny/1b-q4_K_M", &[model]);
    pull(&work, "hf.co/org/repo/Q8_0", &[model]);
    pull(&work, &format!("{library}/tiny/cloud"), &[]);
    pull(&work, &format!("{library}/tiny/tuned"), &[model, ("adapter", "text")]);
    for name in ["ollama:tiny:latest", "ollama:me/tiny:1b-q4_k_m", "ollama:hf.co/org/repo:Q8_0"] {
        let manifest = run(&work, name, &[]);
        assert_eq!(manifest["model"]["sha256"], etag(&work.path("tiny.gguf")));
        assert_eq!(manifest["pipeline"]["model"], json!({"source": name}));
    }
    assert_mentions(&refused(&work, "ollama:tiny:8b"), &["ollama:me/tiny:1b-q4_K_M\n", "ollama:tiny:latest\n"]);
    assert_mentions(&refused(&work, "ollama:tiny:cloud"), &["no model GGUF"]);
    assert_mentions(&refused(&work, "ollama:tiny:tuned"), &["`model.lora`"]);
    assert_mentions(&work.refused(2, PIPELINE, &["model.lora=ollama:tiny:tuned"]), &[&etag(&work.path("text"))]);
    if cfg!(feature = "media") {
        Tiny::projector("gemma3").write(&work.path("eyes.gguf"));
        pull(&work, &format!("{library}/tiny/vision"), &[model, ("projector", "eyes.gguf")]);
        for line in ["inspect ollama:tiny:vision", "inspect ollama:tiny --projector ollama:tiny:vision"] {
            assert_mentions(&work.ok(line), &["media         vision"]);
        }
    }
    fs::remove_dir_all(work.path("store/blobs")).unwrap();
    assert_mentions(&work.refused(1, PIPELINE, &["model.source=ollama:tiny"]), &["pull tiny:latest again"]);
}

/// Each entry of `tapline models` as its name, kind and weights.
fn listed(work: &Work) -> Vec<String> {
    let entries: Vec<Json> = serde_json::from_str(&work.ok("models --json")).unwrap();
    let line = |entry: &Json| {
        Vec::from_iter(["name", "kind", "weights"].iter().filter_map(|key| entry[key].as_str())).join(" ")
    };
    entries.iter().map(line).collect()
}

/// What `huggingface_hub` finds in its cache: the number of damaged repositories, and the refs of the others.
fn scanned(work: &Work) -> Json {
    work.numpy(
        "import huggingface_hub as hub
found = hub.scan_cache_dir('hf/hub')
print(json.dumps([len(found.warnings), {repo.repo_id: sorted(repo.refs) for repo in found.repos}]))",
    )
}

#[test]
fn cached_models_are_listed_and_only_what_is_named_is_removed() {
    let (work, hub) = hub_with(&["m-Q8_0.gguf"]);
    assert_eq!(work.ok("models"), "No models are cached.\n");
    for entry in fs::read_dir(repo("tests/reference/tiny-llama3")).unwrap().flatten() {
        work.write(&format!("remote/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
    }
    run(&work, "org/repo", &[]);
    run(&work, "org/repo", &["model.weights=f32"]);
    run(&work, "org/repo:Q8_0", &[]);
    hub.move_branches_to(&"f".repeat(40));
    run(&work, "org/repo@step1000", &["model.weights=q8_0"]);
    run(&work, "remote", &[]);
    work.write("cache/models/llama-0123-f16-r1.gguf", "from an earlier release");
    work.write(&format!("{CACHED}/blobs/0123.incomplete"), "");
    // Python's, and of no use to tapline.
    for (file, content) in [("config.json", r#"{"model_type": "resnet"}"#), ("model.safetensors", "")] {
        work.write(&format!("hf/hub/models--org--other/snapshots/{COMMIT}/{file}"), content);
    }
    let local = format!("{} imported f16", work.path("remote").canonicalize().unwrap().display());
    let all = [
        &local,
        "hf:org/repo checkpoint",
        "hf:org/repo unfinished",
        "hf:org/repo imported f16",
        "hf:org/repo imported f32",
        "hf:org/repo:Q8_0 gguf",
        "hf:org/repo@step1000 checkpoint",
        "hf:org/repo@step1000 imported q8_0",
        "llama-0123-f16-r1.gguf imported f16",
    ];
    assert_eq!(listed(&work), all);
    assert_mentions(&work.ok("models"), &["23 B  imported f16           llama-0123-f16-r1.gguf"]);
    work.wrong("models remove org/repo org/other", "nothing is cached as `org/other`");
    assert_eq!(listed(&work), all);

    assert_eq!(work.ok("models remove org/repo --weights f32").lines().count(), 2);
    assert_mentions(&work.ok("models remove llama-0123-f16-r1.gguf"), &["Freed 23 B"]);
    // The other revision has the same blobs, and must keep them.
    work.ok("models remove https://huggingface.co/org/repo/tree/main remote/");
    assert_eq!(listed(&work), all[5..8]);
    hub.take_requests();
    run(&work, "org/repo@step1000", &["model.weights=q8_0"]);
    assert_eq!(hub.take_requests(), [""; 0]);

    work.ok("models remove org/repo:q8_0");
    assert!(!work.path(&format!("{CACHED}/blobs/{}", etag(&work.path("tiny.gguf")))).exists());
    assert_eq!(scanned(&work), json!([0, {"org/other": [], "org/repo": ["step1000"]}]));
    work.ok("models remove hf:org/repo@step1000");
    assert_eq!((listed(&work), scanned(&work)), (vec![], json!([0, {"org/other": []}])));
    assert_eq!(fs::read_dir(work.path("cache/models")).unwrap().count(), 0);
    assert_eq!(run(&work, "org/repo:Q8_0", &[])["model"]["commit"], "f".repeat(40));
}

#[test]
fn a_blob_that_python_shares_between_repositories_is_left_to_it() {
    let (work, _hub) = hub_with(&["m.gguf"]);
    run(&work, "hf:org/repo/m.gguf", &[]);
    let (blob, shared) =
        (format!("{CACHED}/blobs/{}", etag(&work.path("tiny.gguf"))), work.write("hf/hub/blobs/ab/ab", ""));
    fs::rename(work.path(&blob), &shared).unwrap();
    std::os::unix::fs::symlink(&shared, work.path(&blob)).unwrap();
    assert_mentions(&work.tapline(&["models", "remove", "hf:org/repo/m.gguf"]).stderr, &["hf cache prune"]);
    assert!(shared.exists() && !work.path(CACHED).exists());
}
