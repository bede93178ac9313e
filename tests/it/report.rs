//! `tapline report`, in headless Chromium.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value as Json, json};

use crate::analysis::labelled_runs;
use crate::support::*;

/// Opens a page with no network, and returns the value of a JavaScript function's body. `all(selector)` and
/// `texts(selector)` are there for it.
fn ask(work: &Work, page: &str, body: &str) -> Json {
    let helpers =
        "const all = (it) => [...document.querySelectorAll(it)], texts = (it) => all(it).map((it) => it.textContent);";
    let script = format!(
        "<script>{helpers} document.body.id = 'answer:' + encodeURIComponent(JSON.stringify((() => {{ {body} }})())) + ':'</script>"
    );
    let copy = work.write("asked.html", std::fs::read_to_string(work.path(page.trim())).unwrap() + &script);
    let flags = "--headless --disable-gpu --disable-background-networking --enable-logging=stderr --dump-dom";
    let mut chromium = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()));
    chromium
        .args(flags.split(' '))
        // Chromium refuses to start its sandbox as root.
        .args((std::fs::metadata(&copy).unwrap().uid() == 0).then_some("--no-sandbox"))
        .arg("--host-resolver-rules=MAP * ~NOTFOUND")
        .arg(format!("--user-data-dir={}", work.path("profile").display()));
    let output = chromium.arg(copy).output().expect("`make test` installs Chromium");
    let (dom, log) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8_lossy(&output.stderr));
    assert!(!log.contains("CONSOLE"), "{log}");
    let encoded = dom.split("id=\"answer:").nth(1).unwrap_or_else(|| panic!("{log}")).split(':').next().unwrap();
    work.numpy(&format!("import urllib.parse\nprint(urllib.parse.unquote({encoded:?}))"))
}

