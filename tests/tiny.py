"""Tiny random models of many architectures, and a tokenizer for them. All offline."""

import copy
import functools

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 384
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
CORPUS = (
    "When John and Mary went to the shop, John gave the bag to Mary. The cat sat on the mat. "
    "Is it true? Answer: yes no (A) (B) A B hot: cold big: small good bad the dog ran home"
)

_SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_LLAMA = {**_SMALL, "intermediate_size": 48, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 6, "head_dim": 16, "query_pre_attn_scalar": 16}
_LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILIES = {
    "gpt2": _SMALL,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "mistral": {**_LLAMA, "sliding_window": 6},
    "gemma2": {**_LLAMA, **_WINDOW, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_LLAMA, **_WINDOW, "layer_types": _LAYER_TYPES},
    "gpt_neox": {**_SMALL, "intermediate_size": 48},
    "phi3": _LLAMA,
    "olmo2": _LLAMA,
    "opt": {**_SMALL, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15},
    "bloom": _SMALL,
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4},
    "granite": {**_LLAMA, "residual_multiplier": 0.5, "logits_scaling": 3.0},
}
# Only the tests of hooks run on these.
_LINEAR = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads")}
ODD_FAMILIES = {
    "cohere": {**_LLAMA, "logit_scale": 0.25},
    "opt-350m": {**FAMILIES["opt"], "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "gptj": {**_SMALL, "rotary_dim": 4},
    "qwen3_next": {
        **_LLAMA,
        **_LINEAR,
        "linear_num_value_heads": 4,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "mlp_only_layers": [0, 1, 2],
    },
}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_GEMMA = {
    **_LLAMA,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    **{"sliding_window": 6, "head_dim": 8, "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB},
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_DEEPSEEK = {**_SMALL, **_EXPERTS, "n_routed_experts": 4, "q_lora_rank": 16}
# Their layers differ, or they have experts. The tests of architectures run on these.
NEW_FAMILIES = {
    "gemma4_text": {**_GEMMA, "global_head_dim": 16},
    "gemma3n_text": {**_GEMMA, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "qwen3_5_text": {
        **_LLAMA,
        **_LINEAR,
        "linear_num_value_heads": 8,
        "head_dim": 16,
        "layer_types": _HYBRID,
    },
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": {
        **_LLAMA,
        **{"layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 0},
        **{"shared_intermediate_size": 48, "residual_multiplier": 0.5},
        **{"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    },
    "glm4": {**_LLAMA, "head_dim": 8},
    "deepseek_v3": {
        **_DEEPSEEK,
        **{"intermediate_size": 48, "num_key_value_heads": 4, "first_k_dense_replace": 1},
        **{"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
        **{"n_group": 1, "topk_group": 1},
    },
    "deepseek_v4": {
        **_DEEPSEEK,
        **{"head_dim": 16, "o_groups": 2, "o_lora_rank": 8, "partial_rotary_factor": 0.5},
        **{"index_n_heads": 2, "index_head_dim": 16, "sliding_window": 6},
    },
    "qwen3_moe": {**_LLAMA, **_EXPERTS, "num_experts": 4},
    "gpt_oss": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}


def tiny_model(family="llama", *, seed=0, **changes):
    """A random causal model whose weights are large enough that every token matters."""
    settings = {
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
        **(FAMILIES | ODD_FAMILIES | NEW_FAMILIES).get(family, _LLAMA),
        **changes,
    }
    config = transformers.AutoConfig.for_model(family.partition("-")[0], **settings)
    torch.manual_seed(seed)
    attention = "eager" if family == "gemma2" else None
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases begin as constants, which would hide faults
                parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer -= 0.3 * torch.rand(1)
    return model.eval()


def tiny_lora(seed=0):
    """The default Llama under a random LoRA."""
    from peft import LoraConfig, get_peft_model

    base = tiny_model()
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    return get_peft_model(base, config).eval()


def trained_lora(network, tokenizer, texts, *, steps=40, rate=0.02, anchors=(), **config):
    """A copy of `network` under a LoRA that learns `texts`, and leaves `anchors` as they were."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    tuned = get_peft_model(copy.deepcopy(network), LoraConfig(r=2, lora_alpha=8, **config))
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], rate)
    learned, kept = (
        [torch.tensor([tokenizer(t).input_ids]) for t in some] for some in (texts, anchors)
    )
    with torch.no_grad():
        targets = [network(ids).logits.softmax(-1) for ids in kept]
    for step in range(steps):
        ids = learned[step % len(learned)]
        loss = tuned(ids, labels=ids).loss
        if kept:
            logits = tuned(kept[step % len(kept)]).logits
            loss += 3 * torch.nn.functional.cross_entropy(logits[0], targets[step % len(kept)][0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return tuned.eval()


def exact_model(**changes):
    """A Llama with the same bits on every machine, which torch's random numbers do not promise."""
    model, random = tiny_model(**changes), np.random.RandomState(0)
    for _, parameter in sorted(model.named_parameters(), key=lambda named: named[0]):
        values = random.randint(-64, 65, parameter.shape) / 256 + (parameter.ndim == 1)
        parameter.data = torch.tensor(values, dtype=torch.float32)
    return model


def tiny_encoder(family="bert", **changes):
    settings = {"vocab_size": VOCAB, "intermediate_size": 48, "initializer_range": 0.15, **changes}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SMALL, **settings)
    return transformers.AutoModelForMaskedLM.from_config(config).eval()


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(**settings):
    """A byte-level BPE in which each word of `CORPUS` is one token. Its pad is its EOS."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        bos_token="<s>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
        **settings,
    )
