//! Chats as data sets and clients store them. Each gives the prompt of the clean chat, or a message.

use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::tiny::Tiny;
use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {file: rows.jsonl, add_special: false, chat: {template: t.jinja}}
capture: {x: {point: embed, tokens: first}}
";
const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn work(template: &str, rows: &[Json]) -> Work {
    let work = Work::new();
    Tiny::new("llama").set("llama.context_length", Value::U32(16_384)).write(&work.path("tiny.gguf"));
    work.write("t.jinja", template);
    work.write("rows.jsonl", String::from_iter(rows.iter().map(|row| format!("{row}\n"))));
    work
}

fn texts(run: &Run) -> Vec<String> {
    let text = |tokens: &Json| tokens.as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
    run.results("prompt_tokens").as_array().unwrap().iter().map(text).collect()
}

fn says(role: &str, content: impl Into<Json>) -> Json {
    json!({"role": role, "content": content.into()})
}

/// Clean chats with the words that a rendering must show, each followed by the ways in which it is stored.
fn cases() -> Vec<(Json, Vec<Json>)> {
    let part = |text: &str| json!([{"type": "text", "text": text}]);
    let turns = [("system", "Be brief."), ("user", "High tide?"), ("assistant", "At six."), ("user", "Low tide?")];
    let each = |from: usize, write: &dyn Fn(&str, &str) -> Json| {
        Json::from_iter(turns[from..].iter().map(|(role, text)| write(role, text)))
    };
    let plain = |from: usize| {
        let clean = each(from, &|role, text| says(role, text));
        let speaker = |role: &str| role.replace("user", "human").replace("assistant", "gpt");
        let stored = vec![
            json!({"prompt": clean}),
            json!({"conversation": clean.to_string()}),
            json!({"conversations": each(from, &|role, text| json!({"from": speaker(role), "value": text, "weight": null}))}),
            json!({"messages": each(from, &|role, text| says(&speaker(role).to_uppercase(), part(text)))}),
            json!({"messages": each(from, &|role, text| json!({"content": text, "role": role, "tool_calls": []}))}),
            json!({"messages": each(from, &|role, text| {
                json!({"role": role, "content": text, "tool_calls": null, "name": null, "tool_call_id": null})
            })}),
        ];
        (json!({"messages": clean, "shows": Vec::from_iter(turns[from..].iter().map(|it| it.1))}), stored)
    };

    let port = json!({"type": "object", "properties": {"port": {"type": "string", "description": "A town"}}, "required": ["port"]});
    let tools =
        json!([{"type": "function", "function": {"name": "tide", "description": "The next tide", "parameters": port}}]);
    let calling = |content: Json, calls: Json| {
        let answer = json!({"role": "tool", "content": "At six.", "name": "tide", "tool_call_id": "a1b2c3d4e"});
        json!([says("user", "High tide?"), {"role": "assistant", "content": content, "tool_calls": calls}, answer])
    };
    let call = |function: Json| json!([{"id": "a1b2c3d4e", "type": "function", "function": function}]);
    let clean = call(json!({"name": "tide", "arguments": {"port": "Leith"}}));
    let stored = [
        calling(Json::Null, call(json!({"arguments": "{\"port\":\"Leith\"}", "name": "tide"}))),
        calling(json!([]), json!([{"name": "tide", "arguments": {"port": "Leith"}, "id": "a1b2c3d4e", "index": 0}])),
        calling(part(""), clean.to_string().into()),
    ];
    let mut stored = Vec::from(stored.map(|messages| json!({"messages": messages, "tools": tools.to_string()})));
    stored
        .push(json!({"messages": calling("".into(), clean.clone()), "functions": [tools[0]["function"].to_string()]}));
    let clean = json!({"messages": calling("".into(), clean), "tools": tools, "shows": ["High tide?", "Leith"]});
    vec![plain(0), plain(1), (clean, stored)]
}

