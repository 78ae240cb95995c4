"""The whole steps that are raced: models of public sizes, and the contenders for each.

`contenders(name)` gives functions that are not yet jitted, and `types_of` their arguments' types.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mircuda_jax as mx
from benchmarks.models import transformers
from benchmarks.models.transformers import Config

PLAIN = "plain JAX"

_LLAMA_1B = {"width": 2048, "hidden": 8192, "heads": 32, "kv_heads": 8}  # Llama 3.2
_LLAMA_8B = {"width": 4096, "hidden": 14336, "heads": 32, "kv_heads": 8}  # Llama 3
_BERT_BASE = {"width": 768, "hidden": 3072, "heads": 12, "kv_heads": 12}
_DINO_GIANT = {"width": 1536, "hidden": 6144, "heads": 24, "kv_heads": 24}  # DINOv2's width

# A name begins with its suite.
CONFIGS = {
    "decoder-2048": Config(**_LLAMA_1B, layers=3, sequences=4, context=2048),
    "decoder-4096": Config(**_LLAMA_8B, layers=2, sequences=2, context=4096),
    "scanned-2048": Config(**_LLAMA_1B, layers=4, sequences=4, context=2048),
    "scanned-4096": Config(**_LLAMA_8B, layers=2, sequences=2, context=4096),
    "encoder-768": Config(**_BERT_BASE, layers=3, sequences=32, context=512, post_norm=True),
    "encoder-1536": Config(**_DINO_GIANT, layers=3, sequences=16, context=1024),
    "decoding-1": Config(**_LLAMA_8B, layers=12, sequences=1, context=1024),
    "decoding-16": Config(**_LLAMA_8B, layers=12, sequences=16, context=1024),
}
TINY = {"width": 256, "hidden": 512, "heads": 2, "kv_heads": 2, "layers": 1, "context": 128}

_TRAINED = {
    "decoder": (transformers.decoder_loss, transformers.decoder_arguments),
    "scanned": (transformers.scanned_loss, transformers.scanned_arguments),
    "encoder": (transformers.encoder_loss, transformers.encoder_arguments),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    step: Callable[..., Any]
    prepare: Callable[..., tuple[Any, ...]] = lambda *arguments: arguments  # from plain JAX's
    carried: int | None = None  # an argument that is donated, and comes back as the last result
    in_graphs: bool = True

    def jitted(self) -> Any:
        # XLA would run a step without its CUDA graphs while it is profiled.
        how: dict[str, Any] = {"xla_enable_command_buffers_during_profiling": True}
        if not self.in_graphs:
            how["xla_gpu_enable_command_buffer"] = ""
        donated = () if self.carried is None else self.carried
        return jax.jit(self.step, donate_argnums=donated, compiler_options=how)


def suite_of(name: str) -> str:
    return name.split("-")[0]


def config_of(name: str, tiny: bool = False) -> Config:
    config = CONFIGS[name]
    if tiny:
        config = dataclasses.replace(config, **TINY, sequences=min(config.sequences, 2))
    if tiny or jax.default_backend() == "cpu":
        config = dataclasses.replace(config, attention="xla")
    return config


def arguments_of(name: str, config: Config) -> tuple[Any, ...]:
    """Plain JAX's, at random."""
    if suite_of(name) == "decoding":
        return transformers.decode_arguments(config)
    return _TRAINED[suite_of(name)][1](config)


def types_of(name: str, config: Config, contender: Contender) -> tuple[Any, ...]:
    return jax.eval_shape(lambda: contender.prepare(*arguments_of(name, config)))


def _training(loss: Callable[..., jax.Array]) -> dict[str, Contender]:
    """The loss and every gradient, the input's too. There is no optimizer."""
    steps = {PLAIN: jax.value_and_grad(loss, (0, 1))}
    for label, recipe in ("bf16", None), ("fp8", "fp8"):
        unfused = jax.value_and_grad(mx.accelerate(loss, recipe=recipe), (0, 1))
        steps[f"{label} unfused"] = unfused
        steps[label] = mx.fuse(unfused)
    return {label: Contender(step) for label, step in steps.items()}


def _decoding(config: Config) -> dict[str, Contender]:
    decode = functools.partial(transformers.decode, config)

    def prepare(recipe: str, layers: Any, *others: Any) -> tuple[Any, ...]:
        return mx.quantize_params(decode, layers, *others, recipe=recipe), *others

    fp8, int4 = (functools.partial(prepare, recipe) for recipe in ("fp8", "int4"))
    return {
        PLAIN: Contender(decode, carried=1),
        "fp8": Contender(mx.accelerate(decode), fp8, carried=1),
        "int4": Contender(mx.accelerate(decode), int4, carried=1),
        # In a graph each custom call is a child graph, which cannot start early.
        "fp8 ungraphed": Contender(mx.accelerate(decode), fp8, 1, in_graphs=False),
        "int4 ungraphed": Contender(mx.accelerate(decode), int4, 1, in_graphs=False),
    }


def contenders(name: str, config: Config) -> dict[str, Contender]:
    if suite_of(name) == "decoding":
        return _decoding(config)
    return _training(functools.partial(_TRAINED[suite_of(name)][0], config))


def thunk_of(contender: Contender, compiled: Any, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """Calls `compiled` on plain JAX's `arguments`, prepared. What it carries it does not return."""
    own, carried = list(contender.prepare(*arguments)), contender.carried
    if carried is None:
        return functools.partial(compiled, *own)
    own[carried] = jax.tree.map(jnp.copy, own[carried])

    def call() -> Any:
        *results, own[carried] = compiled(*own)
        return results

    return call
