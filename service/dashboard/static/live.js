// While the page shows an unfinished audit, fetches the page again and swaps in the parts that changed.
"use strict";

(async () => {
  const PAUSE_MS = 700;
  const isFollowingOne = Boolean(document.querySelector("[data-reload]"));
  let unfinished = Boolean(document.querySelector("[data-unfinished]"));

  while (unfinished) {
    await new Promise((resume) => setTimeout(resume, document.hidden ? 5 * PAUSE_MS : PAUSE_MS));
    const response = await fetch(location.href).catch(() => null);
    const html = response?.status < 500 ? await response.text().catch(() => null) : null;
    if (html === null) {
      if (isFollowingOne) showProblem(`${UNREACHABLE} The audit is kept, and this page keeps trying.`);
      continue;
    }
    const fresh = new DOMParser().parseFromString(html, "text/html");
    unfinished = Boolean(fresh.querySelector("[data-unfinished]"));
    if (isFollowingOne && !unfinished) return location.reload();
    if (isFollowingOne) {
      document.title = fresh.title;
      if (byId("problem").textContent.startsWith(UNREACHABLE)) showProblem("");
    }
    for (const part of document.querySelectorAll("[data-live]")) {
      const update = fresh.getElementById(part.id);
      if (update && !update.isEqualNode(part)) part.replaceWith(update);
    }
  }
})();
