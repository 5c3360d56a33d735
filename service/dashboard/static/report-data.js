// Unpacks what views/tensors.py put in the page.
"use strict";

const report = JSON.parse(byId("report-data").textContent);

for (const graph of ["original", "rewritten"]) {
  report[graph] = report[graph].map((row, position) => {
    const tensor = { graph, position: position + 1 };
    report.plain_fields.forEach((field, at) => (tensor[field] = row[at]));
    report.float_fields.forEach((field, at) => {
      const value = row[report.plain_fields.length + at];
      tensor[field] = value === null ? null : Number(value);
    });
    tensor.histogram = row.at(-1);
    return tensor;
  });
}
