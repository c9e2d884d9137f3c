"""A saved PEFT adapter, put onto its base model whole or not at all."""

from collections.abc import Mapping
from typing import Any

from safetensors import safe_open

from mechkit.messages import MechkitError, notice

_ROOT = "base_model.model."  # what PEFT puts before a weight's path in the model that it wrapped
_HEADS = {"classifier", "pre_classifier", "score", "qa_outputs", "cls", "lm_head"}

Shapes = Mapping[str, list[int]]


def saved_shapes(name: str, revision: str | None) -> Shapes:
    """Of each tensor in an adapter's file, by its path in the model."""
    from transformers.utils import cached_file

    file = cached_file(name, "adapter_model.safetensors", revision=revision)  # never a pickle
    with safe_open(file, "pt") as saved:
        keys = saved.keys()
        return {key.removeprefix(_ROOT): saved.get_slice(key).get_shape() for key in keys}


def with_adapter(network: Any, name: str, revision: str | None, offload_folder: str | None) -> Any:
    """`network` under the adapter `name`, which may have been trained with another head or none."""
    from transformers.utils import cached_file, is_peft_available

    if not is_peft_available():
        raise MechkitError(f'"{name}" is a PEFT adapter. Run: pip install peft')
    from peft import PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict

    shapes = saved_shapes(name, revision)
    config = PeftConfig.from_pretrained(name, revision=revision)

    # The paths of the saved weights tell whether PEFT was given the whole model, or its body.
    tops = {path.partition(".")[0] for path in shapes}
    body, prefix = network.base_model, network.base_model_prefix
    inside = tops & dict(body.named_children()).keys() - dict(network.named_children()).keys()
    wrapped = body if inside else network
    resized = _fit_vocabulary(wrapped, shapes, name)
    if resized and not cached_file(
        name,
        "tokenizer_config.json",
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
    ):
        notice(
            f'"{name}" changes the size of the vocabulary and brings no tokenizer. If it adds '
            "tokens, give the one that it was trained with: mk.load(model, tokenizer=...)."
        )
    renamed = getattr(wrapped, "_checkpoint_conversion_mapping", None)
    if network is body and prefix in tops:  # an encoder, which is loaded here without its head
        renamed = {rf"^{prefix}\.": ""}
    if config.task_type not in ("CAUSAL_LM", None) and not config.is_prompt_learning:
        config.task_type = None  # or PEFT would look for that task's head
    source = {"revision": revision, "key_mapping": renamed}
    try:
        adapted = PeftModel.from_pretrained(
            wrapped,
            name,
            config=config,
            offload_folder=offload_folder,
            strict_adapter_check="ignore",
            **source,
        )
        # Its own check also faults spare copies and unused heads, so its report is read here.
        report = set_peft_model_state_dict(adapted, load_peft_weights(name, "cpu", **source))
    except (RuntimeError, ValueError) as error:
        raise _misfit(name, network, f"{' '.join(str(error).split())[:200]}...") from None
    absent = _HEADS - dict(wrapped.named_children()).keys()
    lost = [key for key in report.missing_keys if ".lora_" in key] + [
        key
        for key in report.unexpected_keys
        if key.removeprefix(_ROOT).partition(".")[0] not in absent
        and ".modules_to_save." not in key
    ]
    if lost and not config.is_prompt_learning:  # that kind is refused later, for what it is
        raise _misfit(name, network, f"{min(lost)} would not be loaded.")
    # PEFT changes the body in place, so the head still serves, unless the vocabulary has changed.
    return adapted if wrapped is network or resized else network


def _misfit(name: str, network: Any, cause: str) -> MechkitError:
    return MechkitError(
        f'The adapter "{name}" does not fit {type(network).__name__}: {cause} Load it with PEFT '
        "onto the class that it was trained on, and pass the live model."
    )


def _fit_vocabulary(network: Any, shapes: Shapes, name: str) -> bool:
    """Resize the embeddings to those that the adapter brings; say whether that was needed."""
    paths = {module: path for path, module in network.named_modules()}

    def saved_rows(module: Any) -> int | None:
        places = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        keys = (f"{paths[module]}.{place}" for place in places)
        return next((shapes[key][0] for key in keys if key in shapes), None)

    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    rows = saved_rows(embedding)
    if rows in (None, len(embedding.weight)):
        return False
    if head is not None and head.weight is not embedding.weight and saved_rows(head) != rows:
        raise MechkitError(
            f'"{name}" adds tokens and holds no unembedding for them, which would be random. '
            'Pass the live model, or train it with modules_to_save=["lm_head"].'
        )
    network.resize_token_embeddings(rows, mean_resizing=False)  # every row is then overwritten
    return True
