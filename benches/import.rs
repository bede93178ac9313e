//! The memory that importing takes, on checkpoints whose weights are all zero and so take no disk.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Map, json};

use crate::harness::{Bench, memory};

/// Llama 3 70B's widths against those of a model with a sixteenth of the weights in each block.
pub fn memory_by_size(bench: &Bench) {
    bench.compare("peak memory of an import, at the widths of a 70B model against those of a 1B model", "MiB", || {
        [peak(8192, 28672), peak(2048, 7168)]
    });
}

/// Stops the command as soon as the GGUF is there, since loading it is no part of the import.
fn peak(width: usize, neurons: usize) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    write_checkpoint(folder.path(), width, neurons);
    let mut command = Command::new(env!("CARGO_BIN_EXE_tapline"));
    command.arg("inspect").arg(folder.path()).env("TAPLINE_CACHE", folder.path().join("cache"));
    let (mut child, mut peak) = (command.stdout(Stdio::null()).spawn().unwrap(), 0.0);
    let imported = format!("{}/cache/models/*.gguf", folder.path().display());
    loop {
        let (now, has_ended) = (memory(child.id(), "VmHWM"), child.try_wait().unwrap().is_some());
        if glob::glob(&imported).unwrap().next().is_some() {
            break;
        }
        assert!(!has_ended, "the import failed");
        peak = now.unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    peak
}

/// A Llama of two blocks, in bf16.
fn write_checkpoint(folder: &Path, width: usize, neurons: usize) {
    const VOCABULARY: usize = 128_256;
    let mut shapes = vec![
        ("model.embed_tokens".to_owned(), vec![VOCABULARY, width]),
        ("model.norm".to_owned(), vec![width]),
        ("lm_head".to_owned(), vec![VOCABULARY, width]),
    ];
    for layer in 0..2 {
        let block = [
            ("input_layernorm", vec![width]),
            ("post_attention_layernorm", vec![width]),
            ("self_attn.q_proj", vec![width, width]),
            ("self_attn.k_proj", vec![1024, width]),
            ("self_attn.v_proj", vec![1024, width]),
            ("self_attn.o_proj", vec![width, width]),
            ("mlp.gate_proj", vec![neurons, width]),
            ("mlp.up_proj", vec![neurons, width]),
            ("mlp.down_proj", vec![width, neurons]),
        ];
        shapes.extend(block.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
    }
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in shapes {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        header.insert(format!("{name}.weight"), json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
    }
    let (header, mut file) = (json!(header).to_string(), File::create(folder.join("model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();

    let config = json!({"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": 2,
        "intermediate_size": neurons, "num_attention_heads": width / 128, "num_key_value_heads": 8,
        "max_position_embeddings": 8192});
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tiny-llama3");
        fs::copy(reference.join(name), folder.join(name)).unwrap();
    }
}
