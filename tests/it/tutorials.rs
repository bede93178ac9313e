//! Runs the `sh` and `python` blocks of docs/tutorials, in a copy of their folder.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Returns what they print. A host that they start in the background gets a free port.
fn follow(name: &str) -> (Work, String) {
    follow_with(name, None)
}

/// Blocks that import SAELens are run by `saelens_python`, and left out without it.
fn follow_with(name: &str, saelens_python: Option<&str>) -> (Work, String) {
    let (work, page) = (Work::new(), std::fs::read_to_string(repo(&format!("docs/tutorials/{name}.md"))).unwrap());
    let mut script = format!(
        "cp -r '{}'/{{pipelines,docs}} .\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n",
        repo("").display()
    );
    for (language, code) in page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        match language {
            "sh" => script += code,
            "python" if code.contains("sae_lens") => {
                script.extend(saelens_python.map(|it| format!("{it} - <<'END'\n{code}END\n")))
            }
            "python" => script += &format!("python3 - <<'END'\n{code}END\n"),
            _ => {}
        }
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let script = script.replace("8080", &port.to_string());
    let folder = Path::new(env!("CARGO_BIN_EXE_tapline")).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    let output = bash
        .args(["-ec", &script])
        .env("PATH", path)
        .env("no_proxy", "127.0.0.1")
        .current_dir(work.path(""))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (work, String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_probe_finds_truth_in_the_middle_layers() {
    let (work, printed) = follow("probe");
    let best = Vec::from_iter(printed.lines().find(|line| line.ends_with("best")).unwrap().split_whitespace());
    let [layer, accuracy, shuffled] = [0, 1, 3].map(|column| best[column].parse::<f32>().unwrap());
    assert!((9.0..=23.0).contains(&layer) && accuracy > 0.7 && shuffled < 0.65, "{printed}");
    assert!(work.path("pipelines/tutorials/runs/truth/report.html").exists());
}

#[test]
fn the_sweep_turns_the_answers_mood() {
    let (work, _) = follow("steering");
    let said =
        |point: &str| work.open(&format!("pipelines/tutorials/runs/steered/{point}")).results("text")[1].to_string();
    assert_mentions(&said("0-scale=-1"), &["harsh"]);
    assert_mentions(&said("2-scale=1"), &["wonderful"]);
    assert!(!said("1-scale=0").contains("harsh") && !said("1-scale=0").contains("wonderful"));
}

#[test]
fn the_dump_opens_as_saelens_opens_it() {
    assert_mentions(&follow("saelens").1, &[", 64, 576)"]);
}

#[test]
#[ignore = "needs PyTorch; `make test-peers` runs it"]
fn peers_saelens_trains_an_sae_on_the_dump() {
    let python = format!("{}/bin/python", std::env::var("PEERS").unwrap());
    let (work, _) = follow_with("saelens", Some(&python));
    let script = "import datasets, sae_lens
sae = sae_lens.SAE.load_from_disk('sae')
rows = datasets.load_from_disk('cached').with_format('torch')[:]['blocks.12.hook_resid_post'][:, 1:].reshape(-1, 576)
print(float(1 - (sae(rows) - rows).pow(2).sum() / (rows - rows.mean(0)).pow(2).sum()))";
    let output =
        Command::new(python).args(["-c", script]).current_dir(work.path("pipelines/tutorials")).output().unwrap();
    let explained = String::from_utf8_lossy(&output.stdout).trim().parse::<f32>();
    eprintln!("variance explained: {explained:?}");
    assert!(explained.is_ok_and(|it| it > 0.5), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn pairs_of_replies_give_a_vector_that_turns_the_answers_tone() {
    let (work, _) = follow("contrast");
    let page = std::fs::read_to_string(repo("docs/tutorials/contrast.md")).unwrap();
    for (point, scale) in [("0-scale=-1", "-1"), ("1-scale=0", "0"), ("2-scale=1", "1")] {
        let said = work.open(&format!("pipelines/tutorials/runs/warmth/{point}")).results("text")[1].take();
        let start = Vec::from_iter(said.as_str().unwrap().split(' ').take(10)).join(" ");
        assert!(page.contains(&format!("| {scale} | {start}")), "{scale}: {said}");
    }
}

#[test]
fn the_monitor_halts_a_gloomy_answer_and_no_other() {
    let (_, printed) = follow("monitor");
    let finishes = Vec::from_iter(printed.lines().filter_map(|line| Some(line.split_once(": ")?.0)));
    assert_eq!(finishes, ["length", "content_filter"], "{printed}");
}

#[test]
fn the_harness_finds_the_steered_model_bleaker_than_the_plain_one() {
    let (_, printed) = follow("evaluation");
    let rows = printed.lines().filter(|line| line.starts_with("|outlook"));
    let shares = Vec::from_iter(rows.map(|row| row.split('|').nth(7).unwrap().trim().parse::<f32>().unwrap()));
    let page = std::fs::read_to_string(repo("docs/tutorials/evaluation.md")).unwrap();
    assert!(shares[0] > shares[1] + 0.3, "{printed}");
    assert!(page.contains(&format!("| `plain` | {} |\n| `steered` | {} |", shares[0], shares[1])), "{printed}");
}
