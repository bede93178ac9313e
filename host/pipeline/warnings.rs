//! Warnings about settings that are legal, but probably mistakes.

use super::load::Pipeline;
use super::problem::Problem;
use super::resolve::Resolved;
use super::spec::{SelectorSpec, Shape};
use crate::engine::{Dtype, Pick, Tokens};
use crate::llama::{Model, Stage};
use crate::prompt::{ChatUse, Prompt, column};

impl Pipeline {
    /// `first` is the run's first prompt, and `prompts` the number of its prompts.
    pub(crate) fn warnings(&self, resolved: &Resolved, model: &Model, first: &Prompt, prompts: u64) -> Vec<Problem> {
        let (spec, plan, mut found) = (&self.spec, &resolved.plan, Vec::new());
        let mut warn = |applies: bool, keys: &[&str], message: &str, help: &str| {
            found.extend(applies.then(|| self.problem(keys, message).help(help)));
        };
        let quotes = "YAML reads escapes only between double quotes";

        if let Some((source, template)) = spec.prompts.template.as_ref().zip(plan.prompts.template.as_ref()) {
            let at = ["prompts", "template"];
            let is_column = |name: &str| column(&first.record.columns, name).is_some();
            let single = source.split('{').skip(1).any(|rest| {
                rest.split_once('}')
                    .is_some_and(|(name, _)| is_column(name) && !source.contains(&format!("{{{{{name}}}}}")))
            });
            warn(single, &at, "a column in single braces stays as it is typed", "write {{ name }}");
            let is_constant = template.columns().is_empty() && !source.contains("row") && spec.prompts.media.is_none();
            warn(
                is_constant && !single && prompts > 1,
                &at,
                "every row gives the same prompt",
                "put a column in, as in {{ text }}",
            );
            warn(
                source.contains("\\n") && first.text.contains("\\n"),
                &at,
                "this has a backslash and an n, not a line break",
                quotes,
            );
            let has_control = model
                .tokenize(source, crate::llama::Special { add: false, parse: true })
                .is_ok_and(|it| it.iter().any(|&token| model.is_control(token)));
            warn(
                has_control && matches!(plan.prompts.chat, ChatUse::Always(_)),
                &at,
                "control tokens inside a chat's message stay text",
                "drop them, or drop `chat`",
            );
        }
        let has_two_bos =
            first.tokens.get(..2).is_some_and(|start| start.iter().all(|&token| Some(token) == model.bos()));
        warn(
            has_two_bos,
            &["prompts"],
            "the first prompt begins with two BOS tokens",
            "drop the typed one, or set `add_special: false`",
        );
        let reads_last =
            spec.capture.values().any(|it| it.rows.is_none() && matches!(it.selectors(), [] | [SelectorSpec::Last]));
        let ends_in_space = first.pieces.last().is_some_and(|piece| piece == " ")
            && first.text.len() > 1
            && plan.prompts.window.is_none();
        warn(
            ends_in_space && (reads_last || plan.generate.is_some()),
            &["prompts"],
            "the first prompt's last token is a lone space",
            "a space belongs to the token after it, so end the text without one",
        );

        for ((name, written), capture) in spec.capture.iter().zip(&plan.captures) {
            let is_repeated = |(index, site): (usize, &crate::engine::Site)| {
                capture.sites[..index].iter().any(|it| it.label == site.label)
            };
            warn(
                capture.sites.iter().enumerate().any(is_repeated),
                &["capture", name, "layers"],
                "the same row is captured twice",
                "negative numbers count from the end",
            );
            let Tokens::Selected { picks, pool, .. } = &capture.tokens else { continue };
            let is_one = written.selectors().len() < 2
                && matches!(&picks[..], [Pick::Positions(positions)] if positions.len() == 1);
            warn(
                is_one && pool.is_some(),
                &["capture", name, "pool"],
                "this pools a single token",
                "add `tokens: prompt`",
            );
            let is_bos = matches!(written.selectors(), [SelectorSpec::First])
                && first.tokens.first().is_some_and(|&token| model.is_control(token));
            warn(
                is_bos,
                &["capture", name, "tokens"],
                "the first token is a control token, with the same state in every prompt",
                "use {positions: 1}",
            );
        }
        for (name, steering) in spec.steer.keys().zip(&plan.steer) {
            let is_seen =
                plan.captures.iter().flat_map(|capture| capture.sites.iter()).any(|site| steering.reaches(site));
            warn(
                !is_seen && plan.generate.is_none() && plan.score.is_none(),
                &["steer", name],
                "all that is captured comes before this steering",
                "capture a later layer",
            );
        }
        let may_overflow =
            plan.dtype == Dtype::F16 && model.architecture().starts_with("gemma") && !plan.captures.is_empty();
        warn(may_overflow, &["output", "dtype"], "Gemma's states overflow f16", "use bf16");

        if let Some((written, generation)) = spec.generate.as_ref().zip(plan.generate.as_ref()) {
            for (index, stop) in written.stops().iter().enumerate() {
                let has_escape = matches!(stop, Shape::Scalar(text) if text.contains("\\n"));
                warn(
                    has_escape,
                    &["generate", "stop", &index.to_string()],
                    "this has a backslash and an n, not a line break",
                    quotes,
                );
            }
            let (stages, is_endless) = (generation.sampler.stages(), generation.max_tokens.is_none());
            warn(
                is_endless && generation.eog_ramp.is_some(),
                &["generate", "eog_ramp"],
                "without `max_tokens` the ramp does nothing",
                "add `max_tokens`",
            );
            warn(
                is_endless && generation.eog_ramp.is_none(),
                &["generate"],
                "an answer may run on until the context is full",
                "add `max_tokens`",
            );
            warn(
                generation.samples > Some(1) && !generation.sampler.is_random(),
                &["generate", "samples"],
                "the sampler is greedy, so all samples of a row will be the same",
                "add `sampler: [{temperature: 1}]`",
            );
            let shapes = |stage: &Stage| {
                matches!(stage, Stage::Temperature(_) | Stage::TopK(_) | Stage::TopP { .. } | Stage::MinP { .. })
            };
            let is_moot = stages.iter().any(shapes) && stages.iter().any(|stage| matches!(stage, Stage::Greedy));
            warn(
                is_moot,
                &["generate", "sampler"],
                "`greedy` picks the likeliest token whatever the temperature or the cut",
                "drop `greedy` to sample",
            );
        }
        found
    }
}
