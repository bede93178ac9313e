//! Local model files, and what the importer refuses.

use std::fs;

use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::tiny::Tiny;
use crate::support::*;

pub const PIPELINE: &str = "model: {source: checkpoint}\nprompts: {items: [hello there]}\ncapture: {x: {layers: all}}";

pub fn with_checkpoint() -> Work {
    let work = Work::new().with_own_caches();
    for file in fs::read_dir(repo("tests/reference/tiny-llama3")).unwrap().map(Result::unwrap) {
        work.write(&format!("checkpoint/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    work
}

pub fn edit(work: &Work, file: &str, keys: &[&str], value: Json) {
    let name = format!("checkpoint/{file}");
    let mut content = read_json(work.path(&name));
    *keys.iter().fold(&mut content, |json, key| &mut json[*key]) = value;
    work.write(&name, content.to_string());
}

fn imported(work: &Work) -> usize {
    let files = fs::read_dir(work.path("cache/models")).into_iter().flatten();
    files
        .filter(|file| {
            file.as_ref()
                .unwrap()
                .path()
                .extension()
                .unwrap()
                .to_str()
                .is_some_and(|it| !["lock", "json"].contains(&it))
        })
        .count()
}

#[test]
fn what_is_not_understood_is_refused_with_the_converters_command() {
    let cases: [(&str, &[&str], Json, &str); 11] = [
        ("config.json", &[], json!({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}), "GemmaForCausalLM"),
        ("config.json", &["rope_parameters", "rope_type"], json!("dynamic"), "RoPE scaling is `dynamic`"),
        ("config.json", &["rope_parameters", "beta_fast"], json!(32), "`beta_fast` is not supported"),
        ("config.json", &["hidden_act"], json!("gelu"), "`hidden_act: \"gelu\"`"),
        ("config.json", &["quantization_config"], json!({}), "already quantised"),
        ("config.json", &["mlp_bias"], json!(false), "bias` has no place"),
        ("config.json", &["num_hidden_layers"], json!(4), "lacks the tensor `layers.3."),
        ("config.json", &["intermediate_size"], json!(65), "config.json implies [65, 32]"),
        ("tokenizer.json", &["pre_tokenizer"], json!({"type": "Novel"}), "its tokenizer cannot be read"),
        ("tokenizer.json", &["post_processor"], json!({"type": "Novel"}), "its post-processor \"Novel\""),
        ("tokenizer.json", &["model", "end_of_word_suffix"], json!("</w>"), "a BPE with `end_of_word_suffix`"),
    ];
    for (file, keys, value, reason) in cases {
        let work = with_checkpoint();
        edit(&work, file, keys, value);
        assert_mentions(
            &work.refused(2, PIPELINE, &[]),
            &[reason, "python convert_hf_to_gguf.py 'checkpoint' --outtype f16 --outfile"],
        );
        assert_eq!(imported(&work), 0);
    }
}

#[test]
fn a_checkpoint_is_imported_once_and_again_when_it_changes() {
    let work = with_checkpoint();
    let first = work.run(PIPELINE, &[]).array("x");
    assert_eq!((work.run(PIPELINE, &[]).array("x"), imported(&work)), (first.clone(), 1));
    edit(&work, "config.json", &["rope_parameters"], json!({"rope_type": "linear", "factor": 4.0}));
    assert_different(work.run(PIPELINE, &[]).array("x").view(), first.view());
    assert_eq!(imported(&work), 2);
}

#[test]
fn a_truncated_checkpoint_leaves_nothing_in_the_cache() {
    let (work, shard) = (with_checkpoint(), "checkpoint/model-00002-of-00002.safetensors");
    let bytes = fs::read(work.path(shard)).unwrap();
    work.write(shard, &bytes[..bytes.len() - 10]);
    assert_mentions(&work.refused(1, PIPELINE, &[]), &[shard, "is damaged", "its header promises"]);
    assert_eq!(imported(&work), 0);
}

#[test]
fn a_split_gguf_equals_the_whole_one() {
    let work = Work::with_tiny_model();
    Tiny::new("llama").write_split(&work.path(""), "part");
    let whole = work.run(PIPELINE, &["model.source=tiny.gguf"]).array("x");
    assert_eq!(work.run(PIPELINE, &["model.source=part-00002-of-00002.gguf"]).array("x"), whole);
    fs::remove_file(work.path("part-00002-of-00002.gguf")).unwrap();
    assert_mentions(
        &work.refused(1, PIPELINE, &["model.source=part-00001-of-00002.gguf"]),
        &["part-00002-of-00002.gguf"],
    );
}

#[test]
fn a_bad_gguf_is_an_error_and_never_an_abort() {
    let work = Work::with_tiny_model();
    let whole = fs::read(work.path("tiny.gguf")).unwrap();
    work.write("text.gguf", "version https://git-lfs");
    work.write("cut.gguf", &whole[..whole.len() / 2]);
    Tiny::new("llama").set("llama.block_count", Value::U32(0)).write(&work.path("empty.gguf"));
    Tiny::new("llama").set("llama.expert_used_count", Value::U32(9)).write(&work.path("experts.gguf"));
    Tiny::new("llama").set("general.architecture", Value::Text("novel".into())).write(&work.path("novel.gguf"));
    for (file, cause) in [
        ("text", "magic"),
        ("cut", "corrupted or incomplete"),
        ("empty", "n_layer"),
        ("experts", "expert"),
        ("novel", "novel"),
    ] {
        let message = work.refused(1, PIPELINE, &[&format!("model.source={file}.gguf")]);
        assert_mentions(&message, &[&format!("cannot load the model {file}.gguf: "), cause]);
    }
}

#[test]
fn a_model_without_a_tokenizer_takes_token_ids() {
    let (work, mut model) = (Work::new(), Tiny::new("llama"));
    model.metadata.retain(|(key, _)| !key.starts_with("tokenizer."));
    model.set("tokenizer.ggml.model", Value::Text("none".into())).set("llama.vocab_size", Value::U32(259));
    model.write(&work.path("bare.gguf"));
    assert_mentions(&work.refused(1, PIPELINE, &["model.source=bare.gguf"]), &["has no tokenizer"]);
    assert_eq!(work.run(PIPELINE, &["model.source=bare.gguf", &id_prompts(&[ids(0, 4)])]).array("x").dim(), (1, 3, 32));
}

#[test]
fn every_tensor_that_inspect_lists_can_be_captured() {
    let work = Work::with_tiny_model();
    let text = work.tapline(&["inspect", "tiny.gguf"]).stdout;
    assert_mentions(&text, &["architecture  llama", "resid_mid", "ffn_up-{layer}", "0-2"]);
    let listing: Json = serde_json::from_str(&work.tapline(&["inspect", "tiny.gguf", "--json"]).stdout).unwrap();
    let tensors = listing["tensors"].as_array().unwrap();
    let capture = |(index, tensor): (usize, &Json)| {
        let layers = Some(&tensor["layers"]).filter(|layers| layers[0].is_u64());
        (format!("t{index}"), json!({"tensor": tensor["name"], "layers": layers, "tokens": {"positions": [1, -1]}}))
    };
    let captures = format!("capture={}", Json::from_iter(tensors.iter().enumerate().map(capture)));
    let sets = |session| ["model.source=tiny.gguf", "prompts.items=[ab, abcde, xyz]", &captures, session];
    let [fast, plain] = ["session.batch=5", "session.fast=false"].map(|session| work.run(PIPELINE, &sets(session)));
    assert!(tensors.len() > 15);
    for (index, tensor) in tensors.iter().enumerate() {
        let name = format!("t{index}");
        assert_eq!(fast.array(&name).dim().2, tensor["width"]);
        assert_equal(fast.array(&name).view(), plain.array(&name).view());
    }
}
