"""Factories that build the evaluator, the pymoo problem and the algorithm of a study."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.algorithm import Algorithm
from pymoo.core.mutation import Mutation

from sr_moo import operators
from sr_moo.blocks.registry import is_custom
from sr_moo.evaluation import Abilities, Evaluator, LatencyMeter
from sr_moo.evaluation.objective_spec import OBJECTIVE_SETTINGS
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.problems import ConstrainedSRProblem, SRProblem
from sr_moo.problems.super_resolution import build_cost_constraints, check_supported_metrics
from sr_moo.settings.declarations import EvaluatorSettings, LatencySettings
from sr_moo.settings.study import Study
from sr_moo.utils.errors import InputError
from sr_moo.workers.processes import count_usable_cores
from sr_moo.workers.runner import EvaluationRunner

TRAINING_KEYS = EvaluatorSettings.model_fields.keys() - {"seed"}  # the evolution has a seed too


def reject_unused_settings(keys: Collection[str], context: str) -> None:
    """Raise InputError if there are any `keys`. `context` completes the sentence "'KEY' would have no effect"."""
    if keys:
        raise InputError(f"'{min(keys)}' would have no effect {context}")


def validate_custom_evaluator_settings(study: Study, provided: Mapping[str, Any], evaluator: Evaluator) -> None:
    """Reject those `provided` settings of `study` that a custom `evaluator` ignores, unless it has the same value."""
    capabilities = Abilities.from_evaluator(evaluator)
    defaults = {"objective": capabilities.objective}
    unused_keys = {
        key
        for key in provided.keys() & TRAINING_KEYS
        if getattr(study, key) != getattr(evaluator, key, defaults.get(key))
    }
    reject_unused_settings(provided.keys() & {"budget"}, "with a custom evaluator, whose steps it cannot set.")
    if capabilities.offers_latency:
        latency_keys = provided.keys() & LatencySettings.model_fields
        reject_unused_settings(latency_keys, "with an evaluator that offers 'latency' itself.")
    elif LATENCY.column in study.goals.metrics and study.latency_device is None:
        unused_keys.discard("device")  # the latency meter uses it
    reject_unused_settings(unused_keys, "with a custom evaluator. Pass it to the evaluator.")


def build_evaluator(study: Study, executor: Any) -> Evaluator:
    """Build the `TorchEvaluator` of `study`. With an `executor`, its devices need not exist on this machine."""
    # Infeasible limits are rejected before torch and the images are loaded.
    build_cost_constraints(study.space.replace(channels=study.channels), study.scale, study.goals)
    from sr_moo.networks.custom_blocks import validate_patch_size
    from sr_moo.networks.devices import resolve_devices
    from sr_moo.training.evaluator import TorchEvaluator

    check_supported_metrics(study.goals, TorchEvaluator.offers)
    default_threads = 1
    if executor is None and study.scheduler is None:
        resolve_devices(study.device)
        # The thread count depends on the population and not on the workers, so their number changes no score.
        default_threads = max(count_usable_cores() // study.population, 1)
    settings = study.get_group_values(EvaluatorSettings, threads=study.threads or default_threads)
    evaluator = TorchEvaluator(blocks=[config for config in study.space.kinds if is_custom(config)], **settings)
    validate_patch_size(study.space.kinds, evaluator.recipe.patch)
    return evaluator


def build_runner(study: Study, evaluator: Evaluator, executor: Any, **options: Any) -> EvaluationRunner:
    """Build the runner of `evaluator` on `executor`, or else on the scheduler or workers of `study`."""
    return EvaluationRunner(evaluator, study.workers, study.scheduler if executor is None else executor, **options)


def _build_external_meter(study: Study) -> LatencyMeter:
    """Return the meter that `study` provides, or one for its latency function or command."""
    from sr_moo.exporters.onnx.external_latency import ExternalLatency

    provided = set(filter(study.is_provided, LatencySettings.model_fields))
    if study.latency is None:
        timer: Any = study.latency_command
        used_keys = {"latency_command", "latency_precision", "latency_threads", "latency_timeout"}
    elif hasattr(study.latency, "measure"):
        reject_unused_settings(provided - {"latency"}, "with a latency meter. Pass it to the meter.")
        return study.latency
    elif callable(study.latency):
        timer, used_keys = study.latency, {"latency", "latency_precision"}
    else:
        raise InputError(
            f"latency must be a function or a latency meter, got {study.latency!r}. Pass a command as latency_command."
        )
    reject_unused_settings(provided - used_keys, "when your own function or command measures latency.")
    return ExternalLatency(
        timer,
        precision=study.latency_precision,
        output_size=study.output_size,
        threads=study.latency_threads,
        timeout=study.latency_timeout,
    )


def _build_latency_meter(study: Study) -> LatencyMeter:
    if study.latency is not None or study.latency_command is not None:
        return _build_external_meter(study)
    from sr_moo.exporters.onnx.latency import Latency

    reject_unused_settings(set(filter(study.is_provided, ["latency_timeout"])), "without latency_command.")
    runtime = study.latency_runtime or ("torch" if study.latency_precision == "fp32" else "onnx")
    device = study.latency_device or study.device
    meter = Latency(runtime, device, study.latency_threads, study.latency_precision, output_size=study.output_size)
    if study.latency_threads is not None and meter.device.type != "cpu":
        raise InputError(
            f"latency_threads={study.latency_threads} applies to a CPU, but latency is measured on {meter.device}. "
            "Set latency_device to cpu, or omit latency_threads."
        )
    return meter


def build_problem(study: Study, runner: EvaluationRunner) -> SRProblem:
    """Build the pymoo problem of `study`, which evaluates through `runner`."""
    meter = None
    if LATENCY.column in study.goals.metrics and not Abilities.from_evaluator(runner.evaluator).offers_latency:
        meter = _build_latency_meter(study)
    objective_settings = study.model_dump(include=OBJECTIVE_SETTINGS - {"objective"})
    problem_class = SRProblem if study.algorithm == "nsga2" else ConstrainedSRProblem
    return problem_class(runner.evaluator, study.space, **objective_settings, latency=meter, runner=runner)


def build_mutation(name: str) -> Mutation:
    """Build the mutation operator `name`: "guided", "paper" or "random"."""
    if name == "random":
        return operators.RandomMutation()
    return operators.GuidedMutation.of_the_paper() if name == "paper" else operators.GuidedMutation()


def build_algorithm(study: Study, mutation: Mutation, start_from: Sequence[str] = ()) -> Algorithm:
    """Build NSGA-II or the elitist GA of `study`, with `mutation` and the initial architectures `start_from`.

    pymoo's NSGA-II uses binary tournament selection, and survival by non-dominated sorting and crowding distance.
    """
    sampling = operators.BlockSampling(start_from)
    if study.algorithm == "ga":
        return operators.GuidedGA(study.population, study.elites, sampling=sampling, mutation=mutation)
    return NSGA2(
        pop_size=study.population,
        sampling=sampling,
        crossover=operators.BlockCrossover(),
        mutation=mutation,
        eliminate_duplicates=operators.NetworkDuplicateElimination(),
    )
