//! Places a prompt's media at its markers, or else ahead of its text.

use serde_json::{Value as Json, json};

use super::{MEDIA_MARKER, MediaLoader, MediaSource};
use crate::prompt::Error;

/// Loads the items, and returns the text with a marker for each.
pub fn in_text(text: String, items: Vec<MediaSource>, loader: &mut MediaLoader) -> Result<String, Error> {
    if items.is_empty() {
        return Ok(text);
    }
    let ahead = MEDIA_MARKER.repeat(unmarked(text.matches(MEDIA_MARKER).count(), items.len())?);
    items.into_iter().try_for_each(|item| loader.open(item).map(drop))?;
    Ok(ahead + &text)
}

/// Loads the items, and any media in the messages' own parts. Each becomes a part of the type `image` or `audio`, as
/// chat templates expect. Items without a marker go at the start of the user's last message.
pub fn in_messages(messages: &mut [Json], items: Vec<MediaSource>, loader: &mut MediaLoader) -> Result<(), Error> {
    let parts_of = |message: &Json| match &message["content"] {
        Json::String(text) => vec![json!({"type": "text", "text": text})],
        content => content.as_array().cloned().unwrap_or_default(),
    };
    let all = || messages.iter().flat_map(parts_of);
    if items.is_empty() && all().all(|part| source_of(&part).is_none()) {
        return Ok(());
    }
    let markers = all().map(|part| part["text"].as_str().map_or(0, |text| text.matches(MEDIA_MARKER).count())).sum();
    let ahead = unmarked(markers, items.len())?;
    let last_user = messages.iter().rposition(|message| message["role"] == "user");
    if ahead > 0 && last_user.is_none() {
        return Err(Error::Media(format!("there is no user's message for the media; place it with {MEDIA_MARKER}")));
    }

    let mut items = items.into_iter();
    for (index, message) in messages.iter_mut().enumerate() {
        let (mut parts, before) = (Vec::new(), loader.opened.len());
        let mut open = |item| Ok::<_, Error>(json!({"type": if loader.open(item)? { "audio" } else { "image" }}));
        for item in items.by_ref().take(if last_user == Some(index) { ahead } else { 0 }) {
            parts.push(open(item)?);
        }
        for part in parts_of(message) {
            match (source_of(&part), part["text"].as_str()) {
                (Some(item), _) => parts.push(open(item)?),
                (None, Some(text)) => {
                    for (number, text) in text.split(MEDIA_MARKER).enumerate() {
                        parts.extend((number > 0).then(|| items.next()).flatten().map(&mut open).transpose()?);
                        parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
                    }
                }
                (None, None) => {
                    return Err(Error::Media(format!("message {index} has a part that is no text, image or audio")));
                }
            }
        }
        if loader.opened.len() > before {
            message["content"] = parts.into();
        }
    }
    Ok(())
}

/// The path or URL in a message's part, in OpenAI's or Transformers' format. Returns None if the part has none.
fn source_of(part: &Json) -> Option<MediaSource> {
    let written = match part["type"].as_str()? {
        "input_audio" => format!("data:;base64,{}", part["input_audio"]["data"].as_str()?),
        kind @ ("image_url" | "image" | "audio") => [&part[kind]["url"], &part[kind], &part["url"], &part["path"]]
            .into_iter()
            .find_map(Json::as_str)?
            .to_owned(),
        _ => return None,
    };
    Some(MediaSource::Url(written))
}

/// How many items go ahead of the text. Fails if there are markers, but not exactly one for each item.
fn unmarked(markers: usize, items: usize) -> Result<usize, Error> {
    match markers {
        0 => Ok(items),
        _ if markers == items => Ok(0),
        _ => Err(Error::Media(format!(
            "the prompt has {markers} of {MEDIA_MARKER} for {items} items of `prompts.media`"
        ))),
    }
}
