//! Runs a job's selectors on a prompt, to find the rows that the engine must read.

use std::sync::Arc;

use super::assemble::{Assembler, check_keys};
use super::filter::FrameFilter;
use crate::engine::patch::PatchTask;
use crate::engine::pick::{boxed, position_in, union};
use crate::engine::source::SourceBuilder;
use crate::engine::steer::Steered;
use crate::engine::step_tap::{Arguments, SiteGroup};
use crate::engine::view::KeyTokens;
use crate::engine::{
    CapturePlan, Fault, Keys, Patching, Pick, Plan, Point, Replacement, Selection, Selector, Site, Tokens,
};
use crate::llama::{MEDIA_TOKEN, Memory, Model};
use crate::prompt::Prompt;

pub struct SelectorSet {
    /// The selectors of each capture, and then those of each steering.
    pub selectors: Vec<Vec<Box<dyn Selector>>>,
    pub groups: Arc<[SiteGroup]>,
    /// For each group, its capture and the row of the frame at which it starts.
    pub targets: Vec<(usize, usize)>,
    /// The index of the capture whose selectors failed last.
    pub failed_capture: Option<usize>,
    /// For each steering and then for the patching, what makes the prompt that it takes its rows from.
    sources: Vec<Option<SourceBuilder>>,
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
    pub patch: Option<PatchTask>,
    /// One for each group.
    pub arguments: Vec<Arguments>,
}

impl SelectorSet {
    /// `extra` are selectors beyond the plan's own, each with its index in `selectors`.
    pub fn new(
        plan: &Plan,
        (model, context): (&Model, usize),
        extra: impl Iterator<Item = (usize, Box<dyn Selector>)>,
    ) -> Self {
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
        let of_patch =
            plan.patch.iter().map(|it| if let Replacement::Prompt(it) = &it.replacement { Some(it) } else { None });
        let sources = plan.steer.iter().map(|steering| steering.source.as_ref().map(|it| &it.0)).chain(of_patch);
        let sources = sources.map(|source| Some(SourceBuilder::new(source?, plan, model, context))).collect();
        Self { selectors, groups: groups.into(), targets, failed_capture: None, sources }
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
            if let Some(patching) = plan.patch.as_ref().filter(|patching| patching.capture == index) {
                let patch = self.patch(patching, first, model, (prompt, &positions));
                choice.patch = Some(patch.inspect_err(|_| self.failed_capture = Some(index))?);
            }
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
            let steered = union(selectors, prompt).and_then(|(selection, _)| steering.at(order, prompt, selection));
            let Some(mut steered) = steered.map_err(within("steering", &steering.name))? else { continue };
            let sites = steered.interventions.iter().map(|intervention| &intervention.site);
            check_media(sites, prompt, &steered.positions).map_err(within("steering", &steering.name))?;
            if let Some(((_, groups), builder)) = steering.source.as_ref().zip(self.sources[order].as_mut()) {
                let source = match steered.covers(prompt.tokens.len(), prompt.tokens.len()) {
                    true => Err(Fault::Prompt("`from` has no rows for generated tokens".into())),
                    false => builder.build(prompt, &steered.positions),
                };
                steered.take_from(source.map_err(within("steering", &steering.name))?, groups);
            }
            choice.steered.push(steered);
        }
        choice.reads.sort_unstable();
        Ok(choice)
    }

    /// What a prompt adds to the patching of these positions, whose metrics go to `group`.
    fn patch(
        &mut self,
        plan: &Arc<Patching>,
        group: usize,
        model: &Model,
        (prompt, positions): (&Prompt, &[usize]),
    ) -> Result<PatchTask, Fault> {
        let within = |fault| Fault::within(fault, "`patch`");
        check_media(plan.lines.iter().map(|line| &line.site), prompt, positions).map_err(within)?;
        let source =
            self.sources.last_mut().and_then(Option::as_mut).map(|it| it.build(prompt, positions).map(Arc::new));
        let named = plan.readout().map(|readout| readout.tokens(model, prompt)).transpose().map_err(within)?;
        let source = source.transpose().map_err(within)?;
        Ok(PatchTask { plan: plan.clone(), group, source, named: named.unwrap_or_default().into() })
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

/// Fails if the embedding of a media token is to be changed. That is an input of the graph, which no pass computes.
fn check_media<'a>(
    mut sites: impl Iterator<Item = &'a Site>,
    prompt: &Prompt,
    positions: &[usize],
) -> Result<(), Fault> {
    let is_embedding = |Site { label, .. }: &Site| {
        matches!((label.point, label.layer), (Some(Point::Embed), _) | (Some(Point::ResidPre), Some(0)))
    };
    match sites.any(is_embedding) && positions.iter().any(|&position| prompt.tokens[position] == MEDIA_TOKEN) {
        true => Err(Fault::Prompt(
            "the embedding of an image or a sound cannot be changed; select other tokens or layers".into(),
        )),
        false => Ok(()),
    }
}

fn within(kind: &str, name: &str) -> impl FnOnce(Fault) -> Fault {
    move |fault| fault.within(&format!("{kind} `{name}`"))
}
