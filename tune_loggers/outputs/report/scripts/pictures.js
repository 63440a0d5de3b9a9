// The pictures of the ticked trials, side by side at one step.

import { allRows, data } from "./data.js";
import { byId, html } from "./dom.js";
import { isMatching, listen, tickedTrials } from "./selection.js";
import { shortenedApart, stepText } from "./values.js";

const UNTICKED_PICTURES = 4;

// `own` has a trial's steps and pictures. It shows its latest up to `step`, and says of which step that is.
function pictureOf(trial, own, step, label) {
  const { name } = data.trials[trial];
  const [ownStep, src] = own?.findLast(([one]) => one <= step) ?? [];
  // Pixels of a small picture, such as a digit, are shown sharp.
  const onload = ({ target }) => target.classList.toggle("tiny", target.naturalWidth <= 128);
  const absent = own ? `Its first picture here is of step ${stepText(own[0][0])}.` : "This file has no such picture.";
  return html(
    "figure",
    {},
    src
      ? html("img", { src, alt: `${byId("tag").value} of ${name}`, onload })
      : html("p", { class: "absent quiet" }, absent),
    html(
      "figcaption",
      {},
      html("strong", {}, name),
      src ? `, step ${stepText(ownStep)}` : null,
      html("div", { class: "quiet" }, label),
    ),
  );
}

export function showPictures() {
  const slider = byId("picture-step");
  let pictures, steps;

  function draw() {
    const step = steps[slider.valueAsNumber];
    const candidates = (row) => data.rows[row].trials.filter((trial) => isMatching(trial) && pictures.has(trial));
    const best = allRows.flatMap((row) => candidates(row).slice(0, 1)).slice(0, UNTICKED_PICTURES);
    const ticks = [...tickedTrials()];
    const trials = ticks.length ? ticks : best;
    const labels = shortenedApart(
      trials.map((trial) => data.trials[trial].label),
      70,
    );
    byId("picture-step-text").textContent = stepText(step);
    slider.setAttribute("aria-valuetext", stepText(step));
    byId("gallery").replaceChildren(
      ...trials.map((trial, at) => pictureOf(trial, pictures.get(trial), step, labels[at])),
    );
    if (!trials.length) byId("gallery").append("This file has no such pictures of the trials that match.");
  }

  function chooseTag() {
    pictures = new Map(data.pictures[byId("tag").selectedIndex].trials);
    steps = [...new Set([...pictures.values()].flat().map(([step]) => step))].sort((a, b) => a - b);
    slider.max = steps.length - 1;
    slider.value = slider.max;
    draw();
  }

  byId("tag").append(...data.pictures.map(({ tag }) => html("option", { value: tag }, tag)));
  byId("tag").addEventListener("change", chooseTag);
  slider.addEventListener("input", draw);
  listen(["filter", "tick"], draw);
  chooseTag();
}
