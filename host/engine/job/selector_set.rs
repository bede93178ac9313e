//! Runs a job's selectors on a prompt, to find the rows that the engine must read.

use std::sync::Arc;

use super::assemble::{Assembler, check_keys};
use super::filter::FrameFilter;
use crate::engine::pick::position_in;
use crate::engine::steer::Steered;
use crate::engine::step_tap::{Arguments, SiteGroup};
use crate::engine::view::KeyTokens;
use crate::engine::{CapturePlan, Fault, Keys, Pick, Plan, Selection, Selector, Site, Tokens};
use crate::llama::{Memory, Model};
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
    /// One for each group.
    pub arguments: Vec<Arguments>,
}

impl SelectorSet {
    /// `extra` are selectors beyond the plan's own, each with its index in `selectors`.
    pub fn new(plan: &Plan, extra: impl Iterator<Item = (usize, Box<dyn Selector>)>) -> Self {
        let (mut selectors, mut groups, mut targets) = (Vec::<Vec<_>>::new(), Vec::new(), Vec::new());
        for (index, capture) in plan.captures.iter().enumerate() {
            match &capture.tokens {
                Tokens::Selected { picks, pool, .. } => {
                    selectors.push(boxed(picks));
                    // Pooling comes before `top`, which the job then applies.
                    groups.push(
                        pool.map_or(capture.sites.clone(), |_| capture.sites.iter().map(Site::without_top).collect()),
                    );
                    targets.push((index, 0));
                }
                Tokens::PerRow => {
                    selectors.push(Vec::new());
                    groups.extend(capture.sites.iter().map(|site| SiteGroup::from([site.without_top()])));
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
            let arguments =
                arguments(capture, model, prompt, &positions).inspect_err(|_| self.failed_capture = Some(index));
            let end = self.targets.partition_point(|&(capture, _)| capture <= index);
            choice.arguments.resize(end, arguments.map_err(within("capture", &capture.name))?);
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
        let Tokens::Selected { skip_special, pool, .. } = capture.tokens else {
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
        if filter.is_some() && pool.is_some() && capture.sites[0].top().is_some() {
            let name = &capture.name;
            return Err(Fault::part(format!(
                "capture `{name}` pools before its `top`, so its selectors cannot read values"
            )));
        }
        Ok((Selection { positions, generated }, filter))
    }
}

fn boxed(picks: &[Pick]) -> Vec<Box<dyn Selector>> {
    picks.iter().map(|pick| Box::new(pick.clone()) as Box<dyn Selector>).collect()
}

/// What a prompt adds to a capture of these positions. Fails if a pattern lacks a key that one of them attends to.
fn arguments(
    capture: &CapturePlan,
    model: &Model,
    prompt: &Arc<Prompt>,
    positions: &[usize],
) -> Result<Arguments, Fault> {
    let mut arguments = Arguments::default();
    if let Some(readout) = capture.sites[0].readout() {
        arguments.tokens = readout.tokens(model, prompt)?.into();
    }
    let Some(pattern) = capture.sites.iter().find(|site| site.keys().is_some()) else { return Ok(arguments) };
    if let Some(Keys::Named(keys)) = pattern.keys() {
        let select =
            |(name, picks): &(String, Vec<Pick>)| Ok(union(&mut boxed(picks), prompt).map_err(within("key", name))?.0);
        let selections = keys.iter().map(select).collect::<Result<_, Fault>>()?;
        arguments.keys = Some(Arc::new(KeyTokens { selections, prompt_length: prompt.tokens.len() }));
    }
    if let Some(&last) = positions.iter().max() {
        // An encoder's tokens attend to later ones too, and so do those within some images.
        let is_encoder = model.graph().is_ok_and(|graph| graph.memory() == Memory::Bidirectional);
        let images = prompt.media.iter().filter(|it| !it.encoded.is_causal()).map(|it| it.positions());
        let block = images.chain(is_encoder.then_some(0..prompt.tokens.len())).find(|block| block.contains(&last));
        let checked = check_keys(pattern, block.map_or(last, |block| block.end - 1));
        checked.map_err(|problem| Fault::Prompt(format!("token {last}: {problem}")))?;
    }
    Ok(arguments)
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
