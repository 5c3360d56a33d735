// Talks to the server: polls its pages, cancels and deletes through the REST API, and shows what it refuses.
"use strict";

const AUDITS = "/api/v1/audits";
const UNREACHABLE = "The server cannot be reached. Check that it is running.";

function showProblem(...parts) {
  byId("problem").replaceChildren(...parts.filter(Boolean));
  if (parts[0]) byId("problem").scrollIntoView({ block: "nearest" });
}

// A new tab, so that this one keeps its form.
const sessionEnded = () => [
  "Your session has ended. ",
  element("a", { href: "/login", target: "_blank" }, "Sign in again in a new tab"),
  ", then carry on here.",
];

// `body` is the API's error, or anything at all from a proxy in front of it.
function showRefusal(status, body, reword = (sentence) => sentence) {
  if (status === 401) showProblem(...sessionEnded());
  else showProblem(typeof body?.detail === "string" ? reword(body.detail) : `The server answered with status ${status}.`);
}

async function callApi(method, path, onSuccess) {
  const response = await fetch(`${AUDITS}/${path}`, { method }).catch(() => showProblem(UNREACHABLE));
  if (response?.ok) onSuccess();
  else if (response) showRefusal(response.status, await response.json().catch(() => null));
}

// Null while the server is away.
async function fetchPage(address) {
  const response = await fetch(address).catch(() => null);
  const html = response?.status < 500 ? await response.text().catch(() => null) : null;
  return html && new DOMParser().parseFromString(html, "text/html");
}

// `poll` returns whether a change is near. Coming back to the tab polls at once.
async function keepPolling(poll) {
  const [SOON_MS, IDLE_MS, HIDDEN_FACTOR] = [700, 5000, 5];
  let wake;
  document.addEventListener("visibilitychange", () => document.hidden || wake());
  for (let isBusy = Boolean(document.querySelector("[data-unfinished]")); ; isBusy = await poll()) {
    await new Promise((resume) => {
      wake = resume;
      setTimeout(resume, (isBusy ? SOON_MS : IDLE_MS) * (document.hidden ? HIDDEN_FACTOR : 1));
    });
  }
}

// The second click of a double click belongs to whatever the first one hit.
function onSingleClick(button, act) {
  button?.addEventListener("click", (event) => event.detail > 1 || act(button));
}

onSingleClick(document.querySelector("[data-cancel]"), (button) => {
  callApi("POST", `${button.dataset.cancel}/cancel`, () => location.reload());
});

onSingleClick(document.querySelector("[data-delete]"), (button) => {
  if (confirm("Delete this audit with its report and its fixed model? This cannot be undone.")) {
    callApi("DELETE", button.dataset.delete, () => location.assign("/#audits"));
  }
});

// A browser says nothing useful about a download that fails, so the audit is asked for first.
document.addEventListener("click", (event) => {
  const link = event.target.closest(`a[download][href^="${AUDITS}/"]`);
  if (!link) return;
  event.preventDefault();
  const [id] = link.pathname.slice(AUDITS.length + 1).split("/");
  callApi("GET", id, () => {
    showProblem();
    element("a", { href: link.href, download: link.download }).click();
  });
});
