"""A pipeline's keys as types, for editors and type checkers.

`make python-keys` generates this file from `tapline schema`, and a test fails if it is out of date.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Required

    from ._analysis import Direction, Probe
    from ._call import At

    # A file's path, or what would be saved in it.
    File = str | PathLike[str] | ArrayLike | Direction | Probe | Mapping[Any, Any]


class Lora(TypedDict, total=False):
    source: Required[str | PathLike[str]]
    """A GGUF file, a PEFT folder, or either on the hub."""
    scale: float | None
    """Default: 1, as trained."""


class Bounds(TypedDict, total=False):
    min: int | None
    """The fewest tokens."""
    max: int | None
    """The most tokens."""


class Model(TypedDict, total=False):
    source: Required[str | PathLike[str]]
    """A GGUF, a checkpoint folder, `hf:ORG/REPO[:Q4_K_M][@REVISION]`, a URL on the hub, or `ollama:NAME`."""
    weights: Literal["f32", "f16", "q8_0", "bf16", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    """How a checkpoint is imported. Default: `f16`."""
    gpu_layers: Literal["all", "auto"] | int | None
    """The layers to put on a GPU. Default: `auto`, which is as many as fit."""
    device: str | Sequence[str] | None
    """`cpu`, or the GPU or GPUs to use, such as `CUDA1`. `tapline inspect` lists them. Default: one GPU if the model
    fits on it, and else several."""
    architecture: str | None
    """Refuse a model of any other architecture."""
    lora: str | PathLike[str] | Lora | Sequence[str | PathLike[str] | Lora] | None
    """A LoRA adapter (a GGUF, or what PEFT saved), `{source, scale}`, or a list of them."""
    projector: str | PathLike[str] | None
    """The `mmproj` GGUF, for images and audio."""
    projector_gpu: bool | None
    """Run the projector on a GPU. Default: if the model is on one."""
    image_tokens: Bounds | None
    """Bounds on the rows that an image is scaled to give."""


class Session(TypedDict, total=False):
    """How the work is batched. What is left open is chosen from the work."""

    context: int | None
    """The most tokens in one sequence. Default: the model's trained context."""
    memory: str | None
    """The most memory that a session takes beyond the weights, such as `4GiB`. Default: a share of the device's."""
    cache: int | None
    """The most tokens that all sequences together may hold. Default: as many as the work needs."""
    precision: Literal["exact", "fast"] | None
    """Default: `exact`."""
    cache_type: Literal["f32", "f16", "q8_0"] | None
    """Default: `f32` for the exact precision, unless Metal has every layer, and else `f16`."""
    kernels: Literal["tapline", "stock"] | None
    """`stock` turns tapline's own CPU kernels off."""
    batch: int | None
    """The most tokens scheduled in one step. Default: `ubatch`."""
    ubatch: int | None
    """The most tokens in one pass through the graph."""
    sequences: int | None
    """The most prompts in flight."""
    threads: int | None
    """Threads for a pass of one token."""
    threads_batch: int | None
    """Threads for a longer pass."""
    fast: bool | None
    """`false` is the plain path: one prompt at a time, every token and every layer."""


class Chat(TypedDict, total=False):
    system: str | None
    """A system message, as a template over the row."""
    thinking: bool | None
    """The template's `enable_thinking`."""
    template: str | PathLike[str] | None
    """A Jinja file to use in place of the model's template."""
    tools: Sequence[Mapping[str, Any]] | None
    """Tool definitions for the template. Default: the row's `tools`."""
    reply: str | None
    """The start of the assistant's reply, as a template over the row."""
    variables: Mapping[str, Any] | None
    """The template's other variables, such as `{reasoning_effort: low}`."""
    request_variables: Sequence[str] | None
    """The template's variables that a request to the host may set. Default: `enable_thinking` and `reasoning_effort`,
    unless the pipeline sets them."""


class Window(TypedDict, total=False):
    size: Required[int]
    """The tokens in each window, BOS included."""
    pack: bool | None
    """Let a window span rows. Default: false."""
    bos: bool | None
    """Begin each with BOS. Default: if the tokenizer adds one to a text."""


