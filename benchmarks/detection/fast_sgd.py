"""SGD on the one-hidden-layer MLP with the gradient written out, which halves the benchmark's running time."""

import torch
from torch import nn

from fedsieve_common.model.batches import Batches


@torch.no_grad()
def train(model: nn.Module, batches: Batches) -> None:
    inner, inner_bias, outer, outer_bias = (parameter.data for parameter in model.parameters())
    for images, labels in batches:
        inputs = images.flatten(1)
        hidden = torch.addmm(inner_bias, inputs, inner.T).relu_()
        outer_step = torch.addmm(outer_bias, hidden, outer.T).softmax(1)
        outer_step.scatter_(1, labels[:, None], -1.0, reduce="add").mul_(-batches.lr / len(labels))
        inner_step = (outer_step @ outer).mul_(hidden > 0)
        outer.addmm_(outer_step.T, hidden)
        outer_bias += outer_step.sum(0)
        inner.addmm_(inner_step.T, inputs)
        inner_bias += inner_step.sum(0)