#[test]
fn the_charts_hold_the_runs_figures_and_a_dot_shows_its_prompt() {
    let work = labelled_runs();
    let page = work.ok("report train --label y --group pair");
    assert_eq!((page.as_str(), work.ok("report train").as_str()), ("train/report.html\n", "train/report-2.html\n"));
    let seen = ask(&work, &page, "
        all('.thumbs button')[1].click();
        all('.dot')[3].dispatchEvent(new Event('pointerenter'));
        const [dots, { rows, probe }] = [all('.dot'), data.captures[0]];
        return { hover: texts('.hover')[0], title: texts('.scatter h3')[0], marks: [all('.norms circle').length, all('.curve circle').length],
            dots: dots.map((it) => [+it.getAttribute('cx'), it.getAttribute('fill')]), rows, layers: probe.layers };");
    let text = &work.open("train").results("columns")[3]["text"];
    assert_eq!(seen["hover"], format!("Prompt 3 (True): <s>{}", text.as_str().unwrap()));
    assert_eq!(
        (&seen["title"], &seen["marks"]),
        (&json!("Principal components of resid_post at layer 0"), &json!([3, 9]))
    );
    work.write("seen.json", seen.to_string());
    work.write("probe.json", work.ok("probe train --label y --group pair --json"));
    work.numpy(
        "seen, x = json.load(open('seen.json')), np.load('train/x.npy')[:, 1]
assert seen['layers'] == json.load(open('probe.json'))['layers']
assert np.isclose(seen['rows'][1]['norms'][1], np.median(np.linalg.norm(x, axis=1)), rtol=0.01)
u, s, _ = np.linalg.svd(x - x.mean(0))
assert np.allclose(seen['rows'][1]['explained'], s[:2] ** 2 / (s ** 2).sum(), atol=0.005)
assert abs(np.corrcoef(u[:, 0], [dot[0] for dot in seen['dots']])[0, 1]) > 0.99
assert len({(at % 2, dot[1]) for at, dot in enumerate(seen['dots'])}) == len({dot[1] for dot in seen['dots']}) == 2",
    );
}

#[test]
fn a_large_run_is_sampled_and_tokens_are_shaded_by_norm_or_score() {
    let work = labelled_runs();
    work.ok("run p.yaml --out tokens --set prompts.file=train.csv --set capture.x.tokens=prompt");
    work.ok("probe train --label y --layer 1 --out probe.npz");
    let body = "return [all('.dot').length, document.body.innerText, all('.shaded')[0].textContent, +all('.shaded span')[7].title]";
    let by_norm = ask(&work, &work.ok("report tokens --label pair"), body);
    assert_mentions(
        by_norm[1].as_str().unwrap(),
        &["2,400 frames", "random sample of 2,000", "Tokens by norm", "No probe", "pair = 149"],
    );
    let by_score = ask(&work, &work.ok("report tokens --probe probe.npz"), body);
    assert_mentions(by_score[1].as_str().unwrap(), &["Tokens by the probe's score of resid_post at layer 1"]);
    let expected = work.numpy(
        "x, probe = np.load('tokens/x.npy')[7].astype(float), np.load('probe.npz')
print([float(np.linalg.norm(x[1])), float(1 / (1 + np.exp(-x[2] @ probe['weights'] - probe['bias'])))])",
    );
    for (index, seen) in [by_norm, by_score].iter().enumerate() {
        assert_eq!((&seen[0], seen[2].as_str().unwrap().len()), (&json!(2000), "<s>".len() + 7));
        assert!(
            (seen[3].as_f64().unwrap() / expected[index].as_f64().unwrap() - 1.0).abs() < 0.01,
            "{} {expected}",
            seen[3]
        );
    }
}

#[test]
fn a_sweeps_answers_stand_side_by_side_and_markup_stays_text() {
    let (work, markup) =
        (Work::with_flat_model(), "</script><!--<script><img src=x onerror=\"document.title='run'\">&amp;\u{2028}");
    let saying = |text: &str| json!([{"grammar": {"gbnf": format!("root ::= {}", Json::from(text))}}, "greedy"]);
    let yaml = json!({
        "model": {"source": "tiny.gguf"}, "prompts": {"items": [{"text": markup, "<b>": markup}, {"text": "q", "<b>": "<i>"}]},
        "capture": {"x": {"layers": 0, "tokens": "all"}}, "sweep": {"generate.sampler": [saying("<b>yes</b>"), saying("no")]},
    });
    work.write("p.yaml", yaml.to_string());
    work.ok("run p.yaml --out <img>");
    let body = "all('.dot')[1].dispatchEvent(new Event('pointerenter'));
        return [texts('#answers td'), all('img, b, a, link, iframe').length, all('script').length, document.title, all('#sweep tr').length]";
    let seen = ask(&work, &work.ok("report <img> --label <b>"), body);
    assert_eq!(seen, json!([[markup, "<b>yes</b>", "no", "q", "<b>yes</b>", "no"], 0, 3, "<img> · tapline", 3]));
}

#[test]
fn a_probe_scores_every_run_of_a_sweep() {
    let work = labelled_runs();
    work.ok("probe train --label y --layer 1 --l2 3000 --out probe.npz");
    let sweep = "generate: {max_tokens: 1}\nsweep: {prompts.items: [[bcdaefg], [bcdbefg]]}";
    work.write("s.yaml", format!("model: {{source: tiny.gguf}}\ncapture: {{x: {{layers: 1}}}}\n{sweep}"));
    work.ok("run s.yaml --out sweep");
    let body =
        "return [texts('#sweep td:last-child'), texts('.score').map((it) => it.split(' ')[2])].flat().map(Number)";
    let seen = ask(&work, &work.ok("report sweep --probe probe.npz"), body);
    let lines = work.ok("predict sweep --probe probe.npz --json");
    let expected = Vec::from_iter(
        lines.lines().map(|it| serde_json::from_str::<Json>(it).unwrap()["probability"].as_f64().unwrap()),
    );
    assert!((0..4).all(|at| (seen[at].as_f64().unwrap() - expected[at % 2]).abs() < 1e-3), "{seen}, {expected:?}");
    assert!((expected[0] - expected[1]).abs() > 3e-3);
}

/// For [`ask`]: `choose(selector, index)` picks an entry of a menu, and `cells(selector)` reads a grid.
const MENUS: &str = "
    const choose = (it, index) => Object.assign(all(it)[0], { selectedIndex: index }).dispatchEvent(new Event('change'));
    const cells = (it, read = (cell) => cell.textContent) => all(`${it} tr`).slice(1).map((line) => [...line.cells].slice(1).map(read));";

#[test]
fn each_read_out_and_inner_point_is_drawn_with_the_runs_values() {
    let work = Work::new();
    tiny::Tiny::mixtral().write(&work.path("tiny.gguf"));
    work.numpy(
        "np.savez('sae.npz', **{name: np.random.default_rng(0).random(shape, 'f4') - 0.5 for name, shape in
        dict(W_enc=(32, 9), W_dec=(9, 32), b_enc=9, b_dec=32, threshold=9).items()})",
    );
    let yaml = "
