// One model's error over time.
"use strict";

(() => {
  // Plotly ignores time zones, so it gets the reader's own clock time.
  const local = (time) => new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, -1);
  const points = JSON.parse(byId("trend-data").textContent).map((point) => ({
    ...point,
    error: Number(point.error),
    x: local(new Date(point.time)),
  }));
  const VERDICTS = {
    safe: { name: "Safe", tone: "good", symbol: "circle" },
    repaired: { name: "Repaired", tone: "accent", symbol: "diamond" },
    unsafe: { name: "Unsafe", tone: "bad", symbol: "x" },
  };
  const { tolerance } = points.at(-1);
  const scale = errorScale(points.map((point) => point.error), tolerance);
  const series = (some) => ({ x: some.map((point) => point.x), y: some.map((point) => scale.place(point.error)) });

  keepDrawn(() => {
    const markers = Object.entries(VERDICTS).map(([verdict, { name, tone, symbol }]) => {
      const some = points.filter((point) => point.verdict === verdict);
      return {
        ...series(some),
        name,
        mode: "markers",
        marker: { color: colour(tone), symbol, size: 11 },
        customdata: some.map((point) => point.id),
        hovertext: some.map((point) => `${name}, error ${formatNumber(point.error)}<br>${new Date(point.time).toLocaleString()}`),
        hoverinfo: "text",
      };
    });
    const line = { ...series(points), mode: "lines", line: { color: colour("original-soft") }, showlegend: false, hoverinfo: "skip" };
    return drawPlot(byId("trend-plot"), [line, ...markers], {
      xaxis: { type: "date" },
      yaxis: scale.axis,
      limits: [limitLine("y", tolerance, `latest tolerance: ${formatNumber(tolerance)}`, ABOVE_LINE)],
      onPick: (id) => location.assign(`/audits/${id}`),
    });
  });
})();