class Prompts(TypedDict, total=False):
    file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    """A file, a glob, a list of them, or `-` for standard input."""
    format: Literal["csv", "tsv", "json", "parquet", "txt"] | None
    """The files' format. Default: by the extension, or by the content if there is none."""
    encoding: str | None
    """The files' encoding, such as `windows-1251`. Default: UTF-8, UTF-16 or Windows-1252, by the content."""
    items: Sequence[str | Mapping[str, Any]] | None
    """Instead of `file`: texts, or rows such as `{text: hello, label: 1}`."""
    template: str | None
    """Jinja over the row's columns. Default: its `text`, `prompt`, `messages` or `token_ids`."""
    messages: str | None
    """Instead of `template`: the column that holds each row's messages."""
    variants: Mapping[str, Mapping[str, str]] | None
    """Makes a prompt of each row for each name here, with these further columns, which are templates over the row."""
    chat: bool | Chat | None
    """Makes the text a user's message in the model's chat template."""
    media: str | Sequence[str] | None
    """Templates that each give an image's or a sound's path or data URL."""
    id: str | None
    """The column that names a row. Default: `id`."""
    limit: int | None
    """Read only so many rows."""
    truncate: Literal["left", "right"] | None
    """Which end to drop of a prompt that is too long. Without it, that is an error."""
    add_special: bool | None
    """Add the tokens that the model expects around a text, such as BOS. Default: true."""
    parse_special: bool | None
    """Read control tokens that are spelled out. Default: true."""
    window: Window | None
    """Cuts the rows into prompts of equally many tokens."""


class Parameter(TypedDict, total=False):
    type: Literal["number", "integer", "boolean", "text"] | None
    """The kind of value. Default: `number`."""
    default: Required[Any]
    """The value where a request or an input row gives none."""
    min: float | None
    """The least value of a number or an integer."""
    max: float | None
    """The greatest value of a number or an integer."""
    choices: Sequence[str] | None
    """The texts that are allowed. Default: any."""
    description: str | None
    """What the host's page says of it."""


_Range = TypedDict("_Range", {"from": "int"}, total=False)


class Range(_Range, total=False):
    to: int
    """The last, which is included."""
    step: int | None
    """The distance between them. Default: 1."""


class SelectorPositions(TypedDict, total=False):
    """By position, with negatives from the end."""

    positions: Required[Literal["all", "auto"] | int | Range | Sequence[int]]


class SelectorText(TypedDict, total=False):
    """Every token that overlaps this text, which is a template over the row."""

    text: Required[str]


class SelectorRegex(TypedDict, total=False):
    """Every token that overlaps a match."""

    regex: Required[str]


class SelectorRole(TypedDict, total=False):
    """The content of a chat's messages with this role."""

    role: Required[str]


class SelectorPlugin(TypedDict, total=False):
    """The tokens that this plugin picks."""

    plugin: Required[str]


class Logits(TypedDict, total=False):
    """Without `of` or `top`, it gives the logit of every token."""

    of: int | str | Sequence[int | str] | None
    """Only these tokens: each an id, or a template over the row that gives exactly one token."""
    top: int | None
    """Only so many of the largest, with their ids."""
    log_softmax: bool | None
    """Give log-probabilities. Default: false."""


class ReadoutLogits(TypedDict, total=False):
    """The logit lens: each row goes through the model's final norm and head."""

    logits: Required[Logits]


class Attribution(TypedDict, total=False):
    of: Required[int | str | Sequence[int | str]]
    """The tokens: each an id, or a template over the row that gives exactly one token."""


class ReadoutAttribution(TypedDict, total=False):
    """Direct logit attribution: each row's share of some tokens' logits."""

    attribution: Required[Attribution]


class ReadoutProject(TypedDict, total=False):
    """The dot product with each vector of a file that `steer` could read. A probe's bias is added."""

    project: Required[File]


class Sae(TypedDict, total=False):
    """Without `features` or `top`, it gives every feature."""

    source: Required[str | PathLike[str]]
    """A SAELens folder or a Gemma Scope `.npz`, on disk or as `hf:ORG/REPO/PATH`."""
    features: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Only these features."""
    top: int | None
    """Only so many of the largest, with their ids."""
    center: bool | None
    """Subtract each row's mean first. Default: whether the SAE was trained on centred rows."""


