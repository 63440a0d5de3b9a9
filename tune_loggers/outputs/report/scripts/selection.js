// What the reader has chosen. Filters say which trials are listed and drawn, and ticks which stand out.
// Neither changes the other, nor the zoom or the scale of the curves.

import { allTrials, data } from "./data.js";
import { cssColour } from "./dom.js";

const listeners = { filter: [], tick: [], link: [], clearFilters: [], reset: [] };

export function listen(changes, listener) {
  for (const change of changes) listeners[change].push(listener);
}

function announce(change) {
  for (const listener of listeners[change]) listener();
}

// By what made it ("search", "axes" or "link"), the set of trials that each filter keeps.
export const filters = new Map();
let matching = null;

export const isMatching = (trial) => !matching || matching.has(trial);
export const isRowMatching = (row) => data.rows[row].trials.some(isMatching);

export function setFilter(source, trials) {
  if (trials) filters.set(source, new Set(trials));
  else filters.delete(source);
  const sets = [...filters.values()];
  matching = sets.length ? new Set(allTrials.filter((trial) => sets.every((set) => set.has(trial)))) : null;
  announce("filter");
}

// What a link in the text does: it replaces the other filters, which might hide its trials.
export function showOnly(trials) {
  filters.clear();
  announce("clearFilters");
  setFilter("link", trials);
  if (trials) announce("link");
}

// The ticked rows and, with --over, single seeds. Each keeps its colour's number for as long as it is ticked.
export const ticked = { rows: new Map(), seeds: new Map() };

export function setTick(ticks, index, isTicked) {
  const used = new Set([...ticked.rows.values(), ...ticked.seeds.values()]);
  let free = 0;
  while (used.has(free)) free++;
  if (isTicked) ticks.set(index, free);
  else ticks.delete(index);
  announce("tick");
}

// The first seed of each ticked row, then the second, and so on, so that a short list has every row.
export function tickedTrials() {
  const ofRows = [...ticked.rows.keys()].flatMap((row) => [...data.rows[row].trials.entries()]);
  return new Set([...ticked.seeds.keys(), ...ofRows.sort(([a], [b]) => a - b).map(([, trial]) => trial)]);
}

export const seriesColours = () => cssColour("series").split(/,\s*/);

// After the chosen colours, each further one turns the hue by the golden angle, so that none repeats.
export const seriesColour = (number) => seriesColours()[number] ?? `hsl(${(137.5 * number) % 360} 70% 45%)`;

export function resetEverything() {
  ticked.rows.clear();
  ticked.seeds.clear();
  announce("reset");
  showOnly(null);
  announce("tick");
}
