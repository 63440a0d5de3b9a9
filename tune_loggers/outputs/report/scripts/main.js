// Start each section that the page has, and the links and buttons that they share.
// __init__.py joins all modules into one, so their top-level names must differ.

import { showCurves } from "./curves.js";
import { data } from "./data.js";
import { byId, html } from "./dom.js";
import { showLineage } from "./lineage.js";
import { showParameters } from "./parameters.js";
import { showParetoFront } from "./pareto.js";
import { showPictures } from "./pictures.js";
import { filters, resetEverything, showOnly } from "./selection.js";
import { showLeaderboard } from "./table.js";

function onClick(selector, listener) {
  for (const element of document.querySelectorAll(selector)) {
    element.addEventListener("click", (event) => listener(element, event));
  }
}

onClick(".reset", resetEverything);
// So that Back returns to the link, and does not leave the report. A notebook's history is left alone.
onClick("a[href^='#']", () => top === window && history.pushState(null, ""));
addEventListener("popstate", () => filters.has("link") && showOnly(null));
onClick("[data-trials]", (link) => showOnly(link.dataset.trials.split(" ").map(Number)));
// In a notebook's frame, the browser would take such a link to mean the notebook's own address.
onClick("a[href^='#']", (link, event) => {
  event.preventDefault();
  const section = byId(link.getAttribute("href").slice(1));
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
});
onClick("[data-download]", ({ dataset: { download } }) => {
  const file = new Blob(["\ufeff", data.downloads[download]], { type: "text/csv" }); // Else Excel misreads accents.
  html("a", { href: URL.createObjectURL(file), download }).click();
});

const sections = {
  leaderboard: showLeaderboard,
  curves: showCurves,
  pictures: showPictures,
  pareto: showParetoFront,
  parameters: showParameters,
  pbt: showLineage,
};
for (const [id, show] of Object.entries(sections)) if (byId(id)) show();
