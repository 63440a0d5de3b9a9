// PBT: a lane for each trial with an arrow for each exploit, and the winner's schedule.

import { data } from "./data.js";
import { byId, svg, whenWidthChanges } from "./dom.js";
import { axisTitle, scaleOf, smallChart, tickLabel } from "./scales.js";
import { compareValues, shortenedApart } from "./values.js";

function drawExploits({ exploits, stages }) {
  const names = [...exploits.flatMap(([donor, , taker]) => [donor, taker]), ...stages.map(([trial]) => trial)];
  const lanes = [...new Set(names)].sort(compareValues);
  const labels = shortenedApart(lanes, 18);
  const steps = [...exploits.flatMap(([, from, , to]) => [from, to]), ...stages.flatMap(([, ...ends]) => ends)];
  const scale = scaleOf({ values: steps });
  const [left, laneHeight] = [130, lanes.length > 12 ? 18 : 34];
  const width = Math.max(byId("lineage").clientWidth, 520);
  const bottom = lanes.length * laneHeight;
  const across = (place) => left + place * (width - left - 20);
  const level = (trial) => (lanes.indexOf(trial) + 0.5) * laneHeight;
  const point = (trial, step) => `${across(scale.at(step))},${level(trial)}`;
  const arrowhead = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 8,
    refY: 4,
    markerWidth: 7,
    markerHeight: 7,
    orient: "auto",
  };
  const winnersPath = stages.flatMap(([trial, first, last]) => [point(trial, first), point(trial, last)]);
  const chart = svg(
    "svg",
    { width, height: bottom + 40, role: "img", "aria-label": "Exploits between trials; the list below has each" },
    svg("marker", arrowhead, svg("polygon", { class: "arrowhead", points: "0,0 8,4 0,8" })),
    lanes.flatMap((trial, lane) => [
      svg("line", { class: "grid", x1: left, x2: across(1), y1: level(trial), y2: level(trial) }),
      tickLabel({ x: left - 8, y: level(trial) + 4, "text-anchor": "end" }, labels[lane], trial),
    ]),
    stages.length ? svg("path", { class: "winner", d: `M${winnersPath.join("L")}` }) : null,
    exploits.map(([donor, from, taker, to]) =>
      svg("path", { class: "exploit", d: `M${point(donor, from)}L${point(taker, to)}`, "marker-end": "url(#arrow)" }),
    ),
    scale.ticks.map(([place, text]) =>
      svg("text", { x: across(place), y: bottom + 14, "text-anchor": "middle" }, text),
    ),
    svg("text", { x: across(0.5), y: bottom + 32, "text-anchor": "middle" }, data.xLabel),
  );
  byId("lineage").replaceChildren(chart);
}

function drawSchedules({ stages, schedules }) {
  const steps = { name: data.xLabel, values: stages.flatMap(([, ...ends]) => ends) };
  for (const axis of schedules) {
    const stairs = (across, up) => {
      const points = stages.flatMap(([, ...ends], at) => ends.map((step) => `${across(step)},${up(axis.values[at])}`));
      return svg("path", { class: "winner", d: `M${points.join("L")}` });
    };
    byId("schedules").append(smallChart(steps, axis, `${axisTitle(axis)} by step`, stairs));
  }
}

export function showLineage() {
  drawExploits(data.lineage);
  whenWidthChanges(byId("lineage"), () => drawExploits(data.lineage));
  drawSchedules(data.lineage);
}
