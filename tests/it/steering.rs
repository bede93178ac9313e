//! `steer` and `model.lora`.

use ndarray::{Array1, Axis, s};
use serde_json::json;
use tapline::engine::{Capture, TokenSelector};
use tapline::llama::gguf::{self, Storage, TensorInfo, Value};
use tapline::llama::{ControlVector, Model, Session, Special, sys};

use crate::support::tiny::{Tiny, WIDTH};
use crate::support::*;

const TINY: &str = "
model: {source: tiny.gguf}
prompts: {items: [abab, abab abba, abab ab, b, abab]}
capture: {x: {layers: all, tokens: all}}
";

fn wave(width: usize, step: f32) -> Array1<f32> {
    Array1::from_shape_fn(width, |at| (at as f32 * step).sin())
}

fn with_vectors(work: Work, width: usize) -> Work {
    for (name, step) in [("first.npy", 0.5), ("second.npy", 0.75)] {
        ndarray_npy::write_npy(work.path(name), &wave(width, step)).unwrap();
    }
    work
}

#[test]
fn steered_rows_match_transformers_hooks() {
    let yaml = json!({
        "model": {"source": SMOL, "weights": "f32"},
        "prompts": {"items": read_json(repo("tests/reference/smollm2.json"))["prompts"]},
        "capture": {"x": {"layers": [0, 10, 14, 20, 29], "tokens": "prompt"}},
        "steer": {
            "a": {"vector": "first.npy", "layers": 0, "scale": 0.5},
            "b": {"vector": "second.npy", "layers": [10, -1], "scale": -3, "tokens": {"positions": [1, -1]}},
            "c": {"vector": "second.npy", "layers": [10, 14], "scale": 0.75, "mode": "ablate"},
        },
    });
    let (work, expected) = (with_vectors(Work::new(), 576), read_f16(&repo("tests/reference/smollm2-steered.npy")));
    for fast in ["session.fast=true", "session.fast=false"] {
        assert_equal(work.run(&yaml.to_string(), &[fast]).array("x").view(), expected.view());
    }
    // The control: without the last steering, the tokens that it matters most for are off.
    let without = work.run(&yaml.to_string(), &["steer.c=null"]).array("x");
    assert_different(without.slice(s![1..2, 1.., ..]), expected.slice(s![1..2, 1.., ..]));
}

#[test]
fn scale_zero_is_no_steering_and_one_generated_token_moves() {
    let work = with_vectors(Work::with_tiny_model(), WIDTH);
    let run = |steer: &str| work.run(TINY, &["generate={max_tokens: 1, logprobs: 2}", steer]);
    let (plain, zero) = (run("steer=null"), run("steer.v={vector: first.npy, layers: all, scale: 0}"));
    assert_eq!(
        [plain.bytes("x.npy"), plain.bytes("results.jsonl")],
        [zero.bytes("x.npy"), zero.bytes("results.jsonl")]
    );
    for layer in [0, 2] {
        let steered = run(&format!("steer.v={{vector: first.npy, layers: {layer}}}"));
        assert!((0..5).all(|prompt| steered.results("logprobs")[prompt] != plain.results("logprobs")[prompt]));
    }
    let later = run("steer.v={vector: first.npy, layers: 0, tokens: generated, scale: 2}");
    assert_eq!(later.results("logprobs"), plain.results("logprobs"));
    let moved = (later.array("x") - plain.array("x")).index_axis_move(Axis(1), 0);
    for (row, phase) in moved.rows().into_iter().zip(later.index("x", "phase").as_array().unwrap()) {
        let expected = wave(WIDTH, 0.5) * if phase == "generated" { 2.0 } else { 0.0 };
        assert!((&row - expected).iter().all(|error| error.abs() < 1e-4));
    }
}

