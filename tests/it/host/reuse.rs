//! A chat's next turn starts from the cache, and gets the rows that it would get from nothing.

use super::*;
use crate::support::tiny::Tiny;
use crate::support::*;

/// The model never ends an answer.
const GENERATE: &str = "generate: {max_tokens: 6, sampler: [{logit_bias: {257: -.inf, 258: -.inf}}, greedy]}\n";

struct Turn {
    cached: usize,
    rows: Array3<f32>,
    /// The prompt and the answer.
    tokens: Vec<i32>,
}

fn turn(host: &Host, name: &str, prompt: &[i32], parameters: Json) -> Turn {
    let answer = host.run(name, json!({"prompts": [{"token_ids": prompt}], "parameters": parameters})).json(200);
    let (result, rows) = (&answer["results"][0], array(&answer["captures"]["x"]));
    let generated: Vec<i32> = serde_json::from_value(result["token_ids"].clone()).unwrap();
    Turn {
        cached: result["usage"]["cached_tokens"].as_u64().unwrap_or(0) as usize,
        rows,
        tokens: [prompt, &generated].concat(),
    }
}

/// A host of the same pipelines that takes the plain path, and so reuses nothing.
fn plain_host(work: &Work, pipelines: &[(&str, String)]) -> Host {
    for (name, yaml) in pipelines {
        work.write(&format!("served/{name}.yaml"), yaml);
        work.write(&format!("plain/{name}.yaml"), format!("{yaml}\nsession: {{fast: false}}"));
    }
    Host::start(work.command(&["serve", "plain"]))
}

fn capturing(tokens: &str) -> String {
    format!("{TINY}{GENERATE}capture: {{x: {{layers: all, tokens: {tokens}}}}}\n")
}

/// Returns the turn, whose rows and answer must be those of the plain path.
#[track_caller]
fn checked([host, plain]: &[Host; 2], name: &str, prompt: &[i32], parameters: Json) -> Turn {
    let (found, expected) = (turn(host, name, prompt, parameters.clone()), turn(plain, name, prompt, parameters));
    assert_equal(found.rows.view(), expected.rows.view());
    assert_eq!((&found.tokens, expected.cached), (&expected.tokens, 0));
    found
}

#[test]
fn chats_that_take_turns_compute_only_what_is_new_with_every_kind_of_memory() {
    for architecture in ["llama", "gemma3", "mamba", "qwen35"] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        let plain = plain_host(&work, &[("p", capturing("[last, generated]"))]);
        let hosts = [work.serve(), plain];
        let mut chats = [vec![1], vec![2], vec![3]];
        for round in 0..4 {
            for (chat, seed) in chats.iter_mut().zip(10 * round + 1..) {
                let found = checked(&hosts, "p", &[chat.clone(), ids(seed, 90)].concat(), json!({}));
                assert_eq!(found.cached, if round == 0 { 0 } else { chat.len() }, "{architecture}, round {round}");
                *chat = found.tokens;
            }
        }
        // An edit of an earlier message needs a cache that can be rewound.
        let edited = checked(&hosts, "p", &[&chats[0][..200], &[chats[0][200] ^ 1, 5]].concat(), json!({}));
        assert_eq!(edited.cached, if architecture == "llama" { 200 } else { 0 }, "{architecture}");
        assert!(hosts[0].metric("cached_tokens_total") > 1500);
    }
}

#[test]
fn an_earlier_token_that_is_captured_is_computed_again() {
    let work = Work::with_tiny_model();
    let pipelines =
        [("p", capturing("last")), ("early", capturing("{positions: [20, -1]}")), ("all", capturing("all"))];
    let plain = plain_host(&work, &pipelines);
    let hosts = [work.serve(), plain];
    let next = [checked(&hosts, "p", &ids(1, 50), json!({})).tokens, ids(2, 9)].concat();
    assert_eq!(
        ["early", "all", "p"].map(|name| checked(&hosts, name, &next, json!({})).cached),
        [20, 0, next.len() - 1]
    );
}

#[test]
fn rows_are_never_reused_under_other_steering_or_other_weights() {
    let work = Work::with_tiny_model();
    let save_vector = |value: i32| work.numpy(&format!("np.save('v', np.arange(32, dtype='f4') / {value}); print(0)"));
    let steered = |tokens: &str| {
        let steer =
            format!("steer: {{s: {{vector: ../v.npy, layers: 0, scale: '{{{{ alpha }}}}', tokens: {tokens}}}}}");
        format!("{}parameters: {{alpha: {{min: -2, max: 2, default: 1}}}}\n{steer}", capturing("[last, generated]"))
    };
    save_vector(9);
    let pipelines = [("p", capturing("[last, generated]")), ("all", steered("all")), ("late", steered("generated"))];
    let plain = plain_host(&work, &pipelines);
    let (hosts, prompt) = ([work.serve(), plain], ids(1, 40));
    let reload = || hosts.iter().for_each(|host| assert_eq!(host.post("/v1/reload", json!({})).json(200)["ok"], true));
    let cached = |name: &str, parameters: Json| checked(&hosts, name, &prompt, parameters).cached;

    assert_eq!([cached("p", json!({})), cached("all", json!({})), cached("all", json!({"alpha": 2}))], [0; 3]);
    assert_eq!([cached("all", json!({"alpha": 1})), cached("all", json!({"alpha": 0}))], [39; 2]);
    // In the next turn the steered answer is part of the prompt, and so is not steered.
    let next = [checked(&hosts, "late", &ids(2, 40), json!({})).tokens, vec![7]].concat();
    assert_eq!(checked(&hosts, "late", &next, json!({})).cached, 40);

    save_vector(-9);
    reload();
    assert_eq!([cached("all", json!({})), cached("p", json!({}))], [0, 39]);
    let mut other = Tiny::new("llama");
    other.embedding(prompt[3] as u8).fill(0.5);
    other.write(&work.path("tiny.gguf"));
    reload();
    assert_eq!(cached("p", json!({})), 0);
}

#[test]
fn the_oldest_chat_leaves_a_full_cache_and_reuse_can_be_turned_off() {
    let work = Work::with_tiny_model();
    work.write("served/p.yaml", format!("{}session: {{context: 512, cache: 1024}}", capturing("last")));
    let cached = |host: &Host, chats: &[i32]| {
        Vec::from_iter(chats.iter().map(|&chat| turn(host, "p", &[vec![chat], ids(1, 299)].concat(), json!({})).cached))
    };
    assert_eq!(cached(&work.serve(), &[1, 2, 3, 1, 4, 1, 3, 2]), [0, 0, 0, 299, 0, 299, 299, 0]);
    work.write("served/tapline.toml", "reuse = false");
    assert_eq!(cached(&work.serve(), &[1, 2, 1]), [0; 3]);
}
