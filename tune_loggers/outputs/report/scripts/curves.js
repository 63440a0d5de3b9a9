// The chart of curves: its controls, zoom, tooltip and legend.
// All matching lines are on one canvas and those that stand out on another, so that a tick repaints only a few.

import { data } from "./data.js";
import { byId, cssColour, html, oncePerFrame, whenWidthChanges } from "./dom.js";
import { backLines, extentOf, frontLines, loadLines, outlierTest } from "./lines.js";
import { curveAxes, paintLines, SYMBOLS } from "./paint.js";
import { numberScale, withinFloats } from "./scales.js";
import { listen } from "./selection.js";
import { counted, figure, shortenedApart, stepText } from "./values.js";

const HOVER_PIXELS = 40;
const FAR_PIXELS = 1e5; // A canvas drops points that are much further out.

function padded(extent, isLog) {
  if (!extent) return [1, 10];
  const [low, high] = extent;
  // Smoothing a constant leaves rounding errors, which must not fill the chart.
  if (high - low > 1e-12 * Math.abs(high))
    return [-0.03, 1.03].map(numberScale(extent, isLog).valueAt).map(withinFloats);
  return isLog ? [low / 2, low * 2] : [low - (Math.abs(low) / 20 || 1), low + (Math.abs(low) / 20 || 1)];
}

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
      known.set(line, { xs: line.steps.map(x), ys, isCut: ys.some((top) => top < 0 || top > height) });
    }
    return known.get(line);
  }
  return { width, height, ranges, scales, isLog, x, y, pixelsOf };
}

