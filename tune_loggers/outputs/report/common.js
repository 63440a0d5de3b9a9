// What all parts of the page share. The scripts are joined into one module, in the order that page.py lists them.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const darkMode = matchMedia("(prefers-color-scheme: dark)");

// Children are appended as nodes or as text, so a user's text can never become markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function figure(number, digits = 6) {
  const rounded = Number(number.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e7) ? rounded.toExponential() : String(rounded);
}

// Call `draw` at most once a frame, however often this is asked for.
function oncePerFrame(draw) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    requestAnimationFrame(() => {
      isDue = false;
      draw();
    });
  };
}

function whenWidthChanges(element, draw) {
  let width = element.clientWidth;
  addEventListener("resize", () => {
    if (element.clientWidth !== width) draw();
    width = element.clientWidth;
  });
}

// The rows that are ticked in the table, and the trials inside the brushes of the parallel coordinates.
const selection = {
  rows: new Set(),
  brushed: null,
  listeners: [],
  onClear: [],
  // All selected trials, or null if nothing is being selected.
  trials() {
    if (!this.rows.size && !this.brushed) return null;
    return new Set([...(this.brushed ?? []), ...[...this.rows].flatMap((row) => data.rows[row].trials)]);
  },
  changed() {
    for (const button of document.querySelectorAll(".clear")) button.hidden = !this.trials();
    for (const listener of this.listeners) listener();
  },
  clear() {
    this.rows.clear();
    this.brushed = null;
    for (const listener of this.onClear) listener();
    this.changed();
  },
};
for (const button of document.querySelectorAll(".clear")) button.addEventListener("click", () => selection.clear());

// Each trial's curve for a metric is a list of indices into data.arrays, which are unpacked when first needed.
const ARRAY_TYPES = { uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array, float64: Float64Array };
const unpacked = new Map();
function array(index) {
  if (!unpacked.has(index)) {
    const [type, encoded] = data.arrays[index].split(":");
    const text = atob(encoded);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    unpacked.set(index, Float64Array.from(new ARRAY_TYPES[type](bytes.buffer)));
  }
  return unpacked.get(index);
}
