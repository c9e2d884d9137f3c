"""The benchmarks' models: pretrained, or random weights of a real shape, which need no network."""

import argparse
import copy
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import mechkit as mk
from mechkit.hooks import HookedModel
from mechkit.patching import ioi

_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_QWEN = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 2}
SHAPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt2": ("openai-community/gpt2", "gpt2", {}),
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama",
        {**_SMOL, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
    ),
    "narrow": (  # Qwen2.5-3B's depth and heads, so thin that arithmetic does not count
        "",
        "qwen2",
        {**_QWEN, "hidden_size": 32, "intermediate_size": 64, **_HEADS, "vocab_size": 4096},
    ),
    "qwen2.5-3b": (
        "Qwen/Qwen2.5-3B-Instruct",
        "qwen2",
        {**_QWEN, **_HEADS, "vocab_size": 151936},
    ),
}
_WORD = r" ?\w+|\W"


def add_model_flags(parser: argparse.ArgumentParser, shape: str) -> None:
    parser.add_argument("--shape", choices=SHAPES, default=shape)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--random", action="store_true", help="Random weights: no download.")


@dataclass
class Bench:
    """One network, as mechkit and each of its peers see it. Each peer has a copy of its own."""

    options: argparse.Namespace

    @cached_property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.options.dtype)

    @cached_property
    def network(self) -> Any:
        name, family, sizes = SHAPES[self.options.shape]
        causal = transformers.AutoModelForCausalLM
        if not self.options.random:
            return causal.from_pretrained(name, dtype=self.dtype).to(self.options.device)
        transformers.set_seed(0)
        config = transformers.AutoConfig.for_model(family, tie_word_embeddings=True, **sizes)
        with torch.device(self.options.device):
            return causal.from_config(config, dtype=self.dtype).eval()

    @cached_property
    def tokenizer(self) -> Any:
        if not self.options.random:
            return transformers.AutoTokenizer.from_pretrained(SHAPES[self.options.shape][0])
        known = re.findall(_WORD, " ".join("".join(ioi(200)[c]) for c in ("clean", "corrupt")))
        known += [word.strip() for word in known] + list(ioi(8)["clean"].str.split().str[0])
        words = dict.fromkeys(["<s>", *known, *(f" word{number}" for number in range(2000))])
        made = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
        made.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "isolated")
        made.decoder = decoders.Fuse()
        special = dict.fromkeys(["bos_token", "eos_token", "pad_token"], "<s>")
        return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **special)

    @cached_property
    def _model(self) -> HookedModel:
        return mk.load(self.network, tokenizer=self.tokenizer)

    @property
    def model(self) -> HookedModel:
        """The model, with no prefix left from an earlier run. Its self-check is not repeated."""
        self._model._memory.clear()
        return self._model

    @cached_property
    def bridge(self) -> Any:
        from mechkit.hooks.backends.bridge import build_bridge

        return build_bridge(copy.deepcopy(self.network), self.tokenizer)

    @cached_property
    def traced(self) -> Any:
        import nnsight

        network, tokenizer = copy.deepcopy((self.network, self.tokenizer))
        return nnsight.TransformersModel(network, tokenizer=tokenizer, task="text-generation")

    @property
    def blocks(self) -> Any:
        base = self.network.base_model
        return base.h if self.options.shape == "gpt2" else base.layers

    @cached_property
    def _words(self) -> list[str]:
        pieces = [self.tokenizer.decode([token]) for token in range(200, 2000)]
        return [piece for piece in pieces if re.fullmatch(r" [a-z]\w{2,}", piece)]

    def text(self, tokens: int, seed: int) -> str:
        """Random words, of one token each."""
        return "".join(np.random.default_rng(seed).choice(self._words, tokens))

    def ids(self, text: str, bos: bool = False) -> list[int]:
        start = [self.tokenizer.bos_token_id] if bos else []
        return start + self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def tolerance(self) -> float:
        """As a share of the values' scale."""
        return 1e-3 if self.dtype == torch.float32 else 0.1

    def flops(self, positions: range, layers: int, *, read: bool = True) -> float:
        """What `positions` need from the last `layers` blocks, if only the last token is `read`.

        That is two FLOPs for each weight of each matrix, and attention. In the last block the other
        tokens need only their keys and values.
        """
        config = self.network.config
        width, heads = config.hidden_size, config.num_attention_heads
        block = 2 * sum(p.numel() for p in self.blocks[0].parameters() if p.ndim == 2)
        keys = 4 * width * width * getattr(config, "num_key_value_heads", heads) // heads
        each = [block + 4 * width * (position + 1) for position in positions]
        last = keys * (len(each) - 1) + (each[-1] if read else keys)
        return (layers - 1) * sum(each) + last
