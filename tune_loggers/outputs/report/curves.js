// The curves, drawn by BokehJS. It is given only numbers and colours, since it would read some text as TeX or HTML.

// TensorBoard's moving average, as in analysis/lines.py. It starts again at each break.
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    [sum, total] = Number.isNaN(value) ? [0, 0] : [weight * sum + value, weight * total + 1];
    return sum / total;
  });
}

// What to draw, the best first: `isFront` lines are coloured, and `legend` says what the colours mean.
function chooseLines(metric) {
  const series = colour("series").split(/,\s*/);
  const selected = selection.trials();
  const sweeps = [...new Set(data.trials.map((trial) => trial.sweep))];
  const packedOf = (index) => (data.grouped ? metric.means[index] : metric.trials[data.rows[index].trials[0]]);
  const drawn = [...data.rows.keys()].filter(packedOf);
  const front = selected
    ? drawn.filter((index) => data.rows[index].trials.some((trial) => selected.has(trial)))
    : drawn.slice(0, series.length);
  const bySweep = !data.grouped && !selected && sweeps.length > 1 && sweeps.length <= series.length;
  const isOneColour = front.length > series.length;
  const places = new Map(front.map((index, place) => [index, place]));
  const [lines, legend] = [[], []];
  for (const index of drawn) {
    const row = data.rows[index];
    const trial = data.trials[row.trials[0]];
    const isFront = places.has(index);
    const own = bySweep ? series[sweeps.indexOf(trial.sweep)] : isFront && series[isOneColour ? 0 : places.get(index)];
    const hasFailed = !data.grouped && trial.status === "failed";
    const name = row.name + (hasFailed ? " (failed)" : "");
    const config = trial.turns ? "" : row.label;
    const line = { name, config, packed: packedOf(index), isFront, turns: trial.turns, colour: own || colour("faint") };
    const faintness = selected ? 0.2 : 0.55;
    lines.push({ ...line, width: isFront && !isOneColour ? 2 : 1, alpha: isFront ? 1 : faintness, isDashed: hasFailed });
    if (isFront && !isOneColour && !bySweep) legend.push([own, config.length && config.length < 40 ? `${name}: ${config}` : name]);
    for (const seed of data.grouped && selected ? row.trials.filter((t) => selected.has(t) && metric.trials[t]) : []) {
      const isDashed = data.trials[seed].status === "failed";
      lines.push({ ...line, name: data.trials[seed].name, packed: metric.trials[seed], width: 1, alpha: 0.5, isDashed });
    }
  }
  if (bySweep) legend.push(...sweeps.map((sweep, index) => [series[index], sweep]));
  if (isOneColour) legend.push([series[0], `${front.length} selected`]);
  if (!bySweep && drawn.length > front.length) legend.push([colour("faint"), `${drawn.length - front.length} more`]);
  return { lines, legend };
}

function extent(arrays, isLog) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  if (low > high) return [1, 10];
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const margin = 0.03 * (warp(high) - warp(low)) || 0.05 * Math.abs(warp(high)) || 1;
  return [unwarp(warp(low) - margin), unwarp(warp(high) + margin)];
}

