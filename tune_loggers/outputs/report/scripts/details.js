// What a row of the leaderboard opens to: its trial's facts and config or, with --over, those of each seed.

import { data } from "./data.js";
import { html } from "./dom.js";
import { isMatching, setTick, ticked } from "./selection.js";
import { exactText, stepText, textOf } from "./values.js";

export function tickBox(ticks, index, name) {
  const onchange = (event) => setTick(ticks, index, event.target.checked);
  const checked = ticks.has(index) ? "" : null;
  return html("input", { type: "checkbox", "aria-label": `Highlight ${name}`, checked, onchange });
}

export function statusText({ status, diverged, stoppedEarly }) {
  return [status, diverged && "diverged", stoppedEarly && "stopped early"].filter(Boolean).join(", ");
}

function pairList(pairs) {
  const items = pairs.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, exactText(value))]);
  return html("dl", {}, items);
}

export const isLost = ({ status, diverged }) => status === "failed" || diverged;

const errorBlock = ({ error }) => (error ? html("code", { class: "error" }, error) : null);
const tracebackBlock = ({ traceback }) =>
  traceback === null ? null : html("pre", { class: "traceback", tabindex: 0 }, data.tracebacks[traceback].join("\n"));

function factsAndConfig(trial) {
  const { names, checkpoint, tags, note, usage, stretch } = data.trials[trial];
  const rankedBy = stretch && `the mean from ${data.xLabel} ${stretch.map(stepText).join(" to ")}`;
  const all = { trial: names[0], note, tags: tags.join(", "), "ranked by": rankedBy, ...usage, checkpoint };
  const facts = pairList(Object.entries(all).filter(([, text]) => text));
  const config = [...data.configs.own[trial], ...data.configs.shared];
  const parts = [tracebackBlock(data.trials[trial]), facts].filter(Boolean);
  return [...parts, ...(config.length ? [html("strong", {}, "Config"), pairList(config)] : [])];
}

function seedItem(trial) {
  const seed = data.trials[trial];
  const score = data.score.values[trial];
  const summary = html(
    "summary",
    {},
    html("strong", {}, seed.name),
    ` ${seed.label} · `,
    html("span", { class: isLost(seed) ? "bad" : null }, statusText(seed)),
    score === null ? null : ` · ${data.score.name} ${textOf(score)}`,
  );
  // Filled when it is first opened, since a config may have hundreds of keys.
  const more = html("details", {}, summary);
  more.addEventListener("toggle", () => more.append(...factsAndConfig(trial)), { once: true });
  const kind = isMatching(trial) ? "seed" : "seed filtered";
  return html("li", { class: kind }, tickBox(ticked.seeds, trial, seed.name), more, errorBlock(seed));
}

export function detailsRow(row, columnCount) {
  const { trials } = data.rows[row];
  const content = data.grouped
    ? html("ul", { class: "trials" }, trials.map(seedItem))
    : [errorBlock(data.trials[trials[0]]), ...factsAndConfig(trials[0])];
  return html("tr", { class: "details" }, html("td", { colspan: columnCount }, html("div", {}, content)));
}
