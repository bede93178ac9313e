//! A pipeline's own input.

use crate::pipeline::{Input, Pipeline, Problem, Survey};
use crate::prompt::{Prompts, Record, WindowIndex};
use crate::runner::{Error, Prepared};

pub const NO_WINDOW: &str = "no row fills a window; lower `size`, or set `pack: true`";

/// A pipeline's input, which has been read through once in order to count, hash and sample its records.
pub struct SurveyedInput {
    pub input: Input,
    pub survey: Survey,
    /// Only a shard, which has to count the windows, has it.
    pub windows: Option<WindowIndex>,
}

impl SurveyedInput {
    /// Fails if the input cannot be read, or has no record.
    pub fn read(pipeline: &Pipeline) -> Result<Self, Problem> {
        let input = pipeline.input()?;
        let survey = input.survey()?;
        if survey.rows == 0 {
            let message = "there are no prompts; give `items`, or a `file` that has rows";
            return Err(pipeline.problem(&["prompts"], message));
        }
        Ok(Self { input, survey, windows: None })
    }

    /// Reads the records again. The last item is an error if a file has changed since the survey.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, Error>> {
        self.input.records_of(&self.survey).map(|record| Ok(record?))
    }

    /// Reads a record for each prompt, numbered from 0. With `prompts.window`, each window is a prompt.
    pub fn prompts(&self, prepared: &Prepared) -> Prompts<impl Iterator<Item = Result<Record, Error>>> {
        prepared.resolved.plan.prompts.prompts(&prepared.loaded.model, self.records())
    }
}
