// PBT: a lane for each trial with an arrow for each takeover, and the winner's schedule.

function showTakeovers({ takeovers, stages }) {
  const names = [...takeovers.flatMap(([donor, , taker]) => [donor, taker]), ...stages.map(([trial]) => trial)];
  const lanes = [...new Set(names)].sort();
  const steps = [...takeovers.flatMap(([, from, , to]) => [from, to]), ...stages.flatMap(([, ...ends]) => ends)];
  const scale = scaleOf({ kind: "linear", values: steps });
  const [left, laneHeight] = [130, lanes.length > 12 ? 18 : 34];
  const width = Math.max(byId("takeovers").clientWidth, 520);
  const bottom = lanes.length * laneHeight;
  const across = (place) => left + place * (width - left - 20);
  const level = (trial) => (lanes.indexOf(trial) + 0.5) * laneHeight;
  const point = (trial, step) => `${across(scale.at(step))},${level(trial)}`;
  const arrowhead = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  const winnersPath = stages.flatMap(([trial, first, last]) => [point(trial, first), point(trial, last)]);
  const chart = svg(
    "svg",
    { width, height: bottom + 40, role: "img", "aria-label": "Takeovers between trials; the list below has each" },
    svg("marker", arrowhead, svg("polygon", { class: "arrowhead", points: "0,0 8,4 0,8" })),
    lanes.flatMap((trial) => [
      svg("line", { class: "grid", x1: left, x2: across(1), y1: level(trial), y2: level(trial) }),
      svg("text", { x: left - 8, y: level(trial) + 4, "text-anchor": "end" }, shortened(trial, 18), svg("title", {}, trial)),
    ]),
    stages.length ? svg("path", { class: "winner", d: `M${winnersPath.join("L")}` }) : null,
    takeovers.map(([donor, from, taker, to]) =>
      svg("path", { class: "handover", d: `M${point(donor, from)}L${point(taker, to)}`, "marker-end": "url(#arrow)" }),
    ),
    scale.ticks.map(([place, text]) => svg("text", { x: across(place), y: bottom + 14, "text-anchor": "middle" }, text)),
    svg("text", { x: across(0.5), y: bottom + 32, "text-anchor": "middle" }, data.xLabel),
  );
  byId("takeovers").replaceChildren(chart);
}

function showSchedules({ stages, schedules }) {
  const steps = { name: data.xLabel, kind: "linear", values: stages.flatMap(([, ...ends]) => ends) };
  for (const axis of schedules) {
    const stairs = (across, up) => {
      const points = stages.flatMap(([, ...ends], index) =>
        axis.values[index] === null ? [] : ends.map((step) => `${across(step)},${up(axis.values[index])}`),
      );
      return points.length ? svg("path", { class: "winner", d: `M${points.join("L")}` }) : null;
    };
    byId("schedules").append(smallChart(steps, axis, `${axisTitle(axis, 20)} by step`, stairs));
  }
}

if (data.descent) {
  showTakeovers(data.descent);
  whenWidthChanges(byId("takeovers"), () => showTakeovers(data.descent));
  showSchedules(data.descent);
}
