//! One prompt's scores: which tokens the engine is to score, and what has come back.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::engine::score::{Choices, ScoredToken};
use crate::engine::steer::Steered;
use crate::engine::task::Choice;
use crate::engine::{Fault, Plan, Score, ScoredChoice, Scoring};
use crate::llama::{MEDIA_TOKEN, Model, Special};
use crate::prompt::{Columns, Continuer, Prompt, cell_text, column, missing_column};

pub struct Scorer {
    score: Score,
    /// The number of tokens whose log-probabilities have yet to come.
    awaited: usize,
}

/// What a task needs in order to be scored.
pub struct ScoredTokens {
    /// The positions of the prompt whose next token is scored.
    pub positions: Vec<usize>,
    pub choices: Vec<Choice>,
}

impl Scorer {
    pub fn new(
        scoring: &Scoring,
        plan: &Plan,
        (model, context): (&Model, usize),
        prompt: &Prompt,
        steered: &[Steered],
    ) -> Result<(Self, ScoredTokens), Fault> {
        let (columns, tokens, fail) =
            (&prompt.record.columns, &prompt.tokens, |why| Fault::Prompt(format!("`score`: {why}")));
        let positions =
            Vec::from_iter((0..tokens.len() - 1).filter(|at| scoring.prompt && tokens[at + 1] != MEDIA_TOKEN));
        let mut score = Score { prompt_logprobs: scoring.prompt.then(|| vec![None; tokens.len()]), ..Score::default() };
        let (texts, mut choices) = (texts(&scoring.choices, columns).map_err(fail)?, Vec::new());
        let continuer = (!texts.is_empty()).then(|| Continuer::new(model, prompt, plan.prompts.special.parse));
        let continuer = continuer.transpose().map_err(|error| fail(error.to_string()))?;
        for (text, continuer) in texts.into_iter().zip(continuer.iter().cycle()) {
            let token_ids = continuer.tokens(&text).map_err(|error| fail(error.to_string()))?;
            let choice =
                Choice::new(tokens, continuer.kept, [&continuer.rest[..], &token_ids].concat(), token_ids.len());
            check(&choice, plan, context, steered).map_err(|why| fail(format!("the choice {text:?} {why}")))?;
            score.choices.push(ScoredChoice { text, token_ids, logprob: 0.0, greedy: true });
            choices.push(choice);
        }
        if let Some(template) = &scoring.correct {
            let text = template.render(columns).map_err(|error| fail(error.to_string()))?;
            // A table with gaps holds its whole numbers as 2.0.
            let index = text.trim().trim_end_matches(".0").parse().ok().filter(|&index| index < choices.len());
            let last = choices.len().saturating_sub(1);
            score.correct =
                Some(index.ok_or_else(|| fail(format!("`correct` is {text:?}, and must be from 0 to {last}")))?);
        }
        let awaited = positions.len() + choices.iter().map(|choice| choice.scored).sum::<usize>();
        Ok((Self { score, awaited }, ScoredTokens { positions, choices }))
    }

    /// Takes the log-probability of the token at a position: of the prompt, or with `choice` of that choice.
    pub fn add(&mut self, choice: Option<usize>, position: usize, scored: ScoredToken) -> Result<(), Fault> {
        let ScoredToken { logprob, is_greedy, .. } = scored;
        if !logprob.is_finite() {
            return Err(Fault::Prompt(format!("`score`, token {position}: the model computed {logprob}")));
        }
        match (choice.map(|choice| &mut self.score.choices[choice]), &mut self.score.prompt_logprobs) {
            (Some(choice), _) => {
                (choice.logprob, choice.greedy) = (choice.logprob + f64::from(logprob), choice.greedy && is_greedy)
            }
            (None, logprobs) => logprobs.iter_mut().for_each(|logprobs| logprobs[position] = Some(logprob)),
        }
        self.score.ranked.extend(scored.rank.is_some().then_some((position, scored)));
        self.awaited -= 1;
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.awaited == 0
    }

    pub fn finish(mut self) -> Score {
        // Equal choices may have been rounded differently, and must still tie.
        let mut known = HashMap::new();
        for choice in &mut self.score.choices {
            (choice.logprob, choice.greedy) =
                *known.entry(choice.token_ids.clone()).or_insert((choice.logprob, choice.greedy));
        }
        Score { best: self.score.best_by(|choice| choice.logprob), ..self.score }
    }
}

/// The most tokens that any of a record's choices can add to its prompt. Where they meet, there may be one more.
pub fn longest_choice(scoring: &Scoring, model: &Model, columns: &Columns) -> usize {
    let tokens = |text: &String| model.tokenize_fragment(text, Special { add: false, parse: false }).ok();
    texts(&scoring.choices, columns).iter().flatten().filter_map(tokens).map(|it| it.len() + 1).max().unwrap_or(0)
}

fn texts(choices: &Choices, columns: &Columns) -> Result<Vec<String>, String> {
    let name = match choices {
        Choices::Templates(all) => {
            return all.iter().map(|it| it.render(columns).map_err(|it| it.to_string())).collect();
        }
        Choices::Column(name) => name,
    };
    let cell = column(columns, name).ok_or_else(|| missing_column(&[name], columns))?;
    // A table's cell holds the list as JSON.
    let list = cell.as_str().map_or_else(|| Vec::<Json>::deserialize(cell), serde_json::from_str).ok();
    let is_text = |item: &Json| item.is_string() || item.is_number();
    match list.filter(|list| (1..=Scoring::MOST_CHOICES).contains(&list.len()) && list.iter().all(is_text)) {
        Some(list) => Ok(list.iter().map(|item| cell_text(item).into_owned()).collect()),
        None => Err(format!(
            r#"the column `{name}` must hold a list of 1 to {} texts, which a table has as JSON: ["yes", "no"]"#,
            Scoring::MOST_CHOICES
        )),
    }
}

/// The error is worded to follow the choice's text.
fn check(choice: &Choice, plan: &Plan, context: usize, steered: &[Steered]) -> Result<(), String> {
    let is_lost = |it: &&Steered| it.first_position().is_some_and(|first| first >= choice.shared);
    if choice.scored == 0 {
        Err("has no token of its own after the prompt; begin it with a space".into())
    } else if choice.length() == choice.scored {
        Err("has no token before it, since the prompt is only white space".into())
    } else if choice.length() > context {
        Err(format!("makes {} tokens with the prompt, and the context holds {context}", choice.length()))
    } else if let Some(lost) = steered.iter().find(is_lost) {
        let name = &plan.steer[lost.order].name;
        Err(format!("takes over the white space that steering `{name}` selects; end the prompt without it"))
    } else {
        Ok(())
    }
}
