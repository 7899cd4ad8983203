"""Training a small PyTorch model through a frozen layer, whose weights are on the workers.

gpucode run -n 7 examples/frozen_layer.py --kill 2
"""

import torch
from killing import killer

import gpucode

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)  # So that the two runs can be compared closely.
frozen = torch.randn(1000, 300) / 300**0.5
inputs = torch.randn(64, 8)
targets = inputs[:, :1] * inputs[:, 1:2]


def train(weights, step=lambda: None):
    """`weights` is a tensor or an operator. The first layer learns only through it."""
    torch.manual_seed(1)
    first, last = torch.nn.Linear(8, 300), torch.nn.Linear(1000, 1)
    parameters = [*first.parameters(), *last.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, lr=0.005, momentum=0.9), []
    for _ in range(60):
        optimizer.zero_grad()
        hidden = first(inputs).relu() @ weights.T
        loss = torch.nn.functional.mse_loss(last(hidden.tanh()), targets)
        step()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return torch.nn.utils.parameters_to_vector(parameters)


with gpucode.Cluster() as cluster:
    learned = train(cluster.operator(frozen, transpose=True), killer(cluster))
    print(cluster, cluster.history, sep="\n")

alone = train(frozen)
torch.testing.assert_close(learned, alone, rtol=0, atol=1e-9)
print(f"largest difference from training on one machine: {(learned - alone).abs().max():.1e}")
