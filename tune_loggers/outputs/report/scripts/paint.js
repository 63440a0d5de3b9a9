// Painting lines on a canvas. A `view` has the canvas's width and height, and turns steps and values into pixels.

import { cssColour, svg } from "./dom.js";
import { roundValues, tickTexts } from "./scales.js";
import { stepText } from "./values.js";

function cleared(canvas, { width, height }) {
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

// The first and the last index of each unbroken piece, of points that `isDrawn` takes.
function piecesOf(count, isDrawn) {
  const pieces = [];
  for (let at = 0; at < count; at++) {
    const first = at;
    while (at < count && isDrawn(at)) at++;
    if (at > first) pieces.push([first, at - 1]);
  }
  return pieces;
}

function paintLine(context, view, line, dotSize) {
  const { xs, ys } = view.pixelsOf(line);
  // Where a mean lacks some of its seeds, as after one has ended, it may jump. That part is dotted.
  const isWhole = (at) => !line.counts || line.counts[at] === line.fullCount;
  const parts = [[line.isDashed ? [6, 4] : [], isWhole], ...(hasFewerSeeds(line) ? [[[1, 4], () => true]] : [])];
  for (const [dashes, isIncluded] of parts) {
    context.setLineDash(dashes);
    context.beginPath();
    for (const [first, last] of piecesOf(ys.length, (at) => !Number.isNaN(ys[at]) && isIncluded(at))) {
      const x = xs[first];
      if (first === last) context.fillRect(x - dotSize / 2, ys[first] - dotSize / 2, dotSize, dotSize);
      context.moveTo(x, ys[first]);
      for (let at = first + 1; at <= last; at++) context.lineTo(xs[at], ys[at]);
    }
    context.stroke();
  }
}

const hasFewerSeeds = ({ counts, fullCount }) => counts?.some((count) => count > 0 && count < fullCount);

// A bar at the value that a line is ranked by, over the steps that this is the mean of.
function paintPeak(context, view, { stretch, value }) {
  const [left, right] = stretch.map(view.x);
  context.fillRect(left, view.y(value) - 4, right - left, 8);
}

function paintNumber(context, view, line, number) {
  const { xs, ys } = view.pixelsOf(line);
  const last = ys.findLastIndex((y, at) => y >= 0 && y <= view.height && xs[at] >= 0 && xs[at] <= view.width);
  context.font = "bold 12px system-ui, sans-serif";
  if (last < 0) return;
  // Each is further left than the one before, since the best lines often end close together.
  const at = xs.findLastIndex((x, at) => at <= last && x <= xs[last] - 22 * ((number - 1) % 8));
  const [x, y] = [xs, ys].map((places) => places[at < 0 ? last : at]);
  Object.assign(context, { strokeStyle: cssColour("page"), fillStyle: cssColour("text"), lineWidth: 5 });
  context.setLineDash([]);
  context.strokeText(number, x, y);
  context.fillText(number, x, y);
}

function paintBand(context, view, { steps, values, margins, counts, fullCount }) {
  const isKnown = (at) => !Number.isNaN(view.y(values[at])) && Number.isFinite(margins[at]) && counts[at] === fullCount;
  // On a log scale, an interval that reaches below zero runs off the bottom.
  const edge = (at, side) => [view.x(steps[at]), view.y(values[at] + side * margins[at]) || view.height];
  for (const [first, last] of piecesOf(steps.length, isKnown)) {
    context.beginPath();
    for (let at = first; at <= last; at++) context.lineTo(...edge(at, 1));
    for (let at = last; at >= first; at--) context.lineTo(...edge(at, -1));
    context.fill();
  }
}

export const SYMBOLS = {
  "▲": "above the range",
  "▼": "below the range",
  "×": "NaN or infinity follows",
  "◆": "went on from other weights",
  "▬": "the stretch that it is ranked by",
  "⋯": "a mean of fewer seeds",
};

// Where a line leaves the range, and where it is parted. Each symbol that is painted is added to `used`.
function paintSymbols(context, view, line, used, hasPartings) {
  const [{ values }, { xs, ys, isCut }] = [line, view.pixelsOf(line)];
  if (!isCut && !hasPartings) return;
  let [lastX, lastSymbol] = [-Infinity, null];
  for (let at = 0; at < xs.length; at++) {
    const [x, y] = [xs[at], ys[at]];
    if (x < 0 || x > view.width || Number.isNaN(y)) continue;
    let symbol = y < 0 ? "▲" : y > view.height ? "▼" : null;
    if (!symbol && hasPartings) symbol = Number.isNaN(values[at + 1]) ? "×" : values[at - 1] === Infinity ? "◆" : null;
    // A stretch outside the range is marked where it starts, and along the way only for the lines in front.
    const isRepeat = symbol === lastSymbol && (!hasPartings || Math.abs(x - lastX) < 40);
    lastSymbol = symbol;
    if (!symbol || isRepeat) continue;
    context.font = `${symbol === "×" ? "bold 20" : "12"}px system-ui, sans-serif`;
    context.fillText(symbol, x, Math.max(6, Math.min(y, view.height - 6)));
    used.add(symbol);
    lastX = x;
  }
}

// `lines` have the best first, and it ends up on top. Returns the symbols that were used.
export function paintLines(canvas, view, lines, isFront) {
  const [context, used] = [cleared(canvas, view), new Set()];
  const [faint, page, text] = ["faint", "page", "text"].map(cssColour);
  Object.assign(context, { textAlign: "center", textBaseline: "middle", lineJoin: "bevel", globalAlpha: 0.16 });
  for (const { line, colour } of lines.filter(({ line }) => isFront && line.margins)) {
    context.fillStyle = colour;
    paintBand(context, view, line);
  }
  context.globalAlpha = 0.35;
  for (const { line, colour } of lines.filter(({ line, isNamed }) => isNamed && line.peak)) {
    context.fillStyle = colour;
    paintPeak(context, view, line.peak);
    used.add("▬");
  }
  context.globalAlpha = 1;
  // Lines of one device pixel are painted many times faster than wider ones.
  for (const { line, colour, width = 1 / devicePixelRatio } of lines.toReversed()) {
    if (width > 2) {
      Object.assign(context, { strokeStyle: page, fillStyle: page, lineWidth: width + 2 });
      paintLine(context, view, line, 0); // A rim, which sets a ticked line off from the others.
    }
    Object.assign(context, { strokeStyle: colour ?? faint, fillStyle: colour ?? faint, lineWidth: width });
    paintLine(context, view, line, 3 + 2 * Math.floor(width));
    context.fillStyle = colour ?? text;
    paintSymbols(context, view, line, used, isFront);
    if (hasFewerSeeds(line)) used.add("⋯");
  }
  for (const { line, number } of lines.toReversed()) if (number) paintNumber(context, view, line, number);
  return used;
}

export function curveAxes(view, xLabel) {
  const { width, height, ranges, isLog } = view;
  const rounds = roundValues(...ranges.x, false, Math.max(Math.floor(width / 100), 3));
  const steps = rounds.some(Number.isInteger) ? rounds.filter(Number.isInteger) : rounds;
  const values = roundValues(...ranges.y, isLog, 8);
  return svg(
    "svg",
    {},
    steps.flatMap((step) => [
      svg("line", { class: "grid", x1: view.x(step), x2: view.x(step), y2: height }),
      svg("text", { x: view.x(step), y: height + 16, "text-anchor": "middle" }, stepText(step + 0)),
    ]),
    tickTexts(values).flatMap((text, at) => [
      svg("line", { class: "grid", x2: width, y1: view.y(values[at]), y2: view.y(values[at]) }),
      svg("text", { x: -6, y: view.y(values[at]) + 4, "text-anchor": "end" }, text),
    ]),
    svg("path", { class: "axis", d: `M0,0V${height}H${width}` }),
    svg("text", { x: width / 2, y: height + 36, "text-anchor": "middle" }, xLabel),
  );
}
