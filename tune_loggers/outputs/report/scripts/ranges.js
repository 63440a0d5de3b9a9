// The range of the chart of curves. It is fitted to the leaders, so that one bad trial cannot flatten them.

import { data } from "./data.js";
import { numberScale, quantile, usualSize, withinFloats } from "./scales.js";

const LEADERS = 10;
// Another line widens the range only if it stays within so many times the leaders' own range of them.
const REACH = 2;

// The lowest and highest of the finite values, or null.
export function extentOf(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if ((value < low || value > high) && Number.isFinite(value))
      [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high].map(withinFloats) : null;
}

export const unionOf = (extents) => extentOf(extents.flat());

export function padded(extent, isLog) {
  if (!extent) return [1, 10];
  const [low] = extent;
  if (isWide(extent)) return [-0.03, 1.03].map(numberScale(extent, isLog).valueAt).map(withinFloats);
  return isLog ? [low / 2, low * 2] : [low - (Math.abs(low) / 20 || 1), low + (Math.abs(low) / 20 || 1)];
}

// Smoothing a constant leaves rounding errors, which must not fill the chart.
export const isWide = ([low, high]) => high - low > 1e-12 * Math.abs(high);

// A line's values between two steps, with those where it crosses them.
export function valuesBetween({ steps, values }, [left, right]) {
  const found = [];
  for (let at = 0; at < steps.length; at++) {
    if (steps[at] >= left && steps[at] <= right) found.push(values[at]);
    for (const edge of [left, right]) {
      const share = (edge - steps[at - 1]) / (steps[at] - steps[at - 1]);
      if (share > 0 && share < 1) found.push(values[at - 1] * (1 - share) + values[at] * share);
    }
  }
  return found;
}

// A function that tells whether a line's value is an outlier, which would flatten the other curves.
// A line has outliers if it grows to ten times the usual size. No value is one for being good.
export function outlierTest({ trials, rows }, mode) {
  const sizesOf = ({ values }) => values.filter(Number.isFinite).map(Math.abs);
  const lineSizes = trials.map(sizesOf).map((sizes) => Math.max(sizes[0], quantile(sizes.sort(), 0.9)));
  const usual = Math.max(usualSize(lineSizes), quantile(sizesOf(rows[0]).sort(), 0.25) ?? 0);
  const isGood = (value) => (mode === "max" && value > 0) || (mode === "min" && value < 0);
  const isBeyond = (value, factor) => Math.abs(value) > factor * usual && Number.isFinite(value) && !isGood(value);
  const exploding = new Set([...trials, ...rows].filter((line) => line.values.some((value) => isBeyond(value, 10))));
  return (value, line) => exploding.has(line) && isBeyond(value, 2);
}

// The values between two steps: `whole` is the range of all, and `showing` gives one that also shows some chosen lines.
export function valueRanges(lines, steps, isLog, isOutlier) {
  const [whole, usual] = [[], new Map()];
  for (const line of new Set([...lines.rows, ...lines.trials])) {
    const shown = isLog ? { ...line, values: line.values.map((value) => (value > 0 ? value : NaN)) } : line;
    const values = valuesBetween(shown, steps);
    whole.push(extentOf(values));
    usual.set(line, extentOf(values.filter((value) => !isOutlier(value, line))));
  }
  const drawn = lines.rows.filter((line) => usual.get(line) && !line.isDashed);
  const best = drawn.slice(0, Math.min(LEADERS, Math.max(drawn.length / 2, 2)));
  const bestOfSweeps = data.sweeps.map((sweep) => drawn.find((line) => line.sweep === sweep));
  const leaders = unionOf([...best, ...bestOfSweeps].map((line) => usual.get(line)));
  const scale = leaders && isWide(leaders) && numberScale(leaders, isLog);
  const isNear = (extent) => !scale || extent?.every((end) => Math.abs(scale.at(end) - 0.5) <= REACH + 0.5);
  const near = unionOf([...usual.values()].filter(isNear));
  return {
    whole: padded(unionOf(whole), isLog),
    showing: (chosen) => padded(unionOf([near, ...chosen.map((line) => usual.get(line))]) ?? unionOf(whole), isLog),
  };
}
