//! llama.cpp's own server, on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};

use super::{Generated, Writing};

pub struct LlamaServer {
    child: Child,
    url: String,
    agent: ureq::Agent,
}

/// Returns the program's path.
fn build_for_this_cpu() -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/build-llama-server.sh");
    let output = Command::new(script).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "llama-server could not be built");
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

impl LlamaServer {
    pub fn start(model: &Path, streams: usize, threads: usize) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let flags = format!("--port {port} --parallel {streams} --ctx-size {} --threads {threads}", streams * 256);
        let mut command = Command::new(std::env::var("LLAMA_SERVER").unwrap_or_else(|_| build_for_this_cpu()));
        command.args(flags.split(' ')).args(["--host", "127.0.0.1", "--device", "none", "--cache-ram", "0", "--model"]);
        let mut server = Self {
            child: command.arg(model).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
            url: format!("http://127.0.0.1:{port}"),
            agent: ureq::Agent::config_builder().proxy(None).build().into(),
        };
        let clock = Instant::now();
        while server.agent.get(format!("{}/health", server.url)).call().is_err() {
            assert!(server.child.try_wait().unwrap().is_none() && clock.elapsed().as_secs() < 60, "it did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        server
    }

    /// One client for each prompt.
    pub fn generate(&self, Writing { prompts, tokens, banned }: &Writing) -> Generated {
        let bias = Vec::from_iter(banned.iter().map(|token| json!([token, false])));
        let ask = |prompt: &Vec<i32>| {
            let body = json!({
                "prompt": prompt, "n_predict": tokens, "logit_bias": bias, "return_tokens": true,
                "samplers": ["top_k"], "top_k": 1, "cache_prompt": false,
            });
            let mut response = self.agent.post(format!("{}/completion", self.url)).send_json(body).unwrap();
            serde_json::from_value(response.body_mut().read_json::<Json>().unwrap()["tokens"].take()).unwrap()
        };
        let clock = Instant::now();
        let answers = std::thread::scope(|scope| {
            let clients = Vec::from_iter(prompts.iter().map(|prompt| scope.spawn(move || ask(prompt))));
            clients.into_iter().map(|client| client.join().unwrap()).collect()
        });
        Generated { seconds: clock.elapsed().as_secs_f64(), answers }
    }
}

impl Drop for LlamaServer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
