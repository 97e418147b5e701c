"""Vendors' dense peak figures, by the exact name that the driver reports.

Most were taken from secondary transcriptions of the datasheets; see docs/reference/catalog-methods.md.
"""

from __future__ import annotations

from typing import NamedTuple


class Datasheet(NamedTuple):
    half_tflops: float  # FP16 or BF16, accumulating in FP32: the card's highest rate in our sweeps
    bandwidth_gb_s: float


_CARDS = {
    "Tesla P100-PCIE-16GB": Datasheet(19.05, 732),
    "Tesla P100-SXM2-16GB": Datasheet(21.22, 732),
    "Tesla V100-PCIE-16GB": Datasheet(112, 900),
    "Tesla V100-PCIE-32GB": Datasheet(112, 900),
    "Tesla V100-SXM2-16GB": Datasheet(125, 900),
    "Tesla V100-SXM2-32GB": Datasheet(125, 900),
    "Tesla T4": Datasheet(65, 320),
    "NVIDIA A10": Datasheet(125, 600),
    "NVIDIA A16": Datasheet(17.9, 200),
    "NVIDIA A100-PCIE-40GB": Datasheet(312, 1555),
    "NVIDIA A100-SXM4-40GB": Datasheet(312, 1555),
    "NVIDIA A100 80GB PCIe": Datasheet(312, 1935),
    "NVIDIA A100-SXM4-80GB": Datasheet(312, 2039),
    "NVIDIA L4": Datasheet(121, 300),
    "NVIDIA L40S": Datasheet(362, 864),
    "NVIDIA H100 PCIe": Datasheet(756, 2000),
    "NVIDIA H100 NVL": Datasheet(835.5, 3900),
    "NVIDIA H100 80GB HBM3": Datasheet(989.5, 3350),
    "NVIDIA H200": Datasheet(989.5, 4800),
    "NVIDIA H200 NVL": Datasheet(840, 4800),
    "NVIDIA B200": Datasheet(2250, 8000),
    "NVIDIA GeForce RTX 3090": Datasheet(71, 936),
    "NVIDIA GeForce RTX 4090": Datasheet(165.2, 1008),
    "NVIDIA GeForce RTX 5090": Datasheet(209.5, 1792),
    "AMD Instinct MI250X": Datasheet(191.5, 1640),  # One of the module's two dies, which is what torch sees.
    "AMD Instinct MI300X": Datasheet(1307.4, 5300),
    "AMD Instinct MI300X VF": Datasheet(1307.4, 5300),
}


def datasheet(name: str) -> Datasheet | None:
    """None for an unlisted card or a MIG slice. Names match whole: "A10" is a prefix of "A100"."""
    return _CARDS.get(name) or _CARDS.get(f"NVIDIA {name}")
