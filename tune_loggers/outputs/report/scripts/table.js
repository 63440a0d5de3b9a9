// The leaderboard: its rows, their order, and the search that filters them.

import { allRows, allTrials, data } from "./data.js";
import { detailsRow, tickBox } from "./details.js";
import { byId, html } from "./dom.js";
import { newSearch } from "./search.js";
import { filters, isMatching, isRowMatching, listen, setFilter, ticked } from "./selection.js";
import { compareValues, counted, exactText, isMissing, isNumber, shortenedApart, textOf } from "./values.js";

const FIRST_ROWS = 10;
const MORE_ROWS = 200;

// A column's width, in characters, suits all its rows. So sorting and filtering do not move the headings.
function tableColumn({ title, values, isConfig, shown = values }, roomForMore = 0) {
  const whole = shown.map((value) => ((value === null || value === false) && !isConfig ? "" : textOf(value)));
  const texts = shortenedApart(whole, 80);
  const isNumeric = values.every((value) => value === null || isNumber(value));
  const longest = texts.reduce((most, text) => Math.max(most, text.length), 0);
  const longestWord = Math.max(...title.split(" ").map((word) => word.length));
  const width = Math.max(Math.min(longest, 30) + roomForMore, Math.min(longestWord, 18) + 2) + 2.5;
  return { title, values, texts, isNumeric, width, isStatus: title === "status" && !isConfig };
}

function tableColumns() {
  const hasMarks = data.rows.some((row) => row.marks.length);
  const names = { title: data.grouped ? "config" : "trial", values: data.rows.map((row) => row.name) };
  return [
    { ...tableColumn({ title: "#", values: data.rows.map((row) => row.rank) }, 2.5), isNumeric: false },
    tableColumn(names, hasMarks ? 12 : 2),
    ...data.columns.map((column) => tableColumn(column)),
  ];
}

function valueCell({ values, texts, isNumeric, isStatus }, row) {
  const kind = isStatus && /failed|diverged/.test(texts[row]) ? "bad" : isNumeric ? "number" : null;
  return html("td", { class: kind, title: texts[row] && exactText(values[row]) }, texts[row]);
}

export function matchCount() {
  const part = (some, all, noun) => `${some.length.toLocaleString("en")} of ${counted(all.length, noun)}`;
  const trials = part(allTrials.filter(isMatching), allTrials, "trial");
  return data.grouped ? `${trials}, in ${part(allRows.filter(isRowMatching), allRows, "config")}` : trials;
}

export function showLeaderboard() {
  const [columns, search, openRows] = [tableColumns(), newSearch(), new Set()];
  const [box, body] = [byId("rows"), byId("table").tBodies[0]];
  let [sortedBy, direction, limit, remark] = [0, 1, FIRST_ROWS, ""];

  // The table grows only when the reader asks it to, and a filter never shrinks it.
  const holdHeight = () => Object.assign(box.style, { height: `${box.getBoundingClientRect().height}px` });
  const releaseHeight = () => Object.assign(box.style, { height: "" });

  function tableRows(row) {
    const { name, marks } = data.rows[row];
    function onclick({ target }) {
      const opens = !openRows.delete(row);
      target.setAttribute("aria-expanded", opens);
      releaseHeight();
      if (opens) {
        openRows.add(row);
        element.after(detailsRow(row, columns.length));
      } else element.nextSibling.remove();
    }
    const opener = html("button", { "aria-expanded": openRows.has(row), title: name, onclick }, columns[1].texts[row]);
    const badges = marks.map((mark) => html("span", { class: "mark" }, mark));
    const element = html(
      "tr",
      {},
      html("td", {}, html("label", {}, tickBox(ticked.rows, row, name), columns[0].texts[row] || "–")),
      html("td", {}, opener, badges),
      columns.slice(2).map((column) => valueCell(column, row)),
    );
    return openRows.has(row) ? [element, detailsRow(row, columns.length)] : [element];
  }

  function draw() {
    const { values } = columns[sortedBy];
    // Rows without a value come last either way.
    const order = (a, b) =>
      isMissing(values[a]) - isMissing(values[b]) || direction * compareValues(values[a], values[b]);
    const found = allRows.filter(isRowMatching).sort(order);
    body.replaceChildren(...found.slice(0, limit).flatMap(tableRows));
    const sources = [...filters.keys()].map((source) => `the ${source}`).join(" and ");
    byId("shown").textContent = filters.size ? `${matchCount()}, by ${sources}. ${remark}` : "";
    byId("more").disabled = found.length <= limit;
    byId("more").textContent = `Show ${Math.max(Math.min(found.length - limit, MORE_ROWS), 0)} more`;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[sortedBy].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  }

  const headers = columns.map(({ title, isNumeric, width }, index) => {
    function onclick() {
      [sortedBy, direction] = [index, index === sortedBy ? -direction : 1];
      draw();
      box.scrollTop = 0;
    }
    const attributes = { scope: "col", class: isNumeric ? "number" : null, style: `width: min(${width}ch, 38vw)` };
    return html("th", attributes, html("button", { onclick }, title));
  });
  byId("table").tHead.append(html("tr", {}, headers));

  byId("search").addEventListener("input", ({ target }) => {
    const result = target.value.trim() ? search(target.value.trim()) : { found: null, remark: "" };
    remark = result.remark;
    setFilter("search", result.found);
  });
  byId("more").hidden = allRows.length <= limit;
  byId("more").addEventListener("click", () => {
    const firstNew = limit;
    limit += MORE_ROWS;
    releaseHeight();
    draw();
    body.querySelectorAll("label > input")[firstNew].focus();
  });
  listen(["reset"], () => {
    [sortedBy, direction] = [0, 1];
  });
  listen(["clearFilters"], () => {
    [remark, byId("search").value] = ["", ""];
  });
  listen(["filter"], () => {
    holdHeight();
    draw();
  });
  // A link may be about some seeds of a config, or about one trial's error. Those are in the rows' details.
  listen(["link"], () => {
    const found = allRows.filter(isRowMatching);
    for (const row of found) if (found.length === 1 || !data.rows[row].trials.every(isMatching)) openRows.add(row);
    releaseHeight();
    draw();
  });
  draw();
  box.style.minHeight = `${box.getBoundingClientRect().height}px`;
}