model: {source: tiny.gguf}
prompts: {items: [first, '<img>x']}
capture:
  lens: {layers: all, tokens: prompt, readout: {logits: {top: 3}}}
  look: {point: attn_pattern, layers: all, tokens: prompt}
  credit: {point: head_out, layers: all, readout: {attribution: {of: [a, '<']}}}
  sparse: {layers: 1, tokens: prompt, readout: {sae: {source: sae.npz, top: 2}}}
  routes: {point: router, layers: all, tokens: prompt}";
    work.write("p.yaml", yaml);
    work.ok("run p.yaml --out run");
    let body = "
        ['.lens [name=prompt]', '.pattern [name=prompt]', '.pattern [name=head]', '.pattern [name=layer]'].forEach((it) => choose(it, 1));
        return { lens: cells('.lens'), tokens: texts('.lens th span'), credit: cells('.attribution'), routes: cells('.experts'),
            look: cells('.pattern', (cell) => +cell.title.split(': ').at(-1)), feature: parseInt(texts('.features option')[0]),
            contexts: texts('.features td:first-child'), marked: texts('mark'), images: all('img').length };";
    work.write("seen.json", ask(&work, &work.ok("report run"), &format!("{MENUS}{body}")).to_string());
    work.numpy(
        "seen, load = json.load(open('seen.json')), lambda name: np.load(f'run/{name}.npy')
texts = [json.loads(line) for line in open('run/results.jsonl')][1]['token_texts']
visible = lambda text: text.replace(' ', '·').replace('\\n', '↵').replace('\\t', '→')
assert seen['tokens'] == ['<s>', *'<img>x'] and seen['images'] == 0
assert seen['lens'] == [[visible(texts[str(id)]) for id in row] for row in load('lens.ids')[6:, :, 0].T]
assert np.allclose(seen['look'], load('look')[6:, 1, 7:], rtol=0.01)
assert np.allclose(np.array(seen['credit'], float), -np.diff(load('credit').mean(0).reshape(3, 2, 2))[..., 0], atol=0.006)
assert seen['routes'] == [[' '.join(map(str, np.argsort(-it)[:2])) for it in row] for row in load('routes')[:6].swapaxes(0, 1)]
values, ids = load('sparse')[:, 0], load('sparse.ids')[:, 0]
assert seen['feature'] == np.bincount(ids.ravel(), values.ravel()).argmax()
own = (values * (ids == seen['feature'])).max(1)
assert np.allclose(np.array(seen['contexts'], float), np.sort(own[own > 0])[::-1][:8], rtol=0.01)
assert seen['marked'][0] == ['<s>', *'first', '<s>', *'<img>x'][own.argmax()]",
    );
}

#[test]
fn a_sweeps_metrics_are_drawn_against_the_swept_key() {
    let work = Work::with_tiny_model();
    work.numpy("np.save('v.npy', np.cos(np.arange(32.0)))");
    let keys = "score: {prompt: true}\nsteer: {s: {vector: v.npy, layers: 1}}\nsweep: {steer.s.scale: [3, -1, 0]}";
    work.write("p.yaml", format!("{FLAT}\n{keys}"));
    work.ok("run p.yaml --out sweep");
    let body = "return [all('.metrics circle').map((it) => +it.getAttribute('cx')), texts('.metrics circle title')]";
    let (seen, points) = (ask(&work, &work.ok("report sweep"), body), read_json(work.path("sweep/sweep.json")));
    assert_eq!(seen[0], json!([62, 182.75, 545]));
    let (title, value) = seen[1][2].as_str().unwrap().rsplit_once(' ').unwrap();
    let ratio =
        value.replace(',', "").parse::<f64>().unwrap() / points["points"][0]["metrics"]["perplexity"].as_f64().unwrap();
    assert!(title == "steer.s.scale = 3: perplexity" && (ratio - 1.0).abs() < 0.01, "{seen}");
}

#[test]
fn a_grid_of_patches_is_a_heat_map_of_the_share_recovered_and_of_the_metric() {
    let work = Work::with_tiny_model();
    work.write("p.yaml", crate::patching::PATCH);
    for (folder, each) in [("tokens", "token"), ("heads", "head")] {
        work.ok(&format!("run p.yaml --out {folder} --set patch.each={each}"));
        let body = "const shares = cells('.patch', (cell) => parseInt(cell.textContent) / 100);
            choose('.patch select', 1);
            return [shares, cells('.patch', (cell) => +cell.textContent), texts('.patch th span'), texts('.patch .note')[0]];";
        work.write(
            "seen.json",
            ask(&work, &work.ok(&format!("report {folder}")), &format!("{MENUS}{body}")).to_string(),
        );
        work.numpy(&format!(
            "(shares, raw, labels, note), grid = json.load(open('seen.json')), np.load('{folder}/patch.npy')
results = [json.loads(line)['patch'] for line in open('{folder}/results.jsonl')]
if '{each}' == 'token':
    grid, results = grid[:24].reshape(2, 12, 3).swapaxes(1, 2), results[:2]
    assert labels[:2] == ['0\\n<s>', '1\\na'] and '1 with another number of tokens' in note
base, source = (np.mean([it[key] for it in results]) for key in ['base', 'source'])
assert np.allclose(raw, grid.mean(0), atol=0.006) and np.allclose(shares, (grid.mean(0) - base) / (source - base), atol=0.006)"
        ));
    }
}
