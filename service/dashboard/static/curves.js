// The report's curves of output error: against cost, against regions restored, and by step.
"use strict";

(() => {
  // `lines` have a graph and `points` of x and error. The axis spans only the decades that they reach.
  function drawCurves(id, lines, xaxis, describe) {
    const errors = lines.flatMap(({ points }) => points.map(([, error]) => Number(error)));
    const decades = [report.tolerance, ...errors].filter((error) => error > 0 && error < Infinity).map(Math.log10);
    const isBounded = errors.every((error) => error < Infinity);
    const low = Math.max(Math.ceil(Math.min(...decades)) - 1, Math.floor(Math.log10(report.tolerance)) - 4);
    const scale = logScale(low, Math.floor(Math.max(...decades)) + (isBounded ? 1 : 2), { top: isBounded ? "≥" : "∞" });
    const trace = ({ name, graph, points, dash, shape, marker }) => ({
      name,
      x: points.map(([x]) => x),
      y: points.map(([, error]) => scale.place(Number(error))),
      hovertext: points.map(([x, error]) => `${name}<br>error ${formatNumber(Number(error))} ${describe(x)}`),
      hoverinfo: "text",
      mode: marker ? "markers" : points.length > 40 ? "lines" : "lines+markers",
      line: { color: colour(graph), width: 1.5, dash, shape },
      marker: marker ?? { size: 7, symbol: graph === "original" ? "square" : "circle" },
      showlegend: lines.length > 1,
    });
    const isCount = lines.every(({ points }) => points.every(([x]) => Number.isInteger(x) && x < 10));
    return drawPlot(byId(id), lines.map(trace), {
      xaxis: { dtick: isCount ? 1 : undefined, ...xaxis },
      yaxis: scale.axis,
      limits: [limitLine("y", report.tolerance, `tolerance: ${formatNumber(report.tolerance)}`, { x: 0, xanchor: "left", yanchor: "top" })],
    });
  }

  function drawTradeoffs() {
    const front = { name: "Repairs", graph: "rewritten", points: report.tradeoffs, shape: "hv" };
    const xaxis = { title: axisTitle("Estimated time against fp32"), ticksuffix: "×" };
    return drawCurves("tradeoff-plot", [front], xaxis, (cost) => `at ${cost.toFixed(2)}× the time of fp32`);
  }

  function drawRestored() {
    const curve = { name: "Restored", graph: "rewritten", points: report.restored };
    return drawCurves("restore-plot", [curve], { title: axisTitle("Regions restored") }, (count) => `with ${count} restored`);
  }

  function drawSteps() {
    const lines = report.steps.map((run) => ({ ...run, dash: run.simulated ? "solid" : "dot" }));
    // A long run has a point for every few steps, so the mark takes the height of the next one.
    const partings = report.steps.filter(({ parts_at, points }) => parts_at && points.length).map(({ parts_at, points }) => [parts_at, (points.find(([step]) => step >= parts_at) ?? points.at(-1))[1]]);
    if (partings.length) lines.push({ name: "Picks another token", graph: "bad", points: partings, marker: { color: colour("bad"), symbol: "x", size: 11 } });
    return drawCurves("steps-plot", lines, { title: axisTitle("Step") }, (step) => `at step ${formatNumber(step)}`);
  }

  for (const [id, draw] of Object.entries({ "tradeoff-plot": drawTradeoffs, "restore-plot": drawRestored, "steps-plot": drawSteps })) {
    if (byId(id)) keepDrawn(draw);
  }
})();
