import doctest
import inspect
import re

import pytest

from hostfactor import FactorClassifier, FactorModel, FactorOrdinal, FactorRegressor, FactorSurvival, annotate, load

ESTIMATOR_CLASSES = [FactorModel, FactorClassifier, FactorRegressor, FactorOrdinal, FactorSurvival]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_docstring_lists_all_parameters_and_attributes_and_its_example_runs(estimator_class):
    docstring = estimator_class.__doc__
    namespace = {}
    exec(doctest.script_from_examples(docstring), namespace)
    model = namespace["model"]
    assert set(re.findall(r"^(\w+) : .+, default=", docstring, re.MULTILINE)) == set(model.get_params())
    attributes = {name for name in vars(model) if name.endswith("_")}
    assert set(re.findall(r"^(\w+_) : ", docstring, re.MULTILINE)) == attributes


def list_public_functions():
    functions = {annotate, load}
    for estimator_class in ESTIMATOR_CLASSES:
        for name, function in inspect.getmembers(estimator_class, inspect.isfunction):
            if not name.startswith("_") and function.__module__.startswith("hostfactor."):
                functions.add(inspect.unwrap(function))
    return sorted(functions, key=lambda function: function.__qualname__)


@pytest.mark.parametrize("function", list_public_functions(), ids=lambda function: function.__qualname__)
def test_docstring_of_a_public_function_lists_all_parameters(function):
    docstring = inspect.getdoc(function)
    parameter_section = docstring.partition("Parameters\n")[2].partition("Returns\n")[0]
    entries = [line.partition(" : ")[0] for line in parameter_section.splitlines() if not line.startswith(" ")]
    assert set(re.findall(r"\w+", " ".join(entries))) == set(inspect.signature(function).parameters) - {"self"}
