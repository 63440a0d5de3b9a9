// Parallel coordinates that filter, and the result against each parameter. Here colour says only how well a trial did.

import { allTrials, data } from "./data.js";
import { isLost, statusText } from "./details.js";
import { byId, html, oncePerFrame, svg, whenWidthChanges } from "./dom.js";
import { axisTitle, isOnNumberLine, scaleOf, smallChart, tickLabel, usualSize, withinFloats } from "./scales.js";
import { filters, isMatching, listen, setFilter, tickedTrials } from "./selection.js";
import { matchCount } from "./table.js";
import { compareValues, figure, shortenedApart, textOf } from "./values.js";

// What the charts call a trial's result. A function, since only data.js may run as it loads.
const result = () =>
  data.rankInTask ? { ...data.rankInTask, lowerIsBetter: true } : { ...data.score, lowerIsBetter: data.lowerIsBetter };

// Scores that are so bad that they would flatten the others share one place, at the bad end of the axis.
function scoreAxis() {
  const { values, isLog, lowerIsBetter } = result();
  const sizes = values.filter(isOnNumberLine).map((value) => Math.abs(withinFloats(value)));
  const limit = Number((usualSize(sizes) * (isLog ? 1e4 : 100)).toPrecision(1));
  const isOutlier = (value) => isOnNumberLine(value) && (lowerIsBetter ? value > limit : value < -limit);
  const beyond = () => (lowerIsBetter ? `>${figure(limit)}` : `<${figure(-limit)}`);
  const placed = values.map((value) => (isOutlier(value) ? beyond() : value));
  return { ...result(), values: placed, hasWordsAbove: lowerIsBetter };
}

// By trial, its colour. The worst come first, which is the order to draw them in.
function coloursByScore() {
  const { values, lowerIsBetter } = result();
  const shown = allTrials.filter((trial) => data.trials[trial].status !== "replaced");
  const wasLost = (trial) => isLost(data.trials[trial]);
  const isRanked = (trial) => isOnNumberLine(values[trial]) && !wasLost(trial);
  const ranked = shown.filter(isRanked).sort((a, b) => compareValues(values[a], values[b]) * (lowerIsBetter ? -1 : 1));
  const firstPlace = new Map(ranked.map((trial, place) => [values[trial], place]).reverse()); // Ties share a colour.
  function shade(trial) {
    const share = ranked.length > 1 ? (2 * firstPlace.get(values[trial])) / (ranked.length - 1) : 2;
    const [from, to, mix] = share < 1 ? ["worst", "middle", share] : ["middle", "best", share - 1];
    return `color-mix(in oklab, var(--${to}) ${Math.round(100 * mix)}%, var(--${from}))`;
  }
  const unranked = shown.filter((trial) => !isRanked(trial));
  return new Map([
    ...unranked.map((trial) => [trial, wasLost(trial) ? "var(--bad)" : "var(--faint)"]),
    ...ranked.map((trial) => [trial, shade(trial)]),
  ]);
}

// A mark for each trial, with a `refresh` that pales those that do not match, or hides them if there are many,
// and repeats the ticked ones on top.
// `shape` gives the attributes of a trial's mark, and whether it is ticked.
function trialMarks(tag, colours, shape) {
  function mark(trial, color, isTicked) {
    const own = data.trials[trial];
    const facts = `${own.name} (${statusText(own)}), ${data.score.name}: ${textOf(data.score.values[trial])}`;
    const title = svg("title", {}, `${facts}\n${own.label}`);
    return svg(tag, { class: isLost(own) ? "trial lost" : "trial", color, ...shape(trial, isTicked) }, title);
  }
  const marks = new Map([...colours].map(([trial, colour]) => [trial, mark(trial, colour, false)]));
  const onTop = svg("g", { class: "ticked" });
  function refresh() {
    for (const [trial, element] of marks) element.classList.toggle("filtered", !isMatching(trial));
    const own = [...tickedTrials()].filter((trial) => marks.has(trial));
    onTop.replaceChildren(...own.map((trial) => mark(trial, colours.get(trial), true)));
    onTop.parentNode?.classList.toggle("has-ticks", own.length > 0);
  }
  return { layers: [svg("g", { class: marks.size > 200 ? "many" : null }, [...marks.values()]), onTop], refresh };
}

// Only what is on the screen is brought up to date at once, which keeps a large sweep quick.
export function keepUpToDate(element, refresh) {
  let [isVisible, isStale] = [false, true];
  const update = oncePerFrame(() => {
    if (isVisible && isStale) refresh();
    isStale &&= !isVisible;
  });
  new IntersectionObserver((entries) => {
    isVisible = entries.at(-1).isIntersecting;
    update();
  }).observe(element);
  listen(["filter", "tick"], () => {
    isStale = true;
    update();
  });
}

