//! OpenAI's protocol, through the official Python client.

use super::*;
use crate::support::tiny::Tiny;
use crate::support::*;

#[test]
fn the_official_client_works_by_changing_its_base_url() {
    let work = Work::new();
    let smol = format!("model: {{source: '{SMOL}', weights: f32}}\n");
    let embed = format!("{smol}capture: {{x: {{layers: [7, 14], tokens: prompt, pool: mean}}}}");
    work.write("served/smol.yaml", format!("{smol}generate: {{max_tokens: 12}}"));
    work.write(
        "served/kind.yaml",
        format!("{smol}generate: {{max_tokens: 12}}\nprompts: {{chat: {{system: Be kind.}}}}"),
    );
    work.write("served/embed.yaml", &embed);
    work.write("served/tokens.yaml", embed.replace(", pool: mean", ""));
    let run = work.run(&embed, &["prompts.items=[Lodz is in Poland., Hello]", "output.dir=embedded"]);

    Tiny::flat().write(&work.path("tiny.gguf"));
    work.write("served/chat.jinja", "{{ messages[-1].content }}");
    let flat = "prompts: {chat: {template: chat.jinja}}\n";
    let thinks = saying("[hmm]yes").replace("]}\n", "], thinking: {open: '[', close: ']'}}\n");
    work.write("served/thinks.yaml", thinks + flat);
    let plugins = json!({"witness": {"source": crate::plugins::built("plugins/test-guests/witness")}});
    let halts = saying("abcdefgh").replace("]}\n", "], stop: {plugin: witness}}\n");
    work.write(
        "served/halts.yaml",
        format!("{halts}{flat}plugins: {plugins}\ncapture: {{x: {{layers: 0, tokens: generated}}}}"),
    );

    let paths = [repo("tests/reference/chat.json"), run.dir.join("x.npy")];
    check_with(&work, &work.serve(), "openai_client.py", &paths.each_ref().map(|path| path.to_str().unwrap()));
}
