"""The CSV tables and the plot that a search writes to its run directory."""

from sr_moo.reports.tables import format_networks_csv
from sr_moo.runs.result import BASELINES_FILENAME, SearchResult, load_run
from sr_moo.runs.run_store import RunStore


def write_outputs(store: RunStore) -> SearchResult:
    """Prune the models of the run in `store`, write its tables and pareto.png, and return its result."""
    from sr_moo.reports.plots import create_front_figure  # matplotlib is slow to import
    from sr_moo.utils.plotting import encode_png

    store.prune_models()
    result = load_run(store.directory)
    store.write_file(store.directory / "history.csv", format_networks_csv(result.history).encode())
    store.write_file(store.directory / "front.csv", format_networks_csv(result.front).encode())
    if result.metadata.baselines:
        store.write_file(store.directory / BASELINES_FILENAME, format_networks_csv(result.baselines).encode())
    store.write_file(store.directory / "pareto.png", encode_png(create_front_figure(result), dpi=200))
    return result
