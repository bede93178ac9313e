//! Checks the keys of `prompts` that say how a record becomes a prompt.

use super::cursor::Cursor;
use super::model::Companions;
use super::problem::Problem;
use super::sources::Folder;
use super::spec::{ChatSpec, Named, PromptsSpec, Shape, Spec, WindowSpec};
use crate::llama::{Model, Special};
use crate::prompt::{
    Chat, ChatTemplate, ChatUse, Media, MediaItem, Recipe, Template, Variants, Window, answer_header, decode_media,
    thought_markers,
};

const MAX_VARIANTS: usize = 1000;

/// Leaves `chat`, `media` and `window` at their defaults, since they need the model.
pub fn recipe(spec: &PromptsSpec, at: &Cursor) -> Recipe {
    let others = [("template", spec.template.is_some()), ("chat", matches!(*spec.chat, Some(Shape::Scalar(false))))];
    if spec.messages.is_some() {
        at.forbid(&others, "like this with `messages`, which makes each row a chat");
    }
    Recipe {
        messages: spec.messages.0.clone(),
        template: compile(spec.template.as_deref(), &at.key("template")),
        chat: ChatUse::default(),
        id: spec.id.0.clone(),
        special: Special { add: spec.add_special.unwrap_or(true), parse: spec.parse_special.unwrap_or(true) },
        truncate: spec.truncate.map(Into::into),
        media: Media::default(),
        window: None,
    }
}

fn compile(template: Option<&str>, at: &Cursor) -> Option<Template> {
    at.keep(at.check(Template::new(template?)))
}

pub fn variants(spec: &PromptsSpec, at: &Cursor) -> Variants {
    let Some(written) = &*spec.variants else { return Variants::default() };
    at.forbid(&[("window", spec.window.is_some())], "with `variants`");
    let at = at.key("variants");
    if !(1..=MAX_VARIANTS).contains(&written.len()) {
        at.refuse(format!("there must be from 1 to {MAX_VARIANTS} variants"));
        return Variants::default();
    }
    let variant = |(name, columns): (&String, &Named<String>)| {
        let at = at.key(name);
        let reserved = [Variants::NAME, Variants::ROW].map(|it| (it, columns.contains_key(it)));
        at.forbid(&reserved, "here, since tapline adds it");
        let compiled =
            columns.iter().map(|(column, source)| Ok((column.clone(), at.key(column).check(Template::new(source))?)));
        (name.clone(), at.keep_all(compiled))
    };
    Variants { by_name: written.iter().map(variant).collect(), ..Variants::default() }
}

