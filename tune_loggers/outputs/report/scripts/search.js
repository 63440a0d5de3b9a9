// The search box: any number of conditions as --where takes them, and free words. A trial must meet them all.

import { allTrials, data, rowOf } from "./data.js";
import { counted, exactText, figure } from "./values.js";
import { choicesOf, isKnownValue, meaningOf, NotUnderstood, parsedValue, searchKeys, withoutQuoted } from "./where.js";

const MARKS = ["diverged", "stopped_early", "contender", "pareto"];
const isState = (word) => [...data.statuses, ...MARKS].includes(word.toLowerCase());
const isLogic = (word) => /^(or|not|\|\|?|!.*)$/i.test(word);

function endsInWord(condition, keys) {
  const word = condition.match(/[=<>]\s*\S.*(?<![,\s])\s+(\S+)$/s)?.[1];
  return word && (isState(word) || isLogic(word)) && !isKnownValue(condition, keys);
}

// Each condition starts at a whole key that a sign follows. Text before the first is free words.
function conditionStarts(query, keys) {
  const longestFirst = [...keys.keys()].sort((a, b) => b.length - a.length);
  const starts = [];
  let from = 0;
  for (const { 0: sign, index } of withoutQuoted(query).matchAll(/[=!<>]*[=<>]/g)) {
    const before = query.slice(from, index).trimEnd();
    const isWhole = (name) => (from ? /[\s,&|]$/ : /^$|\s$/).test(before.slice(0, -name.length));
    // An unknown key starts a condition too, which then gets the message of --where.
    const unknown = before.match(from ? /(?<=\s)[\w/.]+$/ : /\S*$/)?.[0];
    const name = longestFirst.find((name) => name && before.endsWith(name) && isWhole(name)) ?? unknown;
    if (name === undefined) continue;
    starts.push(from + before.length - name.length);
    from = index + sign.length;
  }
  return starts;
}

// A value may hold spaces, as in --where. So after a condition, only a state such as "failed" is a word of its own.
function parseQuery(query, keys) {
  const starts = conditionStarts(query, keys);
  const words = query.slice(0, starts[0]).match(/"[^"]*"|\S+(?:,\s+\S+)*/g) ?? [];
  const conditions = starts.map((start, place) => {
    let text = query.slice(start, starts[place + 1]).trim();
    if (place + 1 < starts.length) text = text.replace(/(,|&&|\sand)$/, "").trimEnd();
    while (endsInWord(text, keys)) {
      words.push(text.split(/\s+/).at(-1));
      text = text.replace(/\s+\S+$/, "");
    }
    if (text.endsWith("||")) words.push("||");
    return text;
  });
  if (words.some(isLogic)) {
    throw new NotUnderstood(
      `'${query}' looks like several conditions, but the search has no “or” and no “not”. ` +
        "Write KEY=A,B for one of several values, and KEY!=A, such as status!=failed, for all others.",
    );
  }
  return { conditions, words: words.filter((word) => !["and", "&&"].includes(word.toLowerCase())) };
}

// For each trial, what free words are looked for in. A state such as "failed" is only that, and no part of other text.
function wordIndex() {
  return data.trials.map((trial, index) => {
    const row = data.rows[rowOf.get(index)];
    const values = [...data.configs.own[index], ...data.configs.shared].map(([, value]) => value);
    const texts = [trial.name, trial.sweep, trial.error, trial.note, ...trial.tags, ...values];
    const flags = [trial.diverged && "diverged", trial.stoppedEarly && ["stopped", "early", "stopped_early"]];
    const figures = [data.score.values[index], ...data.columns.map((column) => column.values[rowOf.get(index)])];
    const spelt = [...values, ...figures.filter((value) => typeof value === "number")].filter(isWordValue);
    return {
      states: [trial.status, ...flags.flat(), ...(row?.marks ?? [])].filter(Boolean),
      words: spelt.map((value) => exactText(value).toLowerCase()),
      text: texts
        .filter((text) => typeof text === "string")
        .join("\n")
        .toLowerCase(),
      numbers: [...values, ...figures].filter(Number.isFinite),
    };
  });
}

// None, True, False, NaN and the infinities.
const isWordValue = (value) => !["string", "bigint"].includes(typeof value) && !Number.isFinite(value);

function trialsWithWord(index, word) {
  const lower = word.toLowerCase();
  const inState = allTrials.filter((trial) => index[trial].states.includes(lower));
  if (inState.length || isState(lower)) return inState;
  const number = parsedValue(word);
  if (!Number.isFinite(number)) {
    return allTrials.filter((trial) => index[trial].text.includes(lower) || index[trial].words.includes(lower));
  }
  const isEqual = (own) => own === number || Number(figure(own)) === number;
  // A number counts as text only where it stands alone, as in the trial id 3fa2c_00017 or in an error.
  const hasDigits = ({ text }) => text.split(/[^\da-z.]+/).includes(lower);
  const isTrialNumber = /^0\d+$/.test(word);
  return allTrials.filter((trial) => hasDigits(index[trial]) || (!isTrialNumber && index[trial].numbers.some(isEqual)));
}

// A function from a query to the trials that it finds, and a remark for the reader.
export function newSearch() {
  let keys, index;

  function search(query) {
    const { conditions, words } = parseQuery(query, keys);
    const meanings = conditions.map((text) => meaningOf(text, keys));
    const withAnyOf = (word) => choicesOf(word).flatMap((choice) => trialsWithWord(index, choice));
    const sets = [...meanings.map(({ found }) => found), ...words.map(withAnyOf)].map((own) => new Set(own));
    const found = allTrials.filter((trial) => sets.every((set) => set.has(trial)));
    const wanted = [...conditions, ...words.map((word) => `the word '${word}'`)].join(" and ");
    const none = `No trial has ${wanted}: the filter left none of ${counted(allTrials.length, "trial")}.`;
    return { found, remark: found.length ? meanings.flatMap(({ remarks }) => remarks).join(" ") : none };
  }

  return (query) => {
    keys ??= searchKeys();
    index ??= wordIndex();
    // A pasted directory name, error or name from the answer may look like conditions.
    const name = query.match(/\(trial (.+)\)$/)?.[1] ?? query;
    const isPasted = (trial) =>
      [trial.name, ...trial.names].includes(name) || (/^\w+: /.test(query) && trial.error?.includes(query));
    const pasted = allTrials.filter((trial) => isPasted(data.trials[trial]));
    if (pasted.length && /[=<>:]/.test(query)) return { found: pasted, remark: "" };
    try {
      return search(query);
    } catch (error) {
      if (error instanceof NotUnderstood) return { found: [], remark: error.message };
      throw error;
    }
  };
}
