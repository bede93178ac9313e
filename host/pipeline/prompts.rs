//! Resolves `prompts`: where rows come from, and how each becomes a prompt.

use std::path::{Path, PathBuf};

use super::cursor::Cursor;
use super::records::{Input, PromptFile, STANDARD_INPUT};
use super::spec::{ChatSpec, PromptsSpec, Spec, WindowSpec};
use super::yaml::Shape;
use super::{Companions, Problem, Sources};
use crate::llama::{Model, Special};
use crate::prompt::{
    Chat, ChatTemplate, ChatUse, Media, MediaItem, Recipe, Record, Template, Variants, Window, decode_media,
    thought_markers,
};

const MAX_VARIANTS: usize = 1000;

/// All but `chat`, `media` and `window`, which need the model.
pub fn recipe(spec: &PromptsSpec, at: &Cursor) -> Result<Recipe, Problem> {
    let others = [("template", spec.template.is_some()), ("chat", matches!(spec.chat, Some(Shape::Scalar(false))))];
    if spec.messages.is_some() {
        at.forbid(&others, "like this with `messages`, which makes each row a chat")?;
    }
    Ok(Recipe {
        messages: spec.messages.clone(),
        template: at.key("template").check(spec.template.as_deref().map(Template::new).transpose())?,
        chat: ChatUse::default(),
        id: spec.id.clone(),
        special: Special { add: spec.add_special.unwrap_or(true), parse: spec.parse_special.unwrap_or(true) },
        truncate: spec.truncate,
        media: Media::default(),
        window: None,
    })
}

pub fn variants(spec: &PromptsSpec, at: &Cursor) -> Result<Variants, Problem> {
    let Some(written) = &spec.variants else { return Ok(Variants::default()) };
    at.forbid(&[("window", spec.window.is_some())], "with `variants`")?;
    let (at, mut variants) = (at.key("variants"), Variants::default());
    if !(1..=MAX_VARIANTS).contains(&written.len()) {
        return Err(at.problem(format!("there must be from 1 to {MAX_VARIANTS} variants")));
    }
    for (name, columns) in written {
        let at = at.key(name);
        at.forbid(
            &[Variants::NAME, Variants::ROW].map(|it| (it, columns.contains_key(it))),
            "here, since tapline adds it",
        )?;
        let compiled =
            columns.iter().map(|(column, source)| Ok((column.clone(), at.key(column).check(Template::new(source))?)));
        variants.0.insert(name.clone(), compiled.collect::<Result<_, Problem>>()?);
    }
    Ok(variants)
}

