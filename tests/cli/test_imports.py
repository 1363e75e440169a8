import graphlib

import grimp


def test_no_module_imports_itself_by_way_of_others() -> None:
    """grimp also counts imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("headrace_cli", "headrace", cache_dir=None)
    modules = graph.find_descendants("headrace_cli") | graph.find_descendants("headrace.tables")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    graphlib.TopologicalSorter(imports).prepare()
