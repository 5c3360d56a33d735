import numpy as np
import pytest

from halfcheck.service.audit import CannotRunError
from halfcheck.service.audit.inputs.generate import generate_samples


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def generate(load, run):
    """The feeds of both samples, each of which the model must run on, and the notes."""

    def generate(graph, dims=None, **constants):
        model = load(graph, **constants).model
        samples, notes = generate_samples(model, dims or {}, 0)
        for sample in samples:
            assert sample.source == "generated"
            run(model, sample.feeds)
        return *(sample.feeds for sample in samples), " ".join(notes)

    return generate


NEG = "g (float[N,S] x) => (float[N,S] y) { y = Neg(x) }"


def test_samples_depend_on_the_seed_alone(load):
    model = load(NEG).model
    one, again, other = (
        [s.feeds["x"][0, 0] for s in generate_samples(model, {}, seed)[0]] for seed in (1, 1, 2)
    )
    assert one == again and len({*one, *other}) == 4


def test_dims_set_sizes_and_the_rest_are_stated(generate):
    first, second, notes = generate(NEG, {"N": 5})
    assert (first["x"].shape, second["x"].shape) == ((5, 16), (5, 48))
    assert "S=16 then 48" in notes and "N=5" not in notes


def test_an_unnamed_dimension_can_be_set(generate):
    assert generate("g (float[?,?] x) => (float[?,?] y) { y = Neg(x) }", {"x:1": 7})[0]["x"].shape == (2, 7)


def test_an_unknown_dimension_is_refused_with_the_real_ones(load, refusal):
    message = refusal(generate_samples, load(NEG).model, {"batch": 1}, 0)
    assert "no dimension 'batch'" in message and "'N', 'S'" in message


def test_too_large_an_input_is_refused(load, refusal):
    assert "limit" in refusal(
        generate_samples, load(NEG).model, {"N": 10**6, "S": 10**6}, 0, error=CannotRunError
    )


def test_indices_fit_every_table_that_they_reach(generate):
    graph = """g (int64[B,S] a) => (float[B,S,2] y) {
        c = Cast<to=6>(a) u = Gather(large, c)
        shifted = Add(a, two) v = Gather(small, shifted) y = Add(u, v) }"""
    _, second, notes = generate(graph, large=ones(100, 2), small=ones(7, 2), two=np.int64(2))
    assert set(second["a"].flat) == {0, 1, 2, 3, 4} and "below 5" in notes


@pytest.mark.parametrize(
    ("port", "use", "kept", "padded"),
    [
        ("int64[B,S] attention_mask", "f = Cast<to=1>(attention_mask) y = Mul(x, f)", 1, 0),
        ("int64[B,S] second", "f = Cast<to=1>(second) g = Sub(one, f) y = Mul(x, g)", 1, 0),
        ("float[B,S] mask", "g = Sub(one, mask) y = Add(x, g)", 1, 0),
        ("float[B,S] attnMask", "y = Add(x, attnMask)", 0, -8192),
        ("bool[B,S] key_padding_mask", "y = Where(key_padding_mask, one, x)", False, True),
    ],
)
def test_masks_pad_some_rows_on_the_right(generate, port, use, kept, padded):
    first, _, _ = generate(f"g (float[B,S] x, {port}) => (float[B,S] y) {{ {use} }}", one=1.0)
    assert first[port.split()[1]].tolist() == [[kept] * 16, [kept] * 12 + [padded] * 4]


def test_a_batch_of_one_is_padded_in_one_sample(generate):
    first, second, _ = generate("g (float[1,4] x, float[1,4] mask) => (float[1,4] y) { y = Mul(x, mask) }")
    assert (first["mask"].tolist(), second["mask"].tolist()) == ([[1, 1, 1, 1]], [[1, 1, 1, 0]])


def test_lengths_fit_the_sequence(generate):
    graph = """g (float[B,S] x, int64[B] n) => (float[B,S] y) {
        y = ReverseSequence<batch_axis=0, time_axis=1>(x, n) }"""
    first, second, _ = generate(graph)
    assert (first["n"].tolist(), second["n"].tolist()) == ([16, 12], [48, 36])


def test_a_decoder_gets_a_prompt_and_then_one_step(generate):
    graph = """g (int64[B,S] ids, int64[B,S] position_ids, float[B,T] mask,
        float[B,P,2] past_key, bool[1] use_cache) => (float[B,T,2] y) {
        e = Gather(table, ids) p = Gather(table, position_ids) h = Add(e, p)
        keys = Concat<axis=1>(past_key, h) m = Unsqueeze(mask, last) y = Mul(keys, m) }"""
    prompt, step, _ = generate(graph, table=ones(50, 2), last=np.int64([2]))
    assert [prompt[name].shape for name in ("ids", "past_key", "mask")] == [(2, 16), (2, 0, 2), (2, 16)]
    assert [step[name].shape for name in ("ids", "past_key", "mask")] == [(2, 1), (2, 16, 2), (2, 17)]
    assert (
        prompt["position_ids"][0].tolist() == list(range(16)) and step["position_ids"].tolist() == [[16]] * 2
    )
    assert (prompt["use_cache"].item(), step["use_cache"].item()) == (False, True)


def test_a_dimension_that_a_weight_fixes_gets_that_size(generate):
    graph = "g (float[N,D] x) => (float[N,2] y) { r = Relu(x) y = MatMul(r, w) }"
    assert generate(graph, w=ones(37, 2))[1]["x"].shape == (2, 37)


def test_an_image_size_is_found_that_the_model_runs_on(generate):
    graph = """g (float[N,C,H,W] x) => (float[N,2] y) {
        c = Conv<strides=[8,8]>(x, kernel) f = Flatten(c) y = MatMul(f, w) }"""
    first, second, _ = generate(graph, kernel=ones(1, 4, 8, 8), w=ones(48 * 48, 2))
    assert first["x"].shape[1:] == second["x"].shape[1:] == (4, 384, 384)


def test_a_sequence_stays_within_the_position_table(generate):
    graph = """g (float[B,S] x) => (float[B,S] y) {
        s = Shape<start=1>(x) p = Slice(table, zero, s) y = Add(x, p) }"""
    first, second, _ = generate(graph, table=ones(20), zero=np.int64([0]))
    assert first["x"].shape == second["x"].shape == (2, 16)


def test_a_dimension_that_is_an_expression_is_computed(generate):
    graph = 'g (float[S] a, float["2*S"] b) => (float["2*S"] y) { c = Concat<axis=0>(a, a) y = Add(c, b) }'
    assert generate(graph, {"S": 5})[0]["b"].shape == (10,)


def test_values_suit_their_type_and_use(generate):
    graph = """g (uint8[999] pixels, float[99] p, string[2] text, seq(float[2]) s, float w = {1})
        => (float[99] y) { y = Log(p) }"""
    first, _, _ = generate(graph)
    assert first["pixels"].max() > 250 and first["p"].min() > 0
    assert isinstance(first["s"], list) and "w" not in first
