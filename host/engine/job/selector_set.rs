//! Runs a job's selectors on a prompt, to find the rows that the engine must read.

use std::sync::Arc;

use super::assemble::Assembler;
use super::filter::FrameFilter;
use crate::engine::pick::position_in;
use crate::engine::steer::Steered;
use crate::engine::step_tap::SiteGroup;
use crate::engine::{CapturePlan, Fault, Pick, Plan, Selection, Selector, Tokens};
use crate::llama::Model;
use crate::prompt::Prompt;

pub struct SelectorSet {
    /// The selectors of each capture, and then those of each steering.
    pub selectors: Vec<Vec<Box<dyn Selector>>>,
    pub groups: Arc<[SiteGroup]>,
    /// For each group, its capture and the row of the frame at which it starts.
    pub targets: Vec<(usize, usize)>,
    /// The index of the capture whose selectors failed last.
    pub failed_capture: Option<usize>,
}

/// The tokens of one prompt that are captured and steered.
#[derive(Default)]
pub struct PromptSelection {
    /// The positions to capture, in order, each with its group.
    pub reads: Vec<(usize, usize)>,
    /// The groups that capture every generated token.
    pub generated_reads: Vec<usize>,
    /// One for each capture.
    pub assemblers: Vec<Assembler>,
    /// A filter for each capture whose selectors judge frames by their values.
    pub filters: Vec<Option<FrameFilter>>,
    pub steered: Vec<Steered>,
}

impl SelectorSet {
    /// `extra` are selectors beyond the plan's own, each with its index in `selectors`.
    pub fn new(plan: &Plan, extra: impl Iterator<Item = (usize, Box<dyn Selector>)>) -> Self {
        let boxed = |picks: &[Pick]| picks.iter().map(|pick| Box::new(pick.clone()) as Box<dyn Selector>).collect();
        let (mut selectors, mut groups, mut targets) = (Vec::<Vec<_>>::new(), Vec::new(), Vec::new());
        for (index, capture) in plan.captures.iter().enumerate() {
            match &capture.tokens {
                Tokens::Selected { picks, .. } => {
                    selectors.push(boxed(picks));
                    groups.push(capture.sites.clone());
                    targets.push((index, 0));
                }
                Tokens::PerRow => {
                    selectors.push(Vec::new());
                    groups.extend(capture.sites.chunks(1).map(SiteGroup::from));
                    targets.extend((0..capture.sites.len()).map(|row| (index, row)));
                }
            }
        }
        selectors.extend(plan.steer.iter().map(|steering| boxed(&steering.picks)));
        for (capture, selector) in extra {
            if let Some(selectors) = selectors.get_mut(capture) {
                selectors.push(selector);
            }
        }
        Self { selectors, groups: groups.into(), targets, failed_capture: None }
    }

    pub fn choose(&mut self, plan: &Plan, model: &Model, prompt: &Arc<Prompt>) -> Result<PromptSelection, Fault> {
        let mut choice = PromptSelection::default();
        for (index, capture) in plan.captures.iter().enumerate() {
            let (Selection { positions, generated }, filter) = self
                .select(index, capture, model, prompt)
                .inspect_err(|_| self.failed_capture = Some(index))
                .map_err(within("capture", &capture.name))?;
            let first = self.targets.partition_point(|&(capture, _)| capture < index);
            let step = usize::from(matches!(capture.tokens, Tokens::PerRow));
            choice.reads.extend(positions.iter().enumerate().map(|(row, &position)| (position, first + row * step)));
            choice.generated_reads.extend(generated.then_some(first));
            choice.filters.push(filter);
            choice.assemblers.push(Assembler::new(capture, &positions));
        }
        for (order, (steering, selectors)) in
            plan.steer.iter().zip(&mut self.selectors[plan.captures.len()..]).enumerate()
        {
            if selectors.iter().any(|selector| selector.reads_frames()) {
                return Err(Fault::part(format!(
                    "steering `{}` cannot use a selector that reads values",
                    steering.name
                )));
            }
            let (Selection { positions, generated }, _) =
                union(selectors, prompt).map_err(within("steering", &steering.name))?;
            choice.steered.extend(steering.at(order, prompt.record.number, positions, generated));
        }
        choice.reads.sort_unstable();
        Ok(choice)
    }

    /// Returns the selected positions in order or, for a `rows` capture, the position of each row.
    fn select(
        &mut self,
        index: usize,
        capture: &CapturePlan,
        model: &Model,
        prompt: &Arc<Prompt>,
    ) -> Result<(Selection, Option<FrameFilter>), Fault> {
        let Tokens::Selected { skip_special, .. } = capture.tokens else {
            let positions = capture.sites.iter().map(|site| position_in(prompt, site.label.token.unwrap_or(-1)));
            return Ok((Selection { positions: positions.collect::<Result<_, _>>()?, generated: false }, None));
        };
        let selectors = &mut self.selectors[index];
        let (Selection { mut positions, generated }, selections) = union(selectors, prompt)?;
        if skip_special && !positions.is_empty() {
            positions.retain(|&position| !model.is_control(prompt.tokens[position]));
            if positions.is_empty() {
                return Err(Fault::Prompt("every selected token is special, and `skip_special` is on".into()));
            }
        }
        let filter = selectors.iter().any(|selector| selector.reads_frames()).then(|| FrameFilter::new(selections));
        Ok((Selection { positions, generated }, filter))
    }
}

/// Returns the union of what some selectors pick, in order, and each one's own selection.
fn union(selectors: &mut [Box<dyn Selector>], prompt: &Arc<Prompt>) -> Result<(Selection, Vec<Selection>), Fault> {
    let selections = selectors.iter_mut().map(|selector| selector.select(prompt)).collect::<Result<Vec<_>, _>>()?;
    let mut positions: Vec<_> = selections.iter().flat_map(|selection| &selection.positions).copied().collect();
    if let Some(beyond) = positions.iter().find(|&&position| position >= prompt.tokens.len()) {
        return Err(Fault::part(format!(
            "a selector picked position {beyond} of a prompt of {} tokens",
            prompt.tokens.len()
        )));
    }
    positions.sort_unstable();
    positions.dedup();
    Ok((Selection { positions, generated: selections.iter().any(|selection| selection.generated) }, selections))
}

fn within(kind: &str, name: &str) -> impl FnOnce(Fault) -> Fault {
    move |fault| match fault {
        Fault::Prompt(message) => Fault::Prompt(format!("{kind} `{name}`: {message}")),
        broken => broken,
    }
}
