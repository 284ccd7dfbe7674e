"""No module of genexp imports itself by way of others, not even for type annotations."""

import graphlib

import grimp
import pytest


def module_graph():
    return grimp.build_graph("genexp", exclude_type_checking_imports=False, cache_dir=None)


def import_cycle(graph):
    """Return the modules of one import cycle, or an empty list if there is none."""
    modules = sorted(graph.modules - {"genexp"})  # genexp/__init__.py exports the public names of every layer.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_the_modules_have_no_import_cycle():
    if cycle := import_cycle(module_graph()):
        pytest.fail(" is imported by ".join(cycle))


def test_an_import_that_closes_a_cycle_is_noticed():
    graph = module_graph()
    graph.add_import(importer="genexp.codecs.chat.sequences", imported="genexp.codecs.causal")
    assert import_cycle(graph)
