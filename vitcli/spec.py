"""Frozen records that describe a model without holding its weights."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

Size = tuple[int, int]
"""Height, then width."""

WhiteLevel = float | Literal["max"]
"""The value of white in data of more than 8 bits; `max` is each picture's own largest."""

DEFAULT_MAX_PIXELS = 250_000_000
DEFAULT_AGREEMENT = 0.97
DEFAULT_SAMPLE = 500
DEFAULT_PROMPT = "This is a photo of {}."
# Users' unfinished work holds digests of records. A field that is added to one is named here, and
# counts in a digest only where it is set.
LATER_FIELDS = frozenset(
    {"white_level", "thresholds", "trained_on", "cost", "errors", "form", "narrowed", "promise"}
    | {"norms_attended", "norms_hidden", "rotary", "pool_heads"}
)


class Activation(StrEnum):
    GELU = "gelu"
    TANH_GELU = "tanh_gelu"
    QUICK_GELU = "quick_gelu"
    SWIGLU = "swiglu"


class Pooling(StrEnum):
    """Which of the final tokens make the embedding."""

    CLASS_TOKEN = "class_token"
    TWO_TOKENS = "two_tokens"
    CLASS_TOKEN_AND_MEAN = "class_token_and_mean"
    MEAN = "mean"
    ATTENTION = "attention"
    """Over the patches. The next one also reads the tokens before them."""
    ATTENTION_OVER_ALL = "attention_over_all"
    ALL_TOKENS = "all_tokens"
    """Of a model's frozen blocks, whose tokens go on to those that are trained."""


class Scoring(StrEnum):
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    RAW = "raw"


class Resize(StrEnum):
    STRETCH = "stretch"
    CROP = "crop"
    PAD = "pad"


class Resample(StrEnum):
    """Pillow's filters, in the order of its numbers for them."""

    NEAREST = "nearest"
    LANCZOS = "lanczos"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class SortBy(StrEnum):
    LINK = "link"
    COPY = "copy"
    SYMLINK = "symlink"


@dataclass(frozen=True)
class Encoder:
    """A stack of blocks. The defaults are those of `vit_classify`."""

    width: int
    depth: int
    num_heads: int
    eps: float = 1e-5
    activation: Activation = Activation.TANH_GELU
    causal: bool = False
    norms_attended: bool = False
    """Whether a norm stands before attention's output layer; the next, before the MLP's."""
    norms_hidden: bool = False


@dataclass(frozen=True)
class Rotary:
    """Row or column i of n is at `start + (i + offset) / n * span` radians of the fastest wave."""

    base: float
    """The waves slow down geometrically, towards a `base` times longer one."""
    span: tuple[float, float]
    offset: float = 0.0
    start: float = 0.0


@dataclass(frozen=True)
class Architecture:
    encoder: Encoder
    patch: int
    channels: int
    prefix_tokens: int = 1
    """Class, distillation and register tokens, which stand before the patches."""
    pooling: Pooling = Pooling.CLASS_TOKEN
    rotary: Rotary | None = None
    pool_heads: int = 0
    """Of an attention pool, where they differ from the blocks'."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize in 8 bits to `resize_to`, crop or pad about the centre to `size`, then normalise."""

    size: Size
    resize_to: Size | None
    """`None` where the checkpoint switches resizing off."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Resize = Resize.STRETCH
    resample: Resample = Resample.BILINEAR
    rescale: float = 1 / 255
    round_crop: bool = False
    """Round an odd margin's half to even as torchvision does, where transformers floors it."""
    white_level: WhiteLevel | None = None


@dataclass(frozen=True)
class TextTower:
    """The text half of CLIP or SigLIP, which turns class names into a head."""

    encoder: Encoder
    length: int
    scoring: Scoring


@dataclass(frozen=True)
class Form:
    """How a stage is compiled. All forms compute the same, up to rounding."""

    rows: int = 1
    convolutions: bool = True
    bfloat16: bool = False
    """Between the int8 layers, where the CPU has it."""


@dataclass(frozen=True)
class Stage:
    """One try at a picture in an optimised model."""

    kept_patches: tuple[int, ...] = ()
    """How many patch tokens leave each block; empty for no merging."""
    min_margin: float = 0.0
    """Format 1: a picture whose two best logits are closer than this goes on to the next stage."""
    cost: float = 0.0
    """The time for a picture, as a share of the exact model's."""
    errors: dict[str, float] = field(default_factory=dict)
    """Their usual sizes on the tuning pictures, from which a run's own measurements start."""
    form: Form | None = None
    """Set on each int8 stage that is made from the exact weights; see `model.lossy`."""
    narrowed: bool = False


@dataclass(frozen=True)
class Promise:
    agreement: float
    """The share of pictures that keep their decision, and the mean cosine of embeddings."""
    mean_error: float = 0.0
    """Of a regression's outputs."""


@dataclass(frozen=True)
class KnownRegion:
    """Where a trained model's pictures lie among embeddings. See `novelty`."""

    mean: bytes
    """Like the next two, little-endian float32 rows."""
    directions: bytes
    centres: bytes
    min_similarity: float

    def __post_init__(self) -> None:
        row = len(self.mean)
        if not row or row % 4 or len(self.directions) % row or len(self.centres) % row:
            raise ValueError("its rows differ in length")


@dataclass(frozen=True)
class ModelSpec:
    family: str
    architecture: Architecture
    preprocessing: Preprocessing
    embedding_width: int
    num_classes: int = 0
    labels: tuple[str, ...] = ()
    scoring: Scoring = Scoring.SOFTMAX
    precision: Precision = Precision.FLOAT32
    text: TextTower | None = None
    stages: tuple[Stage, ...] = ()
    """Set by `optimize`; an exact model has none."""
    promise: Promise | None = None
    """With it, the stages are checked in each run, and the exact model follows them."""
    known: KnownRegion | None = None
    history: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What `train` and `optimize` did and measured."""
    thresholds: tuple[float, ...] = ()
    """The score from which each label of a multi-label head applies; without them, a half."""
    trained_on: bytes = b""
    """The start of the digest of each training picture."""

    @property
    def grid(self) -> Size:
        height, width = self.preprocessing.size
        return height // self.architecture.patch, width // self.architecture.patch

    @property
    def num_patches(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class Overrides:
    """What a user may say about a checkpoint. `None` leaves the checkpoint's own value."""

    num_heads: int | None = None
    channels: int | None = None
    size: Size | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: Resize | None = None
    resample: Resample | None = None
    white_level: WhiteLevel | None = None
    scoring: Scoring | None = None
    base: str | None = None
