// The upload form: drop zones, options, and the request with its progress.
"use strict";

(() => {
  const form = byId("upload");
  const { model, inputs } = form.elements;
  const SAMPLE = /\.(npz|npy|json|safetensors|pb)$/i;
  let request = null;

  const totalSize = (files) => files.reduce((sum, file) => sum + file.size, 0);

  function formatSize(bytes) {
    const step = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
    return `${formatNumber(bytes / 1000 ** step)} ${["bytes", "kB", "MB", "GB", "TB"][step]}`;
  }

  function showChosen(input) {
    const files = [...input.files];
    const names = files.slice(0, 3).map((file) => file.name).join(", ");
    const more = files.length > 3 ? ` and ${files.length - 3} more` : "";
    const zone = input.closest(".drop");
    zone.querySelector(".chosen").textContent = files.length ? `${names}${more} (${formatSize(totalSize(files))})` : "";
    zone.querySelector(".clear").hidden = !files.length;
    showProblem("");
  }

  function choose(input, files) {
    const list = new DataTransfer();
    for (const file of files) list.items.add(file);
    input.files = list.files;
    showChosen(input);
  }

  // A drop anywhere counts, since a miss would make the browser leave the page for the file.
  function acceptDrop(event) {
    event.preventDefault();
    form.classList.remove("dragging");
    if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      return showProblem("A folder cannot be uploaded. Drop its files, or a zip of it.");
    }
    const files = [...event.dataTransfer.files];
    const onInputs = event.target.closest?.(".drop")?.contains(inputs);
    const samples = files.filter((file) => SAMPLE.test(file.name) || (onInputs && !/\.onnx$/i.test(file.name)));
    const rest = files.filter((file) => !samples.includes(file));
    if (samples.length) choose(inputs, samples);
    if (rest.length) choose(model, rest);
  }

  function whyNotReady(fields) {
    if (!model.files.length) return "Choose a model first.";
    if (!fields.getAll("rewrites").some(Boolean)) return "Tick at least one rule, or choose Automatic.";
    const [size, limit] = [totalSize([...model.files, ...inputs.files]), Number(form.dataset.limit)];
    return size > limit ? `The files are ${formatSize(size)}, and this server takes up to ${formatSize(limit)}.` : null;
  }

  function readFields() {
    const fields = new FormData(form);
    const dims = fields.get("dim").split(",").map((dim) => dim.trim().replace(/\s*=\s*/, "="));
    fields.delete("dim");
    for (const dim of dims) fields.append("dim", dim);
    if (!fields.has("device")) fields.set("device", "none");
    return fields;
  }

  function showSending(sending) {
    byId("sending").hidden = byId("stop").hidden = !sending;
    byId("start").hidden = sending;
    byId(sending ? "stop" : "start").focus();
  }

  function showSent({ loaded, total }) {
    Object.assign(byId("upload-progress"), { max: total, value: loaded });
    byId("sent").textContent = loaded < total ? `Uploading: ${formatSize(loaded)} of ${formatSize(total)}` : "Storing the upload";
  }

  // XMLHttpRequest, because fetch cannot report how much it has sent.
  function send(fields) {
    request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.upload.addEventListener("progress", showSent);
    request.addEventListener("load", () => {
      if (request.status === 202) location.assign(`/audits/${request.response.id}`);
      else showRefusal(request.status, request.response);
    });
    request.addEventListener("error", () => showProblem("The upload broke off. Check that the server is running and that the files have not changed, then try again."));
    request.addEventListener("loadend", () => showSending(false));
    request.open("POST", AUDITS);
    showSent({ loaded: 0, total: totalSize([...model.files, ...inputs.files]) });
    showSending(true);
    request.send(fields);
  }

  function showRules() {
    const named = form.querySelector("[name=rewrites]:checked").value === "";
    byId("rules").hidden = byId("rules").disabled = !named;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (byId("start").hidden) return;
    const fields = readFields();
    const reason = whyNotReady(fields);
    showProblem(reason ?? "");
    if (!reason) send(fields);
  });
  form.addEventListener("change", ({ target }) => {
    if (target.type === "file") showChosen(target);
    if (target.type === "radio") showRules();
    // The API takes `auto` or named devices, not both.
    if (target.name === "device" && target.checked) {
      for (const box of form.elements.device) box.checked &&= (box.value === "auto") === (target.value === "auto");
    }
  });
  for (const input of [model, inputs]) {
    input.closest(".drop").querySelector(".clear").addEventListener("click", () => {
      choose(input, []);
      input.focus();
    });
  }
  byId("stop").addEventListener("click", () => request.abort());
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    form.classList.add("dragging");
  });
  document.addEventListener("dragleave", () => form.classList.remove("dragging"));
  document.addEventListener("drop", acceptDrop);
  // Going back restores the form's values without any event.
  addEventListener("pageshow", () => {
    [model, inputs].forEach(showChosen);
    showRules();
  });
})();
