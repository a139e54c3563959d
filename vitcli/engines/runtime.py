"""OpenVINO, imported with its usage reporting switched off."""

import sys

# OpenVINO reports to Google Analytics on import, and uses a stub if this module is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

CONVERTER = "openvino.tools.ovc"

__all__ = ["CONVERTER", "openvino"]
