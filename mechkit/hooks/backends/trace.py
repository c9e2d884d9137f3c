"""The one block of code that nnsight runs, and may send to a server.

A server has torch but not mechkit. So the block names nothing of ours, and is given only tensors,
plain data and the functions of `operations`, which travel as source.
"""

from typing import Any

import torch
from torch import Tensor

Step = dict[str, Any]  # one point in the model, what is written there, and the rows that are read


def trace(
    wrapper: Any,
    options: dict[str, Any],
    tokens: Tensor,
    steps: list[Step],
    values: list[Tensor],
    weights: list[Tensor] | None = None,
) -> list[Tensor]:
    """What each step reads; or with `weights`, the gradient of their weighted sum in `values`."""
    import nnsight

    with wrapper.trace(tokens, **options) as tracer:
        found = nnsight.save([])
        leaves = [value.float().clone().requires_grad_(weights is not None) for value in values]
        passed: list = []
        reads, residual = [], torch.zeros((), device="cpu")
        for step in steps:
            envoy, side = step["envoy"], step["side"]
            if (head := step.get("head")) is not None:  # half precision would round the logits
                final = head.input.float()
                logits = torch.cat([final @ w.float().T for w in head.weight.split(8192)], dim=-1)
                head.output = logits if head.bias is None else logits + head.bias
            whole = envoy.input if side == "input" else envoy.output
            if side == "logits":
                x = whole.logits
            else:
                x = whole if isinstance(whole, torch.Tensor) else whole[0]
            old = x.flatten(0, -2) * step["scale"]
            if step["site"] == "resid_mid":  # it is reached through what attention adds
                old = old + residual
            new = old.clone()
            for write in step["writes"]:
                rows, columns = torch.tensor(write["rows"], device="cpu"), write["columns"]
                rows = rows if isinstance(columns, slice) else rows[:, None]
                part, fields = new[rows, columns].float(), [*write["fields"]]
                if write["index"] is not None:
                    fields.insert(0, leaves[write["index"]])
                fields = [field.to(part) if torch.is_tensor(field) else field for field in fields]
                if write["earlier"]:
                    fields[-1] = [passed[n][write["rows"]].to(part) for n in write["earlier"]]
                new[rows, columns] = write["operation"](part, *fields).to(new.dtype)
            passed.append(new if step.get("shown") else None)
            if step["site"] == "resid_pre":
                residual = new
            if step["rows"] is not None:
                reads.append(new[step["rows"]].float().cpu())
            if step["writes"]:
                direct = step["scale"] == 1 and step["site"] != "resid_mid"
                x = new.view(x.shape) if direct else x + (new - old).view(x.shape) / step["scale"]
                if side == "input":
                    envoy.input = x
                else:
                    envoy.output = x if isinstance(whole, torch.Tensor) else (x, *whole[1:])
        if weights is not None:
            total = torch.stack([(r * w).sum() for r, w in zip(reads, weights, strict=True)]).sum()
            reads = list(torch.autograd.grad(total, leaves, materialize_grads=True))
        found.extend([read.detach() for read in reads])
        tracer.stop()
    return list(found)
