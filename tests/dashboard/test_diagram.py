import random
from itertools import combinations

import pytest

from halfcheck.service.audit.report.findings import DiagramNode
from halfcheck.service.dashboard.views.diagram import lay_out


@pytest.mark.parametrize("seed", range(30))
def test_boxes_stay_inside_and_apart_and_edges_point_down(seed):
    chance = random.Random(seed)
    names = [f"n{index}" for index in range(chance.randint(1, 9))]
    nodes = [
        DiagramNode(name=name, op_type="Add", inputs=chance.choices([*names[:index], "outside"], k=2))
        for index, name in enumerate(names)
    ]
    diagram = lay_out(nodes)

    boxes = {box.node.name: box for box in diagram.boxes}
    edges = {(source, node.name) for node in nodes for source in node.inputs if source in boxes}
    assert len(diagram.edges) == len(edges)
    assert all(boxes[source].bottom < boxes[reader].top for source, reader in edges)
    assert all(0 <= b.left <= diagram.width - b.width and b.bottom <= diagram.height for b in diagram.boxes)
    assert all(a.row != b.row or abs(a.x - b.x) > a.width for a, b in combinations(diagram.boxes, 2))
