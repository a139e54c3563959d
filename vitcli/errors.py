"""The errors a user can act on. Each message names the file, the cause and the way out."""


class VitcliError(Exception):
    """Base of every error that vitcli raises on purpose."""


class UsageError(VitcliError, ValueError):
    """An option, a device or a data set that cannot be used."""


class WeightsError(VitcliError, ValueError):
    """A checkpoint that is missing, damaged or not understood."""


class ImageError(VitcliError):
    """One input that cannot be read. The run goes on without it."""


class OutputError(VitcliError):
    """A result that cannot be written."""


class TrainingFailedError(VitcliError):
    """Training diverged, or never did better than at its start."""


class TargetMissedError(VitcliError):
    """No faster form of the model keeps the agreement that was asked for."""
