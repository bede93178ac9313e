//! The host: many clients against one, how soon an edit is live, and memory over time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::client::Host;
use crate::generation::{stories, story_pipeline};
use crate::harness::{Bench, SMOL, memory};
use crate::memory::token_ids;

pub fn streams(bench: &Bench) {
    bench.write("stories.yaml", &story_pipeline().to_string());
    let host = Host::start(bench.serve());
    let rate = |clients: usize| {
        let clock = Instant::now();
        let tokens = |story| {
            host.stream("stories", json!({"prompts": [story]}))
                .filter(|(_, event)| event["token_id"].is_number())
                .count()
        };
        let total: usize = std::thread::scope(|scope| {
            let clients: Vec<_> = stories(clients).into_iter().map(|story| scope.spawn(|| tokens(story))).collect();
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        });
        total as f64 / clock.elapsed().as_secs_f64()
    };
    // The first round would pay for growing the cache.
    rate(16);
    bench.compare("16 streaming clients against one", "tokens/s", || [rate(16), rate(1)]);
}

pub fn reload(bench: &Bench) {
    let (mut edits, plugins) = (0.., json!({"stats": {"source": "builtin:stats"}}));
    let mut save = || {
        let capture = json!({format!("x{}", edits.next().unwrap()): {"layers": 0}});
        let pipeline = json!({"model": {"source": SMOL}, "capture": capture, "plugins": plugins, "output": {"sinks": [{"plugin": "stats"}]}});
        bench.write("edited.yaml", &pipeline.to_string());
    };
    bench.compare("from saving to serving: an edit against a restart", "s", || {
        save();
        let clock = Instant::now();
        let host = Host::start(bench.serve());
        let (restart, before, clock) = (clock.elapsed(), host.listed("edited"), Instant::now());
        save();
        host.wait_for("the edit", || host.listed("edited") != before);
        [clock.elapsed(), restart].map(|time| time.as_secs_f64())
    });
}

/// Eight clients that read, stream and walk away, while the pipelines are edited twice a second.
pub fn soak(bench: &Bench, minutes: u64) {
    let save = |edit: usize| {
        let (plugins, layers) =
            (json!({"loop": {"source": "builtin:loop-stop"}}), if edit % 3 == 2 { 99 } else { edit % 30 });
        // A capture of all tokens leaves nothing to reuse.
        let tokens = if edit.is_multiple_of(2) { "all" } else { "generated" };
        let capture = |tokens: &str| json!({"x": {"layers": layers, "tokens": tokens}});
        let generate = json!({"max_tokens": 8, "stop": {"plugin": "loop"}});
        bench.write(
            "write.yaml",
            &json!({"model": {"source": SMOL}, "capture": capture(tokens), "generate": generate, "plugins": plugins})
                .to_string(),
        );
        bench.write("read.yaml", &json!({"model": {"source": SMOL}, "capture": capture("all")}).to_string());
    };
    save(0);
    let (host, is_over, requests) = (Host::start(bench.serve()), AtomicBool::new(false), AtomicU64::new(0));
    let client = || {
        while !is_over.load(Ordering::Relaxed) {
            let number = requests.fetch_add(1, Ordering::Relaxed);
            let body = json!({"prompts": [format!("Request {number} says")]});
            match number % 4 {
                0 => drop(host.run("read", body).json(200)),
                1 => drop(host.run("write", body).json(200)),
                2 => assert_eq!(host.stream("write", body).last().unwrap().0, "done"),
                _ => drop(host.stream("write", body).nth(2)),
            }
        }
    };
    let (clock, mut samples) = (Instant::now(), Vec::new());
    std::thread::scope(|scope| {
        (0..8).for_each(|_| drop(scope.spawn(client)));
        while clock.elapsed().as_secs() < minutes * 60 {
            std::thread::sleep(Duration::from_millis(500));
            samples.push(memory(host.child.id(), "VmRSS").unwrap_or(0.0));
            save(samples.len());
        }
        is_over.store(true, Ordering::Relaxed);
    });
    let tenths: Vec<_> =
        samples.chunks_exact(samples.len() / 10).map(|it| it.iter().sum::<f64>() / it.len() as f64).collect();
    println!(
        "mean memory of the last tenth against the third: {:.2}x; each tenth: {tenths:.0?} MiB",
        tenths[9] / tenths[2]
    );
    println!("  {requests:?} requests, {} edits, {} model loads", samples.len(), host.metric("model_loads_total"));
    let reused = host.metric("cached_tokens_total");
    assert!(reused > 0, "the soak did not exercise reuse");
    println!("  {reused} tokens were reused");
}

