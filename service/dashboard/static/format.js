// Writes numbers as formatting.py does, and builds elements whose content is always text.
"use strict";

function formatNumber(value) {
  if (value === null || value === undefined) return "–";
  if (Number.isNaN(value)) return "NaN";
  const size = Math.abs(value);
  if (size === Infinity) return value > 0 ? "∞" : "-∞";
  if (size === 0) return "0";
  if (size >= 1e9) return Number(value.toPrecision(3)).toExponential().replace("+", "");
  if (size >= 100) return wholeNumbers.format(value);
  return size >= 0.01 ? String(Number(value.toPrecision(3))) : value.toExponential(1);
}

const wholeNumbers = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The server writes times in UTC.
for (const time of document.querySelectorAll("time")) {
  time.title = time.textContent;
  time.textContent = new Date(time.dateTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}
