import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fal_flower.config.identity import digest, run_path
from fal_flower.config.parse import PRESETS, load, split_words, to_toml, validate
from fal_flower.config.schema import KEYS, Config
from fal_flower.support.errors import InputError
from tests.generated import expected_texts


def typed(line):
    return load(*split_words(line.split()))


def test_keys_and_values_as_people_type_them():
    config = typed("dataset=CIFAR-10 rho=8/255 LR=1e-2 smoothing=RSA local_epochs=2 norm=L_inf")
    assert (config.dataset, config.rho, config.lr) == ("cifar10", 8 / 255, 0.01)
    assert (config.smoothing, config.local_epochs, config.norm) == ("rsa", 2, "linf")
    assert typed("train-size=1e3 alpha=AUTO shared-attack=True").train_size == 1000


def test_paths_become_absolute():
    config = typed("dataset=~/a.npz out=runs/b rho=0.1")
    assert config.dataset == str(Path.home().resolve() / "a.npz")
    assert config.out == str(Path.cwd() / "runs" / "b")
    assert load(None, {"dataset": Path("mnist"), "rho": 0.1}).dataset == str(Path.cwd() / "mnist")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, end):
    lines = ["# café", "rho = 8/255  # radius", "smoothing = SSA", "Local_Epochs\xa0= 2", "lr = .5"]
    Path("a.toml").write_bytes(end.join(lines).encode(encoding))
    assert typed("a.toml") == typed("rho=8/255 smoothing=ssa local-epochs=2 lr=0.5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rouns=3", "did you mean rounds?"),
        ("a=2", "called shared-percent"),
        ("skew=2", "called shared-percent"),
        ("m=40", "called clients"),
        ("Q=3", "called noise-samples"),
        ("workers=2", "--workers"),
        ("rho=2", "did you mean 2/255?"),
        ("rho=0,03", "rho=0,03 is not a number"),
        ("rho=1/0", "not a number"),
        ("lr=nan", "not a finite number"),
        ("rounds=2.5", "not a whole number"),
        ("rounds=0", "rounds=0 must be greater than or equal to 1"),
        ("dataset=mnist", "rho is not set"),
        ("norm=l2", "rho is not set"),
        ("clients=40", "above 100/clients = 2.5"),
        ("alpha=1", "below 1"),
        ("objective=trade", "did you mean trades?"),
        ('plugin-options={"depth":3}', "an object for each"),
        ("cifar10-smal", "did you mean cifar10-small?"),
        ("cifar10", "did you mean dataset=cifar10?"),
        ("rounds = 3", "key=value"),
    ],
)
def test_an_error_names_the_cause(line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        typed(line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"local-epochs = 1\nlocal_epochs = 2", "twice"),
        (b"\n", "is empty"),
        (b"[training]\nrounds = 1", "keys are flat"),
        (b"rounds: 1", "line 1"),
        (b"rounds = true", "not a number"),
        (b"# caf\xe9", "not UTF-8"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_explained(content, message):
    Path("a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load("a.toml")


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        st.text(max_size=8) | st.floats() | st.integers(-2, 9) | st.floats(0, 1) | st.booleans(),
        max_size=2,
    )
)
@example({"init": "0"})
@example({"dataset": "0", "rho": 0.1})
def test_any_value_is_refused_clearly_or_survives_a_round_trip(tmp_path_factory, keys):
    try:
        config = load(None, keys)
    except InputError as error:
        message = str(error)
        assert any(word in message for word in [*keys, "rho"])
        return
    path = tmp_path_factory.getbasetemp() / "round-trip.toml"
    path.write_text(to_toml(config), encoding="utf-8")
    assert digest(load(path)) == digest(config)
    assert validate(config.flat()) == config


def test_the_default_folder_depends_on_the_compared_keys_alone():
    assert run_path(Config(), Path()) == Path("runs/digits-44136fa3")
    assert digest(typed("rounds=99 quorum=1 model=small-cnn rho=0.1 out=x")) == digest(Config())
    assert digest(typed("seed=1")) != digest(Config())


@pytest.mark.parametrize(("name", "batch_size"), [("paper-svhn", 128), ("paper-cifar10", 64)])
def test_the_papers_settings(name, batch_size):
    config = load(name)
    assert (config.clients, config.shared_percent, config.width, config.train_size) == (40, 2, 1, 0)
    assert (config.local_epochs, config.batch_size, config.lr) == (3, batch_size, 0.01)
    assert (config.momentum, config.weight_decay, config.attack_steps) == (0.9, 1e-4, 10)


def test_the_published_slack_setting():
    config = load("sfat-cifar10")
    assert (1 + config.alpha) / (1 - config.alpha) == pytest.approx(1.2)
    assert (config.network, config.clients, config.local_epochs) == ("nin", 5, 10)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"demo"}))
def test_a_preset_sets_its_own_radius(name):
    assert load(name).rho in ([0.1, 0.3] if "mnist" in name else [k / 255 for k in (1, 2, 8)])


def test_derived_texts_are_current():
    for path, text in expected_texts():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"
