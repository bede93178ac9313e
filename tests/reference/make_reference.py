"""Writes the values that the tests hold tapline to, using Transformers in f32.

    pip install torch torchvision transformers numpy pillow
    python tests/reference/make_reference.py

Hidden states are stored as f16, which adds a relative error of about 2e-4 to a row.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers
from points import points

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PROMPTS = ["Zoë's café, São Paulo", "I ❤️ 🦙!", "def f(x):\n\treturn x**2"]

# Only tokenised.
TEXTS = [
    "  two spaces,\ttabs\r\nand  \n\n breaks \n",
    "In 2024, 3.14159 × 1,000,000 = 3141590",
    "東京は日本の首都です。Привет, мир! مرحبا",
    "I'm sure they'LL say it's John's",
    "<|endoftext|>control<|im_start|> tokens <|im_end|>",
    "👩‍👩‍👧 e\u0301 \u00a0 x\u2003y",
    "if (a != b) { return a->b[0] >>= 2; } // done",
]


def load(name: str | Path) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def write_states(name: str, source: str | Path) -> None:
    """`resid_post` at every layer, and the other points at layer 1 and the last."""
    model, tokenizer = load(source)
    rows = []
    for prompt in PROMPTS:
        found = points(model, tokenizer(prompt).input_ids)
        inner = [found[point][:, [1, -1]] for point in ("attn_out", "resid_mid", "mlp_out")]
        rows.append(torch.cat([found["resid_post"], found["embed"], found["final_norm"], *inner], dim=1))
    states = torch.cat(rows).half().numpy()
    assert np.isfinite(states).all()
    np.save(HERE / f"{name}.npy", states)
    ids = {
        key: [{"text": text, "ids": tokenizer(text).input_ids} for text in texts]
        for key, texts in (("prompts", PROMPTS), ("texts", TEXTS))
    }
    write_json(f"{name}.json", ids)


def write_steered() -> None:
    """SmolLM2 under the hooks of tests/it/steering.rs, at layers 0, 10, 14, 20 and 29."""
    model, tokenizer = load(SMOL)
    first, second = (torch.sin(torch.arange(576) * step) for step in (0.5, 0.75))

    def steer(layer: int) -> Callable[[Any, Any, Any], Any]:
        def hook(_module: Any, _inputs: Any, output: Any) -> Any:
            rows, unit = output[0].clone(), second / second.norm()
            if layer == 0:
                rows += 0.5 * first
            if layer in (10, 29):
                rows[[1, -1]] -= 3 * second
            if layer in (10, 14):
                rows -= 0.75 * torch.outer(rows @ unit, unit)
            return rows[None]

        return hook

    for layer, block in enumerate(model.base_model.layers):
        block.register_forward_hook(steer(layer))
    states = torch.cat([points(model, tokenizer(prompt).input_ids)["resid_post"] for prompt in PROMPTS])
    np.save(HERE / "smollm2-steered.npy", states[:, [0, 10, 14, 20, 29]].half().numpy())


def write_json(name: str, value: dict[str, Any]) -> None:
    value = {"transformers": transformers.__version__, **value}
    (HERE / name).write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_tiny_llama3() -> Path:
    """A random checkpoint with all that SmolLM2 lacks: shards, Llama 3's RoPE scaling and
    pre-tokenizer, a BOS token, biases, its own head size, an untied head and spare embeddings."""
    folder = HERE / "tiny-llama3"
    shutil.rmtree(folder, ignore_errors=True)
    split = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    pre = tokenizers.pre_tokenizers
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    bpe.pre_tokenizer = pre.Sequence(
        [pre.Split(tokenizers.Regex(split), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    bpe.decoder = tokenizers.decoders.ByteLevel()
    specials = ["<|begin|>", "<|end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380, special_tokens=specials, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    bpe.train_from_iterator(PROMPTS + TEXTS, trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=specials[0], eos_token=specials[1]
    ).save_pretrained(folder)

    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for name, weights in model.named_parameters():
        torch.nn.init.normal_(weights, mean=1.0 if "norm" in name else 0.0, std=0.15)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="70KB")
    return folder


def turns(*contents: Any) -> list[dict[str, Any]]:
    """Messages of the user and the assistant in turn."""
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def greedy_answers() -> list[dict[str, Any]]:
    model, tokenizer = load(SMOL)
    conversations = [
        turns("What is the capital of France?"),
        turns("Write a Python function that squares a number."),
        [{"role": "system", "content": "You reply like a pirate."}, *turns("Where is the café?")],
        turns("My name is Zoë.", "Hello, Zoë!", "What is my name?"),
        turns("List three animals 🦙"),
    ]
    answers = []
    for messages in conversations:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        out = model.generate(
            **inputs, max_new_tokens=40, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = out.sequences[0, len(prompt) :].tolist()
        ended = tokens[-1] == tokenizer.eos_token_id
        tokens = tokens[:-1] if ended else tokens
        top = [logits[0].log_softmax(-1).topk(3).values.tolist() for logits in out.logits[: len(tokens)]]
        answers.append(
            {
                "messages": messages,
                "prompt_token_ids": prompt,
                "token_ids": tokens,
                # tapline drops a character that the limit cuts.
                "text": tokenizer.decode(tokens).removesuffix("\ufffd"),
                "finish": "eos" if ended else "length",
                "top": np.round(top, 5).tolist(),
            }
        )
    return answers


def renderings() -> list[dict[str, Any]]:
    """Conversations through chat.jinja."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    place = {"type": "string", "description": 'A <town> & its café\'s "name"', "enum": []}
    parameters = {"type": "object", "properties": {"place": place, "days": {"maximum": 1.5, "default": None}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    call = {"function": {"name": "weather", "arguments": {"place": "東京", "days": [1, True]}}}
    called = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    cases: list[dict[str, Any]] = [
        {"messages": turns("Hi")},
        {"messages": [{"role": "system", "content": " Be kind. "}, *turns("  a < b\n")], "thinking": False},
        {"messages": turns("2+2?", "<think>Add.</think>\n\n4", "Doubled?"), "thinking": True},
        {"messages": turns([{"type": "text", "text": "One, "}, {"type": "text", "text": "two"}])},
        {"messages": turns("Weather?") + called, "tools": tools},
        {"messages": turns("Count.", "One, two,")},
    ]
    for case in cases:
        is_open = case["messages"][-1]["role"] == "assistant"
        case["text"] = tokenizer.apply_chat_template(
            case["messages"],
            tools=case.get("tools"),
            chat_template=(HERE / "chat.jinja").read_text(),
            add_generation_prompt=not is_open,
            continue_final_message=is_open,
            tokenize=False,
            **({"enable_thinking": case["thinking"]} if "thinking" in case else {}),
        )
        case["ids"] = tokenizer(case["text"], add_special_tokens=False).input_ids
    return cases


def write_smolvlm() -> None:
    """Four tiles and the overview. Keeps every 32nd row of the image, and the last token."""
    name, text = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is this?"
    y, x = np.mgrid[:512, :2048]
    image = PIL.Image.fromarray(np.stack([x // 8, y // 2, (x // 128 + y // 128) % 2 * 200], -1).astype("uint8"))
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    with torch.no_grad():
        states = model(**inputs, output_hidden_states=True).hidden_states
    ids = [-1 if token == model.config.image_token_id else token for token in inputs["input_ids"][0].tolist()]
    positions = [position for position, token in enumerate(ids) if token == -1][::32] + [len(ids) - 1]
    np.save(HERE / "smolvlm.npy", torch.stack([states[1], states[15]], 2)[0, positions].half().numpy())
    write_json("smolvlm.json", {"text": text, "ids": ids, "positions": positions})


def main() -> None:
    write_json("chat.json", {"answers": greedy_answers(), "renderings": renderings()})
    write_states("smollm2", SMOL)
    write_states("gpt2", "openai-community/gpt2")
    write_states("tiny-llama3", write_tiny_llama3())
    write_smolvlm()
    write_steered()


if __name__ == "__main__":
    main()