class ReadoutSae(TypedDict, total=False):
    """A sparse autoencoder's features."""

    sae: Required[Sae]


class Row(TypedDict, total=False):
    layer: int | None
    """The 0-based block."""
    point: (
        Literal[
            "embed",
            "resid_pre",
            "attn_out",
            "resid_mid",
            "mlp_out",
            "resid_post",
            "final_norm",
            "attn_q",
            "attn_k",
            "attn_v",
            "attn_pattern",
            "attn_z",
            "head_out",
            "mlp_act",
            "router",
            "router_logits",
        ]
        | None
    )
    """Where in the block. Default: `resid_post`."""
    tensor: str | None
    """Instead of `point`: a tensor's name."""
    token: int
    """The token's position, with negatives from the end."""


class Capture(TypedDict, total=False):
    layers: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """0-based blocks, with negatives from the end: one, a list, `all`, or a range."""
    point: (
        Literal[
            "embed",
            "resid_pre",
            "attn_out",
            "resid_mid",
            "mlp_out",
            "resid_post",
            "final_norm",
            "attn_q",
            "attn_k",
            "attn_v",
            "attn_pattern",
            "attn_z",
            "head_out",
            "mlp_act",
            "router",
            "router_logits",
        ]
        | None
    )
    """Where in a block. Default: `resid_post`."""
    tensor: str | None
    """Instead of `point`: a tensor's name, with `{layer}` for each layer."""
    tokens: (
        Literal["last", "first", "prompt", "generated", "all", "media"]
        | SelectorPositions
        | SelectorText
        | SelectorRegex
        | SelectorRole
        | SelectorPlugin
        | Sequence[
            Literal["last", "first", "prompt", "generated", "all", "media"]
            | SelectorPositions
            | SelectorText
            | SelectorRegex
            | SelectorRole
            | SelectorPlugin
        ]
        | None
    )
    """A selector, or a list for their union. Default: `last`."""
    pool: Literal["mean", "max", "first", "last"] | None
    """Makes one frame for each prompt."""
    skip_special: bool | None
    """Leave out control tokens. Default: false."""
    heads: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Keep only these heads of a point that has some."""
    units: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Keep only these values of each row, such as neurons or experts."""
    keys: (
        int
        | Mapping[
            str,
            Literal["last", "first", "prompt", "generated", "all", "media"]
            | SelectorPositions
            | SelectorText
            | SelectorRegex
            | SelectorRole
            | SelectorPlugin
            | Sequence[
                Literal["last", "first", "prompt", "generated", "all", "media"]
                | SelectorPositions
                | SelectorText
                | SelectorRegex
                | SelectorRole
                | SelectorPlugin
            ],
        ]
        | None
    )
    """For `attn_pattern`: a number of positions, or selectors by name. Default: the longest sequence's positions."""
    readout: ReadoutLogits | ReadoutAttribution | ReadoutProject | ReadoutSae | None
    """Replaces each row by something smaller."""
    rows: Sequence[Row] | None
    """Instead of `layers` and `tokens`: one frame for each prompt, whose rows each have their own token."""
    save: bool | None
    """Write the array. Default: true."""
    index: bool | None
    """Write the index of its frames. Default: true."""


class StageTemperature(TypedDict, total=False):
    """Divides the logits."""

    temperature: Required[float]


class StageTopK(TypedDict, total=False):
    """Keeps the likeliest k tokens."""

    top_k: Required[int]


class Cut(TypedDict, total=False):
    p: Required[float]
    """From 0 to 1."""
    min_keep: int | None
    """The fewest tokens that it leaves."""


class StageTopP(TypedDict, total=False):
    """Keeps the likeliest tokens whose probabilities add up to p."""

    top_p: Required[float | Cut]


class StageMinP(TypedDict, total=False):
    """Keeps tokens at least p times as likely as the likeliest."""

    min_p: Required[float | Cut]


class StageTypical(TypedDict, total=False):
    """Keeps the tokens nearest the expected surprise, up to p."""

    typical: Required[float | Cut]


