// The keys and values of --where, by the rules of analysis/where.py. A test holds the two to the same answers.

import { allTrials, data, rowOf } from "./data.js";
import { figure, isNumber } from "./values.js";

// `shown` is the value in the table. Under PBT, --where goes by a later one.
function configKeys() {
  const maps = ({ shared, own }) => [new Map(shared), own.map((pairs) => new Map(pairs))];
  const [[shared, own], [latestShared, latestOwn]] = [maps(data.configs), maps(data.latestConfigs)];
  const names = new Set([shared, latestShared, ...own, ...latestOwn].flatMap((map) => [...map.keys()]));
  return [...names].flatMap((name) => {
    const first = (...sources) => sources.find((source) => source.has(name))?.get(name) ?? null;
    const key = {
      values: (trial) => [first(latestOwn[trial], latestShared, own[trial], shared)],
      shown: (trial) => first(own[trial], shared),
      hasChanged: () => own.some((config, trial) => config.has(name) && latestOwn[trial].has(name)),
    };
    return [name, `config/${name}`].map((spelling) => [spelling, key]);
  });
}

// By name. `values` gives a trial's: one, but several of its tags and names. Of two keys of one name, the later counts.
export function searchKeys() {
  const key = (value) => ({ values: (trial) => [value(trial) ?? null] });
  const hasMark = (mark) => key((trial) => data.rows[rowOf.get(trial)]?.marks.includes(mark));
  return new Map([
    ...data.columns.map(({ title, values }) => [title, key((trial) => values[rowOf.get(trial)])]),
    ...["contender", "pareto"].map((mark) => [mark, hasMark(mark)]),
    ["diverged", key((trial) => data.trials[trial].diverged)],
    ["stopped_early", key((trial) => data.trials[trial].stoppedEarly)],
    ...data.facts.map(([name, values]) => [name, key((trial) => values[trial])]),
    ...configKeys(),
    ["status", key((trial) => data.trials[trial].status)],
    ["sweep", key((trial) => data.trials[trial].sweep)],
    ["tag", { values: (trial) => data.trials[trial].tags }],
    ["trial", { values: (trial) => [data.trials[trial].name, ...data.trials[trial].names] }],
  ]);
}

export function parsedValue(text) {
  const bare = text.toLowerCase().replace(/(\d)_(?=\d)/g, "$1");
  if (/^[-+]?\d+$/.test(bare)) return Number.isSafeInteger(Number(bare)) ? Number(bare) : BigInt(bare);
  if (/^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$/.test(bare)) {
    return Number(bare.replace(/inf.*/, "Infinity"));
  }
  try {
    return JSON.parse(["true", "false", "null", "none"].includes(bare) ? bare.replace("none", "null") : text);
  } catch {
    return text;
  }
}

// Of the same length, with whatever is in quotes blanked out. A quote inside a word is an apostrophe.
export const withoutQuoted = (text) => text.replace(/(?<!\w)("[^"]*"|'[^']*')/g, (quoted) => '"'.repeat(quoted.length));

// Split at the commas outside quotes and brackets, and without the quotes.
export function choicesOf(text) {
  const choices = [];
  let [start, depth] = [0, 0];
  for (const { 0: character, index } of withoutQuoted(text).matchAll(/[,[\](){}]/g)) {
    depth = Math.max(depth + "[({".includes(character) - "])}".includes(character), 0);
    if (character === "," && !depth) {
      choices.push(text.slice(start, index));
      start = index + 1;
    }
  }
  return [...choices, text.slice(start)].map((choice) => choice.trim().replace(/^(["'])(.*)\1$/s, "$2"));
}

function globPattern(glob) {
  const source = glob.replace(/\[(!?)([^\]]+)\]|\W/g, (found, not, set) => {
    if (set) return `[${not ? "^" : ""}${set.replace(/[\\^]/g, "\\$&")}]`;
    return { "*": ".*", "?": "." }[found] ?? `\\${found}`;
  });
  try {
    return new RegExp(`^${source}$`, "s");
  } catch {
    return /$^/; // A range such as [z-a] matches nothing.
  }
}

// A function that tells whether a value is the one that someone typed.
function matcherOf(text) {
  const [wanted, pattern] = [parsedValue(text), globPattern(text)];
  return (value) => {
    if (isNumber(value)) return isNumber(wanted) && (Object.is(value, wanted) || (value <= wanted && value >= wanted));
    if (typeof value !== "string") return value === wanted;
    if (Array.isArray(wanted)) return value[0] === "[" && JSON.stringify(parsedValue(value)) === JSON.stringify(wanted);
    return value === text || pattern.test(value);
  };
}

// The trials that have exactly this value. If none has, those that the page shows with it, rounded to six digits.
export function trialsWithValue(key, text) {
  const matches = matcherOf(text);
  const exactly = allTrials.filter((trial) => key.values(trial).some(matches));
  const shown = key.shown ?? ((trial) => key.values(trial)[0]);
  const rounded = (value) => (Number.isFinite(value) && !Number.isInteger(value) ? Number(figure(value)) : value);
  const looksEqual = (trial) =>
    key.values(trial)[0] !== null && shown(trial) !== null && matches(rounded(shown(trial)));
  return exactly.length ? exactly : allTrials.filter(looksEqual);
}

export const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

export function trialsMeeting({ key, sign, value }) {
  if (sign in ORDERS) {
    const bound = parsedValue(value);
    const holds = ([own]) => isNumber(own) && isNumber(bound) && ORDERS[sign](own, bound);
    return allTrials.filter((trial) => holds(key.values(trial)));
  }
  const equal = new Set(choicesOf(value).flatMap((choice) => trialsWithValue(key, choice)));
  return allTrials.filter((trial) => equal.has(trial) !== (sign === "!="));
}
