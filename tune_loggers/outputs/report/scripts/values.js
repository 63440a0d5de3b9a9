// Ordering and printing values: numbers, long integers, text, flags and null.

export const isNumber = (value) => typeof value === "number" || typeof value === "bigint";
export const isMissing = (value) => value === null || Number.isNaN(value);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const stepText = (step) => step.toLocaleString("en", { maximumFractionDigits: 6 });

// As Python's %g has it, so that a number reads the same here as in the verdict.
export function figure(number, digits = 6) {
  const [fraction, power] = number.toExponential(digits - 1).split("e");
  if (power >= -4 && power < Math.max(digits, 6)) return String(Number(`${fraction}e${power}`));
  return `${Number(fraction)}e${power[0]}${power.slice(1).padStart(2, "0")}`;
}

// With at least `digits`, and with more where that tells it from its neighbours or from a whole number.
export function hoverText(value, neighbours, digits) {
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return value.toLocaleString("en");
  const others = [Math.round(value), ...neighbours].filter((other) => Number.isFinite(other) && other !== value);
  const tellsApart = (count) => others.every((other) => figure(other, count) !== figure(value, count));
  return figure(value, [digits, digits + 1, digits + 2, digits + 3].find(tellsApart) ?? digits);
}

export function exactText(value) {
  const words = { null: "None", true: "True", false: "False", Infinity: "inf", "-Infinity": "-inf" };
  return typeof value === "string" ? value : (words[value] ?? String(value));
}

export const textOf = (value) =>
  Number.isFinite(value) && !Number.isSafeInteger(value) ? figure(value) : exactText(value);

const wordOrder = new Intl.Collator("en", { numeric: true });

// YAML reads 1e-3 as text.
const asNumber = (value) => (typeof value === "string" && /^[-+]?[\d.]+(e[-+]?\d+)?$/i.test(value) ? +value : value);

// Numbers in order, and then words.
export function compareValues(first, second) {
  const [a, b] = [first, second].map((value) => (Number.isNaN(asNumber(value)) ? value : asNumber(value)));
  const [isNumberA, isNumberB] = [a, b].map((value) => isNumber(value) && !isMissing(value));
  if (isNumberA && isNumberB) return (a > b) - (a < b);
  return isNumberB - isNumberA || wordOrder.compare(exactText(a), exactText(b));
}

function withoutMiddle(text, length) {
  const half = Math.floor((length - 1) / 2);
  // The halves of two numbers would read as one.
  const [start, end] = [text.slice(0, half).replace(/=[\d.]+$/, "="), text.slice(-half).replace(/^[\d.]+,/, ",")];
  return text.length > length ? `${start}…${end}` : text;
}

// Texts of about `length` at most, such that those that differ still do. Where that fails, they stay whole.
export function shortenedApart(texts, length) {
  const long = [...new Set(texts)].filter((text) => text.length > length);
  const isShared = (at) => long.every((text) => text.at(at) !== undefined && text.at(at) === long[0].at(at));
  let [head, tail] = [0, 0];
  while (long.length > 1 && isShared(head)) head++;
  while (long.length > 1 && isShared(-1 - tail)) tail++;
  const differing = (text) => {
    const [start, end] = [Math.max(head - 3, 0), Math.min(text.length - tail + 3, text.length)];
    return withoutMiddle(`${start ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`, length);
  };
  const ways = [(text) => withoutMiddle(text, length), differing];
  const shorten = ways.find((way) => new Set(long.map(way)).size === long.length) ?? String;
  return texts.map((text) => (text.length > length ? shorten(text) : text));
}
