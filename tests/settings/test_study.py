import json

import pytest
from helpers import TESTS_DIRECTORY, FakeEvaluator

import sr_moo
from sr_moo import InputError, SearchSpace
from sr_moo.settings.study import build_study
from sr_moo.space import SPACES
from sr_moo.utils.units import parse_count, parse_duration


class ConstantEvaluator:
    scale, steps, seed = 2, 1, 0

    def evaluate(self, request):
        return sr_moo.Evaluation(psnr=30.0)


def read_study(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return build_study(tmp_path / "study.toml", options)


def test_bundled_studies_match_the_paper():
    studies = {path.stem: build_study(path, {}) for path in (TESTS_DIRECTORY.parent / "problems").glob("*.toml")}
    assert {name: (study.algorithm, study.max_params, study.max_multi_adds) for name, study in studies.items()} == {
        "esrn": ("ga", 1_014_000, 228_400_000_000),
        "esrn-f": ("ga", 1_019_000, 128_500_000_000),
        "esrn-v": ("ga", 324_000, 73_400_000_000),
        "pareto": ("nsga2", None, None),
    }
    for study in studies.values():
        space = study.space
        assert (len(space.kinds), space.slots, space.min_active) == (450, 20, 5)
        assert (space.options["tail"], space.options["skip"], study.recipe) == (("paper",), ("none",), "paper")
        assert (study.population, study.generations) == (16, 40)


def test_options_override_the_file_which_overrides_the_preset(tmp_path):
    study = read_study(tmp_path, 'train = "photos"\nsteps = 7\nseed = 1', seed=2, population=None)
    assert (study.preset, study.population, study.steps, study.seed) == ("laptop", 12, 7, 2)
    assert study.train == tmp_path / "photos"
    assert build_study(None, {}).preset == "demo"


def test_file_may_have_any_key_case_a_byte_order_mark_and_quoted_numbers(tmp_path):
    canonical = read_study(tmp_path, 'algorithm = "ga"\nmax_params = 325000\nscale = 3\npopulation = 8')
    text = 'Algorithm = "GA"\r\nmax-params = "325 k"  # tight\r\nscale = "x3"\r\npopulation = "8"\r\n'
    assert read_study(tmp_path, text, "utf-8-sig") == canonical


def test_space_table_overrides_the_space_of_the_preset():
    assert build_study(None, {"space": {"slots": 3}}).space == SPACES["light"].replace(slots=3)
    assert {config.growth for config in build_study(None, {"space": {"base": "tiny", "growth": 8}}).space.kinds} == {8}


def test_custom_evaluator_searches_the_space_of_the_preset(tmp_path):
    result = sr_moo.search(out=tmp_path, evaluator=ConstantEvaluator(), generations=1, verbose=False)
    assert result.settings.items() >= json.loads(json.dumps(SPACES["light"].recorded())).items()


def test_space_table_lists_or_combines_block_configs(tmp_path):
    listed = read_study(
        tmp_path, '[space]\nbase = "tiny"\nkinds = ["S_4_16_16", "G_4_16_16"]\nslots = 3\nmin_active = 2\nwidth = 32'
    )
    assert listed.space == SearchSpace(["S_4_16_16", "G_4_16_16"], slots=3, min_active=2)
    combined = read_study(tmp_path, '[space]\nbase = "paper"\ntypes = "SG"\nlayers = 4').space
    assert set(combined.kinds) == {
        config for config in SPACES["paper"].kinds if config.type != "C" and config.layers == 4
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("generatons = 3", "no setting 'generatons'. Did you mean 'generations'"),
        ("[space]\nslotz = 3", "Did you mean 'slots'"),
        ("[space]\nsteps = 3", r"Move it above \[space\]"),
        ("slots = 3", r"Put it under \[space\]"),
        ("max_params = 325K", "not valid TOML.*line 1"),
        ('max_params = "1,5M"', "not a positive integer"),
        ("max_multi_adds = 73.4", "not a positive integer"),
        ('train = "C:\\temp\\new"', "single quotes"),
        ('init = ""', "is empty. Name a model"),
        ("population = 1", "population = 1 cannot be used"),
        ("population = true", "population = True cannot be used"),
        ("population = 1_000_000", "less than or equal to 10000"),
        ("steps = 2.000", "may mark thousands. Write it like 2000"),
        ('max_params = "325.000"', "may mark thousands"),
        ("latency_objective = true", "Use objectives = 'psnr,params,multi_adds,latency'"),
        ("[space]\ngrowth = 8", "have no 'growth'.*base"),
        ("max_flops = 3", "Use 'max_multi_adds'"),
        ('train = ["a", 1]', "Expected a directory, or a list"),
        ('latency_runtime = "onnx"', "no effect without"),
        ('[space]\ntypes = "shrink"', "It takes letters"),
        ('[space]\nbase = "tiny"\ntypes = ["SG"]\nrecursion = 2', "S, G blocks have no 'recursion'"),
        ("scale = 8", "scale must be"),
        ('preset = "labtop"', "Did you mean 'laptop'"),
        ("elites = 2", "requires the algorithm 'ga'"),
        ("time_limit = 2", "with its unit"),
        ("[space]\nslots = 2\nmin_active = 3", "min_active <= slots"),
    ],
)
def test_invalid_study_is_rejected_with_a_specific_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_study(tmp_path, text)


def test_names_are_normalized(tmp_path):
    study = read_study(
        tmp_path, 'algorithm = "NSGA-II"\n[space]\nbase = "tiny"\ntail = ["Lean, MuxOut"]\nwidth = "8, 16"'
    )
    assert study.space.options["width"] == (8, 16)
    assert (study.algorithm, study.space.options["tail"]) == ("nsga2", ("lean", "muxout"))


def test_training_settings_in_a_file_are_rejected_with_a_custom_evaluator(tmp_path):
    (tmp_path / "study.toml").write_text("scale = 2\nsteps = 77")
    with pytest.raises(InputError, match="'steps' would have no effect"):
        sr_moo.search(tmp_path / "study.toml", out=tmp_path / "run", evaluator=FakeEvaluator())


def test_counts_and_durations_are_parsed():
    texts = ["325K", "1.2M", "73.4G", "325,000", "1_000", 74e9, "1e6"]
    assert list(map(parse_count, texts)) == [325_000, 1_200_000, 73_400_000_000, 325_000, 1000, 74 * 10**9, 10**6]
    assert list(map(parse_duration, ["2h", "1h 30m", "90s", "40ms", "1.5 min"])) == [7200, 5400, 90, 0.04, 90]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-params", "1K"], "The smallest"),
        (["--max-params", "lots"], "'lots' is not a positive integer"),
        (["--train", "nowhere"], "nowhere is not a directory"),
        (["--device", "tpu"], "'tpu' is not a device"),
        (["--algorithm", "ga", "--objectives", "psnr,latency"], "only objective"),
        (["missing.toml"], "Cannot read the study missing.toml"),
    ],
)
def test_invalid_input_exits_with_status_2_before_anything_is_written(cli, tmp_path, arguments, message):
    assert message in cli("search", "--out", tmp_path / "run", *arguments, status=2).stderr
    assert not (tmp_path / "run").exists()
