"""Letting a block read and write only the directions of the tokens that bear on the answer.

Early tokens vary in few directions, and the answer depends on fewer still. A layer of (out, in)
becomes two, of (rank, in) and (out, rank).
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from vitcli.model.layers import convolution
from vitcli.model.weights import PROJECTIONS
from vitcli.optimize.watching import Seen
from vitcli.vectors import Tensors

RANK_STEP = 32
DAMPING = 0.03
# One more layer rounds once more and passes over the tokens once more: worth this much rank.
OVERHEAD = 12
# Of the float weights' bytes, so that a file stays within 1.1 times its source.
MOST_STORED = 0.06

Sites = dict[str, tuple[Tensor, Tensor]]
"""The tokens at each site and the answer's gradient there, both (N, T, D)."""


class Narrowing:
    """Is shown pictures to find directions, then others to weigh them: late ones overfit."""

    def __init__(self, floats: Tensors, depth: int) -> None:
        # Later blocks have few tokens left to save work on, and need nearly every direction.
        self.floats, self.blocks = floats, [f"blocks.{index}" for index in range(depth // 2)]
        self._sums: dict[str, list[Tensor]] = {}
        self._bases: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        self._errors: dict[str, list[Tensor]] = defaultdict(list)
        self._levels: list[Tensor] = []

    def learn(self, seen: dict[str, Seen]) -> None:
        """Tokens count by the length of their gradient."""
        sites, level = self._sites(seen)
        for name, (x, gradient) in sites.items():
            x, gradient = x.flatten(0, 1), (gradient / level[:, None, None]).flatten(0, 1)
            weight = gradient.norm(dim=1, keepdim=True) + 1e-12
            root = weight.sqrt()
            new = [weight.sum(), (weight * x).sum(0), _gram(x * root), _gram(gradient / root)]
            self._sums[name] = list(
                map(torch.add, self._sums.get(name, [torch.zeros(())] * 4), new)
            )

    def weigh(self, seen: dict[str, Seen]) -> None:
        """Each step of rank's effect on the answer, to first order."""
        sites, level = self._sites(seen)
        self._levels.append(level)
        for name, (x, gradient) in sites.items():
            if name not in self._bases:
                self._bases[name] = _directions(*self._sums.pop(name))
            mean, encode, decode = self._bases[name]
            effects = (
                convolution(x - mean, encode, None) * convolution(gradient, decode, None)
            ).sum(1)
            steps = [part.sum(1) for part in effects.split(RANK_STEP, 1)]
            self._errors[name].append(torch.stack(steps, 1))

    def bases(self, shares: Sequence[float], price: float) -> Tensors:
        """Those of least squared error plus `price` for each block's worth of work.

        `shares` of the tokens pass each block.
        """
        level, stored = torch.cat(self._levels)[:, None], {}
        room = MOST_STORED * sum(tensor.nbytes for tensor in self.floats.values())
        for name, (mean, encode, decode) in self._bases.items():
            block, site = name.rsplit(".", 1)
            errors = torch.cat(self._errors[name]) * level.mean() / level
            harm = errors.square().mean(0).flip(0).cumsum(0).flip(0)
            width, ranks = len(mean), RANK_STEP * torch.arange(len(harm))
            other = (
                sum(self.floats[f"{block}.{k}.weight"].numel() for k in PROJECTIONS[site]) // width
            )
            saved = (width * other - (ranks + OVERHEAD) * (width + other)) / (12 * width**2)
            gain = price * shares[self.blocks.index(block)] * saved - harm
            gain[0] = 0  # stands for no narrowing
            if (rank := int(ranks[gain.argmax()])) and (room := room - 4 * (rank + 1) * width) > 0:
                stored[f"{name}.mean"] = mean
                stored |= {
                    f"{name}.encode": encode[:rank].half(),
                    f"{name}.decode": decode[:rank].half(),
                }
        return stored

    def _sites(self, seen: dict[str, Seen]) -> tuple[Sites, Tensor]:
        """And how touchy each picture is. A few touchy ones would otherwise decide everything."""
        sites: Sites = {}
        for block in self.blocks:
            for site, layers in PROJECTIONS.items():
                first, *others = (seen[f"{block}.{layer}"] for layer in layers)
                if site.startswith("before"):
                    total = sum(
                        (o.input_gradient.float() for o in others), first.input_gradient.float()
                    )
                    sites[f"{block}.{site}"] = first.inputs.float(), total
                else:
                    sites[f"{block}.{site}"] = first.outputs.float(), first.output_gradient.float()
        sizes = torch.stack([gradient.flatten(1).norm(dim=1) for _, gradient in sites.values()])
        return sites, (sizes + 1e-20).log().mean(0).exp()


def _directions(
    weight: Tensor, total: Tensor, squares: Tensor, sensitivity: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, and an encoder and decoder ordered by variance times sensitivity."""
    mean = total / weight
    covariance = (squares / weight).double() - mean.double().outer(mean.double())
    # The second term outweighs the rounding of the sums, where tokens hardly vary at all.
    factor = torch.linalg.cholesky(
        _damped(covariance, 1e-5 * float(squares.trace() / weight))
    ).float()
    turn = torch.linalg.eigh(factor.T @ _damped(sensitivity, 0) @ factor).eigenvectors.flip(1).T
    encode = torch.linalg.solve_triangular(factor, turn, upper=False, left=False)
    decode = turn @ factor.T
    length = decode.norm(dim=1, keepdim=True)  # keeps both within half precision's range
    return mean, encode * length, decode / length


def _damped(matrix: Tensor, least: float) -> Tensor:
    return matrix + max(DAMPING * float(matrix.diag().mean()), least, 1e-12) * torch.eye(
        len(matrix)
    )


def _gram(rows: Tensor) -> Tensor:
    array = rows.numpy()  # numpy computes only one triangle of it
    return torch.from_numpy(array.T @ array)
