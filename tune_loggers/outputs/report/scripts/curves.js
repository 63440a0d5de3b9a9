// The chart of curves: its controls, zoom, tooltip and legend.
// All matching lines are on one canvas and those that stand out on another, so that a tick repaints only a few.

import { allTrials, data } from "./data.js";
import { byId, cssColour, html, oncePerFrame, whenWidthChanges } from "./dom.js";
import { backLines, frontLines, loadLines } from "./lines.js";
import { curveAxes, paintLines, SYMBOLS } from "./paint.js";
import { extentOf, isWide, outlierTest, padded, unionOf, valueRanges, valuesBetween } from "./ranges.js";
import { numberScale, withinFloats } from "./scales.js";
import { filters, isMatching, listen } from "./selection.js";
import { counted, figure, hoverText, shortenedApart, stepText } from "./values.js";

const HOVER_PIXELS = 40;
// A drag of less than this share of the height is meant to go only sideways.
const DRIFT = 0.12;
const FAR_PIXELS = 1e5; // A canvas drops points that are much further out.

function viewOf(ranges, isLog) {
  const { clientWidth: width, clientHeight: height } = byId("plot");
  const scales = { x: numberScale(ranges.x, false), y: numberScale(ranges.y, isLog) };
  function y(value) {
    if (!Number.isFinite(value) || (isLog && value <= 0)) return NaN;
    return Math.max(-FAR_PIXELS, Math.min(height * (1 - scales.y.at(withinFloats(value))), FAR_PIXELS));
  }
  const x = (step) => width * scales.x.at(step);
  // Kept for as long as the view is, since a filter paints the same lines again.
  const known = new Map();
  function pixelsOf(line) {
    if (!known.has(line)) {
      const ys = line.values.map(y);
      const xs = line.steps.map(x);
      const isCut = ys.some((top, at) => (top < 0 || top > height) && xs[at] >= 0 && xs[at] <= width);
      known.set(line, { xs, ys, isCut });
    }
    return known.get(line);
  }
  return { width, height, ranges, scales, isLog, x, y, pixelsOf };
}

function legendItems(back, front, symbols) {
  const item = (colour, text, isDashed) =>
    html("li", {}, html("span", { class: isDashed ? "swatch dashed" : "swatch", style: `color: ${colour}` }), text);
  const named = front.filter(({ isNamed }) => isNamed);
  // A label has the parameters that matter first, and the tooltip has all of it.
  const start = (parts) => (parts.length > 4 ? [...parts.slice(0, 2), "…"] : parts).join(", ");
  const labels = shortenedApart(
    named.map(({ line }) => start((line.label ?? "").split(", "))),
    80,
  );
  const names = shortenedApart(
    named.map(({ line }) => line.name),
    labels.some(Boolean) ? 40 : 80,
  );
  const texts = names.map((name, at) => (labels[at] ? `${name}: ${labels[at]}` : name));
  const inFront = new Set(front.map(({ line }) => line));
  const others = back.shown.filter(({ line }) => !inFront.has(line)).length;
  return [
    ...back.sweeps.map(({ name, colour }) => item(colour, name)),
    ...named.map(({ line, colour, number }, at) =>
      item(
        colour,
        `${number ? `${number}. ` : ""}${texts[at]}${line.steps.length ? "" : " (no curve)"}`,
        line.isDashed,
      ),
    ),
    ...(others && !back.sweeps.length ? [item(cssColour("faint"), `${others.toLocaleString("en")} more`)] : []),
    ...[...symbols].map((symbol) => html("li", { class: "quiet" }, `${symbol} ${SYMBOLS[symbol]}`)),
  ];
}

// The point nearest to the pointer. One outside the range is found at the edge, where it is marked.
function nearestPoint(view, lines, [x, y]) {
  let nearest = { distance: HOVER_PIXELS };
  for (const { line, colour, width } of lines) {
    line.steps.forEach((step, at) => {
      const left = view.x(step);
      if (Math.abs(left - x) > HOVER_PIXELS || left < 0 || left > view.width) return;
      const top = Math.max(0, Math.min(view.y(line.values[at]), view.height));
      const distance = Math.hypot(left - x, top - y) + (width ? 0 : 3);
      if (distance < nearest.distance) nearest = { distance, line, colour, at, left, top };
    });
  }
  return nearest;
}

const chosenMetric = () => data.metrics[byId("metric").selectedIndex];
const xLabel = () => chosenMetric().xLabel ?? data.xLabel;

