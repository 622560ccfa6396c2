"""The public names document themselves, their examples run, and derived randomness never moves."""

import dataclasses
import doctest
import inspect
import itertools
import re
import sys

import numpy as np
import pytest
from absl import flags

import fedtrain
from fedtrain.assembly.config import OPTIONS
from fedtrain.cli import binaries
from tests import reference
from tests.algorithms import problem
from tests.support import REPO, documented_rng

PUBLIC = {name: getattr(fedtrain, name) for name in fedtrain.__all__ if name != "STOP"}
for module in [value for value in PUBLIC.values() if inspect.ismodule(value)]:
    PUBLIC |= {name: value for name in module.__all__ if callable(value := getattr(module, name))}
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]
IN_THE_REFERENCE = dict(reference.entries(itertools.chain(*reference.CHAPTERS.values())))


@pytest.mark.parametrize("title", IN_THE_REFERENCE)
def test_a_public_name_documents_itself_and_each_argument_attribute_and_method(title):
    assert not reference.undocumented(IN_THE_REFERENCE[title])


@dataclasses.dataclass
class Generated:
    size: int


class Inherited(fedtrain.UsageError):
    pass


class Partial(fedtrain.FedAvg):
    """It has `told`."""

    told: int
    untold: int

    def initialize(self, weights):
        return None

    def server_update(self, state, aggregate):
        """Returns `state`."""


@pytest.mark.parametrize(
    ("value", "missing"),
    [
        (Generated, ["Generated"]),
        (Inherited, ["Inherited"]),
        (Partial, ["untold", "initialize: initialize", "server_update: aggregate"]),
    ],
)
def test_a_generated_inherited_or_partial_docstring_does_not_pass(value, missing):
    assert inspect.getdoc(value)
    assert reference.undocumented(value) == missing


def test_the_reference_has_every_public_name_as_its_docstring_stands():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.renewed(page), reference.__doc__
    assert {*PUBLIC.values()} <= {*IN_THE_REFERENCE.values()}
    assert "`fedtrain.STOP`" in page.partition(reference.MARK)[0]  # It can have no docstring.


def test_every_public_function_has_an_example():
    assert set(FUNCTIONS) <= set(WITH_EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_gives_what_it_shows(name, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flags, "FLAGS", flags.FlagValues())
    monkeypatch.setattr(binaries, "_defaults", {})
    given = {"fedtrain": fedtrain, "np": np, "compiled_model": problem.network}
    given["clients"] = problem.population()[:3]
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, given, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_functions_that_take_flags_show_them():
    def shown(function):
        return inspect.signature(function).parameters

    for function in (fedtrain.train, fedtrain.define_flags, fedtrain.train_from_flags):
        assert OPTIONS.keys() <= shown(function).keys()
    assert shown(fedtrain.create_process)["client_batch_size"].default == 20
    assert shown(fedtrain.run)["keep_checkpoints"].default == 5
    assert "label_column" in shown(fedtrain.federated_data)


@pytest.mark.parametrize(
    ("key", "seed"),
    [
        ((0,), 7686460593442533207),
        ((0, 0, "", "initial weights"), 1030717705128606089),
        ((0, 1, "0", "shuffle"), 6722641053415370461),
        ((3, 5, "", "cohort"), 7795892880972330028),
        ((7, 2, "Köln", "dropout"), 5592461700347010349),
        ((2**40, 10**6, 17, "aggregators"), 4880610517606945700),
    ],
)
def test_derived_seeds_are_those_of_the_first_release(key, seed):
    assert fedtrain.derive_seed(*key) == seed


def test_cohorts_and_shuffles_are_those_of_the_first_release():
    assert fedtrain.sample_cohort(range(100), 5, 3, 2) == [30, 49, 60, 68, 74]
    for make_rng in (fedtrain.derive_rng, documented_rng):
        assert make_rng(0, 1, "0", "shuffle").permutation(8).tolist() == [7, 2, 1, 5, 3, 6, 0, 4]


def test_the_package_declares_what_it_imports_and_nothing_else():
    def names(text):
        return {name.lower().replace("-", "_") for name in re.findall(r"([\w-]+)>=.*", text)}

    sources = "".join(path.read_text(encoding="utf-8") for path in REPO.glob("fedtrain/**/*.py"))
    imported = {
        name.lower()
        for name in re.findall(r"^ *(?:import|from) (\w+)\S*(?: import | as |$)", sources, re.M)
    }
    imported -= {*sys.stdlib_module_names, "fedtrain"}
    packages = {"absl": "absl_py", "google": "protobuf", "pil": "pillow"}
    extras_and_tffs = {"jax", "ray", "tensorflow_federated", "attrs", "psutil", "tree"}
    extras_and_tffs |= {"mlflow", "wandb"}
    setup = (REPO / "setup.py").read_text()
    required = setup[setup.index("install_requires=") : setup.index("extras_require=")]
    assert {packages.get(name, name) for name in imported - extras_and_tffs} == names(required)

    without_tensorflow = set(
        re.findall(r"^\w.*", (REPO / "requirements/jax.txt").read_text(), re.M)
    )
    differences = without_tensorflow ^ set(re.findall(r'"(.*)"', required))
    assert names("\n".join(differences)) == {"jax", "tensorflow"}