#[test]
fn sharing_eviction_and_drafts_change_nothing_on_any_family() {
    let mut work = with_vectors(Work::new(), WIDTH);
    // Vulkan rounds the operands of a batch to f16, but not those of one token. Over a long answer, the random
    // recurrent layers of `qwen35` make 1e-2 of that.
    work.set_env("GGML_VK_DISABLE_F16", "1");
    // `last` steers a token in one prompt that is a plain prefix of the next.
    let steer = "steer={a: {vector: first.npy, layers: [0, 2], tokens: last, scale: 0.3},
        b: {vector: second.npy, layers: 1, tokens: {text: b}, mode: ablate}}";
    let generate =
        "generate={max_tokens: 90, seed: 1, sampler: [{logit_bias: {a: 9, b: 9}}, {top_k: 2}, {temperature: 3}]}";
    for (architecture, draft) in
        [("llama", "{kind: ngram}"), ("gemma4", "{kind: ngram}"), ("qwen35", "{kind: mtp}"), ("mamba", "null")]
    {
        Tiny::new(architecture).laconic().write(&work.path("tiny.gguf"));
        let (draft, answer) = (format!("generate.draft={draft}"), "steer.a.tokens=[last, generated]");
        for sets in [
            &[steer][..],
            &[steer, "capture.x={layers: 1}"],
            &[steer, generate, answer, "session={cache: 256, ubatch: 16}"],
            &[steer, generate, answer, &draft],
        ] {
            let (fast, plain) = (work.run(TINY, sets), work.run(TINY, &[sets, &["session.fast=false"]].concat()));
            assert_eq!(fast.results("token_ids"), plain.results("token_ids"), "{architecture}: {sets:?}");
            assert_equal(fast.array("x").view(), plain.array("x").view());
        }
    }
}

#[test]
fn steered_and_plain_requests_share_a_batch_and_an_edited_vector_is_reloaded() {
    let work = with_vectors(Work::with_tiny_model(), WIDTH);
    let read = "model: {source: ../tiny.gguf}\ncapture: {x: {layers: all}}\n";
    let steer = "steer: {v: {vector: ../first.npy, layers: 0}}\n";
    let endless = "generate: {sampler: [{logit_bias: {a: 99}}, greedy]}";
    // Only jobs that need the same layers share a batch, so all of these generate.
    work.write("served/plain.yaml", format!("{read}generate: {{max_tokens: 1}}"));
    work.write("served/steered.yaml", format!("{read}{steer}generate: {{max_tokens: 1}}"));
    work.write("served/long.yaml", format!("{read}{steer}{endless}"));
    let alone = |name: &str| {
        work.open(work.ok(&format!("run served/{name}.yaml --set prompts.items=[abab,ab]")).trim()).array("x")
    };
    let (expected, host) = (["plain", "steered"].map(|name| (name, alone(name))), work.serve());
    let served =
        |name| crate::host::array(&host.run(name, json!({"prompts": ["abab", "ab"]})).json(200)["captures"]["x"]);
    assert_different(expected[0].1.view(), expected[1].1.view());
    host.wait_for("two steps that serve several jobs", || {
        let mut events = host.stream("long", json!({"prompts": ["abab", "abab", "ab"]}));
        events.find(|(name, _)| name == "token").unwrap();
        expected.iter().for_each(|(name, rows)| assert_equal(served(name).view(), rows.view()));
        host.metric("shared_steps_total") >= 2
    });
    std::fs::copy(work.path("second.npy"), work.path("first.npy")).unwrap();
    host.post("/v1/reload", json!({})).json(200);
    assert_equal(served("steered").view(), alone("steered").view());
    assert_eq!(host.metric("model_loads_total"), 1);
}

