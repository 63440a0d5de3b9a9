// The keys and values of --where, by the rules of analysis/where.py. Both are tested against one table of conditions.

import { allTrials, data, rowOf } from "./data.js";
import { figure, isNumber } from "./values.js";

// Its message is for the reader.
export class NotUnderstood extends Error {}

const OWN_KEYS = ["status", "tag", "sweep", "trial"];
const NEED_NOT_OCCUR = ["status", "diverged", "stopped_early", "excluded"];

// Under PBT, --where goes by a later value than the table shows.
function configKeys() {
  const maps = ({ shared, own }) => [new Map(shared), own.map((pairs) => new Map(pairs))];
  const [[shared, own], [latestShared, latestOwn]] = [maps(data.configs), maps(data.latestConfigs)];
  const names = new Set([shared, latestShared, ...own, ...latestOwn].flatMap((map) => [...map.keys()]));
  return [...names].flatMap((name) => {
    const first = (...sources) => sources.find((source) => source.has(name))?.get(name) ?? null;
    const key = {
      values: (trial) => [first(latestOwn[trial], latestShared, own[trial], shared)],
      hasChanged: () => own.some((config, trial) => config.has(name) && latestOwn[trial].has(name)),
    };
    return [name, `config/${name}`].map((spelling) => [spelling, key]);
  });
}

// By name. `values` gives a trial's: one, but several of its tags and names. Of two keys of one name, the later counts.
export function searchKeys() {
  const key = (value) => ({ values: (trial) => [value(trial) ?? null] });
  const hasMark = (mark) => key((trial) => data.rows[rowOf.get(trial)]?.marks.includes(mark));
  function lastValues(trials, values) {
    const byTrial = new Map(trials?.map((trial, at) => [trial, values[at]]));
    return values ? key((trial) => (trials ? byTrial.get(trial) : values[trial])) : { isLeftOut: true };
  }
  return new Map([
    ...data.columns.map(({ title, values }) => [title, key((trial) => values[rowOf.get(trial)])]),
    ...["contender", "pareto"].map((mark) => [mark, hasMark(mark)]),
    ...data.facts.map(([name, values]) => [name, key((trial) => values[trial])]),
    ...data.lastValues.map(([name, trials, values]) => [name, lastValues(trials, values)]),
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

// A function that tells whether a value is the one that someone typed, perhaps as it is shown, with six digits.
function matcherOf(text) {
  const [wanted, pattern] = [parsedValue(text), globPattern(text)];
  const mayBeRounded = Number.isFinite(wanted) && Number(figure(wanted, 4)) !== wanted;
  const roundsToIt = (value) => mayBeRounded && value % 1 !== 0 && Number.isFinite(value) && +figure(value) === wanted;
  const isEqual = (value) => Object.is(value, wanted) || (value <= wanted && value >= wanted);
  return (value) => {
    if (isNumber(value))
      return isNumber(wanted) && (isEqual(value) || (typeof value === "number" && roundsToIt(value)));
    if (typeof value !== "string") return value === wanted;
    if (Array.isArray(wanted)) return value[0] === "[" && JSON.stringify(parsedValue(value)) === JSON.stringify(wanted);
    return value === text || pattern.test(value);
  };
}

const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

// The parts of a condition, if --where would take it.
function checkedCondition(text, keys) {
  const [, name, sign, value] = text.match(/^([^=!<>]*[^=!<>\s])\s*(==|!=|<=|>=|=|<|>)(?![=<>])\s*(.*)$/s) ?? [];
  const [key, refuse] = [keys.get(name), (message) => new NotUnderstood(message)];
  if (!name) throw refuse(`Cannot read the condition '${text}': write KEY=VALUE, or use != < <= > or >=.`);
  if (sign in ORDERS && (OWN_KEYS.includes(name) || !isNumber(parsedValue(value)))) {
    throw refuse(`In '${text}', ${sign} needs a numeric key on its left and a number on its right.`);
  }
  if (!key) {
    const near = [...keys.keys()].filter((one) => one.includes(name) && !one.startsWith("config/")).sort();
    const hint = near.length ? ` Did you mean '${near.slice(0, 3).join("' or '")}'?` : "";
    throw refuse(`No trial has the config key or metric '${name}'.${hint}`);
  }
  if (key.isLeftOut) throw refuse(`This file has no room for the last values of '${name}'; --where can search them.`);
  if (allTrials.some((trial) => key.values(trial)[0] === "***")) {
    throw refuse(`'${name}' is masked as a credential, so it can be compared only with --no-mask-secrets.`);
  }
  const choices = name === "trial" && /^[^'"].*=/s.test(value) ? [value] : choicesOf(value);
  for (const status of name === "status" ? choices : []) {
    if (!data.statuses.some((one) => globPattern(status).test(one))) {
      throw refuse(`There is no status '${status}'. Choose from ${data.statuses.join(", ")}.`);
    }
  }
  return { name, key, sign, value, choices };
}

// Whether some trial has the condition's last value, as with "run failed", whose last word is then no state.
export function isKnownValue(text, keys) {
  const [, name, value] = text.match(/^(.*?)\s*[=!]?=\s*(.*)$/s) ?? [];
  const [key, matches] = [keys.get(name), matcherOf(choicesOf(value ?? "").at(-1))];
  return key?.values && allTrials.some((trial) => key.values(trial).some(matches));
}

// The trials that meet a condition, and what --where would warn of.
export function meaningOf(text, keys) {
  const { name, key, sign, value, choices } = checkedCondition(text, keys);
  const remarks = key.hasChanged?.()
    ? [`${name} changed during some trials; the search goes by its latest value.`]
    : [];
  if (sign in ORDERS) {
    const [bound, values] = [parsedValue(value), allTrials.map((trial) => key.values(trial)[0])];
    const word = values.findLast((own) => typeof own === "string");
    if (word !== undefined) remarks.push(`${text} leaves out trials whose value is text, such as '${word}'.`);
    return {
      remarks,
      found: allTrials.filter((trial) => isNumber(values[trial]) && ORDERS[sign](values[trial], bound)),
    };
  }
  const equal = new Set();
  for (const choice of choices) {
    const matches = matcherOf(choice);
    const own = allTrials.filter((trial) => key.values(trial).some(matches));
    if (!own.length && !NEED_NOT_OCCUR.includes(name)) remarks.push(`In ${text}, '${choice}' matches no trial.`);
    for (const trial of own) equal.add(trial);
  }
  return { remarks, found: allTrials.filter((trial) => equal.has(trial) !== (sign === "!=")) };
}