#[test]
fn public_templates_give_transformers_prompt_for_the_clean_chat_however_it_is_stored() {
    let cases = cases();
    let rows = Vec::from_iter(cases.iter().flat_map(|(clean, stored)| [clean].into_iter().chain(stored)).cloned());
    let (work, script) = (work("", &rows), repo("tests/reference/render_chats.py"));
    let clean = Json::from_iter(cases.iter().map(|(clean, _)| clean.clone())).to_string();
    let expected: serde_json::Map<_, _> =
        serde_json::from_str(&work.python(&[script.to_str().unwrap(), &clean])).unwrap();

    let (mut compared, mut wrong) = ([0; 3], Vec::new());
    for (template, expected) in &expected {
        let exit = work.try_run(PIPELINE, &[&format!("prompts.chat.template={template}"), "on_error=skip"]);
        if exit.status != 0 {
            wrong.push(format!("{template}: {}", exit.stderr));
            continue;
        }
        let run = work.finished(exit);
        let mut found = texts(&run).into_iter().zip(run.lines("results.jsonl"));
        for (case, (_, stored)) in cases.iter().enumerate() {
            let forms = Vec::from_iter(found.by_ref().take(1 + stored.len()));
            compared[case] += usize::from(expected[case].is_string());
            // Where Transformers fails too, the stored forms must still fare as the clean one does.
            let right = expected[case].as_str().unwrap_or(&forms[0].0);
            let off = forms.iter().enumerate().find(|(_, (text, _))| text != right);
            wrong.extend(off.map(|(form, (text, result))| {
                format!("{template}, case {case}, form {form}: {}\n{text:?}\n{right:?}", result["error"])
            }));
        }
    }
    eprintln!("of {} templates, Transformers renders each case with {compared:?}", expected.len());
    assert!(wrong.is_empty() && compared.iter().all(|&count| count > 60), "{compared:?}\n{}", wrong.join("\n\n"));
}

#[test]
fn several_parts_are_joined_as_the_template_would_and_else_by_line_breaks() {
    let parts = json!(["a", {"type": "input_text", "text": "b", "image_url": null}]);
    let rows = [json!({"messages": [says("system", parts.clone()), says("user", parts)]})];
    assert_eq!(texts(&work(TURNS, &rows).run(PIPELINE, &[])), ["[system]a\nb[user]a\nb"]);
    let reads_a_users = TURNS.replace(
        "m.content",
        "m.content if m.role != 'user' or m.content is string else m.content | map(attribute='text') | join('+')",
    );
    assert_eq!(texts(&work(&reads_a_users, &rows).run(PIPELINE, &[])), ["[system]a+b[user]a+b"]);
}

#[test]
fn the_host_cleans_messages_as_files_are_cleaned() {
    let calls = "{% for c in m.tool_calls or [] %}{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}{% endfor %}";
    let work = work(&TURNS.replace("{{ m.content }}", &format!("{{{{ m.content }}}}{calls}")), &[]);
    let served = "model: {source: ../tiny.gguf}\nprompts: {chat: {template: ../t.jinja}}\ngenerate: {max_tokens: 1}";
    work.write("served/p.yaml", served);
    let call = json!({"type": "function", "function": {"name": "tide", "arguments": "{\"port\": \"Leith\"}"}});
    let messages = json!([
        says("user", json!([{"type": "text", "text": "High tide?"}])),
        {"role": "assistant", "content": null, "tool_calls": [call]},
        says("user", "So?"),
    ]);
    let (host, expected) = (work.serve(), "<s>[user]High tide?[assistant]port=Leith[user]So?");
    let result = host.run("p", json!({"prompts": [{"messages": messages}]})).json(200)["results"][0].take();
    assert_eq!(
        String::from_iter(result["prompt_tokens"].as_array().unwrap().iter().filter_map(Json::as_str)),
        expected
    );
    let answer = host.post("/v1/chat/completions", json!({"model": "p", "messages": messages})).json(200);
    assert_eq!(answer["usage"]["prompt_tokens"], result["usage"]["prompt"]);
}