function showTooltip(view, { line, colour, at, left, top }) {
  byId("dot").hidden = byId("tip").hidden = !line;
  if (!line) return;
  const isSmoothed = byId("smooth").valueAsNumber > 0;
  const margin = Number.isFinite(line.margins?.[at]) ? ` ± ${figure(line.margins[at], 3)}` : "";
  const seeds = line.counts ? `, of ${counted(line.counts[at], "seed")}` : "";
  const number = hoverText(line.values[at], [line.values[at - 1], line.values[at + 1]], isSmoothed ? 4 : 6);
  const value = number + margin + seeds + (isSmoothed ? " (smoothed)" : "");
  const facts = [`${xLabel()}: ${stepText(line.steps[at])}`, `${byId("metric").value}: ${value}`];
  byId("tip").textContent = [line.name, line.label, ...facts].filter(Boolean).join("\n");
  byId("dot").style.cssText = `left: ${left}px; top: ${top}px; background: ${colour ?? "var(--faint)"}`;
  const side = left < view.width / 2 ? `left: ${left + 12}px` : `right: ${view.width - left + 12}px`;
  byId("tip").style.cssText = `${side}; top: ${Math.max(0, Math.min(top, view.height - 90))}px`;
}

function pointerPlace(event) {
  const { left, top, width, height } = byId("plot").getBoundingClientRect();
  return [Math.max(0, Math.min(event.clientX - left, width)), Math.max(0, Math.min(event.clientY - top, height))];
}

// `onDrag` gets the left, right, top and bottom of the box that was dragged.
function watchDrags(plot, box, onDrag) {
  let start = null;
  const edges = (event) => [0, 1].flatMap((axis) => [start[axis], pointerPlace(event)[axis]].sort((a, b) => a - b));
  plot.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    plot.setPointerCapture(event.pointerId);
    start = pointerPlace(event);
  });
  plot.addEventListener("pointermove", (event) => {
    if (!start) return;
    const [left, right, top, bottom] = edges(event);
    box.style.cssText = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
    box.hidden = false;
  });
  plot.addEventListener("pointerup", (event) => start && onDrag(...edges(event)));
  plot.addEventListener("lostpointercapture", () => {
    [start, box.hidden] = [null, true];
  });
}

