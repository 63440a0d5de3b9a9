// The search box: any number of conditions as --where takes them, and free words. A trial must meet them all.

import { allTrials, data, rowOf } from "./data.js";
import { figure, isNumber } from "./values.js";
import { choicesOf, ORDERS, parsedValue, searchKeys, trialsMeeting, trialsWithValue, withoutQuoted } from "./where.js";

// What surrounds a word in a sentence of the answer.
const withoutPunctuation = (text) => text.replace(/^\(|[,.:;)]+$/g, "");

// A value may hold spaces, so it is the longest start of `text` that means something, or else the first word.
function leadingValue(key, sign, text) {
  const ends = [...withoutQuoted(text).matchAll(/\S+/g)].map((word) => word.index + word[0].length);
  const starts = ends.map((end) => text.slice(0, end));
  const isKnown = (value) =>
    sign in ORDERS
      ? isNumber(parsedValue(value))
      : choicesOf(value).every((choice) => trialsWithValue(key, choice).length);
  const known = starts.flatMap((start) => [start.replace(/[,.:;)]+$/, ""), start]).findLast(isKnown);
  return known ?? withoutPunctuation(starts.find((start) => !start.endsWith(",")) ?? text);
}

// Each condition starts at a whole key that a sign follows.
function parseQuery(query, keys) {
  const longestFirst = [...keys.keys()].sort((a, b) => b.length - a.length);
  const heads = [];
  for (const { 0: sign, index } of withoutQuoted(query).matchAll(/[=!<>]=|[=<>]/g)) {
    const from = heads.at(-1)?.end ?? 0;
    const before = query.slice(from, index).trimEnd();
    const isWhole = (name) => (from ? /[\s,(&]$/ : /^$|[\s,(&]$/).test(before.slice(0, -name.length));
    const name = longestFirst.find((name) => name && before.endsWith(name) && isWhole(name));
    if (name) heads.push({ name, sign, start: from + before.length - name.length, end: index + sign.length });
  }
  const texts = [query.slice(0, heads[0]?.start)];
  const conditions = heads.map(({ name, sign, end }, place) => {
    const text = query.slice(end, heads[place + 1]?.start).trim();
    const value = leadingValue(keys.get(name), sign, text);
    texts.push(text.slice(text.indexOf(value) + value.length));
    return { name, key: keys.get(name), sign, value };
  });
  const words = texts.flatMap((text) => text.match(/"[^"]*"|\S+(?:,\s+\S+)*/g) ?? []).map(withoutPunctuation);
  const fillers = ["", "and", "&&", "trial"];
  return { conditions, words: words.filter((word) => !fillers.includes(word.toLowerCase())) };
}

// For each trial, what free words are looked for in. A state such as "failed" is only that, and no part of other text.
function wordIndex() {
  return data.trials.map((trial, index) => {
    const row = data.rows[rowOf.get(index)];
    const values = [...data.configs.own[index], ...data.configs.shared].map(([, value]) => value);
    const texts = [trial.name, trial.sweep, trial.error, ...trial.tags, ...values];
    const flags = [trial.diverged && "diverged", trial.stoppedEarly && ["stopped", "early", "stopped_early"]];
    const figures = [data.score.values[index], ...data.columns.map((column) => column.values[rowOf.get(index)])];
    return {
      states: [trial.status, ...flags.flat(), ...(row?.marks ?? [])].filter(Boolean),
      text: texts
        .filter((text) => typeof text === "string")
        .join("\n")
        .toLowerCase(),
      numbers: [...values, ...figures].filter(Number.isFinite),
    };
  });
}

function trialsWithWord(index, word) {
  const lower = word.toLowerCase();
  const inState = allTrials.filter((trial) => index[trial].states.includes(lower));
  if (inState.length || ["failed", "finished", "running", "diverged"].includes(lower)) return inState;
  const number = parsedValue(word);
  if (!Number.isFinite(number)) return allTrials.filter((trial) => index[trial].text.includes(lower));
  const isEqual = (own) => own === number || Number(figure(own)) === number;
  // A number counts as text only where it stands alone, as in the trial id 3fa2c_00017 or in an error.
  const hasDigits = ({ text }) => text.split(/[^\da-z.]+/).includes(lower);
  const isTrialNumber = /^0\d+$/.test(word);
  return allTrials.filter((trial) => hasDigits(index[trial]) || (!isTrialNumber && index[trial].numbers.some(isEqual)));
}

function remarkOn({ conditions, words }, found) {
  const unknown = words.map((word) => word.match(/^([^=!<>]+)[=!<>]/)?.[1]).find(Boolean);
  const unordered = conditions.find(({ sign, value }) => sign in ORDERS && !isNumber(parsedValue(value)));
  const changed = conditions.find(({ key }) => key.hasChanged?.());
  if (unknown && !found.length) return `This file has no config key or metric “${unknown}”.`;
  if (unordered) return `${unordered.sign} needs a number on its right.`;
  return changed ? `${changed.name} changed during some trials; the search goes by its latest value.` : "";
}

// A function from a query to the trials that it finds, and a remark for the reader.
export function newSearch() {
  let keys, index;
  return (query) => {
    keys ??= searchKeys();
    index ??= wordIndex();
    // A pasted directory name or error may look like conditions.
    const isPasted = ({ names, error }) => names.includes(query) || (/^\w+: /.test(query) && error?.includes(query));
    const pasted = allTrials.filter((trial) => isPasted(data.trials[trial]));
    if (pasted.length && /[=<>:]/.test(query)) return { found: pasted, remark: "" };
    const parts = parseQuery(query, keys);
    const withAnyOf = (word) => choicesOf(word).flatMap((choice) => trialsWithWord(index, choice));
    const sets = [...parts.conditions.map(trialsMeeting), ...parts.words.map(withAnyOf)].map((own) => new Set(own));
    const found = allTrials.filter((trial) => sets.every((set) => set.has(trial)));
    return { found, remark: remarkOn(parts, found) };
  };
}