/// A request of 2,000 tokens beside a stream: its time against its time alone, and the stream's longest gap.
pub fn neighbours(bench: &Bench) {
    let mut endless = story_pipeline();
    endless["generate"]["max_tokens"] = 4000.into();
    bench.write("stories.yaml", &endless.to_string());
    for (name, layer) in [("shallow", 0), ("deep", -1)] {
        let pipeline = json!({"model": endless["model"], "capture": {"x": {"layers": layer}}});
        bench.write(&format!("{name}.yaml"), &pipeline.to_string());
        let mut longest_gap = 0.0f64;
        bench.compare(&format!("2,000 tokens for layer {layer}, beside a stream against alone"), "s", || {
            // A host of its own, so that each request pays for growing the session.
            let read = |host: &Host| {
                let clock = Instant::now();
                host.run(name, json!({"prompts": [{"token_ids": token_ids(0, 2000)}]})).json(200);
                clock.elapsed().as_secs_f64()
            };
            let alone = read(&Host::start(bench.serve()));
            let host = Host::start(bench.serve());
            let mut tokens = host.stream("stories", json!({"prompts": stories(1)})).filter(|(name, _)| name == "token");
            tokens.nth(4);
            std::thread::scope(|scope| {
                let reading = scope.spawn(|| read(&host));
                while !reading.is_finished() {
                    let clock = Instant::now();
                    tokens.next().unwrap();
                    longest_gap = longest_gap.max(clock.elapsed().as_secs_f64());
                }
                [reading.join().unwrap(), alone]
            })
        });
        println!("  the stream's longest gap between tokens: {longest_gap:.2} s");
    }
}

/// The time to the first token of a chat's tenth turn, on a host that has never seen the chat and on one that held it.
pub fn reuse(bench: &Bench) {
    let sampler = json!([{"logit_bias": {"2": -100, "0": -100}}, "greedy"]);
    let generate = json!({"max_tokens": 48, "sampler": sampler});
    let capture = json!({"x": {"layers": 14, "tokens": "generated"}});
    bench.write("chat.yaml", &json!({"model": {"source": SMOL}, "generate": generate, "capture": capture}).to_string());
    let notes = |days: std::ops::Range<usize>| {
        String::from_iter(days.map(|day| format!("On day {day} the ferry left at dawn. ")))
    };
    let mut usage = json!(null);
    bench.compare("the first token of a chat's tenth turn: cold against cached", "s", || {
        let mut messages = vec![json!({"role": "system", "content": notes(100..270)})];
        let mut answer = |host: &Host, messages: &[serde_json::Value]| {
            let (clock, mut events) =
                (Instant::now(), host.stream("chat", json!({"prompts": [{"messages": messages}]})));
            events.find(|(name, _)| name == "token").unwrap();
            let (seconds, result) =
                (clock.elapsed().as_secs_f64(), events.find(|(name, _)| name == "result").unwrap().1);
            usage = result["usage"].clone();
            (seconds, result["text"].clone())
        };
        let (host, cold) = (Host::start(bench.serve()), Host::start(bench.serve()));
        for turn in 0..9 {
            messages.push(json!({"role": "user", "content": notes(turn..turn + 2) + "What happened next?"}));
            let (_, text) = answer(&host, &messages);
            messages.push(json!({"role": "assistant", "content": text}));
        }
        messages.push(json!({"role": "user", "content": notes(9..11) + "What happened next?"}));
        let [cold, cached] = [&cold, &host].map(|host| answer(host, &messages));
        assert_eq!(cold.1, cached.1);
        [cold.0, cached.0]
    });
    println!("  the last turn's tokens: {usage}");
}
