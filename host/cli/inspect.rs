//! `tapline inspect`.

use std::path::Path;

use crate::engine::{Point, Site};
use crate::llama::{Gpu, Graph, Memory, cpu_variant, cpu_variants};
use crate::models::Source;
use crate::pipeline::ModelChoice;
use crate::runner::LoadedModel;
use indexmap::IndexMap;
use serde::Serialize;

use super::progress;
use super::report::{self, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// A GGUF file, a checkpoint folder, ORG/REPO, ORG/REPO:Q4_K_M, a URL on the hub, or ollama:NAME
    model: String,
    /// Its projector, to see whether that takes images or audio
    #[arg(long, value_name = "GGUF")]
    projector: Option<String>,
    /// `cpu`, or the GPU to load it on [default: as a run would]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A point or a tensor that can be captured, with the layers at which it has this width.
#[derive(Serialize)]
struct Entry {
    name: String,
    width: usize,
    layers: Vec<usize>,
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    let source = Source::parse(&arguments.model, Path::new(""))?;
    let mut choice = ModelChoice::new(source);
    choice.projector = arguments.projector.as_ref().map(|source| Source::parse(source, Path::new(""))).transpose()?;
    if let Some(name) = &arguments.device {
        choice.place(std::slice::from_ref(name))?;
    }
    let gpus = Gpu::all();
    let LoadedModel { model, companions, info, .. } = LoadedModel::new(&choice, &progress::model())?;
    let takes =
        companions.projector.iter().flat_map(|it| [("vision", it.supports_vision()), ("audio", it.supports_audio())]);
    let media = Vec::from_iter(takes.filter_map(|(kind, is_taken)| is_taken.then_some(kind)));
    let graph = model.graph()?;
    let points = entries(point_sites(graph, model.layers()), |site| site.label.point.map(|point| point.to_string()));
    let tensors = entries(Site::tensors(graph), Site::pattern);
    if arguments.json {
        let all = serde_json::json!({
            "model": info, "device": model.device(), "cpu": cpu_variant(), "cpu_variants": cpu_variants(),
            "gpus": gpus, "gpu_problems": Gpu::problems(), "media": media, "points": points, "tensors": tensors,
        });
        return report::result(&format!("{all:#}"));
    }

    let memory = match graph.memory() {
        Memory::Plain => "K/V cache: prompts are packed and share prefixes",
        Memory::Sliding => "sliding-window cache: prompts are packed, and share prefixes within the window",
        Memory::Stateful => "recurrent or hybrid: prompts are decoded one at a time",
        Memory::Bidirectional if graph.packs_whole_sequences() => {
            "none, attention is bidirectional: whole prompts are packed"
        }
        Memory::Bidirectional => "none, attention is bidirectional: prompts are decoded one at a time",
    };
    let gpus = Vec::from_iter(gpus.iter().map(Gpu::to_string).chain(Gpu::problems().iter().cloned()));
    let facts = [
        ("file", model.path().display().to_string()),
        ("model", format!("{}, {} parameters", info.description, indicatif::HumanCount(model.parameters()))),
        ("architecture", info.architecture),
        ("layers", info.layers.to_string()),
        ("width", info.width.to_string()),
        ("vocabulary", info.vocab.to_string()),
        ("context", info.context.to_string()),
        ("memory", memory.to_owned()),
        ("media", if media.is_empty() { "none".into() } else { media.join(", ") }),
        ("device", model.device()),
        ("CPU variant", format!("{}, with {} threads", cpu_variant(), crate::llama::default_threads())),
        ("GPUs", if gpus.is_empty() { "none".into() } else { gpus.join("; ") }),
    ];
    let facts: Vec<_> = facts.iter().map(|(name, value)| format!("{name:14}{value}")).collect();
    report::result(&[facts.join("\n"), table("point", &points), table("tensor", &tensors)].join("\n\n"))
}

fn point_sites(graph: &Graph, layers: usize) -> impl Iterator<Item = Site> {
    Point::every().flat_map(move |point| {
        (0..if point.has_layers() { layers } else { 1 }).filter_map(move |layer| Site::point(graph, point, layer).ok())
    })
}

fn entries(sites: impl Iterator<Item = Site>, name: impl Fn(&Site) -> Option<String>) -> Vec<Entry> {
    let mut grouped: IndexMap<_, Vec<_>> = IndexMap::new();
    for site in sites {
        grouped.entry((name(&site).unwrap_or_default(), site.width())).or_default().extend(site.label.layer);
    }
    grouped.into_iter().map(|((name, width), layers)| Entry { name, width, layers }).collect()
}

fn table(title: &str, entries: &[Entry]) -> String {
    let column = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0).max(12);
    let row = |Entry { name, width, layers }: &Entry| {
        let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        format!("{name:column$}  {width:>6}  {}", runs.collect::<Vec<_>>().join(", ")).trim_end().to_owned()
    };
    [format!("{title:column$}   width  layers")]
        .into_iter()
        .chain(entries.iter().map(row))
        .collect::<Vec<_>>()
        .join("\n")
}
