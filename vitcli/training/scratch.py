"""The shape of a five-tensor model that is to be trained from scratch."""

from dataclasses import dataclass

from vitcli.checkpoints import Checkpoint
from vitcli.checkpoints.five_tensor import FAMILY
from vitcli.checkpoints.settings import apply_overrides, parse_overrides
from vitcli.engines import EngineOptions, LoadedModel
from vitcli.errors import UsageError
from vitcli.images.preprocessing import MODES, Loader
from vitcli.spec import DEFAULT_MAX_PIXELS, Architecture, Encoder, ModelSpec, Preprocessing

MAX_BLOCK_WEIGHTS = 2_000_000_000


@dataclass(frozen=True)
class Scratch:
    size: str | int | tuple[int, int] = 32
    patch: int = 4
    channels: int = 3
    width: int = 64
    depth: int = 4
    num_heads: int = 4
    mean: str | tuple[float, ...] = (0.5,)
    std: str | tuple[float, ...] = (0.5,)
    resize: str | None = None
    resample: str | None = None
    white_level: str | float | None = None
    device: str = "auto"
    threads: int | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS

    def load(self) -> LoadedModel:
        """The model without weights; their number of classes comes from the data."""
        names = "size", "mean", "std", "resize", "resample", "white_level"
        overrides = parse_overrides(**{name: getattr(self, name) for name in names})
        size = overrides.size or (0, 0)
        least = min(self.patch, self.width, self.depth, self.num_heads)
        if least < 1 or self.channels not in MODES:
            raise UsageError(
                "--patch, --width, --depth and --num-heads start at 1; --channels is 1 to 4."
            )
        if self.width % self.num_heads:
            raise UsageError(f"--num-heads {self.num_heads} does not divide --width {self.width}.")
        if size[0] % self.patch or size[1] % self.patch:
            raise UsageError(f"--patch {self.patch} does not divide --size {size[0]}x{size[1]}.")
        if 6 * self.depth * self.width**2 > MAX_BLOCK_WEIGHTS:
            raise UsageError(
                f"That is over {MAX_BLOCK_WEIGHTS:,} weights. Lower --width or --depth."
            )
        architecture = Architecture(
            Encoder(self.width, self.depth, self.num_heads), self.patch, self.channels
        )
        preprocessing = apply_overrides(
            Preprocessing(size, size, (), ()), architecture, overrides, {}
        )
        spec = ModelSpec(FAMILY, architecture, preprocessing, self.width)
        options = EngineOptions(self.device, threads=self.threads)
        return LoadedModel(Checkpoint("", spec, (), dict), Loader(spec, self.max_pixels), options)
