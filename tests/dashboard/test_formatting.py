import math

import pytest

from halfcheck.service.dashboard.assets import asset_path
from halfcheck.service.dashboard.formatting import number, percent
from halfcheck.service.dashboard.views.options import without_flags

NUMBERS = {
    0: "0",
    0.00123: "1.2e-3",
    0.01: "0.01",
    0.934: "0.934",
    1.0: "1",
    99.96: "100",
    -196903.2: "-196,903",
    2.147e10: "2.15e10",
    3.4e38: "3.4e38",
    math.inf: "∞",
    -math.inf: "-∞",
    math.nan: "NaN",
    None: "\N{EN DASH}",
}


def test_the_server_and_the_browser_write_numbers_alike(page):
    page.add_script_tag(path=asset_path("format.js"))
    assert [number(value) for value in NUMBERS] == list(NUMBERS.values())
    assert page.evaluate("values => values.map(formatNumber)", list(NUMBERS)) == list(NUMBERS.values())


def test_a_share_is_never_rounded_to_all_or_none():
    assert [percent(share) for share in (0, 1e-6, 0.5, 0.99999, 1)] == ["0%", "0.1%", "50%", "99.9%", "100%"]


@pytest.mark.parametrize(
    ("sentence", "shown"),
    [
        ("Set others with --dim NAME=N.", "Set others with “Dimensions”."),
        ("Use `--keep-fp32 /a/Mul` or (--opset N).", "Use “Keep in fp32: /a/Mul” or (“Opset”)."),
        ("Widen it with `--range INPUT=LOW:HIGH`.", "Widen it with “Input ranges”."),
        ("Add `--predict webgpu`.", "Add “Predict WebGPU”."),
        ("Node a--dim and --unknown stay.", "Node a--dim and --unknown stay."),
    ],
)
def test_a_flag_becomes_the_forms_field(sentence, shown):
    assert without_flags(sentence) == shown
