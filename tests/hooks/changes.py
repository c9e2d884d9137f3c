"""Ways to change a live tiny Llama, and its numbers by plain forward passes."""

import torch
from torch import nn

import mechkit as mk
from tests.tiny import tiny_model, tiny_tokenizer


class Control(nn.Module):
    """Adds `vector` to a block's output from position `start`, as control-vector libraries do."""

    def __init__(self, block, start=0):
        super().__init__()
        self.block, self.vector, self.hidden = block, None, {"start": start}

    def forward(self, *args, **kwargs):
        output = self.block(*args, **kwargs)
        if self.vector is None:
            return output
        return output + self.vector * (kwargs["position_ids"][..., None] >= self.hidden["start"])


def live(**changes):
    return mk.load(tiny_model(**changes), tokenizer=tiny_tokenizer())


def wrap(network, start=0):
    layers = network.model.layers
    if not isinstance(layers[0], Control):
        layers[0] = Control(layers[0], start)
    return layers[0]


def shuffle_rows(network):
    weight = network.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data[torch.randperm(len(weight))]


def negate_column(network):
    network.model.layers[1].mlp.down_proj.weight.data[:, 1] *= -1


def scale_buffer(network):
    network.model.rotary_emb.inv_freq *= 1.5


def set_attribute(network):
    network.model.layers[1].self_attn.scaling *= 1.5


def set_vector(network):
    wrap(network).vector = torch.randn(32)


def move_start(network):
    wrap(network).hidden["start"] = int(torch.randint(8, 20, ()))


def swap_activation(network):
    mlp = network.model.layers[1].mlp
    mlp.act_fn = nn.SiLU() if isinstance(mlp.act_fn, nn.Tanh) else nn.Tanh()


def replace_forward(network):
    norm, scale = network.model.layers[1].input_layernorm, 0.5 + torch.rand(())
    norm.forward = lambda x: scale * type(norm).forward(norm, x)


def toggle_hook(network):
    mlp = network.model.layers[1].mlp
    if mlp._forward_hooks:
        mlp._forward_hooks.clear()
    else:
        mlp.register_forward_hook(lambda _, __, output: 2 * output)


def change_logits(network):
    network.lm_head.weight.data += 0.1 * torch.randn_like(network.lm_head.weight)


CHANGES = [
    shuffle_rows,
    negate_column,
    scale_buffer,
    set_attribute,
    set_vector,
    move_start,
    swap_activation,
    replace_forward,
    toggle_hook,
    change_logits,
]


@torch.no_grad()
def plain(model, text, put=None):
    """What enters the last block, [position, width], and the margin of " yes" over " no"."""
    seen = []

    def hook(_, args):
        seen.append(args[0][0].clone())
        if put is not None:
            args[0][0, -1] = put

    with model.network.model.layers[2].register_forward_pre_hook(hook):
        logits = model.network(torch.tensor([model.tokenizer(text).input_ids])).logits[0, -1]
    yes, no = model.tokenizer(" yes no").input_ids
    return seen[0], float(logits[yes] - logits[no])
