//! Tool calls and reasoning, with the public chat templates of each family.

use tapline::llama::gguf::Value;

use super::*;
use crate::support::tiny::Tiny;
use crate::support::*;

/// Each family, with its template among those that the package `trl` ships.
const TEMPLATES: [(&str, &str); 10] = [
    ("qwen2", "qwen2_5"),
    ("qwen3", "qwen3"),
    ("qwen35", "qwen3_5_think"),
    ("llama", "llama3_1"),
    ("gemma2", "gemma"),
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4"),
    ("mistral", "mistral_medium_3_5"),
    ("smollm2", "smollm2"),
    ("gptoss", "gptoss"),
];
/// Two kinds that it lacks: Mistral's older one, with a list of calls and their ids, and SmolLM3's, which shows no calls.
const OWN_TEMPLATES: [(&str, &str); 2] = [
    (
        "mistral2",
        r#"{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
{%- elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}
{%- if call.id | length != 9 %}{{ raise_exception('an id needs nine characters') }}{% endif %}
{{- (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{% if not loop.last %}, {% endif %}{% endfor %}]</s>
{%- else %}{{ m.content }}</s>{% endif %}{% endfor %}"#,
    ),
    (
        "smollm3",
        "{% if tools %}Call in <tool_call> tags: {{ tools | tojson }}{% endif %}\
         {% for m in messages %}<{{ 'user' if m.role == 'tool' else m.role }}>{{ m.content }}{% endfor %}<assistant>",
    ),
];
const TAGGED: &str = "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Leith\"}}\n</tool_call>";
const ANALYSIS: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

fn with_templates() -> Work {
    let work = Work::new();
    Tiny::flat().set("llama.context_length", Value::U32(8192)).write(&work.path("tiny.gguf"));
    let found = work.python(&["-c", "import importlib.metadata as m; print(m.distribution('trl').locate_file('trl'))"]);
    for (family, file) in TEMPLATES {
        let source = std::fs::read(format!("{}/chat_templates/{file}.jinja", found.trim())).unwrap();
        work.write(&format!("served/{family}.jinja"), source);
    }
    OWN_TEMPLATES.iter().for_each(|(family, source)| drop(work.write(&format!("served/{family}.jinja"), source)));
    work
}

fn pipeline(chat: Json, text: Option<&str>) -> String {
    let sampler = text.map(|text| json!([{"grammar": {"gbnf": format!("root ::= {}", json!(text))}}, "greedy"]));
    json!({"model": {"source": "../tiny.gguf"}, "prompts": {"chat": chat}, "generate": {"sampler": sampler}})
        .to_string()
}

#[test]
fn each_familys_calls_come_out_whole_and_streamed_and_go_back_in() {
    let (work, tide) = (with_templates(), json!(["tide", {"port": "Leith"}]));
    let (one, none) = (json!([tide]), json!([]));
    let harmony = r#"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Leith"}"#;
    let xml = "<tool_call>\n<function=tide>\n<parameter=port>\nLeith\n</parameter>\n</function>\n</tool_call>";
    let (unknown, broken) = (TAGGED.replace("tide", "wind"), TAGGED.replace("}}", "}"));
    let deep = format!("{}{}", &TAGGED[..TAGGED.find("\"Leith").unwrap()], "[".repeat(600));
    let (goes_on, half) = (format!("{xml}\nAnd then"), format!("{TAGGED}\n{broken}"));
    let typed =
        [("days", "3"), ("code", "123"), ("port", "Leith"), ("is_high", "True"), ("note", "None"), ("at", "[1]")];
    let typed = String::from_iter(typed.map(|(name, text)| format!("<parameter={name}>\n{text}\n</parameter>\n")));
    let typed = format!("<tool_call>\n<function=odd>\n{typed}</function>\n</tool_call>");
    let odd = json!({"days": 3, "code": "123", "port": "Leith", "is_high": true, "note": null, "at": [1]});
    // The name, what the model says, and the content, thoughts and calls that the client must get.
    let cases = [
        ("qwen2-call", format!("I will look. {TAGGED}"), "I will look.", "", &one),
        ("qwen2-two", format!("{TAGGED}\n{TAGGED}"), "", "", &json!([tide, tide])),
        ("qwen2-plain", "If a<b, <tool is {no} call.".into(), "If a<b, <tool is {no} call.", "", &none),
        ("qwen2-unknown", unknown.clone(), &unknown, "", &none),
        ("qwen2-broken", broken.clone(), &broken, "", &none),
        ("qwen2-half", half.clone(), &half, "", &none),
        ("qwen2-deep", deep.clone(), &deep, "", &none),
        ("qwen3-call", format!("<think>\nHm.\n</think>\n\n{TAGGED}"), "", "Hm.", &one),
        ("qwen3-plain", format!("<think>{TAGGED}</think>At two."), "At two.", TAGGED, &none),
        ("qwen3-unlisted", TAGGED.replace("Leith", "Oban"), "", "", &json!([["tide", {"port": "Oban"}]])),
        ("qwen35-call", format!("Wait.\n\n{xml}"), "Wait.", "", &one),
        ("qwen35-more", goes_on.clone(), &goes_on, "", &none),
        ("qwen35-typed", typed, "", "", &json!([["odd", odd]])),
        ("llama-call", r#"{"name": "tide", "parameters": {"port": "Leith"}}"#.into(), "", "", &one),
        ("llama-tag", r#"<|python_tag|>{"name": "tide", "parameters": {"port": "Leith"}}"#.into(), "", "", &one),
        ("llama-plain", r#"{"name": "Leith"} is JSON."#.into(), r#"{"name": "Leith"} is JSON."#, "", &none),
        ("gemma2-call", TAGGED.into(), "", "", &one),
        ("gemma3-call", TAGGED.into(), "", "", &one),
        (
            "gemma4-call",
            r#"<|channel>thought
Hm.<channel|><|tool_call>call:tide{port:<|"|>Leith<|"|>}<tool_call|>"#
                .into(),
            "",
            "Hm.",
            &one,
        ),
        ("gemma4-plain", "At two.".into(), "At two.", "", &none),
        ("mistral-call", r#"[TOOL_CALLS]tide[ARGS]{"port": "Leith"}"#.into(), "", "", &one),
        ("mistral2-call", r#"[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Leith"}}]"#.into(), "", "", &one),
        ("mistral2-plain", "At [two].".into(), "At [two].", "", &none),
        (
            "mistral2-id",
            r#"[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Leith"}, "id": "abcdefghi"}]"#.into(),
            "",
            "",
            &one,
        ),
        ("smollm3-call", TAGGED.into(), "", "", &one),
        ("smollm2-call", TAGGED.into(), "", "", &one),
        ("gptoss-call", format!("{ANALYSIS}{harmony}"), "", "Hm.", &one),
        (
            "gptoss-role",
            r#" to=functions.tide<|channel|>commentary json<|message|>{"port": "Leith"}"#.into(),
            "",
            "",
            &one,
        ),
        (
            "gptoss-preamble",
            format!("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{harmony}"),
            "Wait.",
            "",
            &one,
        ),
        ("gptoss-plain", format!("{ANALYSIS}<|channel|>final<|message|>At two."), "At two.", "Hm.", &none),
    ];
    let mut expected = json!({});
    for (name, text, content, thoughts, calls) in cases {
        let mut chat = json!({"template": format!("{}.jinja", name.split('-').next().unwrap())});
        // A grammar cannot spell out a thought that the prompt has opened.
        chat["thinking"] = json!(name.starts_with("qwen35").then_some(false));
        work.write(&format!("served/{name}.yaml"), pipeline(chat, Some(&text)));
        expected[name] = json!({"content": content, "thoughts": thoughts, "calls": calls});
    }
    // Under a forced call, grammars see a thought block's opening marker and then only what follows the block.
    let gemma = r#"<|channel>thought<|tool_call>call:tide{port:<|"|>Leith<|"|>}<tool_call|>"#;
    let gpt_oss = format!("<|channel|>analysis<|message|>{harmony}");
    for (family, text) in [("qwen3", &*format!("<think>{TAGGED}")), ("gemma4", gemma), ("gptoss", &gpt_oss)] {
        let chat = json!({"template": format!("{family}.jinja")});
        work.write(&format!("served/{family}-thinks.yaml"), pipeline(chat, Some(text)));
    }
    let families = TEMPLATES.iter().chain(&OWN_TEMPLATES);
    let others = families.map(|(family, _)| (format!("{family}-free"), json!({"template": format!("{family}.jinja")})));
    let fixed = ("fixed".into(), json!({"template": "qwen3.jinja", "thinking": false}));
    let open = ("open".into(), json!({"template": "gptoss.jinja", "request_variables": ["model_identity"]}));
    for (name, chat) in others.chain([fixed, open]) {
        work.write(&format!("served/{name}.yaml"), pipeline(chat, None));
    }
    check_with(&work, &work.serve(), "tool_calls.py", &[&expected.to_string()]);
}

#[test]
fn a_pipelines_results_have_the_calls_and_keep_their_text() {
    let work = with_templates();
    let tools = json!([{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]);
    let rows = json!([{"messages": [{"role": "user", "content": "Tide?"}], "tools": tools}, {"text": "No tools"}]);
    let chat = "prompts.chat={template: served/qwen3.jinja}";
    let run = work.run(FLAT, &[chat, &format!("prompts.items={rows}"), &forcing(TAGGED)]);
    assert_eq!(run.results("tool_calls"), json!([[{"name": "tide", "arguments": {"port": "Leith"}}], null]));
    assert_eq!(run.results("text"), json!([TAGGED, TAGGED]));
}

#[test]
fn gpt_oss_thinks_within_its_budget_and_answers_without_a_header() {
    let (work, said) = (with_templates(), format!("{ANALYSIS}<|channel|>final<|message|>Two"));
    let run = work.run(FLAT, &["prompts.chat={template: served/gptoss.jinja}", &forcing(&said)]);
    assert_eq!((run.results("thoughts"), run.results("text")), (json!(["Hm."]), json!(["Two"])));
    let run =
        work.run(FLAT, &["prompts.chat={template: served/gptoss.jinja}", &forcing(&said), "generate.max_tokens=2"]);
    assert_eq!((run.results("thoughts"), run.results("text")), (json!(["Hm."]), json!(["Tw"])));

    let endless = r#"root ::= "<|channel|>analysis<|message|>" "m"* "<|channel|>final<|message|>Two""#;
    let sampler = json!([{"grammar": {"gbnf": endless}}, {"logit_bias": {"109": 1}}, "greedy"]);
    for (set, thoughts) in [("generate.thinking.budget=5", "mmmmm"), ("prompts.chat.thinking=false", "")] {
        let sets = ["prompts.chat={template: served/gptoss.jinja}", &format!("generate.sampler={sampler}"), set];
        let result =
            work.run(FLAT, &[&sets[..], &["generate.max_tokens=40"]].concat()).lines("results.jsonl").remove(0);
        let fed: Vec<u8> = serde_json::from_value(result["injected"][0]["token_ids"].clone()).unwrap();
        assert_eq!((&result["thoughts"], &fed[..]), (&json!(thoughts), &b"<|end|><|start|>assistant"[..]));
    }
}
