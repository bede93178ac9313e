//! A mixture of gated MLPs.

use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, refuse, size};

/// llama.cpp's `LLAMA_MAX_EXPERTS`.
const MAX_EXPERTS: usize = 1024;

/// How a family names its experts.
pub(super) struct Experts {
    /// The block's module that holds them, in a checkpoint that has a tensor for each.
    module: &'static str,
    /// An expert's gate, up projection and down projection there.
    matrices: [&'static str; 3],
    /// The key of an expert's hidden size.
    hidden: &'static str,
}

pub(super) const MIXTRAL: Experts =
    Experts { module: "block_sparse_moe", matrices: ["w1", "w3", "w2"], hidden: "intermediate_size" };
pub(super) const QWEN: Experts =
    Experts { module: "mlp", matrices: ["gate_proj", "up_proj", "down_proj"], hidden: "moe_intermediate_size" };

fn count(config: &Config) -> Result<usize, ImportError> {
    config.size(if config.0["num_experts"].is_null() { "num_local_experts" } else { "num_experts" })
}

/// Returns the number of experts. `used` is the key that says how many a token goes through.
pub(super) fn add_settings(
    config: &Config,
    used: &str,
    hidden: usize,
    layout: &mut Layout,
) -> Result<usize, ImportError> {
    let (count, used) = (count(config)?, config.size(used)?);
    if used > count || count > MAX_EXPERTS {
        return refuse(format!("it uses {used} of {count} experts, and llama.cpp takes up to {MAX_EXPERTS}"));
    }
    layout.metadata.extend([
        ("expert_count", size(count)),
        ("expert_used_count", size(used)),
        ("expert_feed_forward_length", size(hidden)),
    ]);
    Ok(count)
}

impl Experts {
    pub fn add_settings(&self, config: &Config, layout: &mut Layout) -> Result<(), ImportError> {
        add_settings(config, "num_experts_per_tok", config.size(self.hidden)?, layout).map(drop)
    }

    /// Adds a block's router and experts. Transformers 5 can also save all of a block's experts as two tensors.
    pub fn add_block(&self, config: &Config, layer: usize, layout: &mut Layout) -> Result<(), ImportError> {
        let (count, hidden, width) = (count(config)?, config.size(self.hidden)?, config.size("hidden_size")?);
        let (module, stacked) = (format!("layers.{layer}.{}", self.module), format!("layers.{layer}.mlp"));
        let router = TensorSpec::new(
            &format!("blk.{layer}.ffn_gate_inp.weight"),
            &format!("{module}.gate.weight"),
            &[count, width],
        );
        layout.tensors.push(router.or(vec![Piece::new(&format!("{stacked}.gate.weight"), &[count, width])]).exact());

        let both = Piece::new(&format!("{stacked}.experts.gate_up_proj"), &[count, 2 * hidden, width]);
        let matrices = [
            ("gate", [hidden, width], both.clone().then(Step::Slice(1, 0..hidden))),
            ("up", [hidden, width], both.then(Step::Slice(1, hidden..2 * hidden))),
            ("down", [width, hidden], Piece::new(&format!("{stacked}.experts.down_proj"), &[count, width, hidden])),
        ];
        for ((name, [rows, columns], stacked), source) in matrices.into_iter().zip(self.matrices) {
            let each = |expert| Piece::new(&format!("{module}.experts.{expert}.{source}.weight"), &[rows, columns]);
            let name = format!("blk.{layer}.ffn_{name}_exps.weight");
            layout.tensors.push(
                TensorSpec::joined(&name, &[count, rows, columns], (0..count).map(each).collect()).or(vec![stacked]),
            );
        }
        Ok(())
    }
}
