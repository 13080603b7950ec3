"""`python -m tests.backends.cuda.compiling sm_86` compiles kernels for that chip, and prints a line of JSON about each.

Compiling all that the released models use would take hours, so it takes a few that have every trait between them.
"""

import json
import re
import sys
from dataclasses import replace

from gemlet.backends.cuda.formats import FORMATS
from gemlet.planning.released import released
from tests.backends.cuda.planning import CHIPS, decoding, reading, unfilled

TYPES = [*FORMATS, "F32", "F16", "BF16"]

# Their weights take the most shared memory, so these are tried with every size of tile.
_WIDEST = ("Q8_0", "BF16")


def _shallow(alias: str):
    """The first layer of each kind."""
    spec = released(alias)[0]
    firsts = {layer.window: layer for layer in reversed(spec.layers)}.values()
    return replace(spec, layers=tuple(replace(layer, kv_source=index) for index, layer in enumerate(firsts)))


def _models(chip):
    for kind in TYPES:
        yield unfilled(_shallow("gemma-3-4b"), kind, chip)
    for kv_type in ("f16", "q8"):
        yield unfilled(_shallow("gemma-4-26b-a4b"), "Q4_0", chip, kv_type=kv_type)
    yield unfilled(_shallow("gemma-4-e2b"), "F32", chip)
    yield unfilled(_shallow("gemma-3n-e2b"), "Q8_0", chip)
    yield unfilled(_shallow("gemma-2-2b"), "BF16", chip)


def _traits(launch, types: list[str]) -> set[str]:
    """`types` are those of the matrices that it reads."""
    name, body = launch.kernel.name, launch.kernel.body
    calls = re.findall(r"\b(?:attention|blocks|instructions|products|ranking|rows)\.\w+(?=\()", body)
    sizes = re.findall(r"tl\.arange\(0, (\d+)\)", body)[: 1 if name == "attend" else 2]
    tile = f"{' by '.join(sizes)}, {launch.kernel.warps} warps, {launch.kernel.stages} stages"
    traits = {name, *calls}
    if "products.times_rows" in calls:
        traits |= {f"{kind} times rows" for kind in types} | {f"{name} times rows"}
        if name == "product_stage":
            traits |= {f"{kind} in tiles of {tile}" for kind in types if kind in _WIDEST}
    elif any(call.endswith("times_vector") for call in calls):
        traits |= {f"{kind} times a vector" for kind in types} | {f"{name} times a vector"}
    elif name == "attend":
        dim, stored = re.search(r"attention\.attend\(.* (\d+), \d+, \d+, tl\.(\w+),", body).groups()
        traits |= {f"heads of {dim}", f"keys in {stored}"}
        if stored == "float16":
            traits.add(f"heads of {dim} in tiles of {tile}")
        elif dim == "512":
            traits.add(f"the widest heads in {stored}")
        if "rows.store_heads" in calls:
            traits.add("attention that writes its own keys")
    return traits


def candidates(chip) -> dict:
    """Kernel -> its traits."""
    found = {}
    for backend in _models(chip):
        spec, matrices = backend.spec, backend.weights.matrices.values()
        # A narrow matrix is read in one round, which takes far less shared memory.
        type_at = {matrix.address: matrix.type for matrix in matrices if matrix.columns > 512}
        prompts = [reading(spec, rows) for rows in (8, 64, 256, backend.step_rows)]
        for shape in (decoding(spec), *prompts):
            (segment,) = backend.decoder.planner.plan(shape).segments
            for launch in segment.launches:
                types = [type_at[x] for x in launch.arguments if x in type_at]
                found.setdefault(launch.kernel, _traits(launch, types))
    return found


def covering(found: dict) -> list:
    """The longer a kernel's source and the more warps its tile needs, the longer it takes to compile."""
    left, chosen = set().union(*found.values()), []
    while left:
        chosen.append(max(found, key=lambda each: len(found[each] & left) / (len(each.body) * max(each.warps, 4))))
        left -= found[chosen[-1]]
    return chosen


if __name__ == "__main__":
    chip = CHIPS[sys.argv[1]]
    found = candidates(chip)
    for kernel in covering(found):
        compiled = kernel.compile(chip)
        assert compiled.asm["cubin"]
        print(json.dumps({"traits": sorted(found[kernel]), "shared": compiled.metadata.shared}), flush=True)