function showParallelCoordinates(colours, score) {
  const [TOP, BOTTOM, HEIGHT] = [62, 338, 352];
  const axes = [...data.axes, score].map((axis) => {
    const scale = scaleOf(axis);
    return { title: axisTitle(axis), scale, places: axis.values.map(scale.at), brush: null };
  });
  const up = (place) => BOTTOM - place * (BOTTOM - TOP);
  let marks;

  function showBrush(axis) {
    const [low, high] = axis.brush ?? [0, 0];
    axis.box.setAttribute("y", up(high));
    axis.box.setAttribute("height", up(low) - up(high));
  }

  const filter = oncePerFrame(() => {
    const active = axes.filter((axis) => axis.brush);
    const isInside = (trial) =>
      active.every(({ places, brush }) => places[trial] >= brush[0] && places[trial] <= brush[1]);
    setFilter("axes", active.length ? [...colours.keys()].filter(isInside) : null);
  });

  function setBrush(axis, ends) {
    axis.brush = ends?.map((end) => Math.max(0, Math.min(end, 1))).sort((a, b) => a - b);
    showBrush(axis);
    filter();
  }

  function handle(axis, x) {
    let start = null;
    const placeOf = ({ clientY, target }) =>
      (BOTTOM - clientY + target.ownerSVGElement.getBoundingClientRect().top) / (BOTTOM - TOP);
    return svg("rect", {
      class: "handle",
      x: x - 18,
      y: TOP - 10,
      width: 36,
      height: BOTTOM - TOP + 20,
      tabindex: 0,
      role: "group",
      "aria-label": `Filter by ${axis.title}: the up and down arrows move the range, with Shift they resize it, and Escape clears it`,
      onpointerdown(event) {
        event.preventDefault();
        event.target.setPointerCapture(event.pointerId);
        start = placeOf(event);
        setBrush(axis, null); // So a click without a drag clears it.
      },
      onpointermove(event) {
        if (start !== null && Math.abs(placeOf(event) - start) > 0.01) setBrush(axis, [start, placeOf(event)]);
      },
      onlostpointercapture() {
        start = null;
      },
      onkeydown(event) {
        if (event.key === "Escape") setBrush(axis, null);
        const step = { ArrowUp: 0.05, ArrowDown: -0.05 }[event.key];
        if (!step) return;
        event.preventDefault();
        const [low, high] = axis.brush ?? [];
        const first = step > 0 ? [0.75, 1] : [0, 0.25];
        setBrush(axis, axis.brush ? [event.shiftKey ? low : low + step, high + step] : first);
      },
    });
  }

  function draw() {
    const width = Math.max(byId("parallel").clientWidth, 96 * axes.length);
    const gap = (width - 170) / (axes.length - 1);
    const across = (index) => 100 + index * gap;
    marks = trialMarks("path", colours, (trial) => {
      const points = axes.map((axis, index) => `${across(index).toFixed(1)},${up(axis.places[trial]).toFixed(1)}`);
      return { d: `M${points.join("L")}` };
    });
    const titleWidth = Math.min(gap - 6, 138);
    const titles = shortenedApart(
      axes.map((axis) => axis.title),
      3 * Math.floor(titleWidth / 11),
    );
    const drawnAxes = axes.flatMap((axis, index) => {
      const [x, isLast] = [across(index), index === axes.length - 1];
      // As HTML, so that a long title wraps within its own room.
      const titlePlace = { x: x - titleWidth / 2, y: 0, width: titleWidth, height: TOP - 12 };
      const words = titles[index].split(/(?<=[/_])/).flatMap((word) => [word, html("wbr")]);
      const title = html("div", { class: "axis-title", title: axis.title }, html("span", {}, words));
      const tickPlace = isLast ? { x: x + 6 } : { x: x - 6, "text-anchor": "end" };
      const ticks = [...axis.scale.ticks, ...axis.scale.wordTicks(14)];
      axis.box = svg("rect", { class: "brush", x: x - 8, width: 16 });
      showBrush(axis);
      return [
        svg("line", { class: "axis", x1: x, x2: x, y1: TOP, y2: BOTTOM }),
        svg("foreignObject", titlePlace, title),
        ...ticks.map(([place, ...texts]) => tickLabel({ y: up(place) + 4, ...tickPlace }, ...texts)),
        axis.box,
        handle(axis, x),
      ];
    });
    byId("parallel").replaceChildren(svg("svg", { width, height: HEIGHT }, marks.layers, drawnAxes));
    marks.refresh();
  }

  listen(["clearFilters"], () => {
    for (const axis of axes) showBrush(Object.assign(axis, { brush: null }));
  });
  listen(["filter"], () => {
    byId("brushed").textContent = filters.size ? matchCount() : "";
  });
  keepUpToDate(byId("parallel"), () => marks.refresh());
  whenWidthChanges(byId("parallel"), draw);
  draw();
}

function showScatter(colours, score) {
  const scored = new Map([...colours].filter(([trial]) => score.values[trial] !== null));
  if (!scored.size) return;
  const scores = { ...score, values: score.values.filter((value) => value !== null) };
  byId("scatter-title").textContent = `The ${axisTitle(score)} against each parameter`;
  for (const axis of data.axes) {
    // The trials of one category are spread a little, so that they do not hide each other.
    const nudge = (trial) =>
      isOnNumberLine(axis.values[trial]) && !axis.isListed ? 0 : 14 * (((trial * 0.618) % 1) - 0.5);
    let marks;
    const chart = smallChart(axis, scores, axisTitle(axis), (across, up) => {
      marks = trialMarks("circle", scored, (trial, isTicked) => ({
        cx: across(axis.values[trial]) + nudge(trial),
        cy: up(score.values[trial]),
        r: isTicked ? 5 : scored.size > 200 ? 2 : 3.2,
      }));
      return marks.layers;
    });
    byId("scatter").append(chart);
    keepUpToDate(chart, marks.refresh);
  }
}

export function showParameters() {
  const [colours, score] = [coloursByScore(), scoreAxis()];
  showParallelCoordinates(colours, score);
  showScatter(colours, score);
}