function showCurves() {
  const LIMIT = 1e300; // Beyond it, the arithmetic of an axis overflows.
  const HOVER_PIXELS = 40;
  let plot, view, sources, lines, whole;
  const isLog = () => byId("log").checked;

  function withPoints(line) {
    const weight = Number(byId("smooth").value);
    const [xs, raw, margins] = line.packed.map(array);
    const values = weight ? smoothed(raw, weight) : raw;
    const ys = values.map((value) => (isLog() && value <= 0 ? NaN : Math.max(-LIMIT, Math.min(value, LIMIT))));
    return { ...line, xs, ys, raw, values, margins: margins && line.isFront && line.width > 1 ? margins : null };
  }

  function band({ xs, values, margins }) {
    const known = [...xs.keys()].filter((at) => Math.abs(values[at]) + margins[at] < LIMIT);
    const edge = (at, side) => Math.max(values[at] + side * margins[at], isLog() ? whole.y[0] / 10 : -LIMIT);
    const back = [...known].reverse();
    return [[...known, ...back].map((at) => xs[at]), [...known.map((at) => edge(at, 1)), ...back.map((at) => edge(at, -1))]];
  }

  // Points that no line would show: a lone one, and the first after each of PBT's exploits.
  function marks({ xs, ys, raw, turns, colour, isFront }) {
    if (xs.length === 1) return [{ x: xs[0], y: ys[0], colour, marker: "circle" }];
    const after = turns && isFront ? [...xs.keys()].filter((at) => Number.isNaN(raw[at - 1])) : [];
    return after.map((at) => ({ x: xs[at], y: ys[at], colour, marker: "diamond" }));
  }

  function fill() {
    const chosen = chooseLines(data.metrics[byId("metric").selectedIndex]);
    // Later lines cover earlier ones, so the best come last.
    lines = chosen.lines.map(withPoints).reverse().sort((a, b) => a.isFront - b.isFront);
    whole = { x: extent(lines.map((line) => line.xs)), y: extent(lines.map((line) => line.ys), isLog()) };
    const columns = (rows, names) => Object.fromEntries(names.map((name) => [name, rows.map((row) => row[name])]));
    for (const [source, isDashed] of [[sources.solid, false], [sources.dashed, true]]) {
      source.data = columns(lines.filter((line) => line.isDashed === isDashed), ["xs", "ys", "colour", "width", "alpha"]);
    }
    const bands = lines.filter((line) => line.margins).map((line) => [...band(line), line.colour]).filter(([xs]) => xs.length);
    sources.bands.data = columns(bands.map(([xs, ys, colour]) => ({ xs, ys, colour })), ["xs", "ys", "colour"]);
    if (!isLog()) whole.y = extent([...lines.map((line) => line.ys), ...bands.map(([, ys]) => ys)]);
    const points = lines.flatMap(marks);
    sources.marks.data = columns(points, ["x", "y", "colour", "marker"]);
    const hasTurns = points.some((point) => point.marker === "diamond");
    byId("legend").replaceChildren(
      ...chosen.legend.map(([colour, text]) => html("li", {}, html("span", { class: "swatch", style: `color: ${colour}` }), text)),
      ...(hasTurns ? [html("li", {}, "◆ went on from other weights")] : []),
    );
    const hidden = isLog() ? lines.reduce((sum, line) => sum + line.values.filter((value) => value <= 0).length, 0) : 0;
    byId("hidden-points").textContent = hidden ? `A log scale cannot show the ${hidden} points at or below 0.` : "";
  }

  function resetZoom() {
    plot.x_range.setv({ start: whole.x[0], end: whole.x[1] });
    plot.y_range.setv({ start: whole.y[0], end: whole.y[1] });
  }

  function zoom(factor, right = 0, up = 0) {
    for (const [range, shift, log] of [[plot.x_range, right, false], [plot.y_range, up, isLog()]]) {
      const [start, end] = [range.start, range.end].map(log ? Math.log : Number);
      const [middle, half] = [(start + end) / 2 + shift * (end - start), (factor * (end - start)) / 2];
      const [newStart, newEnd] = [middle - half, middle + half].map(log ? Math.exp : Number);
      range.setv({ start: newStart, end: newEnd });
    }
  }

  function newPlot() {
    const range = () => new Bokeh.Range1d({ start: 1, end: 10 });
    const made = Bokeh.Plotting.figure({
      tools: [], toolbar_location: null, sizing_mode: "stretch_both", x_range: range(), y_range: range(),
      y_axis_type: isLog() ? "log" : "linear", background_fill_color: null, border_fill_color: null, outline_line_color: null,
    });
    for (const axis of [...made.below, ...made.left]) {
      axis.setv({
        axis_line_color: colour("faint"), major_tick_line_color: colour("faint"), minor_tick_line_color: null,
        major_label_text_color: colour("quiet"), major_label_text_font: "system-ui, sans-serif", major_label_text_font_size: "12px",
      });
    }
    for (const grid of made.center) grid.grid_line_color = colour("rule");
    return made;
  }

  // A new plot, since Bokeh cannot change the scale of one. Its own colours are set here too.
  async function rebuild() {
    plot = newPlot();
    sources = Object.fromEntries(["bands", "dashed", "solid", "marks"].map((name) => [name, new Bokeh.ColumnDataSource()]));
    fill();
    resetZoom();
    const field = (name) => ({ field: name });
    const path = { xs: field("xs"), ys: field("ys") };
    const stroke = { ...path, line_color: field("colour"), line_width: field("width"), line_alpha: field("alpha"), line_join: "round" };
    plot.patches({ ...path, fill_color: field("colour"), fill_alpha: 0.16, line_color: null, source: sources.bands });
    plot.multi_line({ ...stroke, line_dash: "dashed", source: sources.dashed });
    plot.multi_line({ ...stroke, source: sources.solid });
    plot.scatter({ x: field("x"), y: field("y"), marker: field("marker"), size: 11, color: field("colour"), source: sources.marks });
    view?.model.document.clear(); // That removes the old plot's view too.
    view = null;
    byId("plot").replaceChildren();
    view = await Bokeh.Plotting.show(plot, byId("plot"));
    await view.ready;
    byId("chart").dataset.drawn = byId("metric").selectedIndex; // Tests and benchmarks wait for this.
  }

  function nearest(x, y) {
    const { x_scale: across, y_scale: up } = view.frame;
    const [from, to] = [across.invert(x - HOVER_PIXELS), across.invert(x + HOVER_PIXELS)];
    let best = { distance: HOVER_PIXELS };
    for (const line of lines) {
      line.xs.forEach((step, at) => {
        if (step < from || step > to) return;
        const [left, top] = [across.compute(step), up.compute(line.ys[at])];
        const distance = Math.hypot(left - x, top - y) + (line.isFront ? 0 : 3);
        if (distance <= best.distance) best = { distance, line, at, left, top };
      });
    }
    return best;
  }

  function hover(event) {
    const box = byId("chart").getBoundingClientRect();
    const isInside = view && event.type !== "pointerleave";
    const { line, at, left, top } = isInside ? nearest(event.clientX - box.left, event.clientY - box.top) : {};
    byId("dot").hidden = byId("tip").hidden = !line;
    if (!line) return;
    const margin = line.margins?.[at] ? ` ± ${figure(line.margins[at], 3)}` : "";
    const value = `${byId("metric").value}: ${figure(line.raw[at])}${margin}`;
    byId("tip").textContent = [line.name, line.config, `${data.xLabel}: ${line.xs[at]}`, value].filter(Boolean).join("\n");
    byId("dot").style.cssText = `left: ${left}px; top: ${top}px; background: ${line.colour}`;
    const side = left < box.width / 2 ? `left: ${left + 12}px` : `right: ${box.width - left + 12}px`;
    byId("tip").style.cssText = `${side}; top: ${Math.max(0, Math.min(top, box.height - 110))}px`;
  }

  // Not Bokeh's own box zoom, which takes a short pause before the drag for another gesture.
  function zoomByDragging(chart, box) {
    let start = null;
    const place = (event) => [event.clientX - chart.getBoundingClientRect().left, event.clientY - chart.getBoundingClientRect().top];
    const corners = (event) => [0, 1].flatMap((axis) => [start[axis], place(event)[axis]].sort((a, b) => a - b));
    chart.addEventListener("pointerdown", (event) => {
      if (view && event.button === 0 && event.pointerType !== "touch") start = place(event); // A finger scrolls.
    }, true);
    addEventListener("pointermove", (event) => {
      if (!start) return;
      const [left, right, top, bottom] = corners(event);
      box.style.cssText = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
      box.hidden = false;
    }, true);
    addEventListener("pointerup", (event) => {
      if (!start) return;
      const [left, right, top, bottom] = corners(event);
      const { x_scale: across, y_scale: up } = view.frame;
      if (right - left > 5) plot.x_range.setv({ start: across.invert(left), end: across.invert(right) });
      if (bottom - top > 5) plot.y_range.setv({ start: up.invert(bottom), end: up.invert(top) });
      [start, box.hidden] = [null, true];
    }, true);
  }

  let building = Promise.resolve(); // One at a time, or quick changes would leave two plots.
  const rebuildNext = () => (building = building.then(rebuild));
  const refill = oncePerFrame(() => building.then(fill));
  byId("metric").append(...data.metrics.map(({ name }) => html("option", { value: name }, name)));
  byId("x-label").textContent = data.xLabel;
  for (const control of [byId("metric"), byId("log"), darkMode]) control.addEventListener("change", rebuildNext);
  byId("smooth").addEventListener("input", () => {
    byId("weight").textContent = byId("smooth").value;
    refill();
  });
  byId("zoom-in").addEventListener("click", () => zoom(2 / 3));
  byId("zoom-out").addEventListener("click", () => zoom(3 / 2));
  byId("zoom-reset").addEventListener("click", resetZoom);
  for (const type of ["pointermove", "pointerdown", "pointerleave"]) byId("chart").addEventListener(type, hover, true);
  byId("chart").addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, 0.1], ArrowDown: [0, -0.1] }[event.key];
    if (!move) return;
    event.preventDefault();
    zoom(1, ...move);
  });
  zoomByDragging(byId("chart"), byId("zoom-box"));
  selection.listeners.push(refill);
  rebuildNext();
}

if (byId("curves")) showCurves();
