// The lines of a metric, unpacked from what points.py wrote: their points, their range, and which stand out.
// A value that is not finite parts a line: NaN where the log had no finite value, and infinity at an exploit.

import { allRows, allTrials, data } from "./data.js";
import { statusText } from "./details.js";
import { quantile, usualSize, withinFloats } from "./scales.js";
import { isMatching, isRowMatching, seriesColours, ticked } from "./selection.js";

async function unpackNumbers(text) {
  const characters = atob(text);
  const compressed = new Uint8Array(characters.length);
  for (let at = 0; at < characters.length; at++) compressed[at] = characters.charCodeAt(at);
  const stream = new Response(compressed).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const [bytes, count] = [new Uint8Array(planes.length), planes.length / 8];
  for (let plane = 0; plane < 8; plane++) {
    for (let at = 0, byte = 0; at < count; at++) {
      byte ^= planes[plane * count + at];
      bytes[8 * at + plane] = byte;
    }
  }
  return new Float64Array(bytes.buffer);
}

async function unpackLines(text, lineCount, fields) {
  const numbers = await unpackNumbers(text);
  const total = (numbers.length - lineCount) / fields.length;
  let end = lineCount;
  return [...numbers.subarray(0, lineCount)].map((length) => {
    end += length;
    const row = (at) => numbers.subarray(end - length + at * total, end + at * total);
    return Object.fromEntries(fields.map((field, at) => [field, row(at)]));
  });
}

// TensorBoard's moving average, as in analysis/lines.py. It passes over NaN, and starts again at other partings.
function smoothed(values, weight) {
  let [average, total] = [0, 0];
  return values.map((value) => {
    if (!Number.isFinite(value)) {
      if (!Number.isNaN(value)) total = 0;
      return value;
    }
    total = weight * total + 1;
    average = average * (1 - 1 / total) + value / total;
    return average;
  });
}

// `level` is an index into data.smoothingWeights. The result has a line for each trial and, with --over, each row.
export async function loadLines(metric, level) {
  const ofTrials = (level) => unpackLines(metric.trials[level], allTrials.length, ["steps", "values"]);
  const [logged, stored] = [await ofTrials(0), level ? await ofTrials(level) : null];
  const trials = logged.map((line, trial) => {
    const { name, label, status, hasExploits, diverged } = data.trials[trial];
    const fate = status === "failed" || diverged ? ` (${statusText(data.trials[trial])})` : "";
    const about = { trial, name: name + fate, label: hasExploits ? "" : label, isDashed: status === "failed" };
    if (!level) return { ...line, ...about };
    if (stored[trial].steps.length) return { ...stored[trial], ...about };
    return { steps: line.steps, values: smoothed(line.values, data.smoothingWeights[level]), ...about };
  });
  if (!data.grouped) return { trials, rows: data.rows.map((row) => trials[row.trials[0]]) };
  const means = await unpackLines(metric.means[level], allRows.length, ["steps", "values", "margins", "counts"]);
  return { trials, rows: means.map((line, row) => ({ ...line, name: data.rows[row].name })) };
}

// The lowest and highest of a field's finite values that `accepts` takes. It gets each value and its line.
export function extentOf(lines, field, accepts = () => true) {
  let [low, high] = [Infinity, -Infinity];
  for (const line of lines) {
    for (const value of line[field]) {
      if ((value < low || value > high) && Number.isFinite(value) && accepts(value, line)) {
        [low, high] = [Math.min(low, value), Math.max(high, value)];
      }
    }
  }
  return low <= high ? [low, high].map(withinFloats) : null;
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

// The lines of the rows that match the filters, with the colour of their sweep if there are a few.
export function backLines(lines) {
  const [colours, sweeps] = [seriesColours(), [...new Set(data.trials.map((trial) => trial.sweep))]];
  const isBySweep = !data.grouped && sweeps.length > 1 && sweeps.length <= colours.length;
  const shown = allRows.filter(isRowMatching).map((row) => lines.rows[row]);
  const colourOf = (line) => (isBySweep ? colours[sweeps.indexOf(data.trials[line.trial].sweep)] : null);
  return {
    shown: shown.filter((line) => line.steps.length).map((line) => ({ line, colour: colourOf(line) })),
    sweeps: isBySweep ? sweeps.map((name, at) => ({ name, colour: colours[at] })) : [],
  };
}

// The lines to draw on top: the ticked ones, whatever the filters say, or else the best that match.
export function frontLines(lines, back) {
  const colours = seriesColours();
  const hasTicks = ticked.rows.size + ticked.seeds.size > 0;
  const isDrawn = (row) =>
    [lines.rows[row], ...data.rows[row].trials.map((t) => lines.trials[t])].some((line) => line.steps.length);
  const best = allRows.filter((row) => isRowMatching(row) && isDrawn(row)).slice(0, colours.length);
  const sweepColours = new Map(back.shown.map(({ line, colour }) => [line, colour]));
  const front = [];
  for (const [row, number] of hasTicks ? ticked.rows : best.map((row, place) => [row, place])) {
    const [line, seeds] = [lines.rows[row], data.grouped ? data.rows[row].trials : []];
    const sweepColour = hasTicks ? null : sweepColours.get(line);
    const colour = sweepColour ?? colours[number % colours.length];
    front.push({ line, colour, width: hasTicks ? 2.5 : 2, isNamed: !sweepColour });
    // A ticked config shows its seeds, and so does one of which a filter has picked some, or that has no mean.
    const isSplit = !seeds.every(isMatching) || !line.steps.length;
    const shownSeeds = hasTicks ? seeds : isSplit ? seeds.filter(isMatching) : [];
    front.push(...shownSeeds.map((seed) => ({ line: lines.trials[seed], colour, width: 1 })));
  }
  const seeds = [...ticked.seeds].map(([seed, number]) => ({
    line: lines.trials[seed],
    colour: colours[number % colours.length],
    width: 2.5,
    isNamed: true,
  }));
  return { front: [...seeds, ...front], hasTicks };
}
