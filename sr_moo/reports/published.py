"""The costs and scores of published networks, with their sources. The values are quoted, not measured here."""

from collections.abc import Mapping
from itertools import batched
from typing import NamedTuple

DATASETS = ("Set5", "Set14", "B100", "Urban100")

# Tables 3 and 4 of the ESRN paper.
# scale -> model -> (Multi-Adds in G, parameters in K, then PSNR and SSIM on each data set)
_ESRN_TABLES: dict[int, dict[str, tuple[float, ...]]] = {
    2: {
        "SRCNN": (52.7, 57, 36.66, 0.9542, 32.42, 0.9063, 31.36, 0.8879, 29.50, 0.8946),
        "VDSR": (612.6, 665, 37.53, 0.9587, 33.03, 0.9124, 31.90, 0.8960, 30.76, 0.9140),
        "DRCN": (17974.3, 1774, 37.63, 0.9588, 33.04, 0.9118, 31.85, 0.8942, 30.75, 0.9133),
        "MemNet": (2662.4, 677, 37.78, 0.9597, 33.28, 0.9142, 32.08, 0.8978, 31.51, 0.9312),
        "RDN": (5096.2, 22114, 38.24, 0.9614, 34.01, 0.9212, 32.34, 0.9017, 32.89, 0.9353),
        "CARN": (222.8, 1592, 37.76, 0.9590, 33.52, 0.9166, 32.09, 0.8978, 31.92, 0.9256),
        "CARN-M": (91.2, 412, 37.53, 0.9583, 33.26, 0.9141, 31.92, 0.8960, 31.23, 0.9144),
        "FALSR-A": (234.7, 1021, 37.82, 0.9595, 33.55, 0.9168, 32.12, 0.8987, 31.93, 0.9256),
        "FALSR-B": (74.7, 326, 37.61, 0.9585, 33.29, 0.9143, 31.97, 0.8967, 31.28, 0.9191),
        "ESRN": (228.4, 1014, 38.04, 0.9607, 33.71, 0.9185, 32.23, 0.9005, 32.37, 0.9310),
        "ESRN-F": (128.5, 1019, 37.93, 0.9602, 33.56, 0.9171, 32.16, 0.8996, 31.99, 0.9276),
        "ESRN-V": (73.4, 324, 37.85, 0.9600, 33.42, 0.9161, 32.10, 0.8987, 31.79, 0.9248),
    },
    3: {
        "SRCNN": (52.7, 57, 32.75, 0.9090, 29.28, 0.8209, 28.41, 0.7863, 26.24, 0.7989),
        "VDSR": (612.6, 665, 33.66, 0.9213, 29.77, 0.8314, 28.82, 0.7976, 27.14, 0.8279),
        "MemNet": (2662.4, 677, 34.09, 0.9248, 30.00, 0.8350, 28.96, 0.8001, 27.56, 0.8376),
        "SelNet": (120.0, 1159, 34.27, 0.9257, 30.30, 0.8399, 28.97, 0.8025),
        "CARN": (118.8, 1592, 34.29, 0.9255, 30.29, 0.8407, 29.06, 0.8034, 28.06, 0.8493),
        "CARN-M": (46.1, 412, 33.99, 0.9236, 30.08, 0.8367, 28.91, 0.8000, 27.55, 0.8385),
        "ESRN": (115.6, 1014, 34.46, 0.9281, 30.43, 0.8439, 29.15, 0.8072, 28.42, 0.8579),
        "ESRN-F": (71.7, 1019, 34.32, 0.9268, 30.35, 0.8410, 29.09, 0.8046, 28.11, 0.8512),
        "ESRN-V": (36.2, 324, 34.23, 0.9262, 30.27, 0.8400, 29.03, 0.8039, 27.95, 0.8481),
    },
    4: {
        "SRCNN": (52.7, 57, 30.48, 0.8628, 27.49, 0.7503, 26.90, 0.7101, 24.52, 0.7221),
        "VDSR": (612.6, 665, 31.35, 0.8838, 28.01, 0.7674, 27.29, 0.7251, 25.18, 0.7524),
        "MemNet": (2662.4, 677, 31.74, 0.8893, 28.26, 0.7723, 27.40, 0.7281, 25.50, 0.7630),
        "SelNet": (83.1, 1417, 32.00, 0.8931, 28.49, 0.7783, 27.44, 0.7325),
        "CARN": (90.9, 1592, 32.13, 0.8937, 28.60, 0.7806, 27.58, 0.7349, 26.07, 0.7837),
        "CARN-M": (32.5, 412, 31.92, 0.8903, 28.42, 0.7762, 27.44, 0.7304, 25.62, 0.7694),
        "ESRN": (66.1, 1014, 32.26, 0.8957, 28.63, 0.7818, 27.62, 0.7378, 26.24, 0.7912),
        "ESRN-F": (41.4, 1019, 32.15, 0.8940, 28.59, 0.7804, 27.59, 0.7354, 26.11, 0.7851),
        "ESRN-V": (20.7, 324, 31.99, 0.8919, 28.49, 0.7779, 27.50, 0.7331, 25.87, 0.7782),
    },
}
_ESRN_SOURCE = "Song et al., 2020"


class PublishedNetwork(NamedTuple):
    """A network's Multi-Adds for a 720p output, its parameters, and its `scores` by data set, as quoted from `source`.

    A score is (PSNR, SSIM) or (PSNR,). A `source` with an asterisk was read in a secondary source.
    """

    name: str
    multi_adds: float
    params: float
    scores: Mapping[str, tuple[float, ...]]
    source: str

    def get_scores(self, dataset: str) -> tuple[float, ...]:
        """Return the scores on `dataset`, in any letter case, or () if there are none."""
        name = dataset.lower().replace("bsds100", "b100").replace("bsd100", "b100")
        return {known_name.lower(): scores for known_name, scores in self.scores.items()}.get(name, ())


_SESR_SOURCE = "Bhardwaj et al., 2022*"
_SMALL_NETWORKS = {
    2: [
        PublishedNetwork("SESR-M5", 3.1e9, 14e3, {"Set5": (37.39,), "Urban100": (30.33,)}, _SESR_SOURCE),
        PublishedNetwork("FSRCNN", 6.0e9, 12e3, {"Set5": (37.00,)}, "Dong et al., 2016*"),
        PublishedNetwork("SESR-M11", 6.3e9, 27e3, {"Set5": (37.58,), "Urban100": (30.72,)}, _SESR_SOURCE),
        PublishedNetwork("ECBSR-M10C32", 21.8e9, 95e3, {"Set5": (37.76,), "Urban100": (31.25,)}, "Zhang et al., 2021*"),
        PublishedNetwork("SESR-XL", 24e9, 105e3, {"Set5": (37.77,), "Urban100": (31.16,)}, _SESR_SOURCE),
        PublishedNetwork("SMFANet", 41e9, 186e3, {"Set5": (38.08,), "Urban100": (32.20,)}, "Zheng et al., 2024*"),
    ]
}


def list_published_networks(scale: int) -> list[PublishedNetwork]:
    """Return the published networks at `scale`: the small ones, then the rows of the ESRN paper."""
    networks = list(_SMALL_NETWORKS.get(scale, []))
    for name, (multi_adds, params, *values) in _ESRN_TABLES.get(scale, {}).items():
        scores = dict(zip(DATASETS, batched(values, 2, strict=True), strict=False))
        networks.append(PublishedNetwork(name, multi_adds * 1e9, params * 1e3, scores, _ESRN_SOURCE))
    return networks