pub fn chat(
    spec: &PromptsSpec,
    model: &Model,
    base: &Path,
    sources: &Sources,
    at: &Cursor,
) -> Result<ChatUse, Problem> {
    let ChatSpec { system, thinking, template, tools, reply, variables } = match &spec.chat {
        None => return Ok(ChatUse::ForMessages),
        Some(Shape::Scalar(false)) => return Ok(ChatUse::Never),
        Some(Shape::Map(chat)) => chat.clone(),
        Some(_) => ChatSpec::default(),
    };
    at.forbid(
        &[("parse_special", spec.parse_special.is_some())],
        "with `chat`, where control tokens in messages always stay text",
    )?;
    let at = at.key("chat");
    let source = match template {
        Some(file) => at.key("template").check(sources.read_text(&base.join(file)))?,
        None => model
            .chat_template(tools.is_some())
            .ok_or_else(|| at.problem("the model has no chat template").help("give one as `chat: {template: FILE}`"))?,
    };
    // A model that never thinks needs no switch to turn thinking off.
    let needs_switch = thinking.is_some_and(|on| on || thought_markers(&source).is_some());
    let ignored = [
        ("thinking", needs_switch && !source.contains("enable_thinking")),
        ("tools", tools.is_some() && !source.contains("tools")),
    ];
    at.forbid(&ignored, "with this chat template, which would ignore it")?;
    let variables = variables.unwrap_or_default();
    let ours = ["messages", "tools", "add_generation_prompt"].into_iter().chain(thinking.map(|_| "enable_thinking"));
    at.key("variables")
        .forbid(&Vec::from_iter(ours.map(|it| (it, variables.contains_key(it)))), "here, since tapline sets it")?;
    let words = Vec::from_iter(source.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let unknown = Vec::from_iter(variables.keys().map(|name| (name.as_str(), !words.contains(&name.as_str()))));
    at.key("variables").forbid(&unknown, "with this chat template, which would ignore it")?;

    let mut chat =
        at.key("template").check(ChatTemplate::new(&source).and_then(|template| Chat::new(model, template)))?;
    chat.system = at.key("system").check(system.as_deref().map(Template::new).transpose())?;
    chat.reply = at.key("reply").check(reply.as_deref().map(Template::new).transpose())?;
    (chat.thinking, chat.variables) = (thinking, variables);
    chat.tools = tools.map(|tools| tools.into_iter().map(Into::into).collect());
    Ok(ChatUse::Always(chat))
}

pub fn media(
    spec: &Spec,
    companions: &Companions,
    base: &Path,
    sources: &Sources,
    root: &Cursor,
) -> Result<Media, Problem> {
    let (written, at) =
        (spec.prompts.media.as_ref().map_or(&[][..], Shape::as_slice), root.key("prompts").key("media"));
    let Some(projector) = &companions.projector else {
        let unused = [
            ("projector_gpu", spec.model.projector_gpu.is_some()),
            ("image_tokens", spec.model.image_tokens.is_some()),
        ];
        root.key("model").forbid(&unused, "without a projector")?;
        return match written {
            [] => Ok(Media::default()),
            _ => Err(at
                .problem("media needs a projector")
                .following(&["projector"])
                .help("set `model.projector` to the model's mmproj GGUF")),
        };
    };
    let item = |(index, written): (usize, &String)| {
        let at = at.key(index);
        if written.contains('{') || written.is_empty() || written.starts_with("data:") || written.contains("://") {
            return at.check(Template::new(written)).map(MediaItem::Template);
        }
        let bytes = at.check(sources.read(&base.join(written)))?;
        at.check(decode_media(&bytes, projector.sample_rate())).map(|_| MediaItem::Bytes(bytes.into()))
    };
    let items = written.iter().enumerate().map(item).collect::<Result<_, _>>()?;
    Ok(Media {
        projector: Some(projector.clone()),
        items,
        folder: Some(base.to_owned()),
        ubatch: spec.session.ubatch,
        max_rows: None,
    })
}

pub fn window(spec: &PromptsSpec, model: &Model, context: usize, at: &Cursor) -> Result<Option<Window>, Problem> {
    let Some(WindowSpec { size, pack, bos }) = spec.window else { return Ok(None) };
    let others = [
        ("chat", spec.chat.is_some()),
        ("media", spec.media.is_some()),
        ("truncate", spec.truncate.is_some()),
        ("add_special", spec.add_special.is_some()),
    ];
    at.forbid(&others, "with `window`, whose prompts are plain tokens of one length")?;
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

/// `wanted` are the columns that prompts are made from.
pub fn input(
    spec: &PromptsSpec,
    wanted: &[String],
    variants: &Variants,
    base: &Path,
    sources: &Sources,
    at: &Cursor,
) -> Result<Input, Problem> {
    at.forbid(
        &[
            ("format", spec.format.is_some() && spec.file.is_none()),
            ("encoding", spec.encoding.is_some() && spec.file.is_none()),
        ],
        "without `file`",
    )?;
    let encoding = spec.encoding.as_ref().map(|label| {
        let unknown = || {
            at.key("encoding")
                .problem(format!("there is no encoding `{label}`"))
                .help("use a name such as utf-8, utf-16le, windows-1251, shift_jis or macintosh")
        };
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)
    });
    let encoding = encoding.transpose()?;
    at.forbid(&[("file", spec.file.is_some() && spec.items.is_some())], "with `items`; choose one")?;
    let mut files = Vec::new();
    for (index, pattern) in spec.file.iter().flat_map(Shape::as_slice).enumerate() {
        let at = at.key("file").key(index);
        for path in at.check(expand(base, pattern, sources))? {
            sources.note(&path);
            files.push(at.check(PromptFile::open(path, spec.format, encoding, wanted))?);
        }
    }
    let item = |(index, item): (usize, &Shape<String, _, _>)| {
        let record = match item {
            Shape::Scalar(text) => Record::from_text(0, text),
            Shape::Map(columns) => Record { columns: Clone::clone(columns), ..Record::default() },
            Shape::List(_) => Record::default(),
        };
        Record { origin: format!("item {index} of `prompts.items`"), ..record }
    };
    let items = spec.items.iter().flatten().enumerate().map(item).collect();
    let (limit, variants) = (spec.limit.unwrap_or(usize::MAX), variants.clone());
    Ok(Input { items, files, limit, variants, place: at.key("file").problem("").place })
}

/// The file of that name or else, in sorted order, the files that match it as a glob.
fn expand(base: &Path, pattern: &str, sources: &Sources) -> Result<Vec<PathBuf>, String> {
    let literal = if pattern == STANDARD_INPUT { pattern.into() } else { base.join(pattern) };
    if literal.exists() || !pattern.contains(['*', '?', '[']) {
        return Ok(vec![literal]);
    }
    let escaped = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(pattern);
    sources.note_glob(escaped.to_string_lossy().into_owned());
    let paths = super::sources::matches(&escaped.to_string_lossy())?;
    if paths.is_empty() { Err(format!("no file matches {}", literal.display())) } else { Ok(paths) }
}