#[test]
fn a_column_of_messages_is_named_by_a_key_and_never_printed() {
    let chat = json!([says("user", "High tide?")]);
    let work = work(TURNS, &[json!({"dialog": chat, "options": ["a", "b"]})]);
    assert_eq!(texts(&work.run(PIPELINE, &["prompts.messages=Dialog"])), ["[user]High tide?"]);
    for set in ["on_error=fail", "prompts.template={{ dialog }}", "prompts.template=Q: {{ ('' ~ row.dialog) | trim }}"]
    {
        assert_mentions(&work.refused(1, PIPELINE, &[set]), &["set `prompts.messages: dialog`"]);
    }
    assert_mentions(&work.refused(1, PIPELINE, &["prompts.messages=dialogue"]), &["did you mean `dialog`"]);
    assert_mentions(
        &work.refused(2, PIPELINE, &["prompts.messages=dialog", "prompts.template=a"]),
        &["`template` cannot"],
    );

    for (template, warns) in [
        ("{{ options }}", true),
        ("{{ dialog[0] }}", true),
        ("{{ options | join }}{{ dialog | tojson }}{{ dialog[0].content }}", false),
    ] {
        let exit = work.try_run(PIPELINE, &[&format!("prompts.template={template}")]);
        assert_eq!(
            (exit.status, exit.stderr.matches("prints a whole list or mapping").count()),
            (0, usize::from(warns)),
            "{}",
            exit.stderr
        );
    }

    work.write("python.csv", "messages\n\"[{'role': 'user', 'content': 'High tide?'}]\"\n");
    assert_mentions(&work.refused(1, PIPELINE, &["prompts.file=python.csv"]), &["as Python prints it", "json.dumps"]);
}

