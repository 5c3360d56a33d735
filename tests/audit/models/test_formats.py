import pytest

from tests.candidates import WIDTH, Bench, convnet, in_4_bits, in_fp16, mlp, normal

X = normal(8, WIDTH)
KINDS = {
    "fp32": (lambda bench: mlp(), [("fp32", 4)]),
    "fp16": (lambda bench: in_fp16(mlp()), [("fp16", 4)]),
    "fp16 and fp32": (lambda bench: in_fp16(mlp(), node_block_list=["fc0"]), [("fp16", 3), ("fp32", 1)]),
    "int8 (dynamic) and fp32": (
        lambda bench: bench.dynamic(mlp(), nodes_to_exclude=["fc1"]),
        [("int8", 3), ("fp32", 1)],
    ),
    "int8 (QDQ) and fp32": (lambda bench: bench.static(mlp(), X), [("int8", 4), ("fp32", 0)]),
    "int8 (QOperator) and fp32": (
        lambda bench: bench.static(convnet(), normal(2, 4, 8, 8), "QOperator"),
        [("int8", 3), ("fp32", 0)],
    ),
    "int4 (weights only) and fp32": (lambda bench: in_4_bits(mlp()), [("int4", 4), ("fp32", 0)]),
}


@pytest.mark.parametrize("phrase", KINDS)
def test_a_file_is_described_by_what_it_holds(load, tmp_path, phrase):
    make, matmuls = KINDS[phrase]
    info = load(make(Bench(tmp_path))).info
    assert info.stored_as == phrase
    assert [(each.name, each.matmul_count) for each in info.formats] == matmuls
    assert info.quantised == ("int" in phrase)
    assert info.stored_precision == ("fp32" if phrase == "fp32" else "mixed")


def test_packed_weights_count_by_their_bytes(load):
    assert load(in_4_bits(mlp())).info.formats[0].weight_bytes == pytest.approx(
        4 * WIDTH * WIDTH / 2, rel=0.05
    )