class StagePenaltiesPenalties(TypedDict, total=False):
    last_n: int | None
    """How many tokens back it looks; -1 is all."""
    repeat: float | None
    """Divides their logits."""
    frequency: float | None
    """Subtracted for each occurrence."""
    presence: float | None
    """Subtracted once."""


class StagePenalties(TypedDict, total=False):
    """Lowers the logits of recent tokens."""

    penalties: Required[StagePenaltiesPenalties]


class StageDryDry(TypedDict, total=False):
    multiplier: float | None
    """The penalty at the allowed length."""
    base: float | None
    """Its growth with each token more."""
    allowed_length: int | None
    """The longest repetition that is free."""
    last_n: int | None
    """How many tokens back it looks; -1 is all."""
    breakers: Sequence[str] | None
    """Texts that no repetition spans."""


class StageDry(TypedDict, total=False):
    """Penalises extending a repeated phrase."""

    dry: Required[StageDryDry]


class StageXtcXtc(TypedDict, total=False):
    probability: float | None
    """How often it applies."""
    threshold: float | None
    """The probability above which tokens are removed."""
    min_keep: int | None
    """The fewest tokens that it leaves."""


class StageXtc(TypedDict, total=False):
    """Sometimes removes the likeliest tokens."""

    xtc: Required[StageXtcXtc]


class StageMirostatMirostat(TypedDict, total=False):
    tau: float | None
    """The surprise to aim for, in bits."""
    eta: float | None
    """The learning rate."""


class StageMirostat(TypedDict, total=False):
    """Picks the token, aiming for a steady surprise."""

    mirostat: Required[StageMirostatMirostat]


class StageLogitBias(TypedDict, total=False):
    """Adds to the logits of tokens, given by text or id. `-.inf` bans."""

    logit_bias: Required[Mapping[Any, float | str]]


class Grammar(TypedDict, total=False):
    gbnf: str | None
    """A grammar in llama.cpp's GBNF."""
    json_schema: Any
    """Instead: a JSON Schema."""
    file: str | PathLike[str] | None
    """Instead: a file of GBNF, or of JSON Schema if it ends in `.json`."""
    root: str | None
    """The rule to start from. Default: `root`."""
    trigger_patterns: Sequence[str]
    """The grammar applies only once one of these regexes has matched."""
    trigger_tokens: Sequence[str]
    """The grammar applies only from one of these tokens on."""


class StageGrammar(TypedDict, total=False):
    """Allows only what a grammar or a JSON schema does."""

    grammar: Required[Grammar]


class StopPlugin(TypedDict, total=False):
    plugin: Required[str]
    """The plugin's name under `plugins`."""


class Markers(TypedDict, total=False):
    """The texts around a section. Neither is empty."""

    open: Required[str]
    """Opens the section."""
    close: Required[str]
    """Closes the section."""


class EogRamp(TypedDict, total=False):
    """A bias towards end of generation, which grows quadratically from `start` to the cap."""

    start: float
    """The share of `max_tokens` past which the bias grows, from 0 up to but not including 1."""
    max_bias: float
    """The bias on the last token that `max_tokens` allows."""


class Thinking(TypedDict, total=False):
    budget: int | None
    """The most tokens inside thought blocks."""
    open: str | None
    """Opens a block. Default: the chat template's."""
    close: str | None
    """Closes a block. Default: the chat template's."""


