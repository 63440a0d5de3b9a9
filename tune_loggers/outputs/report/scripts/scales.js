// Axes. A scale's `at(value)` is a place from 0 to 1, and its `ticks` are pairs of such a place and its text.

import { html, svg } from "./dom.js";
import { compareValues, figure, shortenedApart, textOf } from "./values.js";

// Beyond this, the arithmetic of an axis overflows.
export const withinFloats = (value) => Math.max(-1e300, Math.min(Number(value), 1e300));
export const quantile = (sorted, share) => sorted[Math.floor(share * (sorted.length - 1))];

// The size that most of these have. If most have exploded, it is that of the others.
export function usualSize(sizes) {
  const sorted = Float64Array.from(sizes.filter((size) => size > 0)).sort();
  const modest = sorted.filter((size) => size <= 1000 * quantile(sorted, 0.25));
  return quantile(modest, 0.5) ?? Infinity;
}

// About `count` round values from low to high.
export function roundValues(low, high, isLog, count) {
  const values = [];
  if (isLog && high / low > 8) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.log10(high)];
    const factors = last - first > count / 2 ? [1] : [1, 2, 5];
    for (let power = first; power <= last; power += Math.ceil((last - first) / (count + 1))) {
      values.push(...factors.map((factor) => Number(`${factor}e${power}`)));
    }
  } else {
    const rough = (high - low) / count;
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    for (let index = 0; index <= count; index++) values.push((Math.ceil(low / step) + index) * step);
  }
  return values.filter((value) => value >= low && value <= high);
}

// With the fewest digits that place each value where it is.
export function tickTexts(values) {
  const slack = Math.min(...values.slice(1).map((value, at) => value - values[at])) / 50;
  const isNear = (value, digits) => Math.abs(figure(value, digits) - value) <= Math.min(slack, Math.abs(value) / 200);
  const digits = [3, 4, 5, 6, 9].find((digits) => values.every((value) => isNear(value, digits))) ?? 15;
  return values.map((value) =>
    Number.isInteger(value) && Math.abs(value) < 1e7 ? String(value) : figure(value, digits),
  );
}

export function numberScale([low, high], isLog) {
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const [start, length] = [warp(low), warp(high) - warp(low)];
  return {
    at: (value) => (length ? (warp(value) - start) / length : 0.5),
    valueAt: (place) => unwarp(start + place * length),
  };
}

export const isOnNumberLine = (value) => typeof value === "bigint" || Number.isFinite(value);

// For an axis of content.py. Numbers are placed by size. Each other value, such as None, gets a place beside them.
// So does each number of an axis that `isListed`: a few values, of which some would otherwise coincide.
export function scaleOf({ values, isLog, isListed, hasWordsAbove }, tickCount = 6) {
  const isBySize = (value) => !isListed && isOnNumberLine(value);
  const numbers = [...new Set(values.filter(isBySize).map(withinFloats))].sort(compareValues);
  const words = [...new Set(values.filter((value) => !isBySize(value)).map(textOf))].sort(compareValues);
  const wordShare = numbers.length ? Math.min(0.12 * words.length, 0.5) : 1;
  const numberShare = 1 - wordShare - (words.length ? 0.1 : 0);
  const [wordStart, numberStart] = hasWordsAbove ? [1 - wordShare, 0] : [0, 1 - numberShare];
  const wordPlaces = new Map(words.map((word, at) => [word, wordStart + (wordShare * (at + 0.5)) / words.length]));
  const line = numberScale([numbers[0], numbers.at(-1)], isLog);
  const numberPlace = (value) => numberStart + numberShare * (0.03 + 0.94 * line.at(withinFloats(value)));
  const marked = [];
  for (const value of numbers.length <= 6 ? numbers : roundValues(numbers[0], numbers.at(-1), isLog, tickCount)) {
    if (!marked.length || numberPlace(value) - numberPlace(marked.at(-1)) > 0.8 / tickCount) marked.push(value);
  }
  return {
    at: (value) => (isBySize(value) ? numberPlace(value) : wordPlaces.get(textOf(value))),
    ticks: tickTexts(marked).map((text, at) => [numberPlace(marked[at]), text]),
    // The ticks of the other values, which may need shortening.
    wordTicks(length) {
      const texts = shortenedApart(words, length);
      const all = words.map((word, at) => [wordPlaces.get(word), texts[at], word]);
      return all.filter((_, at) => at % Math.ceil(words.length / 12) === 0);
    },
  };
}

export const axisTitle = ({ name, isLog }) => (isLog ? `${name} (log)` : name);
export const tickLabel = (attributes, text, whole = text) => svg("text", attributes, text, svg("title", {}, whole));

// A small chart with its axes drawn. `marks` gets functions from values to coordinates, and returns what to draw.
export function smallChart(xAxis, yAxis, caption, marks, yTitle = null) {
  const [left, right, top, bottom] = [54, 264, 8, 156];
  const [xScale, yScale] = [scaleOf(xAxis, 5), scaleOf(yAxis)];
  const across = (place) => left + place * (right - left);
  const up = (place) => bottom - place * (bottom - top);
  const count = xScale.ticks.length + xScale.wordTicks(Infinity).length;
  // Words take turns on two lines where they would otherwise touch.
  const words = xScale.wordTicks(Math.max(Math.floor(60 / count), xAxis.isListed ? 12 : 5));
  const isCrowded = words.some(([, text]) => text.length > 32 / count);
  const xLabel = ([place, ...texts], line) =>
    tickLabel({ x: across(place), y: bottom + 15 + 12 * line, "text-anchor": "middle" }, ...texts);
  const chart = svg(
    "svg",
    { viewBox: "0 0 276 188", role: "img", "aria-label": `${yAxis.name} against ${xAxis.name}` },
    [...yScale.ticks, ...yScale.wordTicks(8)].flatMap(([place, ...texts]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: up(place), y2: up(place) }),
      tickLabel({ x: left - 5, y: up(place) + 4, "text-anchor": "end" }, ...texts),
    ]),
    svg("line", { class: "axis", x1: left, x2: right, y1: bottom, y2: bottom }),
    xScale.ticks.map((tick) => xLabel(tick, 0)),
    words.map((tick, at) => xLabel(tick, isCrowded ? (words.length - at) % 2 : 0)),
    marks(
      (value) => across(xScale.at(value)),
      (value) => up(yScale.at(value)),
    ),
  );
  return html(
    "figure",
    {},
    yTitle && html("p", { class: "y-title" }, `↑ ${yTitle}`),
    chart,
    html("figcaption", {}, caption),
  );
}
