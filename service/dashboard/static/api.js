// Cancels and deletes through the REST API, and shows what it refuses.
"use strict";

const AUDITS = "/api/v1/audits";
const UNREACHABLE = "The server cannot be reached. Check that it is running.";

function showProblem(sentence) {
  byId("problem").textContent = sentence;
}

// `body` is the API's error, or anything at all from a proxy in front of it.
function showRefusal(status, body) {
  if (status === 401) showProblem("Your session has ended. Reload the page to sign in again.");
  else showProblem(body?.detail ?? `The server answered with status ${status}.`);
}

async function callApi(method, path, onSuccess) {
  const response = await fetch(`${AUDITS}/${path}`, { method }).catch(() => showProblem(UNREACHABLE));
  if (response?.ok) onSuccess();
  else if (response) showRefusal(response.status, await response.json().catch(() => null));
}

document.querySelector("[data-cancel]")?.addEventListener("click", ({ target }) => {
  callApi("POST", `${target.dataset.cancel}/cancel`, () => location.reload());
});

document.querySelector("[data-delete]")?.addEventListener("click", ({ target }) => {
  if (confirm("Delete this audit with its report and its fixed model? This cannot be undone.")) {
    callApi("DELETE", target.dataset.delete, () => location.assign("/#audits"));
  }
});