class Draft(TypedDict, total=False):
    kind: Required[Literal["ngram", "model", "mtp"]]
    """What makes the guesses."""
    tokens: int | None
    """The most tokens in a draft. Default: 7 for `ngram`, and else 3."""
    source: str | PathLike[str] | None
    """The smaller model, or the MTP head if it is not inside the model."""
    weights: Literal["f32", "f16", "q8_0", "bf16", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    """How a checkpoint is imported. Default: `f16`."""
    gpu_layers: Literal["all", "auto"] | int | None
    """The layers to put on the model's GPUs. Default: all, unless the model is kept on the CPU."""


class Generate(TypedDict, total=False):
    max_tokens: int | None
    """The most tokens in the answer. Thoughts do not count."""
    sampler: (
        Sequence[
            Literal["greedy"]
            | StageTemperature
            | StageTopK
            | StageTopP
            | StageMinP
            | StageTypical
            | StagePenalties
            | StageDry
            | StageXtc
            | StageMirostat
            | StageLogitBias
            | StageGrammar
        ]
        | None
    )
    """Stages, applied in order. Default: greedy."""
    samples: int | None
    """Draw so many answers for each row. Each is a prompt of its own."""
    seed: int | None
    """Default: drawn, and recorded in the manifest."""
    stop: str | StopPlugin | Sequence[str | StopPlugin] | None
    """Strings before which the answer ends, and plugins that can halt it."""
    tool_calls: Markers | None
    """The answer ends after the first section between these markers."""
    eog_ramp: EogRamp | None
    """Eases the answer to an end as it nears `max_tokens`."""
    logprobs: int | None
    """Report each token's log-probability, with so many of the likeliest."""
    thinking: Thinking | None
    """A budget and markers for thought blocks."""
    draft: Draft | None
    """Speculative decoding: guesses tokens ahead, which changes only the speed."""


class Column(TypedDict, total=False):
    column: Required[str]
    """The column's name."""


class Score(TypedDict, total=False):
    prompt: bool | None
    """Give each token's log-probability, given those before it. Default: false."""
    choices: Column | Sequence[str] | None
    """Texts that could follow the prompt: a list of templates over the row, or a column that holds a list."""
    correct: str | None
    """A template over the row that gives the right choice's index, from 0."""


class From(TypedDict, total=False):
    template: Required[str]
    """A Jinja template over the row that gives the other prompt."""
    tokens: (
        Literal["last", "first", "prompt", "generated", "all", "media"]
        | SelectorPositions
        | SelectorText
        | SelectorRegex
        | SelectorRole
        | SelectorPlugin
        | Sequence[
            Literal["last", "first", "prompt", "generated", "all", "media"]
            | SelectorPositions
            | SelectorText
            | SelectorRegex
            | SelectorRole
            | SelectorPlugin
        ]
        | None
    )
    """The tokens of it that give their rows. Default: the same selectors as of the prompt itself."""


_Steer = TypedDict("_Steer", {"from": "From | None"}, total=False)


class Steer(_Steer, total=False):
    vector: File
    """An `.npy`, an `.npz` or `.safetensors` with `vectors` and `layers`, a probe, or a control-vector GGUF. Or a
    feature of a sparse autoencoder."""
    value: float | None
    """Instead of `vector`: the number that every value is set to."""
    point: (
        Literal[
            "embed",
            "resid_pre",
            "attn_out",
            "resid_mid",
            "mlp_out",
            "resid_post",
            "final_norm",
            "attn_q",
            "attn_k",
            "attn_v",
            "attn_pattern",
            "attn_z",
            "head_out",
            "mlp_act",
            "router",
            "router_logits",
        ]
        | None
    )
    """Where rows are changed. Default: `resid_post`."""
    layers: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """The blocks in which they are changed. Default: those that the file names."""
    heads: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Change only these heads of a point that has some."""
    units: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Change only these values of each row."""
    from_layer: int | None
    """Use the file's vector for this layer at every one of `layers`."""
    scale: float | str | None
    """The factor on the vector, or a template over the row that gives it. Default: 1."""
    mode: Literal["add", "ablate", "zero", "set", "clamp", "cap"] | None
    """What is done with the vector. Default: `add`, or `set` with `from` or `value`."""
    preserve_norm: bool | None
    """Rescale each row to the norm that it had. Default: false."""
    tokens: (
        Literal["last", "first", "prompt", "generated", "all", "media"]
        | SelectorPositions
        | SelectorText
        | SelectorRegex
        | SelectorRole
        | SelectorPlugin
        | Sequence[
            Literal["last", "first", "prompt", "generated", "all", "media"]
            | SelectorPositions
            | SelectorText
            | SelectorRegex
            | SelectorRole
            | SelectorPlugin
        ]
        | None
    )
    """A selector, or a list for their union. Default: `all`, or `prompt` with `from`."""
    call: Callable[[NDArray[float32], At], Any]
    """Instead of `vector`: a function from `(tokens, width)` rows and their place to new rows."""


class MetricLogitDiff(TypedDict, total=False):
    """The first token's logit minus the second's. Each is an id, or a template that gives exactly one token."""

    logit_diff: Required[Sequence[int | str]]


class MetricLogprob(TypedDict, total=False):
    """That token's log-probability."""

    logprob: Required[int | str]


_Patch = TypedDict("_Patch", {"from": 'Required[Literal["zero", "mean"] | From | None]'}, total=False)


class Patch(_Patch, total=False):
    point: (
        Literal[
            "embed",
            "resid_pre",
            "attn_out",
            "resid_mid",
            "mlp_out",
            "resid_post",
            "final_norm",
            "attn_q",
            "attn_k",
            "attn_v",
            "attn_pattern",
            "attn_z",
            "head_out",
            "mlp_act",
            "router",
            "router_logits",
        ]
        | None
    )
    """Where rows are replaced. Default: `resid_pre`, or `attn_z` with `each: head`."""
    layers: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """The blocks that are tried. Default: all that have the point."""
    heads: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Replace only these heads of a point that has some."""
    units: Literal["all", "auto"] | int | Range | Sequence[int] | None
    """Replace only these values of each row."""
    tokens: (
        Literal["last", "first", "prompt", "generated", "all", "media"]
        | SelectorPositions
        | SelectorText
        | SelectorRegex
        | SelectorRole
        | SelectorPlugin
        | Sequence[
            Literal["last", "first", "prompt", "generated", "all", "media"]
            | SelectorPositions
            | SelectorText
            | SelectorRegex
            | SelectorRole
            | SelectorPlugin
        ]
        | None
    )
    """A selector, or a list for their union. Default: `prompt`."""
    each: Literal["token", "head", "layer"] | None
    """What is patched at a time. Default: `token`."""
    metric: Required[Literal["kl"] | MetricLogitDiff | MetricLogprob | None]
    """What is measured at the prompt's last token."""


class Limits(TypedDict, total=False):
    """What each instance of a plugin may use. Going beyond fails the job."""

    memory: str
    """All its memories and tables together."""
    call: str
    """One call, time spent blocked included."""
    close: str
    """Its `open`, and its `close`."""
    output: str
    """All that it writes to its folder. Each file and folder counts for 4 KiB more."""
    log: str
    """All that it logs."""


class Plugin(TypedDict, total=False):
    source: Required[str | PathLike[str]]
    """`builtin:NAME`, a `.wasm` file, or a built project's folder."""
    config: Mapping[str, Any]
    """Given to the plugin as JSON."""
    files: Mapping[str, File]
    """The only files that the plugin can read, by the names that it opens."""
    limits: Limits
    """What each instance may use."""


class Sink(TypedDict, total=False):
    plugin: Required[str]
    """The plugin's name under `plugins`."""
    captures: Sequence[str] | None
    """The captures that it is given. Default: all."""


class Output(TypedDict, total=False):
    dir: str | PathLike[str] | None
    """The run folder, which must not exist. Default: a new one under `runs/`."""
    dtype: Literal["f32", "f16", "bf16"]
    """How values are stored."""
    sinks: Sequence[Sink]
    """Plugins that are given the output."""
    checkpoint: str | Literal[False]
    """The longest time between checkpoints, or `false` for none. Default: `30s`."""


class Pipeline(TypedDict, total=False):
    """A tapline pipeline."""

    version: int
    """The version of these keys."""
    model: Required[Model]
    """The model to run."""
    session: Session
    """How the work is batched. It changes speed, memory and rounding only."""
    prompts: Prompts
    """Where rows come from, and how each becomes a prompt."""
    parameters: Mapping[str, Parameter]
    """Values that a request may set, by name. Each is a column of every row."""
    capture: Mapping[str, Capture]
    """The arrays to save, by name."""
    generate: Generate | None
    """How to generate. Without it, prompts are only read."""
    score: Score | None
    """The log-probabilities to compute: of the prompt, or of choices that could follow it."""
    steer: Mapping[str, Steer]
    """Changes to the rows of chosen tokens, by name. They apply in this order."""
    patch: Patch | None
    """A grid of interventions, each of which is tried alone and measured."""
    plugins: Mapping[str, Plugin]
    """WebAssembly plugins, by the names under which they are used."""
    output: Output
    """Where and how the run is stored."""
    on_error: Literal["fail", "skip"]
    """What one prompt's error does to the run."""
    sweep: Mapping[str, Sequence[Any]]
    """Lists of values by dotted key. Each combination is a run of its own."""


class LoadKeys(TypedDict, total=False):
    """The keywords of `tapline.load`."""

    weights: Literal["f32", "f16", "q8_0", "bf16", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    """How a checkpoint is imported. Default: `f16`."""
    gpu_layers: Literal["all", "auto"] | int | None
    """The layers to put on a GPU. Default: `auto`, which is as many as fit."""
    device: str | Sequence[str] | None
    """`cpu`, or the GPU or GPUs to use, such as `CUDA1`. `tapline inspect` lists them. Default: one GPU if the model
    fits on it, and else several."""
    architecture: str | None
    """Refuse a model of any other architecture."""
    lora: str | PathLike[str] | Lora | Sequence[str | PathLike[str] | Lora] | None
    """A LoRA adapter (a GGUF, or what PEFT saved), `{source, scale}`, or a list of them."""
    projector: str | PathLike[str] | None
    """The `mmproj` GGUF, for images and audio."""
    projector_gpu: bool | None
    """Run the projector on a GPU. Default: if the model is on one."""
    image_tokens: Bounds | None
    """Bounds on the rows that an image is scaled to give."""


class RunKeys(TypedDict, total=False):
    """The keywords of `Model.run`."""

    version: int
    """The version of these keys."""
    session: Session
    """How the work is batched. It changes speed, memory and rounding only."""
    parameters: Mapping[str, Parameter]
    """Values that a request may set, by name. Each is a column of every row."""
    capture: Mapping[str, Capture]
    """The arrays to save, by name."""
    generate: Generate | None
    """How to generate. Without it, prompts are only read."""
    score: Score | None
    """The log-probabilities to compute: of the prompt, or of choices that could follow it."""
    steer: Mapping[str, Steer]
    """Changes to the rows of chosen tokens, by name. They apply in this order."""
    patch: Patch | None
    """A grid of interventions, each of which is tried alone and measured."""
    plugins: Mapping[str, Plugin]
    """WebAssembly plugins, by the names under which they are used."""
    output: Output
    """Where and how the run is stored."""
    on_error: Literal["fail", "skip"]
    """What one prompt's error does to the run."""
    file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    """A file, a glob, a list of them, or `-` for standard input."""
    format: Literal["csv", "tsv", "json", "parquet", "txt"] | None
    """The files' format. Default: by the extension, or by the content if there is none."""
    encoding: str | None
    """The files' encoding, such as `windows-1251`. Default: UTF-8, UTF-16 or Windows-1252, by the content."""
    items: Sequence[str | Mapping[str, Any]] | None
    """Instead of `file`: texts, or rows such as `{text: hello, label: 1}`."""
    template: str | None
    """Jinja over the row's columns. Default: its `text`, `prompt`, `messages` or `token_ids`."""
    messages: str | None
    """Instead of `template`: the column that holds each row's messages."""
    variants: Mapping[str, Mapping[str, str]] | None
    """Makes a prompt of each row for each name here, with these further columns, which are templates over the row."""
    chat: bool | Chat | None
    """Makes the text a user's message in the model's chat template."""
    media: str | Sequence[str] | None
    """Templates that each give an image's or a sound's path or data URL."""
    id: str | None
    """The column that names a row. Default: `id`."""
    limit: int | None
    """Read only so many rows."""
    truncate: Literal["left", "right"] | None
    """Which end to drop of a prompt that is too long. Without it, that is an error."""
    add_special: bool | None
    """Add the tokens that the model expects around a text, such as BOS. Default: true."""
    parse_special: bool | None
    """Read control tokens that are spelled out. Default: true."""
    window: Window | None
    """Cuts the rows into prompts of equally many tokens."""
