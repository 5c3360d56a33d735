"""Comparisons and trends."""

import math

from playwright.sync_api import expect

from halfcheck.service.dashboard.views.comparison import compare
from tests.dashboard.harness import traces, wait_for_plots
from tests.service.harness import store_done


def test_a_comparison_starts_from_the_previous_audit_of_the_model(page, site, repaired, safe):
    first = site.open_report(page, repaired)
    page.get_by_role("link", name="Compare").click()
    expect(page.get_by_text("There is no earlier audit")).to_be_visible()

    second = store_done(site.backend, safe)
    page.goto(f"{site.url}/compare?after={second}")
    simulated = page.locator("#errors").get_by_role("row", name="Simulated device original, fp16")
    expect(page.locator("#vanished")).to_contain_text("/norm/Pow")
    expect(simulated).to_contain_text("Better")
    expect(page.get_by_text("These audits differ in the samples")).to_be_visible()

    page.select_option("[name=before]", second)
    page.select_option("[name=after]", first)
    page.get_by_role("button", name="Compare these two").click()
    expect(page.locator("#new")).to_contain_text("/norm/Pow")
    expect(simulated).to_contain_text("Worse")


def test_a_report_does_not_differ_from_itself(repaired):
    comparison = compare(repaired, repaired)
    assert comparison.new == comparison.vanished == comparison.caveats == []
    assert {change.direction for change in comparison.runs} <= {"same", None}


def test_a_fault_that_spreads_is_new_only_where_it_spread(repaired):
    finding = repaired.findings[0]
    spread = finding.model_copy(update={"nodes": [*finding.nodes, "another"]})
    comparison = compare(repaired, repaired.model_copy(update={"findings": [spread, *repaired.findings[1:]]}))
    assert [change.nodes for change in comparison.new] == [["another"]]
    assert comparison.vanished == []


def test_a_node_that_left_the_cpu(page, site, audit_lrn):
    ids = [store_done(site.backend, audit_lrn(rewrites=rules)) for rules in (["fuse_norm"], ["lrn_to_pool"])]
    page.goto(f"{site.url}/compare?before={ids[0]}&after={ids[1]}")
    cells = page.locator("#placement").get_by_role("row", name="rewritten, fp16").get_by_role("cell")
    expect(cells.first).to_contain_text("→ 100%")
    expect(cells.last).to_have_text("lrn")


def test_the_trend_plots_each_verdict_and_an_infinite_error(page, site, safe, repaired, unsafe):
    address = f"{site.url}/trend?model={safe.model.name}"
    store_done(site.backend, unsafe.model_copy(update={"error": math.inf}))
    page.goto(address)
    expect(page.get_by_text("A trend needs two audits")).to_be_visible()

    store_done(site.backend, repaired)
    latest = store_done(site.backend, safe)
    page.goto(address)
    wait_for_plots(page)
    heights = {name: trace["y"][0] for name, trace in traces(page, "#trend-plot").items()}
    assert heights["Safe"] < safe.tolerance < heights["Repaired"] < heights["Unsafe"] < math.inf
    expect(page.locator("tbody .badge")).to_have_text(["Safe", "Repaired", "Unsafe"])

    point = page.locator("#trend-plot .point").first
    point.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("Safe")
    point.click(force=True)
    expect(page).to_have_url(f"{site.url}/audits/{latest}")
