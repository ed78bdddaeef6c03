"""What travels to a batch node imports nothing but itself, Python 3.9's standard library and pynvml."""

import ast
import sys
import zipfile
from types import SimpleNamespace

from gpuce.targets.batch.bundle import bundle

NEWER_THAN_3_9 = {"tomllib", "annotationlib", "compression"}
# These serve a daemon on the same machine, and a batch shepherd never loads them.
LOCAL = {"gpuce.shepherd.local", "gpuce.shepherd.link"}
# Without it, a node simply has no OpenCL devices.
OPTIONAL = {("gpuce.devices.opencl", "pyopencl")}


def imports(node):
    """Those in functions too, but not those for a type checker."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, None) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.module, f"{node.module}.{alias.name}") for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_a_batch_shepherd_needs_nothing_that_is_not_in_its_bundle(tmp_path):
    with zipfile.ZipFile(bundle(SimpleNamespace(root=tmp_path, instance="host"))) as archive:
        sources = {
            name[:-3].removesuffix("/__init__").replace("/", "."): archive.read(name)
            for name in archive.namelist()
            if name.endswith(".py")
        }
    # Steps, runtimes and vendors are loaded by name, so all of both packages count.
    todo = [name for name in sources.keys() - LOCAL if name.startswith(("gpuce.shepherd", "gpuce.devices"))]
    seen, strangers = {"pynvml", *todo}, set()
    while todo:
        name = todo.pop()
        for module, member in imports(ast.parse(sources[name], feature_version=(3, 9))):
            if module in sources:
                found = ({module, member} & sources.keys()) - seen
                todo += found
                seen |= found
            elif module.partition(".")[0] not in sys.stdlib_module_names - NEWER_THAN_3_9:
                strangers.add((name, module))
    assert strangers == OPTIONAL and "gpuce.system.tree" in seen and not seen & LOCAL
