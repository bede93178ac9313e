"""The checkpoints on which families.py compares tapline with Transformers."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True)
class Random:
    """A tiny checkpoint with random weights."""

    family: str
    architecture: str
    settings: Settings
    # Transformers 5 saves every setting in its own layout. If this is set, config.json holds only `settings` instead,
    # like the files of earlier versions that the hub is full of.
    is_old: bool = False
    stored: str = "bfloat16"
    # Each prompt's tokens. The longest exceeds every sliding window, and the original context of scaled RoPE.
    lengths: tuple[int, ...] = (3, 21, 90)
    # Whether the tensors are those of the published checkpoints, where Transformers would save others.
    is_published: bool = False
    # Factors for the parameters whose names end so.
    scales: dict[str, float] = field(default_factory=dict)

    @property
    def is_encoder(self) -> bool:
        return "bert" in self.settings["model_type"]

    @property
    def is_parallel(self) -> bool:
        return bool(self.settings.get("use_parallel_residual"))


@dataclass(frozen=True)
class Trained:
    """A checkpoint on the hub."""

    family: str
    repository: str
    is_encoder: bool = False
    is_parallel: bool = False
    # It is imported only once, for the points on the residual stream and the logits.
    is_large: bool = False


Case = Random | Trained

# The only control tokens of the random checkpoints' tokenizer.
BEGIN, END = 0, 1
VOCABULARY = 384
TOKENS: Settings = {"vocab_size": VOCABULARY, "bos_token_id": BEGIN, "eos_token_id": END, "pad_token_id": None}
SIZES = TOKENS | {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
}
DECODER = SIZES | {"num_key_value_heads": 2, "rms_norm_eps": 1e-4}
THETA: Settings = {"rope_theta": 500.0}
WIDE_HEADS: Settings = {"head_dim": 32}
WINDOW: Settings = {"sliding_window": 12}
NO_WINDOW: Settings = {"sliding_window": None}
TIED: Settings = {"tie_word_embeddings": True}
SCALED: Settings = {"factor": 4.0, "original_max_position_embeddings": 64}
LINEAR: Settings = {"rope_type": "linear", "factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def decoder(model_type: str, *more: Settings, **settings: Any) -> Settings:
    return DECODER | {"model_type": model_type} | {key: it[key] for it in more for key in it} | settings


def llama(family: str, *more: Settings, is_old: bool = False, **settings: Any) -> Random:
    return Random(family, "LlamaForCausalLM", decoder("llama", *more, **settings), is_old)


def phi(family: str, rotated: int, lengths: tuple[int, ...], is_old: bool, **settings: Any) -> Random:
    """With LongRoPE, whose long factors apply to sequences of over 512 tokens."""
    factors = {
        "short_factor": [1 + it / 8 for it in range(rotated // 2)],
        "long_factor": [1.5 + it for it in range(rotated // 2)],
    }
    contexts = {"max_position_embeddings": 2048, "original_max_position_embeddings": 512}
    rope = {"rope_scaling": {"type": "longrope"} | factors, "sliding_window": 4096}
    return Random(family, "Phi3ForCausalLM", decoder("phi3", THETA, contexts, rope, settings), is_old, lengths=lengths)


def multimodal(model_type: str, text: Settings, vision: Settings, **settings: Any) -> Settings:
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | settings


def encoder(family: str, architecture: str, model_type: str, **settings: Any) -> Random:
    shared = SIZES | {"model_type": model_type, "layer_norm_eps": 1e-4, "pad_token_id": END}
    return Random(family, architecture, shared | settings, stored="float32", scales={"output.dense.weight": 3})


def neox(family: str, is_old: bool, **settings: Any) -> Random:
    shared = SIZES | {"model_type": "gpt_neox", "layer_norm_eps": 1e-4, "rotary_emb_base": 500}
    return Random(family, "GPTNeoXForCausalLM", shared | settings, is_old, "float16", scales={"4h_to_h.weight": 4})


VISION: Settings = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
EXPERTS: Settings = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

GEMMA_2 = decoder("gemma2", THETA, WIDE_HEADS, WINDOW, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)
GEMMA_3 = decoder("gemma3_text", WIDE_HEADS, WINDOW, num_hidden_layers=7, rope_theta=2000.0, rope_local_base_freq=300.0)
SIGLIP = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}

GEMMA_4 = decoder(
    "gemma4_text",
    WIDE_HEADS,
    WINDOW,
    pad_token_id=END,
    num_hidden_layers=6,
    layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
    global_head_dim=64,
    final_logit_softcapping=3.0,
    hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=VOCABULARY,
    rope_parameters={
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 2000.0, "partial_rotary_factor": 0.25},
    },
)
GEMMA_4_SMALL = GEMMA_4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA_4_VISION = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
GEMMA_4_UNIFIED = GEMMA_4_LARGE | {"model_type": "gemma4_unified_text", "final_logit_softcapping": None}
UNIFIED_VISION: Settings = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
# Gemma 4 does not scale its attention scores.
SOFTER = {"q_norm.weight": 0.25}

QWEN_3_5 = decoder(
    "qwen3_5_text",
    head_dim=64,
    rms_norm_eps=1e-6,
    num_hidden_layers=5,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    linear_num_key_heads=4,
    linear_num_value_heads=12,
    rope_parameters=THETA
    | {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
)
QWEN_3_5_MOE = QWEN_3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 4}

GPT_OSS = decoder(
    "gpt_oss",
    THETA,
    WIDE_HEADS,
    WINDOW,
    num_local_experts=6,
    num_experts_per_tok=2,
    rope_scaling=YARN | {"beta_fast": 4.0, "beta_slow": 1.0, "truncate": False},
)
# Large enough for the clamp at 7.
CLAMPED = {"gate_up_proj": 5.0, "down_proj": 0.1}

RANDOM: dict[str, Random] = {
    "llama2": llama("Llama 2", is_old=True, num_key_value_heads=6),
    "llama3": llama("Llama 3", THETA),
    "llama3.1": llama("Llama 3.1 to 3.3", THETA, WIDE_HEADS, TIED, rope_scaling=LLAMA_3),
    "llama-linear": llama("Llama with linear RoPE scaling", THETA, is_old=True, rope_scaling=LINEAR),
    "llama-yarn": llama("Llama with YaRN", THETA, rope_scaling=YARN | {"beta_fast": 4.0, "beta_slow": 0.5}),
    "mistral": Random("Mistral", "MistralForCausalLM", decoder("mistral", THETA, WIDE_HEADS, NO_WINDOW)),
    "mistral-window": Random("Mistral with a sliding window", "MistralForCausalLM", decoder("mistral", THETA, WINDOW)),
    "mixtral": Random("Mixtral", "MixtralForCausalLM", decoder("mixtral", THETA, num_local_experts=6)),
    "qwen2": Random(
        "Qwen 2 and 2.5", "Qwen2ForCausalLM", decoder("qwen2", THETA, TIED, WINDOW, use_sliding_window=False), True
    ),
    "qwen2.5-yarn": Random(
        "Qwen 2.5 with YaRN", "Qwen2ForCausalLM", decoder("qwen2", THETA, rope_scaling=SCALED | {"type": "yarn"}), True
    ),
    "qwen3": Random("Qwen 3", "Qwen3ForCausalLM", decoder("qwen3", THETA, WIDE_HEADS)),
    "qwen3-moe": Random(
        "Qwen 3 MoE", "Qwen3MoeForCausalLM", decoder("qwen3_moe", THETA, WIDE_HEADS, EXPERTS, norm_topk_prob=True)
    ),
    "qwen3.5": Random("Qwen 3.5", "Qwen3_5ForCausalLM", QWEN_3_5),
    "qwen3.5-multimodal": Random(
        "Qwen 3.5, multimodal",
        "Qwen3_5ForConditionalGeneration",
        multimodal("qwen3_5", QWEN_3_5 | TIED | {"linear_num_value_heads": 4}, QWEN_VISION, **TIED),
    ),
    "qwen3.5-moe": Random("Qwen 3.5 MoE", "Qwen3_5MoeForCausalLM", QWEN_3_5_MOE),
    "qwen3.5-moe-multimodal": Random(
        "Qwen 3.5 MoE, multimodal",
        "Qwen3_5MoeForConditionalGeneration",
        multimodal("qwen3_5_moe", QWEN_3_5_MOE, QWEN_VISION),
        True,
        is_published=True,
    ),
    "gemma2": Random("Gemma 2", "Gemma2ForCausalLM", GEMMA_2 | {"query_pre_attn_scalar": 32}),
    "gemma2-27b": Random(
        "Gemma 2 with the 27B's attention scale", "Gemma2ForCausalLM", GEMMA_2 | {"query_pre_attn_scalar": 16}, True
    ),
    "gemma3": Random("Gemma 3", "Gemma3ForCausalLM", GEMMA_3 | {"query_pre_attn_scalar": 32}),
    "gemma3-multimodal": Random(
        "Gemma 3, multimodal",
        "Gemma3ForConditionalGeneration",
        multimodal(
            "gemma3", GEMMA_3 | {"query_pre_attn_scalar": 16, "rope_scaling": LINEAR}, SIGLIP, mm_tokens_per_image=4
        ),
        True,
    ),
    "gemma4": Random("Gemma 4", "Gemma4ForCausalLM", GEMMA_4_LARGE, scales=SOFTER),
    "gemma4-moe": Random("Gemma 4 MoE", "Gemma4ForCausalLM", GEMMA_4_LARGE | GEMMA_4_EXPERTS, True, scales=SOFTER),
    "gemma4-multimodal": Random(
        "Gemma 4 with per-layer embeddings, multimodal",
        "Gemma4ForConditionalGeneration",
        multimodal("gemma4", GEMMA_4_SMALL, GEMMA_4_VISION | {"position_embedding_size": 8}),
        is_published=True,
        scales=SOFTER,
    ),
    "gemma4-unified": Random(
        "Gemma 4 Unified, multimodal",
        "Gemma4UnifiedForConditionalGeneration",
        multimodal("gemma4_unified", GEMMA_4_UNIFIED, UNIFIED_VISION),
        scales=SOFTER,
    ),
    "gpt-oss": Random("gpt-oss", "GptOssForCausalLM", GPT_OSS, scales=CLAMPED),
    "gpt-oss-mxfp4": Random("gpt-oss in MXFP4", "GptOssForCausalLM", GPT_OSS, True, is_published=True, scales=CLAMPED),
    "olmo2": Random("OLMo 2", "Olmo2ForCausalLM", decoder("olmo2", THETA)),
    "olmo3": Random(
        "OLMo 3",
        "Olmo3ForCausalLM",
        decoder("olmo3", WINDOW, num_hidden_layers=5, rope_scaling=YARN | {"attention_factor": 1.2}),
    ),
    "phi3": Random("Phi-3", "Phi3ForCausalLM", decoder("phi3", THETA, WINDOW, num_key_value_heads=6), True),
    "phi3-longrope-short": phi("Phi-3 with LongRoPE, short prompts", 16, (3, 21, 90), True),
    "phi3-longrope-long": phi("Phi-3 with LongRoPE, long prompts", 16, (520, 530), False),
    "phi4": Random("Phi-4", "Phi3ForCausalLM", decoder("phi3", THETA)),
    "phi4-mini": phi("Phi-4-mini", 12, (3, 21, 90), True, partial_rotary_factor=0.75, **TIED),
    "granite": Random(
        "Granite",
        "GraniteForCausalLM",
        decoder("granite", THETA, TIED, embedding_multiplier=6.0, residual_multiplier=0.4, attention_multiplier=0.15)
        | {"logits_scaling": 3.0},
    ),
    "smollm3": Random("SmolLM3", "SmolLM3ForCausalLM", decoder("smollm3", THETA, num_hidden_layers=5)),
    "gpt-neox": neox("GPT-NeoX and Pythia", True, rotary_pct=0.25, use_parallel_residual=True),
    "gpt-neox-sequential": neox("GPT-NeoX with sequential blocks", False, rotary_pct=1.0, use_parallel_residual=False),
    "gpt2": Random(
        "GPT-2",
        "GPT2LMHeadModel",
        TOKENS | {"model_type": "gpt2", "n_embd": 96, "n_layer": 4, "n_head": 6, "n_positions": 256},
        stored="float32",
        scales={"mlp.c_proj.weight": 2},
    ),
    "bert": encoder("BERT", "BertForMaskedLM", "bert"),
    "bert-bare": encoder("BERT without a head", "BertModel", "bert"),
    "roberta": encoder("RoBERTa", "RobertaForMaskedLM", "roberta", type_vocab_size=1),
    "xlm-roberta": encoder("XLM-R", "XLMRobertaForMaskedLM", "xlm-roberta", type_vocab_size=1),
}

TRAINED: dict[str, Trained] = {
    "smollm2-135m": Trained("Llama", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "pythia-160m": Trained("GPT-NeoX and Pythia", "EleutherAI/pythia-160m", is_parallel=True),
    "gpt2-124m": Trained("GPT-2", "openai-community/gpt2"),
    "minilm": Trained("BERT", "sentence-transformers/all-MiniLM-L12-v2", is_encoder=True),
    "e5-small": Trained("BERT", "intfloat/e5-small-v2", is_encoder=True),
    "roberta-base": Trained("RoBERTa", "FacebookAI/roberta-base", is_encoder=True),
    "smollm3-3b": Trained("SmolLM3", "HuggingFaceTB/SmolLM3-3B", is_large=True),
}

TEXTS = [
    "The capital of Norway is",
    "In 1987, Zoë paid $1,234.50 for a naïve painting of 東京 🙂 and didn't regret it.",
    "def area(radius):\n\treturn 3.14159 * radius ** 2  # of a circle\n\nprint(area(2))",
]
