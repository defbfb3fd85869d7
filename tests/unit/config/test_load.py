"""The loader: files, flags, errors and extensions."""

import json
import os
import sys
import textwrap
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_ext.config.files import shipped_configs
from torchtitan_ext.config.load import as_written, config_from_values, find_config, load_config, with_values
from torchtitan_ext.config.schema import declared_options
from torchtitan_ext.config.translate import accepted_types
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN

CLEAN = """\
[job]
description = "café # not a comment"

[training]
steps = 1000
enable_cpu_offload = true

[optimizer]
lr = 1.0

[compile]
components = ["loss"]

[activation_checkpoint]
selective_ac_option = "3"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        (tmp_path / "run.toml").write_bytes(data)
        return load_config("run.toml", overrides, BUILT_IN)

    return load


@pytest.fixture
def problems(load):
    def problems(content, *overrides):
        with pytest.raises(UserError) as caught:
            load(content, *overrides)
        return str(caught.value)

    return problems


def test_flags_override_the_file_which_overrides_the_defaults(load):
    config = load(CLEAN, "--training.steps", "5", "--training.seq_len=64", "--training.steps", "7")
    assert (config.training.steps, config.training.seq_len, config.optimizer.lr) == (7, 64, 1.0)
    assert config.job.description == "café # not a comment"
    assert config.training.local_batch_size == 8
    assert {"training.seq_len", "optimizer.lr"} <= config.given_keys
    assert "training.local_batch_size" not in config.given_keys


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace('"3"', "3"),
        CLEAN.replace("1.0", "1"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", '"1000"'),
        CLEAN.replace("true", '"True"'),
        CLEAN.replace('["loss"]', '"loss"'),
        CLEAN.replace('["loss"]', '[\n  "loss", # [why]\n]'),
        CLEAN.replace(" = ", "\u00a0=\u00a0"),
        CLEAN.replace("enable_cpu_offload", "enable-cpu-offload"),
        "optimizer = { lr = 1.0 }\n" + CLEAN.replace("[optimizer]\nlr = 1.0", ""),
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--training.enable_cpu_offload", True),
        ("--training.enable-cpu-offload", True),
        ("--training.enable_cpu_offload True", True),
        ("--training.enable_cpu_offload=1", True),
        ("--training.enable_cpu_offload False", False),
        ("--training.enable-cpu-offload=false", False),
        ("--training.no-enable-cpu-offload", False),
        ("--training.no_enable_cpu_offload", False),
    ],
)
def test_every_form_of_a_switch(load, flags, expected):
    opposite = f"training.enable_cpu_offload = {json.dumps(not expected)}"
    assert load(opposite, *flags.split(), "--training.steps", "3")["training.enable_cpu_offload"] is expected


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("compile.components", "loss, model", ["loss", "model"]),
        ("compile.components", '["loss"]', ["loss"]),
        ("compile.components", "[loss,model]", ["loss", "model"]),
        ("compile.components", "", []),
        ("training.epochs", "None", None),
        ("model.tokenizer_path", "none", None),
        ("activation_checkpoint.mode", "none", "none"),
        ("job.description", "none", "none"),
        ("job.description", "a=b, 007", "a=b, 007"),
        ("training.global_batch_size", "-1", -1),
        ("optimizer.name", "adam", "Adam"),
        ("debug.seed", str(2**60 + 1), 2**60 + 1),
        ("parallelism.module_fqns_per_model_part", '[["a", "b"], ["c"]]', [["a", "b"], ["c"]]),
    ],
)
def test_a_flag_is_read_as_its_options_type(load, key, text, expected):
    assert load("training.epochs = 2\nmodel.tokenizer_path = 'x'", f"--{key}", text)[key] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps = true", "training.steps: must be a whole number, not true"),
        ("steps = 1.5", "must be a whole number, not 1.5"),
        ("steps = 0", "must be greater than 0, not 0"),
        ("max_norm = nan", "must be a number"),
        ("max_norm = inf", "must be a number"),
        ("max_norm = false", "must be a number"),
        ("enable_cpu_offload = 2", "must be true or false"),
        ("enable_cpu_offload = True  # on", "write true, not True"),
        ("epochs = None", "remove the line"),
        ("dataset = c4", 'write "c4"'),
        ("dataset = \u201cc4\u201d", "curly quotes"),
        ("max_norm = 0,5", "0,5 is not a number"),
        (r'dataset_path = "C:\Users\me"', "forward slashes"),
        (r'dataset_path = "C:\temp\new"', "forward slashes"),
        ('mixed_precision_param = "bf16"', 'must be "bfloat16" or "float32", not "bf16"'),
        ("seq_len = 16", "is set twice"),
        ("[training]", "appears twice"),
        ("dataset = 'c4\nsteps = 5", "never closed"),
        ("steps: 5", "not valid TOML"),
        ("step = 5", "did you mean training.steps?"),
        ("lr = 0.1", "did you mean optimizer.lr?"),
        ("learning_rate = 0.1", "did you mean optimizer.lr?"),
        ("cpu_offload = true", "did you mean training.enable_cpu_offload?"),
        ("global_batch_size = 0", "must be positive"),
    ],
)
def test_a_mistake_is_named_with_its_line(problems, line, message):
    error = problems(f"[training]\nseq_len = 8\n{line}\n")
    assert error.startswith("run.toml:3: ")
    assert message in error


def test_all_problems_come_at_once_in_order(problems):
    text = '''\
        [job]
        description = """
        [training]
        steps = 0
        """
        [training]
        global_batch_size = 0
        compile = False
        batch_size = -1
        stepz = 2
        [parallelism]
        expert_parallel_degree = 2
    '''
    lines = problems(text, "--optimizer.lr", "fast", "--training.seq_len").splitlines()
    assert [line.strip().split(": ")[0] for line in lines[1:8]] == [
        *(f"run.toml:{number}" for number in (7, 8, 9, 10, 12)),
        "--optimizer.lr",
        "--training.seq_len",
    ]
    assert "training.batch_size" in lines[3]
    assert "needs a value" in lines[7]


def test_a_bad_value_causes_no_second_complaint(problems):
    assert "\n" not in problems("[training]\ndataset = 'text'\ndataset_path = [1]")


def test_a_flag_gets_past_a_bad_value_in_the_file(load):
    assert load("training.batch_size = 'many'", "--training.local_batch_size", "2").training.local_batch_size == 2


def test_an_empty_file_gets_a_notice(load):
    assert "run.toml has no settings" in load("").notices[0].message


def test_a_flag_that_is_not_utf8_is_refused(problems):
    assert "not valid UTF-8" in problems("", "--job.description", os.fsdecode(b"caf\xe9"))


def test_a_stray_word_is_refused(problems):
    assert "'loss' follows no flag" in problems("", "--compile.components", "model", "loss")


def test_the_items_of_a_json_list_are_kept_as_they_are(load):
    prompts = ["What's this, then?", ' a "quote" ']
    assert load("", "--validation.sample_prompts", json.dumps(prompts)).validation.sample_prompts == prompts


def test_a_forks_keys_are_passed_over_only_on_request(load, problems):
    text = "[training]\nz_loss = 0.1\nsteps = 3\n[fork]\na = 1\nb.c = 2\n"
    assert problems(text).endswith("--job.ignore_keys training.z_loss,fork.a,fork.b.c")
    assert "fork.a: unknown key" in problems(text, "--job.ignore_keys", "training.z_loss,for")
    config = load(text, "--job.ignore_keys", "training,fork")
    assert config.training.steps == 3
    assert [notice.message for notice in config.notices] == ["passed over training.z_loss, fork.a, fork.b.c"]


def test_job_config_file_takes_the_place_of_the_source(load, tmp_path):
    (tmp_path / "other.toml").write_text("training.seq_len = 32")
    config = load(CLEAN, "--job.config-file", "other.toml")
    assert (config.source.name, config.training.seq_len, config.optimizer.lr) == ("other.toml", 32, 8e-4)


def test_configs_are_found_by_path_first_and_then_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = shipped_configs()["debug_model.toml"]
    assert find_config("debug_model") == find_config("./train_configs/debug_model.toml") == shipped
    (tmp_path / "debug_model.toml").touch()
    assert find_config("debug_model.toml").resolve() == tmp_path / "debug_model.toml"
    for source in ("elsewhere/debug_model.toml", tmp_path, "", "x" * 5000, "~nobody_at_all/a.toml"):
        with pytest.raises(UserError, match=r"or a shipped one: .*debug_model\.toml"):
            find_config(source)


@pytest.mark.parametrize("name", [None, *shipped_configs()])
def test_the_effective_settings_load_again(load, name):
    flat = load_config(name, ["--training.epochs", "2"], BUILT_IN).flat()
    assert config_from_values(flat, BUILT_IN).flat() == flat
    assert load(json.dumps(flat)).flat() == flat


def test_with_values_is_the_same_as_further_overrides(load):
    text = "[training]\nbatch_size = 4\ngc_debug = true"
    changed = with_values(load(text), {"training.local_batch_size": 1, "activation_checkpoint.mode": "full"})
    assert changed == load(text, "--training.local_batch_size", "1", "--activation_checkpoint.mode", "full")
    with pytest.raises(UserError, match=r"training\.global_batch_size: must be positive"):
        with_values(changed, {"training.global_batch_size": 0})


def test_a_value_can_be_written_back_in_the_files_own_spelling(load):
    text = "[training]\nbatch_size = 4\nenable_loss_parallel = true\n[optimizer]\nfused = true"
    config = load(text, "--training.local_batch_size", "2")
    assert config.in_file["training.local_batch_size"].line == 2
    assert as_written(config, "training.local_batch_size", 1) == ("training.batch_size", 1)
    assert as_written(config, "parallelism.disable_loss_parallel", True) == ("training.enable_loss_parallel", False)
    assert as_written(config, "optimizer.implementation", "for-loop") == ("optimizer.implementation", "for-loop")
    assert as_written(config, "training.steps", 5) == ("training.steps", 5)


@pytest.fixture
def outside_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    source = """\
        from torchtitan_ext.extension import Extension, Refusal, option

        class Noise(Extension):
            enable: bool = option("noise.enable", True)
            scale: float = option("noise.scale", 0.1, gt=0)

            def review(self, config):
                if self.scale > config.optimizer.lr * 1000:
                    yield Refusal("noise.scale", "drowns the update")

        class Clash(Extension):
            steps: int = option("training.steps", 1)

        class Keyless(Extension):
            steps: int = 1
    """
    (tmp_path / "outside.py").write_text(textwrap.dedent(source))
    (tmp_path / "outside_broken.py").write_text("import missing_dependency")
    yield
    sys.modules.pop("outside", None)


def test_an_outside_extension_has_options_and_a_review(load, problems, outside_module):
    text = "job.extensions = 'outside:Noise'\nnoise.scale = 0.5"
    config = load(text, "--noise.no-enable")
    assert (config["noise.scale"], config["noise.enable"]) == (0.5, False)
    assert len(with_values(config, {"noise.scale": 0.2}).extensions) == len(BUILT_IN) + 1
    assert problems(text, "--optimizer.lr", "1e-5") == "run.toml:2: noise.scale: drowns the update"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outside", 'of the form "module:Class"'),
        ("absent.sub:Noise", "there is no module absent.sub"),
        ("outside_broken:Noise", "No module named 'missing_dependency'"),
        ("outside:option", "no subclass"),
        ("outside:Clash", "declares training.steps, which"),
        ("outside:Keyless", "needs a dotted key"),
    ],
)
def test_an_extension_that_cannot_load_is_the_only_complaint(problems, outside_module, name, message):
    error = problems(f"job.extensions = ['{name}']\nnoise.scale = 0.5")
    assert error.startswith("run.toml:1: job.extensions: ")
    assert message in error
    assert "noise.scale" not in error


# Generated names must not be imported or opened.
KEYS = st.sampled_from(
    sorted(accepted_types(declared_options(BUILT_IN)).keys() - {"job.extensions", "job.config_file"})
)
SCALARS = st.one_of(st.booleans(), st.integers(-2, 9), st.integers(), st.floats(), st.text(max_size=8), st.none())
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=4)
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@QUICK
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_values_give_a_config_that_loads_again_or_a_clear_error(values):
    try:
        flat = config_from_values(values, BUILT_IN).flat()
    except UserError:
        return
    assert config_from_values(json.loads(json.dumps(flat, allow_nan=False)), BUILT_IN).flat() == flat


@QUICK
@given(st.lists(KEYS.map("--{}".format) | VALUES.map(str) | st.text(st.characters(), max_size=4), max_size=4))
def test_any_flags_give_a_config_or_a_clear_error(words):
    with suppress(UserError):
        json.dumps(load_config(None, words, BUILT_IN).flat(), allow_nan=False)


@QUICK
@given(
    st.binary(max_size=40)
    | st.lists(
        st.builds(
            "{} = {}".format, KEYS, VALUES.map(json.dumps) | st.sampled_from(["1979-05-27", "{a = 1}", "[", "'''"])
        )
        | st.sampled_from(["[training]", "[[training]]", "[a.'b.c']", "]", "'''", "{", "}", "steps = 1"])
        | st.text(max_size=6),
        max_size=4,
    ).map(lambda lines: "\n".join(lines).encode())
)
def test_any_file_gives_a_config_or_a_clear_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "generated.toml"
    path.write_bytes(content)
    with suppress(UserError):
        json.dumps(load_config(path, (), BUILT_IN).flat(), allow_nan=False)


@pytest.mark.parametrize(
    ("words", "prompts"),
    [
        (["Hello, how are you?"], ["Hello, how are you?"]),
        (["[INST] a, b [/INST]"], ["[INST] a, b [/INST]"]),
        (["[1, 2, 3]"], ["[1, 2, 3]"]),
        (['["One, two", {"prompt": "Three"}]'], ["One, two", {"prompt": "Three"}]),
    ],
)
def test_free_text_is_never_split(words, prompts):
    assert load_config({}, ["--validation.sample_prompts", *words], BUILT_IN).validation.sample_prompts == prompts
