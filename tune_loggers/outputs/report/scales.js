// Axes for the small charts, which are plain SVG.

// For an axis of content.py: `at(value)` is from 0 to 1, and `ticks` are pairs of such a place and its text.
function scaleOf(axis, tickGap = 0.12) {
  if (axis.kind === "category") {
    const count = axis.categories.length;
    const at = (value) => (value + 0.5) / count;
    const ticks = axis.categories.map((text, index) => [at(index), text]);
    return { at, ticks: ticks.filter((_, index) => index % Math.ceil(count / 12) === 0) };
  }
  const distinct = [...new Set(axis.values)].filter((value) => value !== null).sort((a, b) => a - b);
  if (!distinct.length) return { at: () => 0.5, ticks: [] };
  // Halved, so that the distance between the largest floats is a float too.
  const warp = axis.kind === "log" ? Math.log10 : (value) => value / 2;
  const [low, high] = [warp(distinct[0]), warp(distinct.at(-1))];
  const at = (value) => (high > low ? 0.03 + (0.94 * (warp(value) - low)) / (high - low) : 0.5);
  const ticks = [];
  for (const value of distinct.length <= 6 ? distinct : roundValues(distinct[0], distinct.at(-1), axis.kind)) {
    if (!ticks.length || at(value) - ticks.at(-1)[0] > tickGap) ticks.push([at(value), value]);
  }
  const digits = [3, 6, 12].find((n) => new Set(ticks.map(([, value]) => figure(value, n))).size === ticks.length);
  return { at, ticks: ticks.map(([place, value]) => [place, figure(value, Number.isInteger(value) ? 7 : digits)]) };
}

function roundValues(low, high, kind) {
  const values = [];
  if (kind === "log") {
    const factors = high / low > 300 ? [1] : [1, 2, 5];
    for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
      values.push(...factors.map((factor) => Number(`${factor}e${power}`)));
    }
  } else {
    const rough = high / 6 - low / 6;
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    for (let index = 0; index < 8; index++) values.push((Math.ceil(low / step) + index) * step);
  }
  return values.filter((value) => value >= low && value <= high);
}

const axisTitle = (axis, length) => shortened(axis.name, length) + (axis.kind === "log" ? " (log)" : "");

// A small chart with its axes drawn. `marks` gets functions from values to coordinates, and returns what to draw.
function smallChart(xAxis, yAxis, title, marks) {
  const [left, right, top, bottom] = [50, 264, 8, 156];
  const [xScale, yScale] = [scaleOf(xAxis, 0.18), scaleOf(yAxis)];
  const across = (place) => left + place * (right - left);
  const up = (place) => bottom - place * (bottom - top);
  const room = Math.max(Math.floor(36 / xScale.ticks.length), xAxis.kind === "category" ? 3 : 9);
  return svg(
    "svg",
    { viewBox: "0 0 276 198", role: "img", "aria-label": `${yAxis.name} against ${xAxis.name}` },
    yScale.ticks.flatMap(([place, text]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: up(place), y2: up(place) }),
      svg("text", { x: left - 5, y: up(place) + 4, "text-anchor": "end" }, shortened(text, 8)),
    ]),
    svg("line", { class: "axis", x1: left, x2: right, y1: bottom, y2: bottom }),
    xScale.ticks.map(([place, text]) =>
      svg("text", { x: across(place), y: bottom + 15, "text-anchor": "middle" }, shortened(text, room)),
    ),
    svg("text", { class: "name", x: across(0.5), y: bottom + 35, "text-anchor": "middle" }, title),
    marks((value) => across(xScale.at(value)), (value) => up(yScale.at(value))),
  );
}
