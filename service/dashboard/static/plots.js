// What every plot shares: the page's colours, a log scale with ends, and text that Plotly cannot read as markup.
"use strict";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags, links and entities in any text that it shows.
const plainText = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

// A log axis from 10^low to 10^high. `place` pins what lies beyond it, such as 0 or infinity, to its ends.
function logScale(low, high, { step = Math.ceil((high - low) / 6), top = "≥" } = {}) {
  const exponents = [];
  for (let exponent = high; exponent >= low; exponent -= step) exponents.push(exponent);
  const name = (exponent) => (exponent === 0 ? "1" : `1e${exponent}`);
  const margin = (high - low) * 0.04;
  return {
    place: (value) => (Number.isNaN(value) ? 10 ** high : Math.min(Math.max(value, 10 ** low), 10 ** high)),
    axis: {
      type: "log",
      range: [low - margin, high + margin],
      fixedrange: true,
      tickvals: exponents.map((exponent) => 10 ** exponent),
      // Plotly's own exponents carry inline styles, which the page's policy forbids.
      ticktext: exponents.map((e) => (e === high ? (top === "∞" ? top : top + name(e)) : e === low ? `≤${name(e)}` : name(e))),
    },
  };
}

// The scale for errors: it reaches a decade past the worst finite one, and keeps its top for infinity.
function errorScale(errors, tolerance) {
  const worst = errors.reduce((most, error) => (Number.isFinite(error) ? Math.max(most, error) : most), tolerance);
  const high = Math.min(Math.max(Math.ceil(Math.log10(worst)), 0) + 1, 4);
  const low = Math.min(-5, Math.floor(Math.log10(tolerance)) - 1);
  return logScale(low, high, { step: 1, top: worst < 10 ** high ? "∞" : "≥" });
}

// A line across the whole plot at `value` on a log axis. `label` places its text, as a Plotly annotation.
function limitLine(axis, value, text, label, dash = "dash") {
  const other = axis === "y" ? "x" : "y";
  const across = { [`${other}ref`]: "paper" };
  return {
    shape: {
      ...across,
      type: "line",
      [`${axis}0`]: value,
      [`${axis}1`]: value,
      [`${other}0`]: 0,
      [`${other}1`]: 1,
      line: { color: colour("muted"), width: 1, dash },
    },
    annotation: {
      ...across,
      text,
      [axis]: Math.log10(value),
      [other]: 1,
      showarrow: false,
      bgcolor: colour("surface"),
      opacity: 0.9,
      font: { size: 11, color: colour("text") },
      ...label,
    },
  };
}

const ABOVE_LINE = { xanchor: "right", yanchor: "bottom" };

const axisTitle = (text) => ({ text, standoff: 6, font: { size: 12 } });

// `onPick` gets the customdata of a clicked point, and the meta of its trace.
async function drawPlot(plot, traces, { xaxis, yaxis, limits = [], rightMargin = 8, onPick }) {
  const isNew = !plot.on;
  const axis = { gridcolor: colour("grid"), linecolor: colour("line"), zeroline: false, ticklabelstandoff: 4 };
  await Plotly.react(
    plot,
    traces,
    {
      margin: { l: 56, r: rightMargin, t: 30, b: 44 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(plot).fontFamily, size: 12, color: colour("muted") },
      hovermode: "closest",
      hoverlabel: { bgcolor: colour("surface"), bordercolor: colour("muted"), font: { color: colour("text") }, align: "left" },
      // On a touch screen a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemdoubleclick: false },
      modebar: { bgcolor: "rgba(0,0,0,0)", color: colour("muted"), activecolor: colour("text") },
      shapes: limits.map((limit) => limit.shape),
      annotations: limits.map((limit) => limit.annotation),
      xaxis: { ...axis, showgrid: false, showline: true, ...xaxis },
      yaxis: { ...axis, ...yaxis },
    },
    // Plotly's own tool bar has a button that uploads the chart. A double click resets the zoom.
    { displayModeBar: false, showSendToCloud: false, plotlyServerURL: "", responsive: true, typesetMath: false, showTips: false },
  );
  if (isNew && onPick) plot.on("plotly_click", ({ points }) => onPick(points[0].customdata, points[0].data.meta));
}

const drawings = [];

// Runs each drawing in a task of its own, so the page answers in between.
async function drawAll() {
  for (const draw of drawings) {
    await new Promise((resume) => setTimeout(resume));
    await draw();
  }
  document.body.dataset.plots = "drawn";
}

// Draws once every script has run, and again when the theme changes.
const keepDrawn = (...more) => drawings.push(...more);
document.addEventListener("DOMContentLoaded", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
