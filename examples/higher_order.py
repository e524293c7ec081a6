"""Losses that hold a gradient: a critic with a gradient penalty, and a physics-informed network."""

import copy
import itertools
import math
from collections.abc import Callable

import torch
from common import Setup, agree, main, race
from torch import Tensor, nn

import polyfuse

STEPS, VISCOSITY = 4, 0.01 / math.pi


def perceptron(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Module:
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers), nn.Linear(widths[-1], 1))


def slope(y: Tensor, x: Tensor) -> Tensor:
    """The derivative of each row of `y`, which can itself be differentiated."""
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def training_error(eager: nn.Module, loss_of: Callable[[nn.Module], Tensor], setup: Setup) -> float:
    """Only the model is compiled. The loss is written as it is for eager PyTorch."""
    fast = polyfuse.compile(
        copy.deepcopy(eager.to(setup.place)), higher_order=True, **setup.options
    )
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.01) for model in (fast, eager)}

    def train(model: nn.Module) -> Tensor:
        for _ in range(STEPS):
            optimizers[model].zero_grad()
            loss_of(model).backward()
            optimizers[model].step()
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    error = agree(train(fast), train(eager), 1e-3)
    race("four training steps", setup, train, fast, eager)
    return error


def gradient_penalty(setup: Setup) -> float:
    """The critic of a Wasserstein GAN on rows of a table. Its slope is kept near 1."""
    torch.manual_seed(0)
    rows, width = (16, 8) if setup.size == "tiny" else (8192, 128)
    critic = perceptron(
        [32, width, width, width], lambda: nn.Sequential(nn.LayerNorm(width), nn.SiLU())
    )
    real, fake = torch.randn(2, rows, 32).to(setup.place)
    between = torch.lerp(real + 1, fake, torch.rand(rows, 1).to(setup.place))

    def loss_of(critic: nn.Module) -> Tensor:
        x = between.detach().requires_grad_()
        penalty = (slope(critic(x), x).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real + 1).mean() + 10 * penalty

    return training_error(critic, loss_of, setup)


def physics_informed(setup: Setup) -> float:
    """Burgers' equation, `u_t + u u_x = v u_xx` with `u(x, 0) = -sin(pi x)`: three passes."""
    torch.manual_seed(0)
    points, width, depth = (16, 8, 2) if setup.size == "tiny" else (20_000, 64, 4)
    network = perceptron([2, *[width] * depth], nn.Tanh)
    inside = (torch.rand(points, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])).to(setup.place)
    start = inside[: points // 8] * torch.tensor([1, 0], device=setup.place)

    def loss_of(network: nn.Module) -> Tensor:
        x = inside.detach().requires_grad_()
        u = network(x)
        u_x, u_t = slope(u, x).unbind(1)
        residual = u_t + u[:, 0] * u_x - VISCOSITY * slope(u_x, x)[:, 0]
        misfit = network(start)[:, 0] + (math.pi * start[:, 0]).sin()
        return residual.square().mean() + misfit.square().mean()

    return training_error(network, loss_of, setup)


CASES = {"gradient-penalty": gradient_penalty, "physics-informed": physics_informed}

if __name__ == "__main__":
    main(CASES, __doc__)