#[test]
fn every_kind_of_file_gives_the_same_rows_and_a_wrong_one_is_refused() {
    let work = with_vectors(Work::with_tiny_model(), WIDTH);
    work.numpy(
        "a, b = np.load('first.npy'), np.load('second.npy')
np.save('both.npy', np.asfortranarray(np.stack([b, a]).astype('f8')))
np.savez_compressed('named.npz', vectors=np.stack([a, a * 0, b]), layers=np.array([1, 0, -1], 'i4'))
np.savez('probe.npz', weights=a, bias=0.0, layer=2)
np.savez('other.npz', a)
for name, array in dict(narrow=a[1:], nan=a * np.nan, zero=a * 0, text=np.array(['a']), cube=np.ones((2, 2, 32))).items():
    np.save(name, array)",
    );
    // From the files, since a sine that the compiler folds may differ in its last bit.
    let saved = |name| ndarray_npy::read_npy::<_, Array1<f32>>(work.path(name)).unwrap().to_vec();
    let vectors = ControlVector(vec![(1, saved("first.npy")), (2, saved("second.npy"))]);
    let mut bytes = Vec::new();
    vectors.write(&mut bytes, "llama").unwrap();
    work.write("control.gguf", &bytes);
    work.write("nested.npy", [&b"\x93NUMPY\x01\x00\x51\x00"[..], &[b'('; 80], b"\n"].concat());
    work.write("cut.gguf", &bytes[..bytes.len() - 40]);
    let rows = |steer: &str| work.run(TINY, &[&format!("steer={{{steer}}}")]).array("x");
    let expected = rows("a: {vector: first.npy, layers: 1}, b: {vector: second.npy, layers: 2}");
    for same in [
        "v: {vector: both.npy, layers: [2, 1]}",
        "v: {vector: named.npz}",
        "v: {vector: control.gguf}",
        "a: {vector: probe.npz, from_layer: 2, layers: 1}, b: {vector: control.gguf, layers: 2}",
    ] {
        assert_eq!(rows(same), expected, "{same}");
    }
    for (steer, why) in [
        ("narrow.npy, layers: 1", "has 31 values, but resid_post at layer 1 has width 32"),
        ("nan.npy, layers: 1", "not finite"),
        ("zero.npy, layers: 1, mode: ablate", "is zero"),
        ("text.npy, layers: 1", "save it as float32"),
        ("cube.npy, layers: 1", "its shape is [2, 2, 32]"),
        ("first.npy", "needs `layers`"),
        ("first.npy, layers: [2, -1]", "listed twice"),
        ("first.npy, layers: 1, from_layer: 1", "names no layers"),
        ("first.npy, layers: 1, tokens: generated", "nothing is generated"),
        ("both.npy, layers: all", "2 rows for 3 layers"),
        ("control.gguf, layers: 0", "no vector for layer 0"),
        ("cut.gguf", "cut short"),
        ("nested.npy", "no .npy of plain numbers"),
        ("tiny.gguf", "`token_embd.weight`"),
        ("other.npz", "neither `vectors`"),
        ("pipeline.yaml", "no .npy, .npz, .safetensors or GGUF"),
    ] {
        assert_mentions(&work.refused(2, TINY, &[&format!("steer.v={{vector: {steer}}}")]), &[why]);
    }
    let absent = "steer.v={vector: first.npy, layers: 1, tokens: {text: z}}";
    assert_mentions(&work.refused(1, TINY, &[absent]), &["prompt 0", "steering `v`: no token matches"]);
    let huge = work.run(TINY, &["steer.v={vector: first.npy, layers: all, scale: 3e38}", "generate.max_tokens=3"]);
    assert!(huge.array("x").iter().all(|value| value.is_finite()));
}

#[test]
fn a_plugin_can_choose_the_tokens_unless_it_reads_values() {
    let work = with_vectors(Work::with_tiny_model(), WIDTH);
    let steer = "steer.v={vector: first.npy, layers: 0, tokens: {plugin: p}}";
    assert_mentions(&work.refused(2, TINY, &[steer, "plugins.p.source=builtin:top-norm"]), &["cannot read values"]);

    work.ok("plugin new mine --kind selector");
    let built = crate::plugins::with_tools(Work::new()).ok(&format!("plugin build {}", work.path("mine").display()));
    let plugin = format!("plugins.p.source={}", built.trim());
    let items = "prompts.items=[a.b, a.b., ab]";
    let picked = work.run(TINY, &[&plugin, items, "capture.x.tokens={plugin: p}"]).lines("x.index.jsonl");
    let (steered, plain) = (work.run(TINY, &[&plugin, items, steer]), work.run(TINY, &[items]));
    let (ours, theirs) = (steered.array("x"), plain.array("x"));
    let moved = row_errors(ours.slice(s![.., ..1, ..]), theirs.slice(s![.., ..1, ..]));
    let moved = Vec::from_iter(
        steered.lines("x.index.jsonl").into_iter().zip(moved).filter(|it| it.1 > TOLERANCE).map(|it| it.0),
    );
    assert_eq!((picked.len(), &moved), (3, &picked));
}

