// The lines of a metric, unpacked from what curves.py wrote: their points, their colours, and which stand out.
// A value that is not finite parts a line: NaN where the log had no finite value, and infinity at an exploit.

import { allRows, allTrials, data } from "./data.js";
import { isLost, statusText } from "./details.js";
import { isMatching, isRowMatching, seriesColour, seriesColours, ticked } from "./selection.js";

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

// `level` is an index into data.smoothingWeights, and `task` one into data.tasks. The result has a line for each trial
// and each row. Those of other tasks are empty, since each task has its own scale.
export async function loadLines(metric, level, task) {
  const ofTrials = (level) => unpackLines(metric.trials[level], allTrials.length, ["steps", "values"]);
  const [logged, stored] = [await ofTrials(0), level ? await ofTrials(level) : null];
  const peakOf = (stretch, value) => (metric.isRankedBy && stretch ? { stretch, value } : null);
  const trials = logged.map((line, trial) => {
    const own = data.trials[trial];
    const about = {
      name: own.name + (isLost(own) ? ` (${statusText(own)})` : ""),
      label: own.hasExploits ? "" : own.label,
      sweep: own.sweep,
      isDashed: isLost(own),
    };
    if (own.task !== task) return { steps: new Float64Array(), values: new Float64Array(), ...about };
    about.peak = peakOf(own.stretch, data.score.values[trial]);
    if (!level) return { ...line, ...about };
    if (stored[trial].steps.length) return { ...stored[trial], ...about };
    return { steps: line.steps, values: smoothed(line.values, data.smoothingWeights[level]), ...about };
  });
  if (!data.grouped) return { trials, rows: data.rows.map((row) => trials[row.trials[0]]) };
  const fields = ["steps", "values", "margins", "counts"];
  const means = await unpackLines(metric.means[level], allRows.length * data.tasks.length, fields);
  const rows = data.rows.map(({ name, trials: seeds, stretch, value }, row) => {
    const line = means[task * allRows.length + row];
    const diverged = seeds.filter((seed) => data.trials[seed].diverged).length;
    return {
      ...line,
      name: name + (diverged ? ` (${diverged} diverged)` : ""),
      sweep: data.trials[seeds[0]]?.sweep,
      isDashed: diverged > 0,
      fullCount: line.counts.reduce((most, count) => Math.max(most, count), 0),
      peak: peakOf(stretch, value),
    };
  });
  return { trials, rows };
}

// With a few sweeps, a line's colour is always that of its sweep.
const sweepColour = ({ sweep }) => (data.sweeps.length ? seriesColour(data.sweeps.indexOf(sweep)) : null);

// The lines of the rows that match the filters.
export function backLines(lines) {
  const shown = allRows.filter(isRowMatching).map((row) => lines.rows[row]);
  const colours = new Map(data.sweeps.map((sweep) => [sweep, sweepColour({ sweep })]));
  return {
    shown: shown.filter((line) => line.steps.length).map((line) => ({ line, colour: colours.get(line.sweep) })),
    sweeps: [...colours].map(([name, colour]) => ({ name, colour })),
  };
}

// The lines to draw on top: the ticked ones, whatever the filters say, or else the best that match.
// Where colour says the sweep, the lines that the legend names are told apart by a number.
export function frontLines(lines) {
  const hasTicks = ticked.rows.size + ticked.seeds.size > 0;
  const isDrawn = (row) =>
    [lines.rows[row], ...data.rows[row].trials.map((t) => lines.trials[t])].some((line) => line.steps.length);
  const best = allRows.filter((row) => isRowMatching(row) && isDrawn(row)).slice(0, seriesColours().length);
  const named = (line, number) => ({
    line,
    colour: sweepColour(line) ?? seriesColour(number),
    width: hasTicks ? 2.5 : 2,
    isNamed: true,
    number: data.sweeps.length ? number + 1 : null,
  });
  const front = [...ticked.seeds].map(([seed, number]) => named(lines.trials[seed], number));
  for (const [row, number] of hasTicks ? ticked.rows : best.map((row, place) => [row, place])) {
    const [own, seeds] = [named(lines.rows[row], number), data.grouped ? data.rows[row].trials : []];
    // A ticked config shows its seeds, and so does one of which a filter has picked some, or that has no mean.
    const isSplit = !seeds.every(isMatching) || !own.line.steps.length;
    const shownSeeds = hasTicks ? seeds : isSplit ? seeds.filter(isMatching) : [];
    front.push(own, ...shownSeeds.map((seed) => ({ line: lines.trials[seed], colour: own.colour, width: 1 })));
  }
  return { front, hasTicks };
}
