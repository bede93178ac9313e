//! `tapline check`.

use std::path::PathBuf;

use indicatif::HumanBytes;

use super::progress::{self, printable};
use super::report::{self, Failure};
use crate::engine::{SessionEstimate, Steering};
use crate::llama::MEDIA_TOKEN;
use crate::prompt::Prompt;
use crate::runner::{self, Estimate};

const SHOWN_PROMPTS: usize = 3;
/// A long stretch of tokens that are all selected, or all not, is cut down to this many at each end.
const SHOWN_TOKENS: usize = 24;

#[derive(clap::Args)]
pub struct Arguments {
    /// The pipeline's YAML file
    pipeline: PathBuf,
    /// Override a key of the pipeline, as for `run`
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    let checked = runner::check(&arguments.pipeline, &arguments.set, &progress::model());
    for (kind, list) in [("warning", &checked.warnings), ("error", &checked.problems)] {
        list.iter().for_each(|problem| report::note(&format!("{kind}: {}\n", report::render(problem))));
    }
    match (checked.estimate, checked.problems.len()) {
        (Some(estimate), 0) => report::result(&printable(&describe(&estimate))),
        (_, count) => {
            Err(Failure::new(format!("the pipeline has {count} problem{}", if count == 1 { "" } else { "s" }), true))
        }
    }
}

fn describe(Estimate { loaded, resolved, forecast, first, sweep_runs, session }: &Estimate) -> String {
    let (info, about) = (&loaded.info, if forecast.is_exact { "" } else { "about " });
    let mut lines = vec![
        format!(
            "model    {}: {} layers of width {}, on {}",
            info.source,
            info.layers,
            info.width,
            loaded.model.device()
        ),
        format!("prompts  {}{}", if resolved.plan.prompts.window.is_some() { about } else { "" }, forecast.prompts),
    ];
    if let Some(SessionEstimate { fast_paths, session, planned }) = session {
        let (precision, cache_type) = (session.precision.unwrap_or_default(), session.cache_type.unwrap_or_default());
        let cap = HumanBytes(session.memory.map_or(0, |cap| cap.0));
        lines.push(format!("speed    {fast_paths}"));
        lines.push(format!("session  {precision} precision, {cache_type} cache"));
        lines
            .push(format!("memory   {about}{} planned beyond the weights, under a cap of {cap}", HumanBytes(*planned)));
    }
    lines.extend((*sweep_runs > 0).then(|| format!("sweep    {sweep_runs} runs, of which this is the first")));
    let mut names = Vec::from_iter(resolved.captures.keys().cloned());
    for (name, what) in resolved.plan.steer.iter().map(Steering::describe) {
        let tokens = crate::prompt::cell_text(&resolved.record["steer"][name]["tokens"]);
        lines.push(format!("steer    {name} {what}, for the tokens {tokens}"));
        names.push(format!("steer.{name}"));
    }
    if let Some(why) = resolved.plan.patch.as_ref().and_then(|patching| patching.fallback) {
        lines.push(format!("patch    each run goes through every layer, since {why}"));
    }
    let column = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).max(6);
    for (prompt, selections) in first.sample.iter().take(SHOWN_PROMPTS) {
        lines.push(format!(
            "\nprompt {} ({}): {} tokens",
            prompt.record.number,
            prompt.record.origin,
            prompt.tokens.len()
        ));
        let text: String = prompt.text.chars().take(600).collect();
        lines.push(format!(
            "  {:column$}  {text:?}{}",
            "text",
            if text.len() < prompt.text.len() { " ..." } else { "" }
        ));
        let names = names.iter().map(String::as_str).zip(selections.iter().map(Vec::as_slice));
        for (name, selected) in names.chain(selections.is_empty().then_some(("tokens", &[][..]))) {
            lines.push(format!("  {name:column$}  {}", marked(prompt, selected)));
        }
    }
    lines.push(String::new());
    for ((name, capture), frames) in resolved.captures.iter().zip(&forecast.frames) {
        let ([_, rows, width], size) =
            (capture.shape, |frames: u64| HumanBytes(frames.saturating_mul(capture.frame_bytes())));
        let (count, size) = match frames.clone().map(|frames| frames.into_inner()) {
            None => ("as a plugin decides".to_owned(), format!("{} a frame", size(1))),
            Some((least, most)) if least < most => {
                (format!("{about}{least} to {most}"), format!("up to {}", size(most)))
            }
            Some((all, _)) => {
                (format!("{}{all}", if all == forecast.prompts { "" } else { about }), size(all).to_string())
            }
        };
        let file = capture.file.clone().unwrap_or_else(|| format!("{name}, not saved"));
        let file = capture.ids_file().map_or(file.clone(), |ids| format!("{file} with {ids}"));
        lines.push(format!("{file}  ({count}, {rows}, {width}) {}, {size}", capture.dtype));
    }
    lines.join("\n").trim_end().to_owned()
}

/// The tokens between bars, with the selected ones in brackets.
fn marked(prompt: &Prompt, selected: &[usize]) -> String {
    let kinds = Vec::from_iter(
        (0..prompt.tokens.len()).map(|at| (at, selected.binary_search(&at).is_ok(), prompt.tokens[at] == MEDIA_TOKEN)),
    );
    let stretch = |run: &[(usize, bool, bool)]| {
        let mark = |text: String| if run[0].1 { format!("[{text}]") } else { text };
        let spell = |part: &[(usize, bool, bool)]| {
            Vec::from_iter(
                part.iter().map(|(at, ..)| mark(prompt.pieces[*at].replace('\n', "\\n").replace('\t', "\\t"))),
            )
            .join("|")
        };
        match run.len().saturating_sub(2 * SHOWN_TOKENS) {
            _ if run[0].2 => mark(format!("<{} rows of media>", run.len())),
            0..=4 => spell(run),
            hidden => {
                format!("{}|<{hidden} more>|{}", spell(&run[..SHOWN_TOKENS]), spell(&run[SHOWN_TOKENS + hidden..]))
            }
        }
    };
    Vec::from_iter(kinds.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2)).map(stretch)).join("|")
}