#[test]
#[allow(unsafe_code)] // tapline itself never uses llama.cpp's way of applying a control vector.
fn llama_cpp_applies_our_control_vector_as_steer_does() {
    let work = Work::with_tiny_model();
    work.write("p.yaml", TINY);
    work.ok("run p.yaml --out run --set prompts.items=[{text:\taaa,y:\t1},{text:\tbcd,y:\t0}]");
    work.ok("direction run --label y --out control.gguf");
    let steered =
        work.run(TINY, &["steer.v={vector: control.gguf, scale: 1}", "prompts.items=[hello]", "capture.x.tokens=last"]);

    // `read` is `common_control_vector_load`, which llama.cpp's tools call.
    let ControlVector(vectors) = ControlVector::read(&work.path("control.gguf")).unwrap();
    assert_eq!(Vec::from_iter(vectors.iter().map(|it| it.0)), [1, 2]);
    let data = Vec::from_iter(vectors.into_iter().flat_map(|it| it.1));
    let model = Model::load(work.path("tiny.gguf"), &Default::default()).unwrap();
    let mut session = Session::new(&model, &Default::default()).unwrap();
    // SAFETY: the context is live, and the data is two layers long.
    let status =
        unsafe { sys::llama_set_adapter_cvec(session.as_raw(), data.as_ptr(), data.len(), WIDTH as i32, 1, 2) };
    assert_eq!(status, 0);
    let mut capture = Capture::new((0..3).map(|layer| (format!("l_out-{layer}"), TokenSelector::Last))).unwrap();
    let mut armed = session.arm(&mut capture);
    armed.begin_frame();
    armed.decode(0, &model.tokenize("hello", Special::ALL).unwrap()).unwrap();
    armed.commit_frame().unwrap();
    assert_equal(steered.array("x").view(), capture.view());
    let plain = work.run(TINY, &["prompts.items=[hello]", "capture.x.tokens=last"]).array("x");
    assert_different(plain.slice(s![.., 1.., ..]), capture.view().slice(s![.., 1.., ..]));
}