#[test]
fn what_may_be_left_out_of_a_chat_gets_a_warning() {
    let (user, call) = (says("user", "a"), json!([{"function": {"name": "f", "arguments": {"x": null}}}]));
    for (row, warning) in [
        (json!({"prompt": "a", "messages": [user]}), "`messages` is not used"),
        (json!({"prompt": json!([user]).to_string()}), "set `prompts.messages: prompt`"),
        (json!({"system": "Be brief.", "conversations": [user]}), "the column `system` is not used"),
        (json!({"messages": [user], "tools": "[{'name': 'f'}]"}), "no list of tool definitions"),
        (json!({"messages": [user], "tools": [{"name": "f", "default": null}]}), "`tools` has nulls"),
        (json!({"prompt": [user], "messages": [user]}), "`messages` is not used"),
        (json!({"messages": [user], "chat_template_kwargs": {"a": 1}}), "`chat_template_kwargs` is not used"),
        (json!({"messages": [says("narrator", "b"), user]}), "does not know the role \"narrator\""),
        (json!({"messages": [user], "tools": [{"name": "f"}]}), "`tools`, which the chat template does not show"),
        (
            json!({"messages": [{"role": "assistant", "tool_calls": call}, user]}),
            "`tool_calls`, which the chat template",
        ),
        (json!({"messages": [{"role": "assistant", "tool_calls": call}, user]}), "an argument that is null"),
    ] {
        let exit = work(TURNS, &[row.clone(), row]).try_run(PIPELINE, &[]);
        assert_eq!((exit.status, exit.stderr.matches(warning).count()), (0, 1), "{warning}: {}", exit.stderr);
    }
    let exit = work("{{ messages[-1].content }}", &[json!({"messages": [says("system", "Be brief."), user]})])
        .try_run(PIPELINE, &[]);
    assert_mentions(&exit.stderr, &["leaves a message of the role \"system\" out"]);
    let unparsed = json!({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{port"}]}]});
    let template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson }}{% endfor %}";
    assert_mentions(&work(template, &[unparsed]).refused(1, PIPELINE, &[]), &["call of \"f\" are no JSON object"]);
    let thought = json!({"messages": [says("user", json!([{"type": "tool_use", "id": "1"}]))]});
    assert_mentions(&work(TURNS, &[thought]).refused(1, PIPELINE, &[]), &["a part of type `tool_use`"]);
}

#[test]
fn a_template_gets_variables_filters_and_thoughts_under_its_own_name() {
    let template =
        "{{ effort }} {{ (messages[0].content | from_json).n }} {{ messages[1].reasoning_content }}{{ eos_token }}";
    let answer = json!({"role": "assistant", "content": "", "reasoning": "Hm."});
    let work = work(template, &[json!({"messages": [says("user", "{\"n\": 7}"), answer, says("user", "b")]})]);
    let run = work.run(PIPELINE, &["prompts.chat.variables={effort: '<s>low', eos_token: <s>}"]);
    assert_eq!(texts(&run), ["<s>low 7 Hm.<s>"]);
    let ids = run.results("prompt_token_ids")[0].take();
    assert_eq!(ids.as_array().unwrap().iter().filter(|&id| *id == tiny::BOS).count(), 1);
    assert_mentions(&work.refused(2, PIPELINE, &["prompts.chat.variables.efort=low"]), &["`efort`", "would ignore it"]);
    assert_mentions(&work.refused(2, PIPELINE, &["prompts.chat.variables.messages=a"]), &["tapline sets it"]);
}

#[test]
fn a_row_gives_a_prompt_for_each_variant_with_its_reply_filled_in() {
    let work = work(
        &TURNS.replace("{% endfor", "</s>{% endfor"),
        &[json!({"q": "a", "y": "1", "n": "2"}), json!({"q": "b", "y": "3", "n": "4"})],
    );
    let variants = "prompts.variants={yes: {reply: '{{ y }}'}, no: {reply: 'not {{ n }}'}}";
    let sets = ["prompts.template={{ q }}", variants, "prompts.chat.reply={{ reply }}"];
    let run = work.run(PIPELINE, &sets);
    let expected = ["a</s>[assistant]1", "a</s>[assistant]not 2", "b</s>[assistant]3", "b</s>[assistant]not 4"];
    assert_eq!(texts(&run), expected.map(|rest| format!("[user]{rest}")));
    assert_eq!(
        run.results("columns")[3],
        json!({"q": "b", "y": "3", "n": "4", "reply": "not 4", "variant": "no", "source_row": 1})
    );
    assert_eq!(texts(&work.run(PIPELINE, &[&sets[..], &["prompts.limit=1"]].concat())).len(), 2);
    let missing = work.refused(2, PIPELINE, &[&sets[..], &["prompts.variants.no.reply={{ m }}"]].concat());
    assert_mentions(&missing, &["rows.jsonl, line 1: the variant `no`: there is no column `m`"]);

    work.write("served/p.yaml", "model: {source: ../tiny.gguf}\nprompts: {variants: {a: {text: '{{ q }}!'}, b: {text: '{{ q }}?'}}}\ncapture: {x: {layers: 0}}");
    let host = work.serve();
    let results = host.run("p", json!({"prompts": [{"q": "so"}]})).json(200)["results"].take();
    assert_eq!([0, 1].map(|prompt| &results[prompt]["columns"]["text"]), ["so!", "so?"]);
    assert_mentions(&host.post("/v1/embeddings", json!({"model": "p", "input": "a"})).error(400), &["several prompts"]);
}

#[test]
fn a_tools_result_and_its_numbers_are_shown_whole_and_a_text_brings_no_tools() {
    let template = "{{ tools or '' }}{% for m in messages %}{% if m.role in ['tool', 'user'] %}{{ m.content }}{% endif %}\
        {% for c in m.tool_calls %}{{ c['function'].name }}{% for k, v in c.function.arguments.items() %} {{ k }} {{ v }} \
        {{ v | string }}{% endfor %}{% endfor %}{% endfor %}";
    let call =
        json!({"role": "assistant", "tool_calls": [], "function_call": {"name": "f", "arguments": "{\"x\": 1e-7}"}});
    let rows = [
        json!({"messages": [call, says("function", json!({"text": "a", "n": 3}))]}),
        json!({"messages": [says("tool", json!(["a", "b"])), says("tool", json!([]))]}),
        json!({"text": "a", "tools": [{"name": "hammer"}]}),
    ];
    assert_eq!(
        texts(&work(template, &rows).run(PIPELINE, &[])),
        [r#"f x 1e-07 1e-07{"text": "a", "n": 3}"#, r#"["a", "b"][]"#, "a"]
    );
}
