// While an audit is unfinished, fetches its page again and swaps in the parts that changed.
"use strict";

if (document.querySelector("[data-unfinished]")) {
  keepPolling(async () => {
    const fresh = await fetchPage(location.href);
    if (!fresh) {
      showProblem(`${UNREACHABLE} The audit is kept, and this page keeps trying.`);
      return true;
    }
    if (!fresh.querySelector("[data-unfinished]")) {
      location.reload();
      return false;
    }
    document.title = fresh.title;
    if (byId("problem").textContent.startsWith(UNREACHABLE)) showProblem("");
    for (const part of document.querySelectorAll("[data-live]")) {
      const update = fresh.getElementById(part.id);
      if (update && !update.isEqualNode(part)) part.replaceWith(update);
    }
    return true;
  });
}