#[test]
fn a_lora_equals_its_merged_weights() {
    let (work, mut merged, mut tensors) = (Work::with_tiny_model(), Tiny::new("llama"), Vec::new());
    for (info, weights) in merged
        .tensors
        .iter_mut()
        .filter(|(info, _)| ["attn_v.", "attn_output.", "ffn_down."].iter().any(|it| info.name.contains(it)))
    {
        let (inputs, outputs) = (info.shape[0], info.shape[1]);
        let a = (wave(2 * inputs, 0.9) * 0.2).into_shape_with_order((2, inputs)).unwrap();
        let b = (wave(2 * outputs, 1.7) * 0.2).into_shape_with_order((outputs, 2)).unwrap();
        // An alpha of 6 over a rank of 2, at a scale of one half.
        weights.iter_mut().zip(b.dot(&a)).for_each(|(weight, change)| *weight += 1.5 * change);
        for (suffix, matrix) in [("a", a), ("b", b)] {
            let (name, shape) = (format!("{}.lora_{suffix}", info.name), vec![matrix.ncols(), matrix.nrows()]);
            tensors.push((TensorInfo { name, shape, storage: Storage::F32 }, matrix));
        }
    }
    merged.write(&work.path("merged.gguf"));
    let text = [("general.type", "adapter"), ("general.architecture", "llama"), ("adapter.type", "lora")];
    let mut metadata = Vec::from(text.map(|(key, text)| (key.to_owned(), Value::Text(text.into()))));
    metadata.push(("adapter.lora.alpha".into(), Value::F32(6.0)));
    let (mut bytes, infos) = (Vec::new(), Vec::from_iter(tensors.iter().map(|it| it.0.clone())));
    gguf::write::<Box<dyn std::error::Error>>(&mut bytes, &metadata, &infos, |at| {
        Ok(tensors[at].1.iter().copied().collect())
    })
    .unwrap();
    work.write("lora.gguf", &bytes);
    work.write("cut.gguf", &bytes[..bytes.len() / 2]);
    let tied = [("a", 259), ("b", WIDTH)].map(|(suffix, size)| TensorInfo {
        name: format!("token_embd.weight.lora_{suffix}"),
        shape: vec![2, size],
        storage: Storage::F32,
    });
    let mut file = std::fs::File::create(work.path("tied.gguf")).unwrap();
    gguf::write::<Box<dyn std::error::Error>>(&mut file, &metadata, &tied, |at| Ok(vec![0.1; 2 * tied[at].shape[1]]))
        .unwrap();

    let more = ["generate.max_tokens=4", "capture.y={point: head_out, layers: all, tokens: all}"];
    let expected = work.run(TINY, &[more[0], more[1], "model.source=merged.gguf"]);
    std::fs::copy(work.path("lora.gguf"), work.path("twin.gguf")).unwrap();
    for lora in [
        "{source: lora.gguf, scale: 0.5}",
        "[lora.gguf, {source: twin.gguf, scale: -0.5}]",
        "[lora.gguf, {source: lora.gguf, scale: -0.5}]",
    ] {
        let run = work.run(TINY, &[more[0], more[1], &format!("model.lora={lora}")]);
        ["x", "y"].iter().for_each(|name| assert_equal(run.array(name).view(), expected.array(name).view()));
        assert_eq!(run.manifest()["model"]["lora"][0]["sha256"].as_str().unwrap().len(), 64);
    }
    assert_different(
        work.run(TINY, &["model.lora=lora.gguf"]).array("x").view(),
        work.run(TINY, &[]).array("x").view(),
    );
    Tiny::new("qwen3").write(&work.path("qwen.gguf"));
    for sets in [
        &["model.lora=cut.gguf"][..],
        &["model.lora=tiny.gguf"],
        &["model.lora=tied.gguf"],
        &["model.lora=lora.gguf", "model.source=qwen.gguf"],
    ] {
        assert_mentions(&work.refused(2, TINY, sets), &["cannot load the LoRA"]);
    }
}

/// tests/python checks each point against Transformers' hooks.
#[test]
fn a_vector_is_added_at_its_point_and_reaches_what_follows() {
    let work = with_vectors(Work::with_tiny_model(), WIDTH);
    for place in [
        "point: embed",
        "point: resid_pre, layers: 1",
        "point: attn_out, layers: 1",
        "point: resid_mid, layers: 2",
        "point: mlp_out, layers: 2",
        "point: final_norm",
    ] {
        let capture = format!("capture={{x: {{{place}, tokens: prompt}}, end: {{point: final_norm, tokens: prompt}}}}");
        let plain = work.run(TINY, &[&capture]);
        let steered = work.run(TINY, &[&capture, &format!("steer.v={{vector: first.npy, {place}}}")]);
        assert_equal(steered.array("x").view(), (plain.array("x") + wave(WIDTH, 0.5)).view());
        assert_different(steered.array("end").view(), plain.array("end").view());
    }
    for (keys, why) in [
        ("vector: first.npy, point: embed, layers: 0", "`layers` cannot be used with `embed`"),
        ("call: mine, layers: 0", "only Python can give"),
        ("layers: 0", "the key `vector` is missing"),
    ] {
        assert_mentions(&work.refused(2, TINY, &[&format!("steer.v={{{keys}}}")]), &[why]);
    }
}
