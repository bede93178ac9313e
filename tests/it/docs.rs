//! The manual's YAML and links.

use std::fs;
use std::path::PathBuf;

use regex::Regex;

use crate::support::*;

fn pages() -> Vec<(PathBuf, String)> {
    let paths = glob::glob(repo("docs/**/*.md").to_str().unwrap()).unwrap().map(Result::unwrap);
    paths.chain([repo("README.md")]).map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
#[cfg(feature = "media")]
fn every_yaml_block_passes_check() {
    let work = Work::new();
    work.numpy(
        "vectors = np.ones((30, 576), 'f4')
for name in 'tone', 'refusal':
    np.savez(name, vectors=vectors, layers=np.arange(30))
np.savez('probe', weights=vectors[0], bias=np.float32(0), layer=14)",
    );
    for file in ["data/statements.csv", "data/replies.csv"] {
        work.write(file, fs::read(repo(&format!("pipelines/{file}"))).unwrap());
    }
    work.write("questions.csv", format!("image,text\n{},What is it?\n", repo("pipelines/data/square.png").display()));
    // What a block that shows only some keys takes for granted.
    let rest = [
        format!("model: {{source: '{SMOL}'}}"),
        "prompts: {items: [{text: Oslo is a city., city: Oslo}]}".into(),
        "capture: {resid: {layers: 14}}".into(),
        "steer: {tone: {vector: tone.npz, layers: 14}}".into(),
    ];

    let (blocks, mut count) = (Regex::new("(?s)```ya?ml\n(.*?)```").unwrap(), 0);
    for (path, page) in pages() {
        for block in blocks.captures_iter(&page).map(|found| found[1].to_owned()) {
            let is_absent = |line: &&String| !block.lines().any(|it| it.split(':').next() == line.split(':').next());
            work.write("p.yaml", rest.iter().filter(is_absent).fold(block.clone(), |yaml, line| yaml + line + "\n"));
            // A small model stands in for a file of the reader's own.
            let source = format!("model.source={VLM}");
            let stand_in = ["--set", &source, "--set", "model.projector=null", "--set", "model.image_tokens.max=64"];
            let sets = if block.contains("projector:") { &stand_in[..] } else { &[] };
            let exit = work.tapline(&[&["check", "p.yaml"], sets].concat());
            assert_eq!(exit.status, 0, "{}:\n{block}\n{}", path.display(), exit.stderr);
            count += 1;
        }
    }
    assert!(count >= 7);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_in_the_packaged_crate_too() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let listed =
        cargo.args(["package", "--list", "--allow-dirty", "--offline"]).current_dir(repo("")).output().unwrap().stdout;
    let packaged =
        Vec::from_iter(String::from_utf8(listed).unwrap().lines().filter_map(|file| repo(file).canonicalize().ok()));
    let (links, mut count) = (Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap(), 0);
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for (path, page) in pages() {
        for link in links.captures_iter(&page) {
            let target = if link[1].is_empty() { path.clone() } else { path.with_file_name(&link[1]) };
            let has = |wanted: regex::Match| {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted.as_str())
            };
            assert!(target.exists() && link.get(2).is_none_or(has), "{}: {}", path.display(), &link[0]);
            let target = target.canonicalize().unwrap();
            assert!(packaged.iter().any(|file| file.starts_with(&target)), "{} is not packaged", target.display());
            count += 1;
        }
    }
    assert!(count > 50);
}