export function showCurves() {
  const plot = byId("plot");
  let [lines, isOutlier, allSteps, values, view, back, backSymbols, lastXLabel] = [];
  let [zoom, front, isViewStale, isBackStale, loads] = [{}, [], true, true, 0];

  function outsideNote() {
    const cut = zoom.y ? [] : lines.trials.filter((line) => view.pixelsOf(line).isCut);
    const furthest = unionOf(cut.map((line) => extentOf(line.values)))?.sort((a, b) => Math.abs(b) - Math.abs(a))[0];
    const countUnfit = (sum, { values }) => sum + values.filter((value) => value <= 0 && Number.isFinite(value)).length;
    const unfit = view.isLog ? back.shown.map(({ line }) => line).reduce(countUnfit, 0) : 0;
    byId("outliers").hidden = !cut.length || String(view.ranges.y) === String(values.whole);
    return [
      cut.length &&
        `The range leaves out outliers of ${counted(cut.length, "trial")}, as far as ${figure(furthest, 3)}.`,
      unfit && `A log scale cannot show ${counted(unfit, "point")} at or below 0.`,
    ];
  }

  // The values are fitted to the steps in view, unless the reader has chosen them. A filter or a tick only widens them.
  function drawAxes(chosen) {
    const [isLog, x] = [byId("log").checked, zoom.x ?? allSteps];
    if (isViewStale) values = valueRanges(lines, x, isLog, isOutlier);
    const fitted = values.showing(chosen);
    // A log scale can keep only the part of a zoom that is above zero.
    const y = zoom.y && isLog && zoom.y[0] <= 0 ? [fitted[0], zoom.y[1]] : zoom.y;
    const ranges = { x, y: y && y[0] < y[1] ? y : fitted };
    if (!isViewStale && plot.dataset.ranges === JSON.stringify(ranges)) return;
    [view, isBackStale] = [viewOf(ranges, isLog), true];
    byId("axes").replaceChildren(curveAxes(view, xLabel()));
    plot.dataset.ranges = JSON.stringify(ranges); // Tests and benchmarks read this too.
  }

  function drawBack() {
    back = backLines(lines);
    backSymbols = paintLines(byId("back"), view, back.shown, false);
    byId("outside").textContent = outsideNote().filter(Boolean).join(" ");
  }

  const drawSoon = oncePerFrame(() => {
    if (!lines) return;
    const chosen = frontLines(lines);
    front = chosen.front;
    drawAxes(chosen.hasTicks || filters.size ? front.map(({ line }) => line) : []);
    if (isBackStale) drawBack();
    [isViewStale, isBackStale] = [false, false];
    const symbols = new Set([...backSymbols, ...paintLines(byId("front"), view, front, true)]);
    byId("back").classList.toggle("dimmed", chosen.hasTicks);
    byId("legend").replaceChildren(...legendItems(back, front, symbols));
    showTooltip(view, {});
    plot.setAttribute("aria-busy", false);
  });

  function drawAll() {
    isViewStale = true;
    drawSoon();
  }

  async function load() {
    const [metric, level] = [chosenMetric(), byId("smooth").valueAsNumber];
    const number = ++loads;
    byId("weight").textContent = data.smoothingWeights[level];
    byId("smooth").setAttribute("aria-valuetext", data.smoothingWeights[level]);
    plot.setAttribute("aria-busy", true);
    lines = null;
    const loaded = await loadLines(metric, level, byId("task")?.selectedIndex ?? 0);
    if (number !== loads) return; // The reader has chosen something else meanwhile.
    [lines, isOutlier] = [loaded, outlierTest(loaded, metric.mode)];
    allSteps = padded(unionOf([...lines.trials, ...lines.rows].map((line) => extentOf(line.steps))));
    lastXLabel = xLabel();
    drawAll();
  }

  // Places are shares of the present view, from its left and its bottom.
  function zoomTo(places) {
    for (const [axis, ends] of Object.entries(places)) {
      const range = ends.map(view.scales[axis].valueAt).map(withinFloats);
      if (isWide(range)) zoom[axis] = range;
    }
    // A box that no line passes through would give an empty chart.
    const isInside = (extent) => extent && extent[0] <= zoom.y[1] && extent[1] >= zoom.y[0];
    const isInBox = ({ line }) => isInside(extentOf(valuesBetween(line, zoom.x ?? allSteps)));
    if (zoom.y && ![...front, ...back.shown].some(isInBox)) zoom.y = null;
    drawAll();
  }

  function setZoom(ranges) {
    zoom = ranges;
    drawAll();
  }

  const hover = (event) =>
    view && showTooltip(view, nearestPoint(view, [...front, ...back.shown], pointerPlace(event)));
  plot.addEventListener("pointermove", hover);
  plot.addEventListener("pointerdown", hover);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || showTooltip(view, {}));
  plot.addEventListener("keydown", (event) => {
    const [less, more] = [
      [-0.1, 0.9],
      [0.1, 1.1],
    ];
    const move = { ArrowLeft: { x: less }, ArrowRight: { x: more }, ArrowUp: { y: more }, ArrowDown: { y: less } };
    if (!move[event.key]) return;
    event.preventDefault();
    zoomTo(move[event.key]);
  });
  watchDrags(plot, byId("zoom-box"), (left, right, top, bottom) => {
    const [x, y] = [
      [left / view.width, right / view.width],
      [1 - bottom / view.height, 1 - top / view.height],
    ];
    const [isAcross, isUp] = [right - left > 8, y[1] - y[0] > DRIFT];
    if (isAcross && !isUp) zoom.y = null;
    if (isAcross || isUp) zoomTo({ ...(isAcross && { x }), ...(isUp && { y }) });
  });
  for (const [id, x] of Object.entries({ "zoom-in": [1 / 6, 5 / 6], "zoom-out": [-0.25, 1.25] })) {
    byId(id).addEventListener("click", () => {
      zoom.y = null;
      zoomTo({ x });
    });
  }
  byId("zoom-reset").addEventListener("click", () => setZoom({}));
  byId("outliers").addEventListener("click", () => setZoom({ ...zoom, y: values.whole }));
  byId("metric").append(...data.metrics.map(({ name }) => html("option", { value: name }, name)));
  byId("metric").addEventListener("change", () => {
    zoom = xLabel() === lastXLabel ? { x: zoom.x } : {}; // Another metric has the same steps, but other values.
    load();
  });
  byId("task")?.addEventListener("change", () => {
    zoom = {};
    load();
  });
  byId("smooth").addEventListener("input", load);
  byId("log").addEventListener("change", drawAll);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  whenWidthChanges(plot, drawAll);
  listen(["filter"], () => {
    // If the filter leaves no trial of the task that is shown, show one that it does leave.
    const tasks = allTrials.filter(isMatching).map((trial) => data.trials[trial].task);
    const other = tasks.find((task) => task !== null);
    if (byId("task") && other !== undefined && !tasks.includes(byId("task").selectedIndex)) {
      [byId("task").selectedIndex, zoom] = [other, {}];
      load();
    }
    isBackStale = true;
    drawSoon();
  });
  listen(["tick"], drawSoon);
  listen(["reset"], () => {
    [zoom, byId("log").checked, byId("smooth").value] = [{}, false, 0];
    load();
  });
  load();
}
