"""How an audit's time and memory grow with nodes, activations, samples and weights. Linux only.

    python -m benchmarks.scaling [start-up] [nodes] [more-nodes] [activations] [samples] [weights]

The models are stacks of residual blocks whose norms overflow, so each audit finds a fault and mends it.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import HALFCHECK, Cost, audit_command, measure

_BLOCK = """
    [square{i}] p{i} = Mul(h{i}, h{i})
    [mean{i}] m{i} = ReduceMean<axes = [-1]>(p{i})
    [guard{i}] e{i} = Add(m{i}, eps)
    [root{i}] r{i} = Sqrt(e{i})
    [norm{i}] n{i} = Div(h{i}, r{i})
    [project{i}] d{i} = MatMul(n{i}, w{i})
    [add{i}] h{next} = Add(h{i}, d{i})
"""
_NODES_PER_BLOCK = 7


def _write_stack(folder: Path, blocks: int, width: int, rows: int, samples: int) -> None:
    import numpy as np
    import onnx
    import onnx_ir as ir

    from halfcheck.service.audit.models.save import save_model

    body = "".join(_BLOCK.format(i=i, next=i + 1) for i in range(blocks))
    header = '<ir_version: 10, opset_import: ["": 17]>'
    graph = f"stack (float[N, {width}] h0) => (float[N, {width}] h{blocks}) {{ {body} }}"
    proto, generator = onnx.parser.parse_model(header + graph), np.random.default_rng(0)
    names = ["eps", *(f"w{i}" for i in range(blocks))]
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(1e-6, np.float32), n) for n in names)
    model = ir.from_proto(proto)
    for name in names[1:]:
        weight = model.graph.initializers[name]
        weight.const_value = ir.tensor(generator.standard_normal((width, width), np.float32) / width**0.5)
        weight.shape = ir.Shape([width, width])
    save_model(model, folder / "model.onnx")
    for sample in range(samples):
        values = generator.standard_normal((rows, width), np.float32)
        values[:, 0] = 400
        np.savez(folder / f"sample{sample}.npz", h0=values)


def audit_stack(nodes: int, width: int, rows: int, samples: int = 1, repeats: int = 1) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In a process of its own: a child starts out with its parent's peak memory.
        arguments = (folder, nodes // _NODES_PER_BLOCK, width, rows, samples)
        writer = multiprocessing.Process(target=_write_stack, args=arguments)
        writer.start()
        writer.join()
        command = audit_command(folder / "model.onnx", sorted(folder.glob("*.npz")), folder / "fixed.onnx")
        return measure(command, repeats)


def _growth(label: str, small: Cost, large: Cost) -> None:
    costs = " to ".join(f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB" for cost in (small, large))
    ratios = (
        f"{large.seconds / small.seconds:.1f}x the time, {large.megabytes / small.megabytes:.1f}x the memory"
    )
    print(f"{label}: {costs}: {ratios}", flush=True)


def start_up() -> None:
    print(f"--help: {measure([HALFCHECK, '--help'], repeats=5).seconds:.2f} s")
    imports = measure([sys.executable, "-c", "import onnx, onnxruntime"], repeats=5)
    _growth("importing onnx and onnxruntime, to a 7-node audit", imports, audit_stack(7, 64, 4, repeats=5))


def weights() -> None:
    blocks, width = 120, 4096
    cost, size = audit_stack(blocks * _NODES_PER_BLOCK, width, 4), blocks * width**2 * 4 / 2**20
    share = cost.private_megabytes / size
    print(f"{size:,.0f} MB of weights: {cost.seconds:.0f} s, {share:.2f}x their size in private memory")


PARTS = {
    "start-up": start_up,
    "nodes": lambda: _growth("700 to 7,000 nodes", audit_stack(700, 32, 4), audit_stack(7_000, 32, 4)),
    "more-nodes": lambda: _growth(
        "7,000 to 70,000 nodes", audit_stack(7_000, 32, 4), audit_stack(70_000, 32, 4)
    ),
    "activations": lambda: _growth(
        "10x the activations", audit_stack(42, 256, 4_000), audit_stack(42, 256, 40_000)
    ),
    "samples": lambda: _growth(
        "2 to 20 samples", audit_stack(700, 256, 256, 2), audit_stack(700, 256, 256, 20)
    ),
    "weights": weights,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
