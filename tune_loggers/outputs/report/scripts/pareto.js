// The Pareto front: what the rows are ranked by, against each further metric.

import { allRows, data } from "./data.js";
import { isLost, statusText } from "./details.js";
import { byId, svg } from "./dom.js";
import { keepUpToDate } from "./parameters.js";
import { axisTitle, isOnNumberLine, smallChart } from "./scales.js";
import { isRowMatching, tickedTrials } from "./selection.js";
import { textOf } from "./values.js";

function paretoChart(xAxis, yAxis) {
  const isInFront = (row) => data.rows[row].marks.includes("pareto");
  const rows = allRows.filter((row) => [xAxis, yAxis].every((axis) => isOnNumberLine(axis.values[row])));
  const ofRows = (axis) => ({ ...axis, values: rows.map((row) => axis.values[row]) });
  const points = new Map();

  function draw(across, up) {
    for (const row of rows.toSorted((a, b) => isInFront(a) - isInFront(b))) {
      const { name, trials } = data.rows[row];
      const values = [yAxis, xAxis].map((axis) => `${axis.name}: ${textOf(axis.values[row])}`);
      const lost = trials.map((trial) => data.trials[trial]).filter(isLost);
      const fate = lost.length ? ` (${data.grouped ? `${lost.length} failed or diverged` : statusText(lost[0])})` : "";
      const title = [name + fate, data.grouped ? "" : data.trials[trials[0]].label, ...values]
        .filter(Boolean)
        .join("\n");
      const look = isInFront(row) ? { class: "front", r: 4 } : { class: "beaten", r: 2.2 };
      if (fate) look.class += " lost";
      const place = { cx: across(xAxis.values[row]), cy: up(yAxis.values[row]) };
      points.set(row, svg("circle", { ...place, ...look }, svg("title", {}, title)));
    }
    return [...points.values()];
  }

  const chart = smallChart(ofRows(xAxis), ofRows(yAxis), `${axisTitle(xAxis)} →`, draw, axisTitle(yAxis));
  keepUpToDate(chart, () => {
    const ticks = tickedTrials();
    for (const [row, point] of points) {
      const isTicked = data.rows[row].trials.some((trial) => ticks.has(trial));
      point.classList.toggle("ticked", isTicked);
      point.classList.toggle("filtered", !isTicked && !isRowMatching(row));
    }
  });
  return chart;
}

export function showParetoFront() {
  const [first, ...others] = data.pareto;
  byId("pareto-charts").append(...others.map((other) => paretoChart(other, first)));
}
