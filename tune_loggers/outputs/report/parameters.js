// Parallel coordinates that filter, and the result against each parameter.

// The trials from the worst to the best, which is also the order to draw them in, each with its colour.
function trialsByScore() {
  const { values } = data.score;
  const shown = [...data.trials.keys()].filter((trial) => !data.trials[trial].isReplaced);
  const isRanked = (trial) => values[trial] !== null && data.trials[trial].status !== "failed";
  const ranked = shown.filter(isRanked).sort((a, b) => (values[a] - values[b]) * (data.lowerIsBetter ? -1 : 1));
  const firstPlace = new Map(ranked.map((trial, place) => [values[trial], place]).reverse()); // Ties share a colour.
  function shade(trial) {
    const share = ranked.length > 1 ? (2 * firstPlace.get(values[trial])) / (ranked.length - 1) : 2;
    const [from, to, mix] = share < 1 ? ["worst", "middle", share] : ["middle", "best", share - 1];
    return `color-mix(in oklab, var(--${to}) ${Math.round(100 * mix)}%, var(--${from}))`;
  }
  const unranked = shown.filter((trial) => !isRanked(trial));
  return [
    ...unranked.map((trial) => [trial, data.trials[trial].status === "failed" ? "var(--bad)" : "var(--faint)"]),
    ...ranked.map((trial) => [trial, shade(trial)]),
  ];
}

function trialMark(tag, trial, attributes) {
  const { name, status } = data.trials[trial];
  const title = svg("title", {}, `${name} (${status}), ${data.score.name}: ${data.score.shown[trial] || "none"}`);
  return svg(tag, { class: status === "failed" ? "trial failed" : "trial", "data-trial": trial, ...attributes }, title);
}

function dimUnselected() {
  const selected = selection.trials();
  for (const mark of byId("parameters").querySelectorAll(".trial")) {
    mark.classList.toggle("dimmed", selected !== null && !selected.has(Number(mark.dataset.trial)));
  }
}

function showParallelCoordinates(trials) {
  const [TOP, BOTTOM, HEIGHT] = [34, 290, 330];
  const NO_VALUE = -0.1; // A place below each axis, for trials that have none on it.
  const axes = [...data.axes, data.score].map((axis) => {
    const scale = scaleOf(axis);
    return { ...axis, scale, places: axis.values.map((value) => (value === null ? NO_VALUE : scale.at(value))), brush: null };
  });
  const up = (place) => BOTTOM - place * (BOTTOM - TOP);

  function showBrush(axis) {
    const [low, high] = axis.brush ?? [0, 0];
    axis.box.setAttribute("y", up(high));
    axis.box.setAttribute("height", up(low) - up(high));
  }

  const filter = oncePerFrame(() => {
    const active = axes.filter((axis) => axis.brush);
    const isInside = (trial) => active.every(({ places, brush }) => places[trial] >= brush[0] && places[trial] <= brush[1]);
    selection.brushed = active.length ? new Set(trials.map(([trial]) => trial).filter(isInside)) : null;
    selection.changed();
  });

  function setBrush(axis, ends) {
    axis.brush = ends && ends.map((end) => Math.max(NO_VALUE - 0.03, Math.min(end, 1))).sort((a, b) => a - b);
    showBrush(axis);
    filter();
  }

  function handle(axis, x) {
    let start = null;
    const placeOf = (event) => (BOTTOM - event.clientY + event.target.ownerSVGElement.getBoundingClientRect().top) / (BOTTOM - TOP);
    return svg("rect", {
      class: "handle", x: x - 18, y: TOP - 6, width: 36, height: HEIGHT - TOP, tabindex: 0, role: "group",
      "aria-label": `Filter by ${axis.name}: the up and down arrows move the range, with Shift they resize it, and Escape clears it`,
      onpointerdown(event) {
        event.preventDefault();
        event.target.setPointerCapture(event.pointerId);
        start = placeOf(event);
        setBrush(axis, null); // So a click without a drag clears it.
      },
      onpointermove(event) {
        if (start !== null && Math.abs(placeOf(event) - start) > 0.01) setBrush(axis, [start, placeOf(event)]);
      },
      onlostpointercapture: () => (start = null),
      onkeydown(event) {
        if (event.key === "Escape") setBrush(axis, null);
        const step = { ArrowUp: 0.05, ArrowDown: -0.05 }[event.key];
        if (!step) return;
        event.preventDefault();
        const [low, high] = axis.brush ?? [];
        setBrush(axis, axis.brush ? [event.shiftKey ? low : low + step, high + step] : step > 0 ? [0.75, 1] : [0, 0.25]);
      },
    });
  }

  function draw() {
    const width = Math.max(byId("parallel").clientWidth, 110 * axes.length);
    const gap = (width - 130) / (axes.length - 1);
    const across = (index) => 70 + index * gap;
    const lines = trials.map(([trial, stroke]) => {
      const points = axes.map((axis, index) => `${across(index).toFixed(1)},${up(axis.places[trial]).toFixed(1)}`);
      return trialMark("path", trial, { d: `M${points.join("L")}`, style: `stroke: ${stroke}` });
    });
    const drawnAxes = axes.flatMap((axis, index) => {
      const [x, isLast] = [across(index), index === axes.length - 1];
      const lacks = trials.some(([trial]) => axis.values[trial] === null) ? [[NO_VALUE, "none"]] : [];
      const anchor = isLast ? { x: width - 2, "text-anchor": "end" } : index ? { x, "text-anchor": "middle" } : { x: 30 };
      axis.box = svg("rect", { class: "brush", x: x - 8, width: 16 });
      showBrush(axis);
      return [
        svg("line", { class: "axis", x1: x, x2: x, y1: TOP, y2: BOTTOM }),
        svg("text", { class: "name", y: 16, ...anchor }, axisTitle(axis, Math.floor(gap / 9))),
        ...[...axis.scale.ticks, ...lacks].map(([place, text]) =>
          svg("text", { x: x + (isLast ? 6 : -6), y: up(place) + 4, "text-anchor": isLast ? "start" : "end" }, shortened(text, 10)),
        ),
        axis.box,
        handle(axis, x),
      ];
    });
    byId("parallel").replaceChildren(svg("svg", { width, height: HEIGHT }, lines, drawnAxes));
    dimUnselected();
  }

  selection.onClear.push(() => axes.forEach((axis) => setBrush(axis, null)));
  whenWidthChanges(byId("parallel"), draw);
  draw();
}

function showScatter(trials) {
  const scored = trials.filter(([trial]) => data.score.values[trial] !== null);
  byId("scatter-title").hidden = !scored.length;
  byId("scatter-title").textContent = `The ${axisTitle(data.score, 200)} against each parameter`;
  for (const axis of scored.length ? data.axes : []) {
    // The trials of one category are spread a little, so that they do not hide each other.
    const nudge = (trial) => (axis.kind === "category" ? 0.4 * (((trial * 0.618) % 1) - 0.5) : 0);
    const points = (across, up) =>
      scored.filter(([trial]) => axis.values[trial] !== null).map(([trial, fill]) => {
        const [cx, cy] = [across(axis.values[trial] + nudge(trial)), up(data.score.values[trial])];
        return trialMark("circle", trial, { cx, cy, r: scored.length > 200 ? 2 : 3.2, style: `fill: ${fill}` });
      });
    byId("scatter").append(smallChart(axis, data.score, axisTitle(axis, 26), points));
  }
}

if (byId("parameters")) {
  const trials = trialsByScore();
  showParallelCoordinates(trials);
  showScatter(trials);
  selection.listeners.push(dimUnselected);
}
