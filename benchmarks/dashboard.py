"""How soon Chromium makes a large report usable, against the target of 2 seconds.

python -m benchmarks.dashboard REPORT.json
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Browser

from halfcheck.service.audit import AuditOptions, Report, audit
from halfcheck.service.dashboard import render_html
from halfcheck.service.example import write_example
from tests.dashboard import chromium
from tests.dashboard.harness import serving
from tests.service.harness import store_done

TARGET_S = 2

# Runs before the page's own scripts. Times are milliseconds since the navigation began.
_STOPWATCH = """
window.timings = new Promise((done) => {
  const times = {};
  const afterNextPaint = () => new Promise((go) => requestAnimationFrame(() => setTimeout(go)));
  const milestones = { table: "#node-table tbody tr", plots: "body[data-plots]" };
  new MutationObserver(async () => {
    for (const [name, selector] of Object.entries(milestones)) {
      if (name in times || !document.querySelector(selector)) continue;
      times[name] = null;
      await afterNextPaint();
      times[name] = performance.now();
      if (name !== "plots") continue;
      const box = Object.assign(document.getElementById("node-search"), { value: "mul" });
      box.dispatchEvent(new Event("input"));
      await afterNextPaint();
      const search = performance.now() - times.plots;
      const verdict = performance.getEntriesByName("first-contentful-paint")[0].startTime;
      done({ verdict, ...times, search });
    }
  }).observe(document, { subtree: true, childList: true, attributeFilter: ["data-plots"] });
});
"""
_COLUMNS = ("verdict", "table", "plots", "search")


def open_once(browser: Browser, url: str) -> dict[str, float]:
    """In a new profile, so that nothing is cached."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.add_init_script(_STOPWATCH)
        page.goto(url, wait_until="domcontentloaded", timeout=0)
        return {name: milliseconds / 1000 for name, milliseconds in page.evaluate("timings").items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="written by `halfcheck audit --json`")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    large = Report.model_validate_json(arguments.report.read_bytes())

    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as site, chromium.launched() as browser:
        model, inputs = write_example(name)
        small = audit(model, AuditOptions(inputs=[inputs], devices=["none"]))
        saved = Path(name, "report.html")
        saved.write_text(render_html(large), encoding="utf-8")
        served = f"{site.url}/audits/"
        urls = {
            f"{small.model.node_count:,} nodes, served": served + store_done(site.backend, small),
            f"{large.model.node_count:,} nodes, served": served + store_done(site.backend, large),
            f"{large.model.node_count:,} nodes, saved": saved.as_uri(),
        }
        rounds = [[open_once(browser, url) for url in urls.values()] for _ in range(arguments.repeats)]
        print(f"Chromium {browser.version}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        print(f"The saved file has {saved.stat().st_size / 1e6:.1f} MB. Medians in seconds:")

    medians = [
        {c: statistics.median(run[c] for run in runs) for c in _COLUMNS} for runs in zip(*rounds, strict=True)
    ]
    print(f"{'':22}" + "".join(f"{c:>9}" for c in _COLUMNS) + "  plots/small  plots/target")
    for title, median in zip(urls, medians, strict=True):
        seconds = "".join(f"{median[column]:9.2f}" for column in _COLUMNS)
        plots = median["plots"]
        print(f"{title:22}{seconds}{plots / medians[0]['plots']:13.2f}{plots / TARGET_S:14.2f}")


if __name__ == "__main__":
    main()
