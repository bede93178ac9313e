//! Resolves `generate.sampler` against a model.

use serde_json::Value as Json;

use super::cursor::Cursor;
use super::problem::Problem;
use super::sources::Folder;
use super::spec::{CutSpec, GrammarSpec, Never, Shape, StageSpec};
use crate::llama::{self, Chain, Grammar, Model, Special, Stage, Token};

pub struct Resolver<'a> {
    pub model: &'a Model,
    pub folder: Folder<'a>,
}

impl Resolver<'_> {
    /// Reports the stages that are wrong, and makes a chain of the others.
    pub fn chain(&self, specs: Option<&[StageSpec]>, at: &Cursor) -> Result<Chain, Problem> {
        let stage = |(index, spec)| Ok((index, self.stage(spec, &at.key(index))?));
        let (mut indices, mut stages): (Vec<usize>, Vec<_>) =
            at.keep_all(specs.unwrap_or(&[StageSpec::Greedy]).iter().enumerate().map(stage));
        loop {
            match Chain::new(self.model, &stages) {
                Err(llama::Error::Stage { index, problem }) if index < stages.len() && !at.is_full() => {
                    stages.remove(index);
                    at.key(indices.remove(index)).refuse(problem);
                }
                other => return at.check(other),
            }
        }
    }

    fn stage(&self, spec: &StageSpec, at: &Cursor) -> Result<Stage, Problem> {
        let cut = |spec: &Shape<f32, Never, CutSpec>, stage: fn(f32, usize) -> Stage| match *spec {
            Shape::Scalar(p) => stage(p, 1),
            Shape::Map(CutSpec { p, min_keep }) => stage(p, min_keep.unwrap_or(1)),
            Shape::List(ref never) => match *never {},
        };
        let lookback = |last_n: Option<i64>, default| match last_n.unwrap_or(default) {
            -1 => Ok(usize::MAX),
            length => usize::try_from(length).map_err(|_| at.problem("`last_n` is a number of tokens, or -1 for all")),
        };
        Ok(match *spec {
            StageSpec::Greedy => Stage::Greedy,
            StageSpec::Temperature(temperature) => Stage::Temperature(temperature),
            StageSpec::TopK(k) => Stage::TopK(k),
            StageSpec::TopP(ref spec) => cut(spec, |p, min_keep| Stage::TopP { p, min_keep }),
            StageSpec::MinP(ref spec) => cut(spec, |p, min_keep| Stage::MinP { p, min_keep }),
            StageSpec::Typical(ref spec) => cut(spec, |p, min_keep| Stage::Typical { p, min_keep }),
            StageSpec::Penalties { last_n, repeat, frequency, presence } => Stage::Penalties {
                last_n: lookback(*last_n, 64)?,
                repeat: repeat.unwrap_or(1.0),
                frequency: frequency.unwrap_or(0.0),
                presence: presence.unwrap_or(0.0),
            },
            StageSpec::Dry { multiplier, base, allowed_length, last_n, ref breakers } => Stage::Dry {
                multiplier: multiplier.unwrap_or(0.8),
                base: base.unwrap_or(1.75),
                allowed_length: allowed_length.unwrap_or(2),
                last_n: lookback(*last_n, -1)?,
                breakers: breakers
                    .as_deref()
                    .cloned()
                    .unwrap_or_else(|| ["\n", ":", "\"", "*"].map(String::from).into()),
            },
            StageSpec::Xtc { probability, threshold, min_keep } => Stage::Xtc {
                probability: probability.unwrap_or(0.5),
                threshold: threshold.unwrap_or(0.1),
                min_keep: min_keep.unwrap_or(1),
            },
            StageSpec::Mirostat { tau, eta } => Stage::Mirostat { tau: tau.unwrap_or(5.0), eta: eta.unwrap_or(0.1) },
            StageSpec::LogitBias(ref biases) => {
                let bias = |(token, bias): (&String, &String)| {
                    let at = at.key("logit_bias").key(token);
                    let value = bias
                        .replace(".inf", "inf")
                        .parse()
                        .map_err(|_| at.problem("expected a number, or -.inf to ban the token"))?;
                    Ok((self.token(token, &at)?, value))
                };
                Stage::LogitBias(at.keep_all(biases.iter().map(bias)))
            }
            StageSpec::Grammar(ref spec) => Stage::Grammar(self.grammar(spec, &at.key("grammar"))?),
        })
    }

    fn grammar(&self, spec: &GrammarSpec, at: &Cursor) -> Result<Grammar, Problem> {
        let from_schema = |schema: &Json, key| {
            at.forbid(&[("root", spec.root.is_some())], "with a JSON schema");
            at.key(key).check(Grammar::from_json_schema(schema))
        };
        let mut grammar = match (&*spec.gbnf, &*spec.json_schema, &*spec.file) {
            (Some(gbnf), None, None) => Grammar::new(gbnf),
            (None, Some(schema), None) => from_schema(schema, "json_schema")?,
            (None, None, Some(file)) => match at.key("file").check(self.folder.read_text(file))? {
                text if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) => {
                    from_schema(&at.key("file").check(serde_json::from_str(&text))?, "file")?
                }
                text => Grammar::new(text),
            },
            _ => return Err(at.problem("a grammar needs exactly one of `gbnf`, `json_schema` and `file`")),
        };
        grammar.root = spec.root.0.clone().unwrap_or(grammar.root);
        let (patterns, tokens) = (at.key("trigger_patterns"), at.key("trigger_tokens"));
        let regex = |(index, pattern): (usize, &String)| patterns.key(index).check(regex::bytes::Regex::new(pattern));
        grammar.trigger_patterns = at.keep_all(spec.trigger_patterns.iter().enumerate().map(regex));
        let token = |(index, token): (usize, &String)| self.token(token, &tokens.key(index));
        grammar.trigger_tokens = at.keep_all(spec.trigger_tokens.iter().enumerate().map(token));
        Ok(grammar)
    }

    /// `written` is an id, or the text of one token.
    fn token(&self, written: &str, at: &Cursor) -> Result<Token, Problem> {
        if let Ok(token) = written.parse() {
            return at.check(self.model.check_token(token)).map(|()| token);
        }
        match at.check(self.model.tokenize_fragment(written, Special { add: false, parse: true }))?[..] {
            [token] => Ok(token),
            ref tokens => Err(at
                .problem(format!("{written:?} is not one token, but {tokens:?}"))
                .help("give one token's text, or an id")),
        }
    }
}