function legendItems(back, front, symbols) {
  const item = (colour, text) => html("li", {}, html("span", { class: "swatch", style: `color: ${colour}` }), text);
  const named = front.filter(({ isNamed }) => isNamed);
  const shortened = (field) =>
    shortenedApart(
      named.map(({ line }) => line[field] ?? ""),
      80,
    );
  const labels = shortened("label");
  const texts = shortened("name").map((name, at) => (labels[at] ? `${name}: ${labels[at]}` : name));
  const inFront = new Set(front.map(({ line }) => line));
  const others = back.shown.filter(({ line }) => !inFront.has(line)).length;
  return [
    ...named.map(({ line, colour }, at) => item(colour, line.steps.length ? texts[at] : `${texts[at]} (no curve)`)),
    ...back.sweeps.map(({ name, colour }) => item(colour, name)),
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

function showTooltip(view, { line, colour, at, left, top }) {
  byId("dot").hidden = byId("tip").hidden = !line;
  if (!line) return;
  const isSmoothed = byId("smooth").valueAsNumber > 0;
  const margin = Number.isFinite(line.margins?.[at]) ? ` ± ${figure(line.margins[at], 3)}` : "";
  const seeds = line.counts ? `, of ${counted(line.counts[at], "seed")}` : "";
  const value = figure(line.values[at], isSmoothed ? 3 : 6) + margin + seeds + (isSmoothed ? " (smoothed)" : "");
  const facts = [`${data.xLabel}: ${stepText(line.steps[at])}`, `${byId("metric").value}: ${value}`];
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
  let [lines, isOutlier, usual, whole, view, back, backSymbols] = [];
  let [zoom, front, isViewStale, isBackStale, loads] = [{}, [], true, true, 0];

  // The ranges are those of all trials, so that neither a filter nor a tick moves the axes.
  function fitRanges() {
    const [all, isLog] = [[...new Set([...lines.trials, ...lines.rows])], byId("log").checked];
    const fits = (value) => !isLog || value > 0;
    const inner = extentOf(all, "values", (value, line) => fits(value) && !isOutlier(value, line));
    whole = { x: padded(extentOf(all, "steps")), y: padded(extentOf(all, "values", fits), isLog) };
    usual = { x: whole.x, y: inner ? padded(inner, isLog) : whole.y };
  }

  function outsideNote() {
    const cut = zoom.y ? [] : lines.trials.filter((line) => view.pixelsOf(line).isCut);
    const furthest = extentOf(cut, "values")?.sort((a, b) => Math.abs(b) - Math.abs(a))[0];
    const countUnfit = (sum, { values }) => sum + values.filter((value) => value <= 0 && Number.isFinite(value)).length;
    const unfit = view.isLog ? back.shown.map(({ line }) => line).reduce(countUnfit, 0) : 0;
    byId("outliers").hidden = !cut.length || String(usual.y) === String(whole.y);
    return [
      cut.length &&
        `The range leaves out outliers of ${counted(cut.length, "trial")}, as far as ${figure(furthest, 3)}.`,
      unfit && `A log scale cannot show ${counted(unfit, "point")} at or below 0.`,
    ];
  }

  function drawAxes() {
    const isLog = byId("log").checked;
    // A log scale can keep only the part of a zoom that is above zero.
    const y = zoom.y && isLog && zoom.y[0] <= 0 ? [usual.y[0], zoom.y[1]] : zoom.y;
    view = viewOf({ x: zoom.x ?? usual.x, y: y && y[0] < y[1] ? y : usual.y }, isLog);
    byId("axes").replaceChildren(curveAxes(view, data.xLabel));
    plot.dataset.ranges = JSON.stringify(view.ranges); // Tests and benchmarks read this.
  }

  function drawBack() {
    back = backLines(lines);
    backSymbols = paintLines(byId("back"), view, back.shown, false);
    byId("outside").textContent = outsideNote().filter(Boolean).join(" ");
  }

  const drawSoon = oncePerFrame(() => {
    if (!lines) return;
    if (isViewStale) drawAxes();
    if (isViewStale || isBackStale) drawBack();
    [isViewStale, isBackStale] = [false, false];
    const chosen = frontLines(lines, back);
    front = chosen.front;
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
    const [metric, level] = [data.metrics[byId("metric").selectedIndex], byId("smooth").valueAsNumber];
    const number = ++loads;
    byId("weight").textContent = data.smoothingWeights[level];
    byId("smooth").setAttribute("aria-valuetext", data.smoothingWeights[level]);
    plot.setAttribute("aria-busy", true);
    lines = null;
    const loaded = await loadLines(metric, level);
    if (number !== loads) return; // The reader has chosen something else meanwhile.
    [lines, isOutlier] = [loaded, outlierTest(loaded, metric.mode)];
    fitRanges();
    drawAll();
  }

  // Places are shares of the present view, from its left and its bottom.
  function zoomTo(places) {
    for (const [axis, ends] of Object.entries(places)) {
      const [low, high] = ends.map(view.scales[axis].valueAt).map(withinFloats);
      if (high - low > 1e-12 * Math.abs(high)) zoom[axis] = [low, high];
    }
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
    if (right - left > 8) zoomTo({ x: [left / view.width, right / view.width] });
    if (bottom - top > 8) zoomTo({ y: [1 - bottom / view.height, 1 - top / view.height] });
  });
  byId("zoom-in").addEventListener("click", () => zoomTo({ x: [1 / 6, 5 / 6], y: [1 / 6, 5 / 6] }));
  byId("zoom-out").addEventListener("click", () => zoomTo({ x: [-0.25, 1.25], y: [-0.25, 1.25] }));
  byId("zoom-reset").addEventListener("click", () => setZoom({}));
  byId("outliers").addEventListener("click", () => setZoom({ ...zoom, y: whole.y }));
  byId("metric").append(...data.metrics.map(({ name }) => html("option", { value: name }, name)));
  byId("metric").addEventListener("change", () => {
    zoom = { x: zoom.x }; // Another metric has the same steps, but other values.
    load();
  });
  byId("smooth").addEventListener("input", load);
  byId("log").addEventListener("change", () => {
    if (lines) fitRanges();
    drawAll();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  whenWidthChanges(plot, drawAll);
  listen(["filter"], () => {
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