pub fn chat(spec: &PromptsSpec, model: &Model, folder: Folder, at: &Cursor) -> Result<ChatUse, Problem> {
    let ChatSpec { system, thinking, template, tools, reply, variables, request_variables } = match &*spec.chat {
        None => return Ok(ChatUse::ForMessages),
        Some(Shape::Scalar(false)) => return Ok(ChatUse::Never),
        Some(Shape::Map(chat)) => chat.clone(),
        Some(_) => ChatSpec::default(),
    };
    let parses = [("parse_special", spec.parse_special.is_some())];
    at.forbid(&parses, "with `chat`, where control tokens in messages always stay text");
    let at = at.key("chat");
    let source = match &*template {
        Some(file) => at.key("template").check(folder.read_text(file))?,
        None => model
            .chat_template(tools.is_some())
            .ok_or_else(|| at.problem("the model has no chat template").help("give one as `chat: {template: FILE}`"))?,
    };
    // A model that never thinks needs no switch to turn thinking off, and gpt-oss gets a budget of 0 instead.
    let thinks = thought_markers(&source).is_some_and(|(open, _)| answer_header(open).is_none());
    let needs_switch = thinking.is_some_and(|on| on || thinks);
    let ignored = [
        ("thinking", needs_switch && !source.contains("enable_thinking")),
        ("tools", tools.is_some() && !source.contains("tools")),
    ];
    at.forbid(&ignored, "with this chat template, which would ignore it");
    let variables = variables.0.unwrap_or_default();
    let ours = ["messages", "tools", "add_generation_prompt"].into_iter().chain(thinking.map(|_| "enable_thinking"));
    at.key("variables")
        .forbid(&Vec::from_iter(ours.map(|it| (it, variables.contains_key(it)))), "here, since tapline sets it");
    let words = Vec::from_iter(source.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let unknown = Vec::from_iter(variables.keys().map(|name| (name.as_str(), !words.contains(&name.as_str()))));
    at.key("variables").forbid(&unknown, "with this chat template, which would ignore it");

    for (index, name) in request_variables.iter().flat_map(|names| names.iter().enumerate()) {
        let is_ours = ["messages", "tools", "add_generation_prompt"].contains(&&**name) || name.ends_with("_token");
        if is_ours || !words.contains(&name.as_str()) {
            let why = if is_ours { "tapline sets it" } else { "the chat template would ignore it" };
            at.key("request_variables").key(index).refuse(format!("a request cannot set `{name}`, since {why}"));
        }
    }

    let mut chat =
        at.key("template").check(ChatTemplate::new(&source).and_then(|template| Chat::new(model, template)))?;
    chat.system = compile(system.as_deref(), &at.key("system"));
    chat.reply = compile(reply.as_deref(), &at.key("reply"));
    (chat.thinking, chat.variables) = (*thinking, variables);
    chat.tools = tools.0.map(|tools| tools.0.into_iter().map(Into::into).collect());
    Ok(ChatUse::Always(chat))
}

pub fn media(spec: &Spec, companions: &Companions, ubatch: Option<usize>, folder: Folder, root: &Cursor) -> Media {
    let (written, at) =
        (spec.prompts.media.as_ref().map_or(&[][..], Shape::as_slice), root.key("prompts").key("media"));
    let projector = match &companions.projector {
        Some(projector) => projector,
        None if root.key("model").key("projector").has_problem() => return Media::default(),
        None => {
            let unused = [
                ("projector_gpu", spec.model.projector_gpu.is_some()),
                ("image_tokens", spec.model.image_tokens.is_some()),
            ];
            root.key("model").forbid(&unused, "without a projector");
            if !written.is_empty() {
                at.report(
                    at.problem("media needs a projector").help("set `model.projector` to the model's mmproj GGUF"),
                );
            }
            return Media::default();
        }
    };
    let item = |(index, written): (usize, &String)| {
        let at = at.key(index);
        if written.contains('{') || written.is_empty() || written.starts_with("data:") || written.contains("://") {
            return at.check(Template::new(written)).map(MediaItem::Template);
        }
        let bytes = at.check(folder.read(written))?;
        at.check(decode_media(&bytes, projector.sample_rate())).map(|_| MediaItem::Bytes(bytes.into()))
    };
    let items = at.keep_all(written.iter().enumerate().map(item));
    Media { projector: Some(projector.clone()), items, folder: Some(folder.path.to_owned()), ubatch, max_rows: None }
}

pub fn window(spec: &PromptsSpec, model: &Model, context: usize, at: &Cursor) -> Result<Option<Window>, Problem> {
    let Some(WindowSpec { size, pack, bos }) = *spec.window else { return Ok(None) };
    let others = [
        ("chat", spec.chat.is_some()),
        ("media", spec.media.is_some()),
        ("truncate", spec.truncate.is_some()),
        ("add_special", spec.add_special.is_some()),
    ];
    at.forbid(&others, "with `window`, whose prompts are plain tokens of one length");
    let at = at.key("window");
    let adds_bos = || {
        Ok(model.has_tokenizer()
            && at.check(model.affixes())?.0.first().copied().is_some_and(|first| Some(first) == model.bos()))
    };
    let bos = match bos.map_or_else(adds_bos, Ok::<_, Problem>)? {
        true => Some(model.bos().ok_or_else(|| at.key("bos").problem("the model has no BOS token"))?),
        false => None,
    };
    match 1 + usize::from(bos.is_some()) {
        least if !(least..=context).contains(&size) => {
            Err(at.key("size").problem(format!("`size` must be from {least} to {context}, the context")))
        }
        _ => Ok(Some(Window { size, pack: pack.unwrap_or(false), bos })),
    }
}
